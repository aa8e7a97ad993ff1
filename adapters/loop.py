"""Tunix's loop, running our steps and reporting to our hooks."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import optax
from flax import nnx
from tunix.sft import metrics_logger, peft_trainer

from sft.adapters.hooks import Hooks
from sft.adapters.model import TunixMaxTextAdapter
from sft.adapters.trainer import PeftTrainer
from sft.training.callbacks import Callback
from sft.training.steps import Steps


class _NoMetrics(metrics_logger.MetricsLogger):
    """Tunix reads its eval loss back for a log line; ours is not known until a step later."""

    def get_metric(self, *args: Any, **kwargs: Any) -> Any:
        return math.nan


class SftTrainer(PeftTrainer):
    """Runs compiled steps in Tunix's loop. One Tunix step is one whole update.

    Each turn of the loop calls every callback's `between_steps`, loads a batch and dispatches the train step.
    """

    def __init__(
        self,
        model: TunixMaxTextAdapter,
        optimizer: nnx.Optimizer | None,
        steps: Steps,
        hooks: Hooks,
        callbacks: Sequence[Callback] = (),
        first_step: int = 0,
        *,
        skip_sharding_optimizer: bool,
    ) -> None:
        """`optimizer` is None for eval alone."""
        # Tunix builds an optimizer of its own, so it is given one with no state. With no `max_steps`, callbacks end it.
        config = peft_trainer.TrainingConfig(eval_every_n_steps=1)
        super().__init__(model, optax.identity(), config, _NoMetrics(), skip_sharding_optimizer=skip_sharding_optimizer)
        self.optimizer = optimizer or self.optimizer
        self._steps, self._hooks, self._callbacks = steps, hooks, callbacks
        self._train_steps = self._iter_steps = first_step
        self.with_training_hooks(hooks)
        self.with_data_hooks(hooks)
        # Keeps Tunix from calling `close`, which clears every `jax.monitoring` listener in the process.
        self.is_managed_externally = True

    def run(self) -> None:
        """Trains until a callback says to stop. However that ends, metrics are written and the callbacks closed."""
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                stack.callback(callback.close)
            stack.callback(self._hooks.on_train_end, self)
            self.train([])  # Batches come from the hooks, and eval from a callback.

    def between_steps(self) -> bool:
        return all(callback.between_steps(self) for callback in self._callbacks)

    def evaluate(self) -> None:
        """Dispatches one pass over the eval batches, if the job has such a pass."""
        if self._steps.eval is None:
            return
        with self._hooks.eval_pass(), jax.profiler.TraceAnnotation("eval", train_step=self.train_steps):
            self._run_eval([], self._steps.eval)
        self._steps.eval.end_pass()

    def train(self, train_ds: Any, eval_ds: Any = None, skip_jit: bool = True, **options: Any) -> None:
        # Tunix re-shards the optimizer when it jits its own steps. Ours are compiled already, so that happens here.
        self._shard_optimizer(jax.sharding.get_mesh())
        super().train(train_ds, eval_ds, skip_jit, **options)

    def create_train_step_fn(self) -> Any:
        return self._steps.train

    def _post_process_train_step(self, aux: Any) -> None:
        self._hooks.on_train_step_dispatched(self, aux)

    def _post_process_eval_step(self, aux: Any) -> None:
        self._hooks.on_eval_step_dispatched(self, aux)

    def _write_metrics(self, metrics_buffer: Any) -> None:
        """Tunix's own logging would wait here for the device at the end of each eval."""
