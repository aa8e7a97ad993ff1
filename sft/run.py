"""The wiring that commands and notebooks share. Heavy imports wait until the cheap checks have passed."""

import contextlib
import importlib.util
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sft import process
from sft.config import Config, load_config
from sft.config.load import flatten
from sft.config.schema import ShardingKeys
from sft.errors import UserError
from sft.folder import RunFolder

if TYPE_CHECKING:
    from sft.assembly import Assembly
    from sft.data.prepare import Data
    from sft.models.decoder import Decoder

log = logging.getLogger(__name__)

FROM_PYTHON = "<given from Python>"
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

    def evaluate(self, step: int | None = None, **keys: Any) -> dict[str, float]:
        """The `eval/*` values of a checkpoint, the newest by default. `keys` override the run's, as in `eval_file=`."""
        keys, objects = _take_objects(keys)
        return _evaluate(self._config(keys), objects, self._folder, step)

    def _config(self, keys: Mapping[str, Any]) -> Config:
        keys = flatten(keys)
        if fixed := [key for key in keys if key in ("model", "weights", "weight_dtype") or key.startswith("lora.")]:
            raise UserError(f"{fixed[0]} is fixed by the run. Leave it out.")
        # The run may have been trained on other devices.
        stored = {key: value for key, value in self._folder.settings().items() if key not in ShardingKeys.model_fields}
        if any(key in keys for key in EVAL_SOURCE_KEYS):
            stored = {key: value for key, value in stored.items() if key not in (*EVAL_SOURCE_KEYS, "eval_steps")}
        stored |= {
            "per_device_batch_size": max(1, int(stored["per_device_batch_size"])),
            "enable_rampup_batch_size": False,
        }
        if (stored["eval_per_device_batch_size"] or 1) % 1:
            stored["eval_per_device_batch_size"] = 1
        if self._folder.tokenizer.exists():
            stored |= {"tokenizer_path": str(self._folder.tokenizer), "chat_template_path": None}
        return load_config(stored | keys)


def open_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder."""
    return Run(path)


def finetune(**keys: Any) -> Run:
    """Fine-tunes a model, or resumes doing so. Takes the keys of `python -m sft.train`, with `lora` as a dict.

    `train_file` and `eval_file` may also be a list of dicts, a pandas DataFrame or a `datasets.Dataset`.
    """
    keys, objects = _take_objects(keys)
    return train(load_config(keys), objects, time.perf_counter())


def evaluate_model(**keys: Any) -> dict[str, float]:
    """The `eval/*` values of `model` on `eval_file`. Takes the keys of `python -m sft.evaluate`."""
    keys, objects = _take_objects(keys)
    return _evaluate(load_config(keys), objects, None, None)


def train(config: Config, objects: Mapping[str, Any], started: float, owns_process: bool = False) -> Run:
    """Start-up counts from the `perf_counter` time `started`. Only a run that `owns_process` tunes the allocator."""
    if config.enable_wandb and importlib.util.find_spec("wandb") is None:
        raise UserError('enable_wandb=true needs the wandb extra: pip install ".[wandb]"')
    from sft import resuming
    from sft.assembly import Assembly
    from sft.data.batches import train_batches
    from sft.metrics.clock import StepClock
    from sft.sharding.hosts import is_leader, wait_for_all

    assembly = Assembly.offline(config, training=True)
    data = _read_data(assembly, objects)
    assert data.train
    if data.eval and not config.evaluates:
        log.warning("eval_interval=-1, so the eval data is not used.")
    assembly = assembly.with_files()
    batches = train_batches(data.train, config, len(assembly.devices))
    folder = RunFolder.of(config)
    with folder.locked() if is_leader() else contextlib.nullcontext(), _compilation_cache(config):
        settings, identity = resuming.resolved(assembly), resuming.identity(assembly, data)
        if resuming.is_finished(folder, settings, identity, len(batches)):
            log.info("This run is already finished, so nothing was changed. Change run_name to train again.")
            return Run(folder.path)
        model = assembly.load()
        if owns_process and assembly.train_layout.platform == "cpu" and assembly.memory_share < 1 / 3:
            process.keep_freed_memory()
        wait_for_all("folder checked")
        if is_leader():
            _start_folder(folder, settings, identity, data)

        from sft.training import Training

        with contextlib.closing(StepClock(origin=started)) as clock:
            Training(assembly, data, batches, folder, clock).run(model)
    wait_for_all("finished")
    return Run(folder.path)


def _start_folder(folder: RunFolder, settings: Config, identity: dict[str, Any], data: "Data") -> None:
    folder.write_settings(settings)
    folder.write_json("inputs.json", identity)
    folder.write("data.txt", data.report() + "\n")
    (folder.path / "summary.json").unlink(missing_ok=True)
    if data.chat:
        data.chat.tokenizer.save_pretrained(folder.tokenizer)


def _evaluate(
    config: Config, objects: Mapping[str, Any], folder: RunFolder | None, step: int | None
) -> dict[str, float]:
    if not (config.has_eval_data or config.dataset_type == "synthetic" or (folder and config.is_demo)):
        raise UserError("There is nothing to evaluate on. Set eval_file.")
    if config.eval_file == FROM_PYTHON and "eval_file" not in objects:
        raise UserError("This run's eval data was given from Python and is not stored. Set eval_file.")
    from sft.assembly import Assembly

    assembly = Assembly.offline(config, training=False)
    data = _read_data(assembly, objects)
    assert data.eval
    assembly = assembly.with_files()
    with _compilation_cache(config):
        model = _load(assembly, folder, step)

        from sft.training import evaluate_once

        return evaluate_once(assembly, model, data.eval)


def _load(assembly: "Assembly", folder: RunFolder | None, step: int | None) -> "Decoder":
    """The base model, with a run's checkpoint on top if there is a `folder`."""
    if folder is None:
        return assembly.load()
    from flax import nnx

    from sft import checkpoints, resuming

    steps = checkpoints.saved_steps(folder.checkpoints)
    if not steps:
        raise UserError(f"run={folder.path} has no checkpoint. Train it with enable_checkpointing=true.")
    if step is not None and step not in steps:
        raise UserError(f"step={step} has no checkpoint in {folder.path}. These do: {', '.join(map(str, steps))}.")
    if different := resuming.differences(folder.read_json("inputs.json"), resuming.base_identity(assembly)):
        raise UserError(f"model={assembly.config.model} has changed since {folder.path} was trained on it:{different}")
    model = assembly.load()
    trained = nnx.state(model, nnx.LoRAParam if assembly.config.lora.enable_lora else nnx.Param)
    checkpoints.restore(folder.checkpoints, step or steps[-1], {"model": trained})
    return model


def _read_data(assembly: "Assembly", objects: Mapping[str, Any]) -> "Data":
    from sft.data.prepare import prepare_data, synthetic_data

    config, vocab_size = assembly.config, assembly.spec.vocab_size
    if config.dataset_type == "synthetic":
        evaluates = config.evaluates or not assembly.training
        return synthetic_data(config, vocab_size, assembly.eval_rows if evaluates else 0)
    data = prepare_data(config, objects, train=assembly.training)
    data.log()
    # The device would silently read another token's embedding.
    for split in data.splits:
        if (largest := split.examples.largest_id()) >= vocab_size:
            raise UserError(
                f"The {split.name} data has token id {largest}, but model={config.model} has only {vocab_size} "
                "embeddings. Set tokenizer_path to the model's own tokenizer."
            )
    return data


def _take_objects(keys: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separates data given as Python objects from the settings, which must be plain values."""
    objects = {
        key: keys[key] for key in ("train_file", "eval_file") if not isinstance(keys.get(key), str | os.PathLike | None)
    }
    return dict(keys) | dict.fromkeys(objects, FROM_PYTHON), objects


@contextlib.contextmanager
def _compilation_cache(config: Config) -> Iterator[None]:
    """Turns JAX's persistent cache on for a while, unless the user has set one up."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if not config.jax_cache_dir or getattr(jax.config, "jax_compilation_cache_dir"):  # noqa: B009 (untyped)
        yield
        return

    def switch(directory: str | None) -> None:
        jax.config.update("jax_compilation_cache_dir", directory)
        compilation_cache.reset_cache()

    switch(str(Path(config.jax_cache_dir).expanduser()))
    try:
        yield
    finally:
        switch(None)
