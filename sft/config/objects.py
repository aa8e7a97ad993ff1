"""Arguments of the Python API that are not keys: data in memory, metrics, an optimizer and an objective."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sft.errors import UserError

FROM_PYTHON = "<given from Python>"
SCHEDULE_KEYS = ("learning_rate", "lr_schedule_type", "warmup_steps_fraction", "wsd_decay_steps_fraction")

Metric = Callable[..., Any]
"""Takes an answer, its reference and perhaps the row, and gives a number, a dict of numbers, or None."""
RewardFunction = Callable[..., Any]


@dataclass(frozen=True)
class Objects:
    """What a Python caller gave that a run cannot store. In the keys, `FROM_PYTHON` stands for data and metrics."""

    data: Mapping[str, Any] = field(default_factory=dict)
    """Rows in memory, under `train_file` or `eval_file`. The latter may be a dict of named sets, some of them paths."""
    eval_metrics: Mapping[str, Metric] = field(default_factory=dict)
    report_metrics: Mapping[str, Metric] = field(default_factory=dict)
    """`finetune`'s `metric`, which scores only the report's answers."""
    optimizer: Any = None
    objective: Any = None
    rewards: Mapping[str, RewardFunction] = field(default_factory=dict)


def take_objects(keys: Mapping[str, Any], optimizer: Any = None, metric: Any = None) -> tuple[dict[str, Any], Objects]:
    """Separates Python objects from the settings, which must be plain values."""
    data = {key: keys[key] for key in ("train_file", "eval_file") if not _is_paths(key, keys.get(key))}
    keys = dict(keys) | dict.fromkeys(data, FROM_PYTHON)
    functions: dict[str, Any] = {}
    keys = _take_functions(keys, functions)
    if isinstance(sets := keys.get("eval_sets"), Mapping):
        keys["eval_sets"] = {
            name: _take_functions(own, functions) if isinstance(own, Mapping) else own for name, own in sets.items()
        }
    if optimizer is not None:
        _check_optimizer(optimizer, keys)
        keys.setdefault("gradient_clipping_threshold", 0)
    entries, rewards = name_rewards(keys.get("reward"))
    keys |= {"reward": entries} if rewards else {}
    objects = Objects(data, functions, _report_metrics(metric), optimizer, keys.pop("objective", None), rewards)
    return keys, objects


def name_rewards(reward: Any) -> tuple[Any, dict[str, RewardFunction]]:
    """The key `reward` with a name in place of each function, and those functions by name."""
    if not (callable(reward) or isinstance(reward, list | tuple)):
        return reward, {}
    entries, functions = [], {}
    for entry in [reward] if callable(reward) else reward:
        if callable(entry):
            function = getattr(entry, "func", entry)  # That of a `functools.partial`.
            name = getattr(function, "__name__", type(function).__name__).strip("<>")
            name = f"{name}_{len(entries) + 1}" if name in functions else name
            functions[name], entry = entry, f"{FROM_PYTHON}:{name}"
        entries.append(entry)
    return entries, functions


def _take_functions(keys: Mapping[str, Any], functions: dict[str, Any]) -> dict[str, Any]:
    """Moves the functions in `eval_metrics` to `functions`, and leaves their names."""
    if isinstance(metrics := keys.get("eval_metrics") or (), str):
        return dict(keys)
    listed = [metrics] if callable(metrics) else metrics
    named = listed.items() if isinstance(listed, Mapping) else [(_name(x) if callable(x) else x, x) for x in listed]
    entries = []
    for name, metric in named:
        if callable(metric) and functions.setdefault(name, metric) != metric:
            raise UserError(f'Two functions in eval_metrics are called {name}. Name them, as in {{"mine": function}}.')
        entries.append(f"{FROM_PYTHON}:{name}" if callable(metric) else name)
    return {**keys, "eval_metrics": entries} if entries else dict(keys)


def _is_paths(key: str, value: Any) -> bool:
    if isinstance(value, Mapping) and key == "eval_file":
        return bool(value) and all(isinstance(path, str | os.PathLike) for path in value.values())
    if isinstance(value, Mapping):
        return bool(value) and all(
            isinstance(share, int | float) or str(share)[:1].isdigit() for share in value.values()
        )
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str | os.PathLike) for item in value)
    return isinstance(value, str | os.PathLike | None)


def _name(function: Any) -> str:
    return name if (name := getattr(function, "__name__", "")).isidentifier() else "metric"


def _check_optimizer(optimizer: Any, keys: Mapping[str, Any]) -> None:
    if not (callable(optimizer) or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise UserError(f"optimizer={optimizer!r}: give an optax transformation, such as optax.sgd(0.1).")
    unused = ("adam_", "opt_type", "mu_dtype", *(() if callable(optimizer) else SCHEDULE_KEYS))
    if ignored := [key for key in keys if key.startswith(unused)]:
        raise UserError(f"{ignored[0]} has no effect on an optimizer of your own. Set it there, and leave the key out.")


def _report_metrics(metric: Any) -> dict[str, Metric]:
    if metric is None:
        return {}
    metrics = dict(metric) if isinstance(metric, Mapping) else {_name(metric): metric}
    if not all(map(callable, metrics.values())):
        raise UserError("metric must be a function of an answer and its reference, or a dict of such functions.")
    if taken := metrics.keys() & {
        "text",
        "content",
        "calls",
        "verdict",
        "tool_calls",
        "exact_match",
        "stopped_by_itself",
    }:
        raise UserError(f'The metric name {taken.pop()} is taken. Give it another, as in metric={{"mine": function}}.')
    return metrics
