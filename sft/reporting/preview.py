"""What will be trained on, for a terminal, a notebook or a program."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sft.config.schema import BatchKeys
from sft.data.batching.split import Split
from sft.data.prepare import Data
from sft.errors import printable
from sft.rendering.images import FIRST_TILE_ID, ImageFile, shown_images
from sft.reporting import render

BAR_WIDTH = 40


@dataclass(frozen=True, repr=False)
class Preview:
    """The training examples as the model will see them. `sft.preview_data` returns one.

    It displays the first few. `preview[i]` is a dict of `text`, `supervised`, `input_ids` and `loss_mask`,
    with `loss_weights` if it has any but 1, and `images` if it has any.
    A preference pair has one such dict under `chosen`, and one under `rejected`.
    """

    _data: Data
    _shown: int
    _keys: BatchKeys

    def __len__(self) -> int:
        return len(self._split.examples)

    def __getitem__(self, number: int) -> dict[str, Any]:
        first, *second = (self._describe(*sequence) for sequence in self._split.examples.weighted_sequences(number))
        return {"chosen": first, "rejected": second[0]} if second else first

    def _describe(self, ids: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
        mask, images = weights > 0, shown_images(ids, self._split.examples.tiles)
        if images and self._data.renderer and (processor := self._data.renderer.processor()):
            ids = np.where(ids >= FIRST_TILE_ID, processor.soft_token, ids)
        described = {
            "text": self._decode(ids),
            "supervised": [text for text, is_learned in self._stretches(ids, mask) if is_learned],
            "input_ids": ids.tolist(),
            "loss_mask": mask.astype(int).tolist(),
        }
        if images:
            described["images"] = [{"name": x.name, "width": x.size[0], "height": x.size[1]} for x in images]
        if (weights == mask).all():
            return described
        return described | {"loss_weights": [float(str(weight)) for weight in weights]}  # 0.1, not 0.10000000149.

    def __repr__(self) -> str:
        return self.text()

    def text(self, opening: str = "[[", closing: str = "]]") -> str:
        """The preview, with supervised text between the two marks."""
        lines = [f"The model learns the text that looks {opening}like this{closing}."]
        for where, images, stretches in self._first():
            lines += [f"\n--- {printable(where)}"]
            lines += [printable(f"image {x.name}: {x.size[0]} x {x.size[1]} pixels") for x in images]
            lines += ["".join(opening + printable(text) + closing if on else printable(text) for text, on in stretches)]
        return "\n".join([*lines, "\nTokens in a training example", *self._histogram(), "", self._report()])

    def _repr_html_(self) -> str:
        shown = [(where, [x.thumbnail() for x in images], stretches) for where, images, stretches in self._first()]
        return render("preview", shown, list(self._histogram()), self._report().splitlines())

    def _report(self) -> str:
        return self._data.report(self._keys, devices=1)  # Counting the devices would take JAX.

    @property
    def _split(self) -> Split:
        assert self._data.train
        return self._data.train

    def _first(self) -> list[tuple[str, list[ImageFile], list[tuple[str, bool]]]]:
        examples, sides = self._split.examples, (", chosen", ", rejected")
        return [
            (self._title(number, side), shown_images(sequence[0], examples.tiles), self._stretches(*sequence))
            for number in range(min(self._shown, len(self)))
            for side, sequence in zip(sides, examples.sequences(number), strict=False)
        ]

    def _title(self, number: int, side: str) -> str:
        examples = self._split.examples
        entry, title = examples.index[number], examples.where(number)
        if entry["second"]:
            title += side
        if entry["runs"]:
            title += ", weight " + " then ".join(f"{weight:g}" for weight in examples.runs(number)["weight"])
        return title

    def _decode(self, ids: np.ndarray) -> str:
        assert self._data.renderer
        return self._data.renderer.decode(ids.tolist())

    def _stretches(self, ids: np.ndarray, mask: np.ndarray) -> list[tuple[str, bool]]:
        """The example's text in stretches, and whether each is supervised."""
        edges = [0, *(np.flatnonzero(np.diff(mask)) + 1), len(ids)]
        return [(self._decode(ids[start:end]), bool(mask[start])) for start, end in itertools.pairwise(edges)]

    def _histogram(self) -> Iterator[str]:
        """One bar for each doubling of length."""
        counts = np.bincount(np.ceil(np.log2(self._split.examples.index["uncut_length"])).astype(int))
        for power in range(np.flatnonzero(counts)[0], len(counts)):
            bar = "#" * int(np.ceil(BAR_WIDTH * counts[power] / counts.max()))
            is_long = 2**power > self._split.packing.capacity and counts[power]
            remark = "reaches past max_target_length" if self._data.limits.cuts else "longer than a packed row"
            limit = f"  ({remark})" if is_long else ""
            yield f"{2 ** (power - 1) + 1:>7} to {2**power:<7} {bar} {counts[power]:,}{limit}"
