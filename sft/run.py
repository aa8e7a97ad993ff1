"""What commands and notebooks share. JAX is imported only once the settings have passed their checks."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from sft.config import Config, load_config
from sft.config.load import flatten
from sft.config.schema import ShardingKeys
from sft.errors import UserError
from sft.folder import RunFolder

FROM_PYTHON = "<given from Python>"
SAMPLING_KEYS = {"max_new_tokens": int, "temperature": float, "top_p": float, "seed": int}
EVAL_SOURCE_KEYS = ("eval_file", "hf_eval_split", "eval_holdout_fraction")


class Run:
    """A run folder. `finetune` and `open_run` return one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder.open(os.fspath(path))
        self._folder.settings()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return self._folder.metrics()

    @property
    def summary(self) -> dict[str, Any]:
        """How the latest attempt ended, where its time went, and its peak memory. Empty while it runs."""
        return self._folder.read_json("summary.json")

    def evaluate(self, *, step: int | None = None, **keys: Any) -> dict[str, float]:
        """The `eval/*` values of a checkpoint, the newest by default. `keys` override the run's, as in `eval_file=`."""
        return evaluate(self._folder, step, keys)

    @overload
    def generate(self, prompt: str | list[dict[str, Any]], **keys: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str] | list[list[dict[str, Any]]], **keys: Any) -> list[str]: ...
    def generate(self, prompt: Any, **keys: Any) -> str | list[str]:
        """The reply to a text or a list of messages, or the replies to a list of those.

        Takes `max_new_tokens` (256), `temperature` (0, greedy), `top_p` (1), `seed` (0), and a checkpoint's `step`.
        """
        is_single = isinstance(prompt, str) or any(isinstance(item, dict) for item in prompt)
        sampling = {key: keys.pop(key) for key in SAMPLING_KEYS if key in keys}
        found = dict(
            replies([prompt] if is_single else list(prompt), sampling, self._folder, keys.pop("step", None), keys)
        )
        return found[0] if is_single else [found[number] for number in sorted(found)]

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        merge: bool = True,
        step: int | None = None,
        weight_dtype: str | None = None,
        overwrite: bool = False,
        **keys: Any,
    ) -> float | None:
        """Writes a checkpoint as a Hugging Face model, or with `merge=False` as a PEFT adapter.

        Returns how far the logits of the export, read back, are from the run's; None if it is too large to read back.
        """
        if weight_dtype not in (None, "float32", "bfloat16", "float16"):
            raise UserError(f"weight_dtype={weight_dtype}: expected float32, bfloat16 or float16.")
        # The comparison is made in float32, where a wrong merge cannot hide in rounding.
        config = _settings(self._folder, keys | {"dtype": "float32"})
        from sft import jobs

        output = Path(path).expanduser()
        return jobs.export(config, self._folder, step, output, merge=merge, dtype=weight_dtype, overwrite=overwrite)


def open_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder."""
    return Run(path)


def finetune(**keys: Any) -> Run:
    """Fine-tunes a model, or resumes doing so. Takes the keys of `python -m sft.train`, with `lora` as a dict.

    `train_file` and `eval_file` may also be a list of dicts, a pandas DataFrame or a `datasets.Dataset`.
    """
    return train(keys, time.perf_counter())


def train(keys: Mapping[str, Any], started: float) -> Run:
    """Start-up counts from `started`, a `time.perf_counter()`."""
    keys, objects = _take_objects(keys)
    config = load_config(keys)
    from sft import jobs

    return Run(jobs.train(config, objects, started))


def evaluate(folder: RunFolder | None, step: int | None, keys: Mapping[str, Any]) -> dict[str, float]:
    keys, objects = _take_objects(keys)
    config = _settings(folder, keys)
    if not (config.has_eval_data or config.dataset_type == "synthetic" or (folder and config.is_demo)):
        raise UserError("There is nothing to evaluate on. Set eval_file.")
    needed = config.train_file if config.eval_holdout_fraction else config.eval_file
    if needed == FROM_PYTHON and not objects:
        raise UserError("This run's eval data was given from Python and is not stored. Set eval_file.")
    from sft import jobs

    return jobs.evaluate(config, objects, folder, step)


def replies(
    prompts: Sequence[Any],
    sampling: Mapping[str, Any],
    folder: RunFolder | None,
    step: int | None,
    keys: Mapping[str, Any],
) -> Iterator[tuple[int, str]]:
    config = _settings(folder, keys)
    from sft import jobs

    return jobs.generate(config, folder, step, prompts, sampling)


def _settings(folder: RunFolder | None, keys: Mapping[str, Any]) -> Config:
    """`keys`, on top of what a run stored if there is one."""
    if folder is None:
        # With no training data the demo's recipe would apply, and its short rows would cut the user's examples.
        return load_config({"max_target_length": Config.model_fields["max_target_length"].default, **keys})
    keys = flatten(keys)
    if fixed := [key for key in keys if key in ("model", "weights", "weight_dtype") or key.startswith("lora.")]:
        raise UserError(f"{fixed[0]} is fixed by the run. Leave it out.")
    # The run may have been trained on other devices.
    stored = {key: value for key, value in folder.settings().items() if key not in ShardingKeys.model_fields}
    if any(key in keys for key in EVAL_SOURCE_KEYS):
        stored = {key: value for key, value in stored.items() if key not in (*EVAL_SOURCE_KEYS, "eval_steps")}
    stored |= {
        "per_device_batch_size": max(1, int(stored["per_device_batch_size"])),
        "enable_rampup_batch_size": False,
    }
    if (stored["eval_per_device_batch_size"] or 1) % 1:
        stored["eval_per_device_batch_size"] = 1
    if folder.tokenizer.exists():
        stored |= {"tokenizer_path": str(folder.tokenizer), "chat_template_path": None}
    return load_config(stored | keys)


def _take_objects(keys: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separates data given as Python objects from the settings, which must be plain values."""
    objects = {
        key: keys[key] for key in ("train_file", "eval_file") if not isinstance(keys.get(key), str | os.PathLike | None)
    }
    return dict(keys) | dict.fromkeys(objects, FROM_PYTHON), objects
