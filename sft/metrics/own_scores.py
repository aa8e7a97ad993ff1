"""A metric that the user wrote."""

import inspect
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sft.config.objects import Metric
from sft.errors import RunFailed
from sft.metrics.answers import Answer


def part_name(score: str, part: Any) -> str:
    """The name under which one of a score's several values is logged."""
    return score + "." + re.sub(r"[^\w.-]", "_", str(part))


def is_value_of(name: str, score: str) -> bool:
    """Whether `name` is that of the score, or of one of its parts."""
    return name == score or name.startswith(f"{score}.")


class OwnScore:
    """A function of an answer, its reference and perhaps the row. It gives a number, a dict of numbers, or None."""

    def __init__(self, name: str, function: Metric) -> None:
        self.name, self._function, self._row = name, function, _row_parameter(function)

    @property
    def takes_row(self) -> bool:
        return self._row is not None

    def values(self, answer: Answer) -> Mapping[str, float]:
        """By the names under which they are logged. What the function skips is left out."""
        if self.name in answer.own_values:
            return answer.own_values[self.name]
        try:
            result = self._call(answer)
            named = result if isinstance(result, Mapping) else {self.name: result}
            return {
                self.name if key == self.name else part_name(self.name, key): float(value)
                for key, value in named.items()
                if value is not None
            }
        except Exception as error:  # The user's code may raise anything.
            raise RunFailed(f"The metric {self.name} failed on the answer {answer.text[:200]!r}: {error!r}") from error

    def means(self, answers: Sequence[Answer]) -> dict[str, float]:
        """Each value's mean over the answers that have it."""
        found = defaultdict(list)
        for answer in answers:
            for name, value in self.values(answer).items():
                found[name].append(value)
        return {name: statistics.fmean(values) for name, values in found.items()}

    def _call(self, answer: Answer) -> Any:
        if self._row is None:
            return self._function(*answer.texts)
        row = dict(answer.row)  # The function may change it.
        if self._row.kind == self._row.POSITIONAL_ONLY:
            return self._function(*answer.texts, row)
        return self._function(*answer.texts, **{self._row.name: row})


def _row_parameter(function: Metric) -> inspect.Parameter | None:
    """After the first two: the one that is called `row`, or else the first that has no default."""
    try:
        further = list(inspect.signature(function).parameters.values())[2:]
    except ValueError:  # Some functions that are written in C have no signature.
        return None
    named = [x for x in further if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return next(iter([x for x in named if x.name == "row"] or [x for x in named if x.default is x.empty]), None)
