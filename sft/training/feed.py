"""From a batch on the host to a step's arguments on the devices."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from sft.data.batching.batches import Batch, Tokens
from sft.errors import RunFailed, UserError
from sft.metrics.clock import StepClock
from sft.metrics.logger import BufferedLogger
from sft.sharding import Layout

TOKEN_AXES = (None, "activation_batch", "activation_length")
# A NaN is seen late, and its checkpoint is of the step before it. So the states of a few steps are kept.
KEPT_STATES = 8


class TrainFeed:
    """Takes a `BatchSource`'s batches for the loop, times the wait, and keeps the states that a checkpoint may need."""

    def __init__(
        self,
        batches: Generator[Batch],
        step: int,
        clock: StepClock,
        logger: BufferedLogger,
        samples: bool = False,
        before_step: Callable[[Batch], None] = lambda batch: None,
    ) -> None:
        """`before_step` is given each batch, outside the time of the wait and that of the step."""
        self._batches, self._step, self._clock, self._logger, self._samples = batches, step, clock, logger, samples
        self._before_step = before_step
        self._states: dict[int, Any] = {}
        self.failure: UserError | RunFailed | None = None
        """Why the source gave no further batch."""

    def next(self) -> Batch | None:
        """None ends training."""
        if self._samples:
            self._logger.flush()
            if self._logger.not_finite:
                return None
        try:
            with self._clock.part("sampling") if self._samples else self._clock.loading():
                batch = next(self._batches, None)
        except (UserError, RunFailed) as error:
            self.failure = error
            return None
        if batch:
            self._before_step(batch)
            self._step += 1
            self._states[self._step] = batch.source_state
            self._states.pop(self._step - KEPT_STATES, None)
        return batch

    def state_at(self, step: int) -> Any:
        return self._states[step]

    def close(self) -> None:
        self._batches.close()


def placer(layout: Layout, inputs: tuple[str, ...], prepared: Mapping[str, np.ndarray]) -> Callable[[Batch], Batch]:
    """Puts batches on the devices, with the loss inputs that an objective declares and those that it prepared."""
    return lambda batch: replace(batch, tokens=place(batch.for_loss(inputs, prepared), layout))


def place(tokens: Tokens, layout: Layout) -> Tokens:
    """Puts a batch on the devices: each process feeds its own shards. Safe in a prefetch thread."""
    sharding = layout.sharding(TOKEN_AXES, tokens.ids.shape)
    return tokens.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__))
