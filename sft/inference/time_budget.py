"""A limit on the time that a model spends generating, which all hosts reach at the same step."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from sft.sharding.hosts import gather

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class TimeBudget:
    """Compiling does not count, since on an accelerator it would use up all the time."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds

    @contextlib.contextmanager
    def spending(self, share: float = 1.0) -> Iterator[Callable[[], bool]]:
        """Gives a function that tells whether the block has spent `share` of what was left. All hosts must call it."""
        allowed, started, compiling = share * self._left, time.perf_counter(), []

        def on_event(event: str, duration_secs: float, **details: Any) -> None:
            if event == COMPILE_EVENT:
                compiling.append(duration_secs)

        def spent() -> float:
            return time.perf_counter() - started - sum(compiling)

        jax.monitoring.register_event_duration_secs_listener(on_event)
        try:
            yield lambda: any(gather(spent() > allowed))
        finally:
            jax.monitoring.unregister_event_duration_listener(on_event)
            self._left -= spent()
