"""Second stages: an earlier run or an adapter that is given as a model is merged into a Hugging Face folder."""

import logging
from collections.abc import Mapping
from pathlib import Path

import filelock
import jax

from sft.config.schema import Config
from sft.errors import UserError
from sft.exporters.request import Request
from sft.hf.adapter import Adapter
from sft.hf.hub import holds_model
from sft.jobs.export import export
from sft.setup.settings import Settings, as_step, for_merging
from sft.setup.stages import MODEL_KEYS, Checkpoint, Stage, find_checkpoint, find_source
from sft.storage.manifest import StageRecord
from sft.storage.run_folder import RunFolder
from sft.storage.stored import StoredRun

log = logging.getLogger(__name__)


def find_stages(settings: Settings) -> dict[str, Stage]:
    """By `model` or `teacher_model`, where those name a run or an adapter."""
    stages, config = {}, settings.config
    for key, revision_key in MODEL_KEYS.items():
        source = None if _names_deleted_source(config, key) else find_source(key, config)
        if source and key == "model" and config.load_parameters_path:
            raise UserError(
                f"model={config.model} is a run or an adapter, whose weights load_parameters_path would replace. Leave "
                "that out, or give the base model as model= and an adapter as lora.lora_restore_path."
            )
        if isinstance(source, StoredRun):
            stages[key] = Stage(find_checkpoint(source, as_step(revision_key, getattr(config, revision_key))))
        elif source:
            stages[key] = Stage(source)
    return stages


def with_merged_models(
    settings: Settings, stages: Mapping[str, Stage], run: StoredRun
) -> tuple[Settings, dict[str, StageRecord]]:
    """Settings that name the merged folders, and where each came from. `run` is the one that will be trained."""
    records = {}
    for key, revision_key in MODEL_KEYS.items():
        name, earlier, folder = getattr(settings.config, key), run.stages.get(key), run.settings.get(key)
        if key in stages:
            stage = stages[key].as_used_by(earlier) if revision_key not in settings.given else stages[key]
            records[key] = stage.record()
            if not (earlier and stage.matches(earlier) and holds_model(folder)):
                folder = _merge(stage, stage.merged_folder(settings.config.base_output_directory))
        elif earlier and folder and (name == folder or _has_gone(name, earlier)):
            # The command names the merged folder, as the run's config.yml does, or a source that is no longer there.
            records[key] = earlier
            if not holds_model(folder):
                merge_again(run, key)
        else:
            continue
        settings = settings.decide({key: str(folder), revision_key: None})
    return settings, records


def merge_again(run: StoredRun, key: str) -> None:
    """Makes the run's missing base or teacher from its source. Loading checks the result by the run's digest."""
    stage, folder = run.stages[key], run.settings[key]
    try:
        if stage.step is None:
            source = Adapter.open(key, stage.source, None)
        else:
            source = find_checkpoint(StoredRun.open(stage.source), stage.step)
    except UserError as error:
        raise UserError(
            f"The run's {key} is no longer in {folder}, and cannot be merged again: {error} Say where it is now with "
            f"{key}=."
        ) from error
    _merge(Stage(source), Path(folder))


def _names_deleted_source(config: Config, key: str) -> bool:
    """A path such as `runs/first` looks like a Hub id once it is deleted. The command's own run knows better."""
    path = Path(getattr(config, key) or "").expanduser()
    if path.exists() or not path.parent.is_dir():
        return False
    stage = StoredRun.read(RunFolder.named(config.base_output_directory, str(config.run_name))).stages.get(key)
    return stage is not None and _has_gone(getattr(config, key), stage)


def _has_gone(name: str | None, stage: StageRecord) -> bool:
    """Whether `name` is the path of the stage's source, which has been deleted."""
    path = Path(name or "").expanduser()
    return not path.exists() and str(path.resolve()) == stage.source


def _merge(stage: Stage, folder: Path) -> Path:
    """The folder is written once, and runs that start from it need it from then on."""
    if holds_model(folder):
        return folder
    if jax.process_count() > 1:
        raise UserError(
            f"On several hosts, {folder.name} cannot be merged. Run sft export on one, and give its output."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    source = stage.source
    if (
        isinstance(source, Checkpoint)
        and "model" in source.run.stages
        and not holds_model(source.run.settings["model"])
    ):
        merge_again(source.run, "model")  # The source is a later stage itself.
    with filelock.FileLock(folder.parent / ".merging"):  # Another run may be merging the same stage.
        if not holds_model(folder):
            log.info("Merging %s into %s", stage.record().source, folder)
            if isinstance(source, Checkpoint):
                export(for_merging(source.run), source, folder, Request(), overwrite=True)
            else:
                export(for_merging(source), None, folder, Request(), overwrite=True)
    return folder
