"""Which step of a run is the best, by its eval lines."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


def is_score(key: str) -> bool:
    """Whether a value of an eval line is worth showing beside the loss."""
    return _is_part(key) or (
        key.startswith("eval/")
        and not re.search(r"^eval/avg_loss$|(perplexity|total_weights|seconds|chosen|rejected)$", key)
    )


def is_loss(key: str) -> bool:
    return key.endswith(("loss", "perplexity", "cross_entropy", "/kl")) and not _is_part(key)


def should_be_low(key: str) -> bool:
    return is_loss(key) or key.endswith(("/tool_calls_missing", "/tool_calls_unwanted"))


def _is_part(key: str) -> bool:
    """The score of a JSON field, or a value in the dict that a user's function gives. It may have any name."""
    return key.startswith("eval/") and "." in key.rpartition("/")[2]


@dataclass(frozen=True)
class Ranking:
    """`best_metric` and `greater_is_better`."""

    metric: str = "avg_loss"
    greater_is_better: bool | None = None
    """If it is not known, a loss or a share of mistakes should be low, and any other value high."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Ranking":
        return cls(settings.get("best_metric", "avg_loss").removeprefix("eval/"), settings.get("greater_is_better"))

    @property
    def key(self) -> str:
        return f"eval/{self.metric}"

    @property
    def is_high_better(self) -> bool:
        return not should_be_low(self.key) if self.greater_is_better is None else self.greater_is_better

    def best_step(self, lines: Iterable[Mapping[str, Any]], among: Collection[int] | None = None) -> int | None:
        """The earliest of the best. None if no step of `among` has the metric."""
        is_high = self.is_high_better
        ranked = [
            (-line[self.key] if is_high else line[self.key], line["step"])
            for line in lines
            if self.key in line and (among is None or line["step"] in among)
        ]
        return min(ranked)[1] if ranked else None
