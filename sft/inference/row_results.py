"""Each eval row's result, for `sft evaluate output=`."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sft.data.batching.split import Split
from sft.data.files.writers import find_writer
from sft.errors import UserError
from sft.inference.scoring import Scorer
from sft.metrics.answers import Answer
from sft.metrics.scores import measure
from sft.metrics.sinks import Line
from sft.rendering.conversation import BadRow
from sft.storage.outputs import claimed, staged

COLUMNS = ("set", "file", "line", "loss", "answer", "reference", "finish_reason")


def row_results(
    split: Split, losses: Mapping[int, float], scorer: Scorer | None, step: int, line: Line
) -> Iterator[dict[str, Any]]:
    """A record for each row that gave an example. `losses` are by example, and `line` is the eval line of `step`."""
    examples, logged = split.examples, {key.rpartition("/")[2] for key in line}
    answers: dict[int, list[Answer]] = defaultdict(list)
    for question, answer in zip(scorer.questions, scorer.answered[step], strict=True) if scorer else ():
        answers[question.example].append(answer)
    for name, members in split.members().items():
        for numbers in examples.by_record(members.tolist()):
            source, row = examples.place(numbers[0])
            record: dict[str, Any] = {"set": name} if name else {}
            record |= {"file": examples.sources[source], "line": row, "loss": None}
            if all(number in losses for number in numbers):
                weights = [examples.weights(number).sum() for number in numbers]
                record["loss"] = float(np.average([losses[number] for number in numbers], weights=weights))
            own = list(itertools.chain.from_iterable(answers.get(number, ()) for number in numbers))
            if scorer and own:
                record["answer"], record["reference"] = own[-1].texts
                record["finish_reason"] = "stop" if own[-1].stopped else "length"
                for score, value in measure(scorer.scores_of(name), own).items():
                    if score in logged:  # Only the commonest JSON fields are.
                        record[f"{score}_score" if score in COLUMNS else score] = value
            yield record


def write_records(records: list[dict[str, Any]], path: Path) -> None:
    writer = find_writer(path)
    try:
        for record in records:
            writer.expect(record, {})
    except BadRow as error:
        raise UserError(f"output={path}: {error}") from error
    with claimed(path), staged(path) as new:
        writer.write(({column: record.get(column) for column in writer.columns} for record in records), [], new)
