"""What happens around each step of Tunix's loop: feeding it, timing it, and handing the time to the logger."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import grain
import numpy as np
from tunix.sft import hooks

from sft.data.batching.batches import Batch, Tokens
from sft.metrics.clock import StepClock
from sft.metrics.logger import BufferedLogger, Counts
from sft.training.feed import TrainFeed
from sft.training.objectives.base import GREEDY, LEADS, example_losses
from sft.training.source import PREFETCH


class Hooks(hooks.TrainingHooks, hooks.DataHooks):
    """Feeds batches to the loop and times each step.

    `is_interrupted` is asked before each eval batch, and `on_leads` is given the batch with its `GREEDY` and `LEADS`.
    """

    def __init__(
        self,
        clock: StepClock,
        logger: BufferedLogger,
        flops: Callable[[np.ndarray, int], float],
        train: TrainFeed | None,
        eval: grain.MapDataset[Batch] | None,
        is_interrupted: Callable[[], bool] = lambda: False,
        on_leads: Callable[[Batch, Any, Any], None] | None = None,
    ) -> None:
        self._clock, self._logger, self._flops, self._train, self._eval = clock, logger, flops, train, eval
        self._is_interrupted, self._on_leads = is_interrupted, on_leads
        self._eval_batches: Iterator[Batch] = iter(())
        self._batch: Any = None
        self._eval_index = 0

    def on_train_start(self, train_ctx: Any) -> None:
        """Unused: the feed starts with its first batch."""

    def load_next_train_batch(self, train_ctx: Any) -> Tokens | None:
        assert self._train
        self._batch = self._train.next() if train_ctx.between_steps() else None
        return self._batch and self._batch.tokens

    def on_train_step_start(self, train_ctx: Any) -> None:
        self._clock.start()

    def on_train_step_dispatched(self, train_ctx: Any, metrics: Any) -> None:
        timed, batch = self._clock.stop("train", metrics), self._batch
        counts = Counts(batch.total_length, len(batch.work.positions), self._flops(*batch.work), batch.metrics)
        losses = functools.partial(example_losses, batch)
        self._logger.add_train(train_ctx.train_steps + 1, timed, batch.examples, counts, losses)
        self._logger.flush(keep=1)

    def on_train_step_end(self, train_ctx: Any, train_step: int, train_loss: float) -> None:
        """Unused: Tunix calls it a step late, after whatever eval came between, and never for the last step."""

    def on_train_end(self, train_ctx: Any) -> None:
        assert self._train
        self._train.close()
        self._logger.sync()

    @contextlib.contextmanager
    def eval_pass(self) -> Iterator[None]:
        assert self._eval is not None
        self._eval_index = 0
        with contextlib.closing(iter(self._eval.to_iter_dataset(PREFETCH))) as self._eval_batches:
            yield

    def load_next_eval_batch(self, train_ctx: Any) -> Tokens | None:
        if self._eval_index and self._is_interrupted():
            return None
        with self._clock.loading():
            self._batch = next(self._eval_batches, None)
        return self._batch and self._batch.tokens

    def on_eval_step_start(self, train_ctx: Any) -> None:
        self._clock.start()

    def on_eval_step_dispatched(self, train_ctx: Any, metrics: Any) -> None:
        assert self._eval is not None
        timed = self._clock.stop("eval", metrics)
        if self._on_leads and LEADS in metrics:
            self._on_leads(self._batch, metrics[GREEDY], metrics[LEADS])
        place = self._eval_index, len(self._eval), self._batch.set_name
        losses = functools.partial(example_losses, self._batch)
        self._logger.add_eval(train_ctx.train_steps, timed, self._batch.examples, *place, losses)
        self._logger.flush(keep=1)
        self._eval_index += 1

    def on_eval_step_end(self, train_ctx: Any, eval_loss: float) -> None:
        """Unused: `eval_loss` is not weighted by tokens, and reading it would stall the loop."""
