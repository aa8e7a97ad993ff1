"""Shows what will be trained on, with no weights loaded.

usage: python -m sft.preview [file.yml] model=NAME [train_file=FILE] [examples=3] [format=json] [key=value ...]

format=json prints a line for each training example that is kept."""

import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sft import cli
from sft.config import load_config
from sft.data.examples import Examples
from sft.data.prepare import Split, prepare_data
from sft.errors import UserError

BAR_WIDTH = 40


def preview(keys: dict[str, Any]) -> None:
    as_json = cli.take_option(keys, "format", {"text": False, "json": True}, False)
    count = cli.take_option(keys, "examples", int, 3)
    config = load_config(keys)
    if config.dataset_type == "synthetic":
        raise UserError("dataset_type=synthetic is random tokens, with no text to show. Set train_file instead.")
    data = prepare_data(config, {})
    assert data.train and data.chat
    examples, tokenizer = data.train.examples, data.chat.tokenizer
    if as_json:
        data.log()
        for number in range(len(examples)):
            print(json.dumps(_as_object(examples, number, tokenizer)))
        return

    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    opening, closing = ("\x1b[1;32m", "\x1b[0m") if in_colour else ("[[", "]]")
    print(f"The model learns the text that looks {opening}like this{closing}.")
    for number in range(min(count, len(examples))):
        print(f"\n--- {examples.where(number)}")
        print("".join(opening + text + closing if on else text for text, on in _runs(examples, number, tokenizer)))
    print("\nTokens in a training example", *_histogram(data.train), "", data.report(), sep="\n")


def _decode(ids: Sequence[int], tokenizer: Any) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _runs(examples: Examples, number: int, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """The example's text in stretches, and whether each is supervised."""
    ids, mask = examples[number]
    edges = [0, *(np.flatnonzero(np.diff(mask)) + 1), len(ids)]
    for start, end in itertools.pairwise(edges):
        yield _decode(ids[start:end].tolist(), tokenizer), bool(mask[start])


def _as_object(examples: Examples, number: int, tokenizer: Any) -> dict[str, Any]:
    ids, mask = examples[number]
    return {
        "text": _decode(ids.tolist(), tokenizer),
        "supervised": [text for text, on in _runs(examples, number, tokenizer) if on],
        "input_ids": ids.tolist(),
        "loss_mask": mask.astype(int).tolist(),
    }


def _histogram(split: Split) -> Iterator[str]:
    """One bar for each doubling of length."""
    counts = np.bincount(np.ceil(np.log2(split.examples.index["uncut_length"])).astype(int))
    for power in range(np.flatnonzero(counts)[0], len(counts)):
        bar = "#" * int(np.ceil(BAR_WIDTH * counts[power] / counts.max()))
        limit = "  (reaches past max_target_length)" if 2**power > split.capacity and counts[power] else ""
        yield f"{2 ** (power - 1) + 1:>7} to {2**power:<7} {bar} {counts[power]:,}{limit}"


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, preview, arguments)


if __name__ == "__main__":
    sys.exit(main())
