"""Where every job starts: its keys are checked first, and only then is the job imported, with JAX."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sft.config.axes import find_axes
from sft.config.load import flatten
from sft.config.objects import FROM_PYTHON, Objects, take_objects
from sft.config.presets import find_preset
from sft.config.schema import Config, Step
from sft.config.streaming import check_can_stream
from sft.config.unused import warn_of_unused_keys
from sft.data.files.writers import find_writer
from sft.errors import UserError
from sft.exporters.request import Request
from sft.hf.hub import Repository
from sft.hf.upload import Upload
from sft.metrics.rewards import Rewards
from sft.metrics.scores import find_scores
from sft.setup.context import model_context
from sft.setup.settings import (
    EXPORTING,
    GENERATING,
    Settings,
    for_inference,
    for_shapes,
    for_training,
    with_possible_sharing,
)
from sft.setup.stages import Checkpoint
from sft.setup.trials import make_trials
from sft.storage.stored import StoredRun

if TYPE_CHECKING:
    from sft.inference.model import LoadedModel
    from sft.jobs.export import Exported
    from sft.reporting.preview import Preview

log = logging.getLogger(__name__)


def train(keys: Mapping[str, Any], started: float, optimizer: Any = None, metric: Any = None) -> Path:
    """Returns the run's location. Start-up counts from `started`, a `time.perf_counter()`."""
    keys, objects = take_objects(keys, optimizer, metric)
    for key in find_axes(keys):
        raise UserError(f"{key} takes one value. To try each of a list, use sft sweep, or sft.run_sweep in Python.")
    settings = for_training(keys)
    _check_training(settings.config, objects)
    objects = _with_loaded_rewards(settings.config, objects)
    warn_of_unused_keys(settings.config, flatten(keys))
    from sft.jobs import train as job

    with _joined_hosts(settings):
        return job.train(settings, objects, started)


def sweep(keys: Mapping[str, Any], started: float, optimizer: Any = None, metric: Any = None) -> list[Path]:
    """As `train`, for each trial."""
    keys, objects = take_objects(keys, optimizer, metric)
    trials = make_trials(keys)
    for trial in trials:
        _check_training(trial.settings.config, objects)
    objects = _with_loaded_rewards(trials[0].settings.config, objects)
    warn_of_unused_keys(trials[0].settings.config, flatten(keys))
    if not all(trial.settings.config.evaluates for trial in trials):
        log.warning("With no evals, nothing tells which trial is the best. Set eval_file or eval_holdout_fraction.")
    from sft.jobs import sweep as job

    with _joined_hosts(trials[0].settings):
        return job.sweep(trials, objects, started)


def _check_training(config: Config, objects: Objects) -> None:
    check_can_stream(config, objects.data)
    find_scores(config.all_eval_metrics, objects.eval_metrics)
    if objects.report_metrics and not (config.report_prompts and (config.has_eval_data or config.is_demo)):
        raise UserError("metric scores answers to eval prompts. Set eval_file, and leave report_prompts above 0.")
    if config.enable_wandb and importlib.util.find_spec("wandb") is None:
        raise UserError('enable_wandb=true needs the wandb extra: pip install ".[wandb]"')


def _with_loaded_rewards(config: Config, objects: Objects) -> Objects:
    """A reward's file may load a model of its own, so it is run only once."""
    return replace(objects, rewards=Rewards(config.reward, objects.rewards).functions)


def preview(keys: Mapping[str, Any], examples: int, *, log: bool) -> "Preview":
    """Loads no JAX at all."""
    keys, objects = take_objects(keys)
    settings = for_shapes(keys)
    warn_of_unused_keys(settings.config, flatten(keys))
    if settings.config.dataset_type == "synthetic":
        raise UserError("dataset_type=synthetic is random tokens, with no text to show. Set train_file instead.")
    from sft.data.lengths.limits import Limits
    from sft.data.long_rows import with_long_rows
    from sft.data.prepare import prepare_data, rereadable
    from sft.reporting.preview import Preview

    preset = find_preset(settings.config.model)
    hf_config = (preset.hf_config if preset else Repository.of_model(settings.config).read_json("config.json")) or {}
    settings = with_possible_sharing(settings, hf_config, settings.config.row_length)
    limits, given = Limits.of(settings.config, model_context(settings.config, hf_config)), rereadable(objects.data)
    data = prepare_data(settings.config, given, limits=limits)
    config = with_possible_sharing(settings, hf_config, max(split.longest_row for split in data.splits)).config
    if config.shares_prefixes != settings.config.shares_prefixes:
        data = prepare_data(config, given, limits=limits)
    data = with_long_rows(data, config)
    if log:
        data.log()
    return Preview(data, examples, config)


def evaluate(
    run: StoredRun | None, step: Step, keys: Mapping[str, Any], loaded: "LoadedModel | None" = None
) -> dict[str, float]:
    """Besides settings, `keys` may have `output` and `overwrite`."""
    keys, objects = take_objects(keys)
    output, overwrite = keys.pop("output", None), keys.pop("overwrite", False)
    if output is not None:
        output = os.fspath(output)
        find_writer(Path(output))
        keys.setdefault("eval_steps", -1)  # Every row gets its loss, even if the run's evals took only some.
    settings, checkpoint = _for_inference(run, step, keys)
    config = settings.config
    if not (config.has_eval_data or config.dataset_type == "synthetic" or (checkpoint and config.is_demo)):
        raise UserError("There is nothing to evaluate on. Set eval_file.")
    needed = "train_file" if config.eval_holdout_fraction else "eval_file"
    if getattr(config, needed) == FROM_PYTHON and needed not in objects.data:
        raise UserError("This run's eval data was given from Python and is not stored. Set eval_file.")
    from sft.jobs import evaluate as job

    settings = settings.decide(loaded.mesh_keys) if loaded else settings
    with _joined_hosts(settings):
        return job.evaluate(settings, checkpoint, objects, loaded and loaded.decoder, output, overwrite)


def open_model(run: StoredRun | None, step: Step, keys: Mapping[str, Any]) -> "LoadedModel":
    """A model to generate with, on this host unless the keys name others."""
    settings, checkpoint = _for_generating(run, step, keys)
    from sft.inference.model import LoadedModel

    return LoadedModel(settings, checkpoint)


@contextlib.contextmanager
def model_on_all_hosts(run: StoredRun | None, step: Step, keys: Mapping[str, Any]) -> Iterator["LoadedModel"]:
    settings, checkpoint = _for_generating(run, step, keys)
    from sft.inference.model import LoadedModel
    from sft.sharding.hosts import fail_together

    with _joined_hosts(settings):
        with fail_together():
            model = LoadedModel(settings, checkpoint)
        yield model


def _for_generating(run: StoredRun | None, step: Step, keys: Mapping[str, Any]) -> tuple[Settings, Checkpoint | None]:
    """`system` is short for `system_prompt`."""
    keys = {"system_prompt" if key == "system" else key: value for key, value in keys.items()}
    return _for_inference(run, step, keys, GENERATING)


def _joined_hosts(settings: Settings) -> contextlib.AbstractContextManager[None]:
    from sft.sharding.hosts import joined_hosts

    return joined_hosts(settings.config)


def export(
    run: StoredRun,
    step: Step,
    output: str,
    request: Request,
    keys: Mapping[str, Any],
    overwrite: bool,
    hub_repo: str | None,
    hub_private: bool,
) -> "Exported":
    settings, checkpoint = _for_inference(run, step, keys, EXPORTING)
    from sft.exporters import destination

    keep = {"the run's folder": run.folder.path, "the base model": Path(settings.config.model).expanduser()}
    path = destination.open_output(output, overwrite, keep)
    upload = Upload.prepare(hub_repo, hub_private, settings.config.hf_access_token, overwrite) if hub_repo else None
    from sft.jobs import export as job

    return job.export(settings, checkpoint, path, request, upload, overwrite)


def _for_inference(
    run: StoredRun | None, step: Step, keys: Mapping[str, Any], fixed: Mapping[str, Any] | None = None
) -> tuple[Settings, Checkpoint | None]:
    def merge_again(run: StoredRun, key: str) -> None:
        from sft.jobs import merge

        merge.merge_again(run, key)

    return for_inference(run, step, keys, fixed, merge_again)


def plan(keys: Mapping[str, Any], topology_name: str | None, slices: int) -> dict[str, Any]:
    keys = flatten(keys)
    if not keys.keys() & {"train_file", "hf_path", "eval_file", "eval_holdout_fraction"}:
        keys.setdefault("dataset_type", "synthetic")  # Not the demo, whose recipe has short rows.
    # Eval is planned too, unless it is switched off.
    settings = for_shapes({"eval_interval": 1} | keys if keys.get("dataset_type") == "synthetic" else keys)
    from sft.sharding.topology import Topology

    topology = Topology.named(topology_name, slices) if topology_name else None
    from sft.jobs import plan as job

    return job.plan(settings, topology)
