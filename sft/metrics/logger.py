"""The buffered logger. Steps are handed over as they are dispatched, and written in order once the device is done."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sft.metrics.best import Ranking
from sft.metrics.clock import Timed
from sft.metrics.sinks import Line, Sink

ExampleLosses = Callable[[Mapping[str, np.ndarray]], np.ndarray | None]
"""From a step's outputs, the loss of each of its examples. None if the objective does not give them."""


class Counts(NamedTuple):
    """The size of an update."""

    tokens: int
    computed_tokens: int
    """With a shared token counted once."""
    flops: float
    from_source: Mapping[str, float] = {}
    """The batch's own `metrics`."""


@dataclass(frozen=True)
class NotFinite:
    step: int
    what: str
    examples: np.ndarray
    in_eval: bool

    def describe(self, where: Callable[[int], str]) -> str:
        """A message that names the batch's source rows. `where` gives an example's `file:line`."""
        rows = [where(number) for number in sorted(set(self.examples))]
        more = f" and {len(rows) - 64} more" if len(rows) > 64 else ""
        return f"At step {self.step} the {self.what}. Its batch held {', '.join(rows[:64])}{more}."


class BufferedLogger:
    def __init__(
        self,
        sinks: Sequence[Sink],
        devices: int,
        peak_tflops: float | None = None,
        history: Sequence[Line] = (),
        has_scores: bool = False,
        apart_sets: Collection[str] = (),
    ) -> None:
        """`history` has the lines of earlier attempts at the run. With `has_scores`, eval lines await `add_scores`.

        The eval sets in `apart_sets` count only under their own names.
        """
        self._sinks, self._devices, self._peak_tflops = sinks, devices, peak_tflops
        self._pending: deque[tuple[Future[Timed], Callable[[Timed], None]]] = deque()
        self._pass: list[tuple[Timed, str]] = []
        self._has_scores, self._apart_sets = has_scores, apart_sets
        self.unscored: dict[int, Line] = {}
        """By step, the line of a whole eval pass that awaits its scores."""
        self.eval_losses: dict[int, float] = {}
        """By eval example, its loss in the latest pass."""
        self._halted = False
        self.not_finite: NotFinite | None = None
        """The first step, train or eval, whose loss or gradient was NaN or infinite."""
        self.evals: dict[int, Line] = {line["step"]: line for line in history if "eval/avg_loss" in line}

    def add_train(
        self,
        step: int,
        timed: Future[Timed],
        examples: np.ndarray,
        counts: Counts,
        example_losses: ExampleLosses = lambda outputs: None,
    ) -> None:
        def write(done: Timed) -> None:
            self._write_train(step, _with_only_scalars(done), examples, counts)
            if not self._halted and (losses := example_losses(done.outputs)) is not None:
                for sink in self._sinks:
                    sink.write_example_losses(step, examples, losses)

        self._pending.append((timed, write))

    def add_eval(
        self,
        step: int,
        timed: Future[Timed],
        examples: np.ndarray,
        index: int,
        batches: int,
        set_name: str = "",
        example_losses: ExampleLosses = lambda outputs: None,
    ) -> None:
        """The eval line is written with the last of its batches, so a pass that is cut short writes nothing."""

        def write(done: Timed) -> None:
            self._add_to_pass(step, _with_only_scalars(done), examples, index, batches, set_name)
            if (losses := example_losses(done.outputs)) is not None:
                self.eval_losses.update(zip(examples.tolist(), losses.tolist(), strict=True))

        self._pending.append((timed, write))

    def add_scores(self, step: int, scores: Line, seconds: float) -> None:
        """Writes the eval line of `step`. `seconds` is the time that the scores took."""
        line = self.unscored.pop(step)
        self.write_eval(step, line | {"eval/seconds": line["eval/seconds"] + seconds} | scores)

    def best_step(self, ranking: Ranking, among: Collection[int] | None = None) -> int | None:
        return ranking.best_step([{"step": step} | line for step, line in list(self.evals.items())], among)

    def flush(self, keep: int = 0) -> None:
        """Writes all but the newest `keep` steps. With one kept, the device has work while this waits."""
        while len(self._pending) > keep:
            timed, write = self._pending.popleft()
            if not self._halted:
                write(timed.result())

    def sync(self) -> None:
        """Writes every step, and makes sure that it is stored."""
        self.flush()
        for sink in self._sinks:
            sink.sync()

    def _write_train(self, step: int, timed: Timed, examples: np.ndarray, counts: Counts) -> None:
        values: dict[str, Any] = {key: value.item() for key, value in timed.outputs.items()}
        for key, what in [("learning/loss", "loss"), ("learning/grad_norm", "gradient")]:
            if not math.isfinite(values[key]):
                # The device applied neither this update nor any that was queued behind it.
                self._halted = True
                self.not_finite = self.not_finite or NotFinite(
                    step, f"{what} is {values[key]}", examples, in_eval=False
                )
                return
        values["learning/total_weights"] = _as_count(values["learning/total_weights"])
        device_seconds = timed.seconds * self._devices
        tflops = _rate(counts.flops / 1e12, device_seconds)
        values |= {
            "perf/step_time_seconds": timed.seconds,
            "perf/examples": len(examples),
            "perf/tokens": counts.tokens,
            "perf/computed_tokens": counts.computed_tokens,
            "perf/per_device_tokens_per_sec": _rate(counts.tokens, device_seconds),
            "perf/per_device_tflops_per_sec": tflops,
        }
        if self._peak_tflops:
            values["perf/mfu"] = tflops / self._peak_tflops
        self._write({"step": step, **values, **counts.from_source})

    def _add_to_pass(
        self, step: int, timed: Timed, examples: np.ndarray, index: int, batches: int, set_name: str
    ) -> None:
        self._pass[index:] = [(timed, set_name)]
        if not math.isfinite(total := timed.outputs["avg_loss"].item()):
            self.not_finite = self.not_finite or NotFinite(step, f"eval loss is {total}", examples, in_eval=True)
        for sink in self._sinks:
            sink.eval_progress(index + 1, batches)
        if index + 1 < batches or self.not_finite:
            return
        line = _means("eval", [x for x, name in self._pass if name not in self._apart_sets])
        for name in dict.fromkeys(name for _, name in self._pass if name):
            line |= _means(f"eval/{name}", [x for x, other in self._pass if other == name])
        line["eval/seconds"] = timed.end - self._pass[0][0].begin
        line["eval/step_time_seconds"] = sum(x.seconds for x, _ in self._pass) / batches
        if self._has_scores:
            self.unscored[step] = line
        else:
            self.write_eval(step, line)

    def write_eval(self, step: int, line: Line) -> None:
        """Writes a whole eval line."""
        self.evals[step] = line
        self._write({"step": step} | line)

    def _write(self, line: Line) -> None:
        for sink in self._sinks:
            sink.write(line)


def _with_only_scalars(timed: Timed) -> Timed:
    return replace(timed, outputs={key: value for key, value in timed.outputs.items() if value.size == 1})


def _means(prefix: str, batches: Sequence[Timed]) -> Line:
    sums = {key: sum(batch.outputs[key].item() for batch in batches) for key in batches[0].outputs}
    weights = sums.pop("total_weights")
    means = {key: _rate(total, weights) for key, total in sums.items()}
    means["avg_perplexity"] = math.exp(min(means["avg_loss"], 80))  # Still finite in TensorBoard's float32.
    return {f"{prefix}/{key}": value for key, value in (means | {"total_weights": _as_count(weights)}).items()}


def _as_count(weights: float) -> float:
    """Unless the data has weights, their sum is a count, and is written as one."""
    return int(weights) if float(weights).is_integer() else weights


def _rate(amount: float, per: float) -> float:
    return amount / per if per > 0 else 0.0
