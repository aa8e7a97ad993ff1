"""From a sweep's keys to the settings of each of its trials. Loads no JAX."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sft.config.axes import find_axes
from sft.config.load import flatten, read_keys
from sft.config.schema import PROCESS_KEYS
from sft.errors import UserError
from sft.setup.reuse import LOOP_KEYS
from sft.setup.settings import Settings, for_training


@dataclass(frozen=True)
class Trial:
    settings: Settings
    """Those of `sft train` with this trial's values."""
    values: dict[str, str]
    """By axis, as on a command line."""

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())


def make_trials(keys: Mapping[str, Any]) -> list[Trial]:
    """One for each combination of the axes' values. Those that can share a compiled step follow one another."""
    keys, axes = flatten(keys), find_axes(keys)
    if not axes:
        read_keys(keys)  # The list may be there, under a mistyped key.
        raise UserError(
            'A sweep needs a list for a number or a choice, such as learning_rate="[1e-4, 3e-4]". For one run, use '
            "sft train."
        )
    for key in axes.keys() & PROCESS_KEYS:
        raise UserError(f"{key} does not tell one run from another, so it cannot be an axis. Give it one value.")
    names = sorted(axes, key=lambda key: key in LOOP_KEYS)
    trials: dict[str, Trial] = {}
    for combination in itertools.product(*(axes[key] for key in names)):
        own = keys | dict(zip(names, combination, strict=True))
        settings = for_training(own)
        # A value that stands for another key, as gradient_accumulation_steps=auto does, is shown as it was given.
        values = {key: "auto" if own[key] == "auto" else _as_typed(settings.given.get(key)) for key in names}
        if "run_name" in settings.given:
            parts = [f"{key.rpartition('.')[2]}-{value}" for key, value in values.items()]
            settings = for_training(own | {"run_name": "-".join([settings.given["run_name"], *parts])})
        # A value that is listed twice, perhaps in two spellings, is one run.
        trials.setdefault(str(settings.config.run_name), Trial(settings, values))
    return list(trials.values())


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
