"""What happens between train steps: eval, stopping, checkpoints and the profiler, in that order."""

import abc
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from sft.config.schema import EvalKeys, OutputKeys
from sft.errors import Diverged
from sft.metrics.best import Ranking
from sft.metrics.clock import StepClock
from sft.metrics.logger import BufferedLogger
from sft.process import StopSignal
from sft.sharding.hosts import MaxOverHosts, is_leader
from sft.storage import checkpoints
from sft.storage.run_folder import RunFolder
from sft.training.steps import TrainStep

log = logging.getLogger(__name__)


class Callback(abc.ABC):
    @abc.abstractmethod
    def between_steps(self, trainer: Any) -> bool:
        """Called before the first step and after each. False ends training, and skips the later callbacks.

        `trainer` is the `SftTrainer`. Its `train_steps` counts dispatched updates, and waiting for the last one's
        result stalls the device. All hosts must return the same.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        """Called once, however training ends, after all metrics are written."""


@dataclass
class Evaluation(Callback):
    """Evaluates at step 0, at each multiple of `interval`, and at the last step. With no `interval`, never."""

    logger: BufferedLogger
    interval: int | None
    last_step: int
    score: Callable[[int], None] = lambda step: None
    """Hands a step's `eval_metrics` to the logger, after its loss."""
    ranking: Ranking = field(default_factory=Ranking)
    _has_started: bool = False

    def is_due(self, step: int) -> bool:
        return self.interval is not None and (step % self.interval == 0 or step == self.last_step)

    def evals_since_best(self) -> int:
        best = self.logger.best_step(self.ranking)
        return 0 if best is None else sum(step > best for step in self.logger.evals)

    def is_pending(self, step: int) -> bool:
        """Whether `step` should have an eval result, and has none yet."""
        return self.is_due(step) and step not in self.logger.evals

    def between_steps(self, trainer: Any) -> bool:
        # A resumed run has no eval to compare with if its eval data has changed.
        lacks_baseline = self.interval is not None and not (self.logger.evals or self._has_started)
        if (self.is_pending(trainer.train_steps) or lacks_baseline) and not self.logger.not_finite:
            self._has_started = True
            trainer.evaluate()
            self.score(trainer.train_steps)
        return True


class Stopping(Callback):
    """Ends training at the last step or the target loss, when patience runs out, on a signal, or on a NaN."""

    def __init__(
        self, evaluation: Evaluation, keys: EvalKeys, signal: StopSignal, max_over_hosts: MaxOverHosts
    ) -> None:
        self._evaluation, self._logger = evaluation, evaluation.logger
        self._target, self._signal, self._max_over_hosts = keys.target_eval_loss, signal, max_over_hosts
        self._patience = keys.early_stopping_patience
        self.signal_number = 0
        """The signal that stopped training, on whichever host it came."""

    def between_steps(self, trainer: Any) -> bool:
        step = trainer.train_steps
        if (self._target or self._patience) and self._evaluation.is_pending(step):
            self._logger.flush()  # The next step depends on this eval's result.
        self.signal_number = self._max_over_hosts(self._signal.number)
        is_done = step >= self._evaluation.last_step or self._is_on_target(step) or self._is_out_of_patience()
        return not (is_done or self.signal_number or self._logger.not_finite)

    def should_stop_eval(self) -> bool:
        """With several hosts a signal cannot stop an eval, since the others would wait for this one."""
        return jax.process_count() == 1 and bool(self._signal.number)

    def status(self, step: int) -> str:
        """How a run with finite losses ended at `step`, for `summary.json`."""
        if step >= self._evaluation.last_step and not self._evaluation.is_pending(step):
            return "finished"
        if self._is_on_target(step):
            return "target_reached"
        return "stopped_early" if self._is_out_of_patience() else "interrupted"

    def _is_out_of_patience(self) -> bool:
        return self._patience is not None and self._evaluation.evals_since_best() >= self._patience

    def _is_on_target(self, step: int) -> bool:
        line = self._logger.evals.get(step)
        return bool(line and self._target and line["eval/avg_loss"] <= self._target)


class Checkpointing(Callback):
    """Saves `state` every `checkpoint_period` steps or `checkpoint_seconds`, at a best eval, and on closing."""

    def __init__(
        self,
        keys: OutputKeys,
        folder: RunFolder,
        state: Any,
        source_state: Callable[[int], Any],
        step: TrainStep,
        evaluation: Evaluation,
        clock: StepClock,
        max_over_hosts: MaxOverHosts,
    ) -> None:
        self._period, self._folder, self._state, self._train_step = keys.checkpoint_period, folder, state, step
        self._logger, self._clock, self._saved = evaluation.logger, clock, self._applied_updates()
        self._seconds, self._max_over_hosts, self._saved_at = (
            keys.checkpoint_seconds or math.inf,
            max_over_hosts,
            time.monotonic(),
        )
        self._evaluation, self._source_state = evaluation, source_state
        self._best_among = functools.partial(evaluation.logger.best_step, evaluation.ranking)
        self._checkpoints = checkpoints.Checkpoints(
            folder.checkpoints, keys.max_num_checkpoints_to_keep, self._best_among
        )

    def between_steps(self, trainer: Any) -> bool:
        step = trainer.train_steps
        # Hosts must agree on a timed save, so take the maximum over hosts. The result arrives a step late, and carries
        # the last saved step so that a stale request is ignored.
        request = self._saved + 1 if time.monotonic() - self._saved_at > self._seconds else 0
        is_due = self._max_over_hosts(request) > self._saved or step % self._period == 0
        if (is_due or self._evaluation.is_due(step)) and step > self._saved:
            self._logger.flush()
            if self._logger.not_finite:
                return False
            # Step 0 has no checkpoint, so it does not compete.
            if is_due or self._best_among(range(1, step + 1)) == step:
                self._save(step)
        return True

    def close(self) -> None:
        try:
            if (step := self._applied_updates()) > self._saved:
                self._save(step)
        finally:
            with self._clock.part("checkpoints"):
                self._checkpoints.close()

    def _applied_updates(self) -> int:
        """The optimizer's step count. It leaves out an update that was not finite, and all after it."""
        return int(self._state["optimizer"]["step"][...])

    def _save(self, step: int) -> None:
        self._saved = step  # Set first, so that `close` does not repeat a save that failed.
        self._logger.sync()  # A checkpoint must not be ahead of its metrics.
        self._train_step.release()  # Makes room for the copy that is written in the background.
        with self._clock.part("checkpoints"):
            if is_leader():
                self._folder.upload()  # So that a resume finds the metrics of the checkpoint's steps.
            eval_loss = self._logger.evals.get(step, {}).get("eval/avg_loss")
            is_saved = self._checkpoints.save(step, self._state, eval_loss, self._source_state(step))
            if jax.default_backend() == "cpu":
                # The next step would share its cores with the write, and hold its buffers beside the copy.
                self._checkpoints.wait()
        self._saved_at = time.monotonic()
        # A loss that was not finite gets a message of its own, which names the rows.
        if not is_saved and not self._logger.not_finite:
            kept = checkpoints.what_is_kept(self._folder)
            message = f"After step {step} some weights are not finite, so they were not saved. {kept}"
            raise Diverged(message, self._folder.location)


class Profiler(Callback):
    """Writes a trace of the updates in `steps`. It waits for `state`, so that the trace holds all of the last."""

    def __init__(self, steps: range, folder: Path, state: Any) -> None:
        self._steps, self._folder, self._state, self._trace = steps, folder, state, contextlib.ExitStack()

    def between_steps(self, trainer: Any) -> bool:
        if trainer.train_steps == self._steps.start:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing every Python call would slow the steps.
            self._trace.callback(log.info, "The trace is in %s", self._folder)
            self._trace.enter_context(jax.profiler.trace(self._folder, profiler_options=options))
        elif trainer.train_steps == self._steps.stop:
            jax.block_until_ready(self._state)
            self.close()
        return True

    def close(self) -> None:
        self._trace.close()
