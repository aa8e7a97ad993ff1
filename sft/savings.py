"""Finding the fewest changes of keys that make a run fit in memory."""

from collections.abc import Callable, Iterator
from typing import Any

from sft.config import Config
from sft.memory import GIB
from sft.sharding import Layout

Changes = dict[str, Any]


def savings(config: Config, train: Layout | None, eval: Layout) -> Iterator[Changes]:
    """Changes that save memory, beginning with those that change the result least."""
    devices = eval.mesh.size
    yield {"remat_policy": "full"}
    yield {"eval_per_device_batch_size": eval.ways("activation_batch") / devices}
    if train:
        fewest = train.ways("activation_batch")
        rows = round(config.per_device_batch_size * devices) * config.gradient_accumulation_steps
        yield {"per_device_batch_size": fewest / devices, "gradient_accumulation_steps": rows // fewest}
        yield {"lora.enable_lora": True}
    yield {"weight_dtype": "bfloat16"}
    if train:
        yield {"lora.enable_lora": True, "lora.lora_weight_qtype": "nf4"}
    length = config.max_target_length
    while (length := length // 2) >= 256 and length % (train or eval).ways("activation_length") == 0:
        yield {"max_target_length": length}


def way_to_fit(config: Config, options: Iterator[Changes], needs: Callable[[Config], float], available: float) -> str:
    """Takes `options` in turn until the run fits, then gives back those that turn out not to be needed."""

    def needs_with(steps: list[Changes]) -> float:
        changes = _merged(steps)
        lora = {key.removeprefix("lora."): changes.pop(key) for key in list(changes) if key.startswith("lora.")}
        return needs(config.model_copy(update=changes | {"lora": config.lora.model_copy(update=lora)}))

    steps: list[Changes] = []
    for option in options:
        steps.append(option)
        if needs_with(steps) <= available:
            for step in steps[:-1]:
                rest = [other for other in steps if other is not step]
                steps = rest if needs_with(rest) <= available else steps
            return f"It fits with {_as_keys(steps)}"
    return (
        f"Even with {_as_keys(steps)} it needs {needs_with(steps) / GIB:.1f} GiB. "
        "Use a smaller model, such as model=smollm2-135m, or more devices."
    )


def _merged(steps: list[Changes]) -> Changes:
    return {key: value for changes in steps for key, value in changes.items()}


def _as_keys(steps: list[Changes]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in _merged(steps).items())
