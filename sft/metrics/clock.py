"""Step times under asynchronous dispatch.

A call to a step returns long before the device has run it, so a timer around the call, or between hooks, measures
something else. Here a thread waits for each step's outputs. The step took from when it could start (it was dispatched,
and the one before was done) until they were ready. The loop itself never waits for the measurement.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

PARTS = ("startup", "compile", "train", "eval", "data_wait", "checkpoints")


@dataclass(frozen=True)
class Timed:
    begin: float
    end: float
    outputs: Any
    """The step's outputs, on the host."""

    @property
    def seconds(self) -> float:
        return self.end - self.begin


class StepClock:
    def __init__(self, now: Callable[[], float] = time.perf_counter, origin: float | None = None) -> None:
        self._now = now
        self._origin = now() if origin is None else origin
        self._parts: dict[str, float] = dict.fromkeys(PARTS, 0.0)
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="step-clock")
        self._started = self._device_free = -math.inf
        self._loading = (-math.inf, -math.inf)

    def end_startup(self) -> None:
        self._parts["startup"] = self._now() - self._origin - sum(self._parts.values())

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Times host work during which no step is running."""
        begin = self._now()
        try:
            yield
        finally:
            self._parts[name] = self._parts.get(name, 0.0) + self._now() - begin

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Times the wait for the next batch. Only the part with the device idle will count."""
        begin = self._now()
        yield
        self._loading = (begin, self._now())

    def start(self) -> None:
        """Call just before dispatching a step that is already compiled."""
        self._started = self._now()

    def stop(self, part: str, outputs: Any) -> Future[Timed]:
        """Call just after dispatching a step."""
        return self._waiter.submit(self._wait, part, outputs, self._started, self._loading)

    def split(self) -> dict[str, float]:
        """Seconds by part so far. `other` is the rest of the wall time."""
        return self._parts | {"other": self._now() - self._origin - sum(self._parts.values())}

    def close(self) -> None:
        self._waiter.shutdown()

    def _wait(self, part: str, outputs: Any, started: float, loading: tuple[float, float]) -> Timed:
        jax.block_until_ready(outputs)
        begin, end = max(started, self._device_free), self._now()
        if loading[1] > self._device_free:
            self._parts["data_wait"] += loading[1] - max(loading[0], self._device_free)
        self._parts[part] += end - begin
        self._device_free = end
        return Timed(begin, end, jax.device_get(outputs))
