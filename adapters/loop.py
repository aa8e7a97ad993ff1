"""Tunix's loop, running our steps and reporting to our hooks."""

import math
from collections.abc import Callable
from typing import Any

import jax
import optax
from tunix.sft import metrics_logger, peft_trainer

from sft.adapters.hooks import Hooks
from sft.adapters.model import TunixMaxTextAdapter
from sft.adapters.trainer import PeftTrainer


class _NoMetrics(metrics_logger.MetricsLogger):
    """Tunix reads its eval loss back for a log line; ours is not known until a step later."""

    def get_metric(self, *args: Any, **kwargs: Any) -> Any:
        return math.nan


class SftTrainer(PeftTrainer):
    """Set `train_step`, `eval_step` and the hooks, then call `run`. One Tunix step is one whole update."""

    train_step: Any = None
    eval_step: Any = None
    wants_eval: Callable[[int], bool] = staticmethod(lambda step: True)

    def __init__(self, model: TunixMaxTextAdapter, optimizer: optax.GradientTransformation) -> None:
        # No `max_steps`: the data ends the loop. Tunix offers an eval after every step, and `wants_eval` decides.
        config = peft_trainer.TrainingConfig(eval_every_n_steps=1)
        super().__init__(model, optimizer, config, _NoMetrics(), skip_sharding_optimizer=True)
        # Keeps Tunix from calling `close`, which clears every `jax.monitoring` listener in the process.
        self.is_managed_externally = True

    def with_hooks(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self.with_training_hooks(hooks)
        self.with_data_hooks(hooks)

    def run(self, first_step: int) -> None:
        self._train_steps = self._iter_steps = first_step
        try:
            # Batches come from the hooks, so the data sets only say whether there is any. The steps are compiled.
            self.train([], [None] if self.eval_step else None, skip_jit=True)
        finally:
            self._hooks.on_train_end(self)

    def evaluate(self) -> None:
        self._run_eval([], self.eval_step)

    def create_train_step_fn(self) -> Any:
        return self.train_step

    def create_eval_step_fn(self) -> Any:
        return self.eval_step

    def _run_eval(self, eval_ds: Any, eval_step_fn: Any) -> None:
        if self.wants_eval(self.train_steps):
            with self._hooks.eval_pass(), jax.profiler.TraceAnnotation("eval", train_step=self.train_steps):
                super()._run_eval(eval_ds, eval_step_fn)

    def _post_process_train_step(self, aux: Any) -> None:
        self._hooks.on_train_step_dispatched(self, aux)

    def _post_process_eval_step(self, aux: Any) -> None:
        self._hooks.on_eval_step_dispatched(self, aux)

    def _write_metrics(self, metrics_buffer: Any) -> None:
        """Tunix's own logging would wait here for the device at the end of each eval."""
