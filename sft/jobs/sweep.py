"""A sweep: its trials in turn, each an ordinary run, with the tokens, the frozen weights and the steps made once."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from sft.config.objects import Objects
from sft.errors import Diverged, Interrupted, UserError
from sft.jobs import train
from sft.process import received_signals
from sft.setup.reuse import LOOP_KEYS, SEED_KEYS, Reuse
from sft.setup.trials import Trial
from sft.sharding.hosts import fail_together, gather

log = logging.getLogger(__name__)


def sweep(trials: Sequence[Trial], objects: Objects, started: float) -> list[Path]:
    """Trains or resumes each trial, and returns their locations. Any failure but a divergence ends the sweep."""
    reuse, locations = Reuse(), []
    with fail_together():
        _check_sizes(trials, objects, reuse)
    with received_signals() as received:
        for number, trial in enumerate(trials, 1):
            # A run that gets a signal in its last step, or in its report, ends as finished.
            if signal_number := max(gather(received())):
                message = f"Stopped before trial {number} of {len(trials)}. The same command goes on from there."
                raise Interrupted(message, signal_number)
            log.info("Trial %d of %d: %s", number, len(trials), trial)
            try:
                locations.append(train.train(trial.settings, objects, started, reuse))
            except Diverged as error:
                log.warning("The trial with %s diverged. %s", trial, str(error))
                locations.append(error.location)
            started = time.perf_counter()
    return locations


def _check_sizes(trials: Sequence[Trial], objects: Objects, reuse: Reuse) -> None:
    """A trial that will not fit is refused now, and not after hours of the others."""
    by_size: dict[tuple[str, ...], Trial] = {}
    for trial in trials:
        sizes = tuple(value for key, value in trial.values.items() if key not in LOOP_KEYS | SEED_KEYS)
        by_size.setdefault(sizes, trial)
    if len(by_size) == 1:
        return  # The first trial checks that for all.
    for trial in by_size.values():
        try:
            train.check(trial.settings, objects, reuse)
        except UserError as error:
            raise UserError(f"In the trial with {trial}: {error}") from error
