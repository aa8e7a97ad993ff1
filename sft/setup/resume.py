"""The rules for continuing a run: which folder a command means, what it keeps from it, and what it may change."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sft.config.schema import PROCESS_KEYS, OutputKeys, ShardingKeys
from sft.data.cache import TOKEN_KEYS
from sft.errors import UserError
from sft.metrics.best import Ranking
from sft.metrics.own_scores import is_value_of
from sft.metrics.rewards import REWARD
from sft.setup import identity, tuning
from sft.setup.settings import Settings
from sft.setup.stages import MODEL_KEYS, Stage
from sft.storage import listing, migrate
from sft.storage.manifest import MANIFEST_FILE, Manifest, differences
from sft.storage.run_folder import CONFIG_FILE, RunFolder
from sft.storage.stored import StoredRun

log = logging.getLogger(__name__)

# Each key that holds a revision, and the key of its repository.
REVISION_KEYS = {"revision": "model", "tokenizer_revision": "tokenizer_path", "teacher_revision": "teacher_model"}
# A change in these keys is not reported: they say where a run executes, or the manifest compares their content.
NEUTRAL_KEYS = {*PROCESS_KEYS, *ShardingKeys.model_fields, *OutputKeys.model_fields, *REVISION_KEYS}
NEUTRAL_KEYS |= {"remat_policy", "optimizer_memory_host_offload", "attention"}
NEUTRAL_KEYS |= {"per_device_batch_size", "gradient_accumulation_steps"}
NEUTRAL_KEYS |= {"model", "teacher_model", "tokenizer_path", "chat_template_path", "lora.lora_restore_path"}
NEUTRAL_KEYS |= {"load_parameters_path", "train_file", "eval_file", "hf_path"}
# Where a run's value for one of these was automatic, it stays, whatever would be chosen today.
KEPT_KEYS = (
    "share_prefixes",
    "lora.enable_lora",
    "lora.quantize_experts",
    "max_target_length",
    "max_image_size",
    "warmup_steps_fraction",
)
# With these unchanged, and the same files, other tokens can only come from other code.
DATA_KEYS = {*TOKEN_KEYS, "eval_holdout_fraction", "chat_template_kwargs", "add_tokens", "hf_name", "train_split"}
DATA_SOURCE_KEYS = ("train_file", "hf_path", "tokenizer_path", "chat_template_path")
FINISHED = ("finished", "target_reached", "stopped_early")
WAY_OUT = "\nChange run_name to start a new run, or change these back."


def find_runs(settings: Settings, stages: Mapping[str, Stage]) -> list[StoredRun]:
    """The folders that a command may mean. It trains in the first for which `has_other_data` is false.

    Under a default name, each version of the data has a run: NAME, NAME-2 and so on. Those that have begun come first,
    from the newest, and the last has not begun.
    """
    first, output = _first_run(settings, stages), settings.config.base_output_directory
    if "run_name" in settings.given:
        return [first]
    name, runs = first.folder.location.name, {1: first}
    for other in listing.names_in(output):
        if number := re.fullmatch(rf"{re.escape(name)}-([2-9]|[1-9][0-9]+)", other):
            runs[int(number[1])] = StoredRun.read(RunFolder.named(output, other))
    begun = [runs[number] for number in sorted(runs, reverse=True) if runs[number].last_step]
    newest = runs[max(runs)]
    if newest.last_step:
        newest = StoredRun.read(RunFolder.named(output, f"{name}-{max(runs) + 1}"))
    return [*begun, newest]


def has_other_data(run: StoredRun, settings: Mapping[str, Any], now: Manifest) -> bool:
    """Whether the data has been edited since the run. One that is not complete can go on with other eval data."""
    if differences(run.manifest.data, now.data):
        return not _only_the_rules_differ(run, settings, now)
    return _is_complete(run) and (has_new_eval_data(run, settings, now) or _has_resized_stream(run, now))


def _first_run(settings: Settings, stages: Mapping[str, Stage]) -> StoredRun:
    """The folder of a command's first run. Under a default name, an earlier release may have begun it."""
    config, output = settings.config, settings.config.base_output_directory
    run = StoredRun.read(RunFolder.named(output, str(config.run_name)))
    if "run_name" in settings.given:
        return run
    if any(
        not stage.as_used_by(run.stages[key]).matches(run.stages[key])
        for key, stage in stages.items()
        if key in run.stages
    ):
        # The earlier stage has been trained further, or anew, so the same command is another run.
        digests = repr([config.run_name, *(stage.record().digest for stage in stages.values())])
        return StoredRun.read(
            RunFolder.named(output, str(config.run_name)[:-6] + hashlib.sha256(digests.encode()).hexdigest()[:6])
        )
    if not run.settings:
        merged = {
            key: x.former_merged_folders(output, MODEL_KEYS[key] not in settings.given) for key, x in stages.items()
        }
        for name, release in migrate.former_names(config, settings.given, merged):
            former = StoredRun.read(RunFolder.named(output, name))
            if former.settings and release in (None, former.manifest.migrated_from):
                return former
    return run


def continuing(settings: Settings, run: StoredRun) -> Settings:
    """`settings` with the run's name, and with what the run began with for the keys that the command leaves open."""
    config, stored, asked = settings.config, run.settings, run.manifest.revisions
    kept = {
        key: stored[key]
        for key, repository in REVISION_KEYS.items()
        if stored.get(key)
        and stored[repository] == getattr(config, repository)
        and getattr(config, key) in (None, asked.get(key), stored[key])
    }
    if stored and run.last_step:
        kept |= {key: stored[key] for key in tuning.open_keys(config, settings.given) if stored[key] != -1}
        kept |= {key: stored[key] for key in KEPT_KEYS if key in run.manifest.automatic and key not in settings.given}
        # A run that began with exact matmuls goes on so. Those that record no such key all did.
        if "cpu_matmul_dtype" not in settings.given and stored.get("cpu_matmul_dtype") != "bfloat16":
            kept["cpu_matmul_dtype"] = "float32"
    if kept.get("lora.enable_lora") is False and config.lora.enable_lora:
        log.warning("This run began with all weights training, and goes on so. For LoRA, add lora.enable_lora=true.")
    return settings.decide(kept, "stored").decide({"run_name": run.folder.location.name})


def asked_revisions(settings: Settings, run: StoredRun) -> dict[str, str | None]:
    """The branches or tags by which the run's commits were found. `settings` are those of `continuing`."""
    return {
        key: run.manifest.revisions.get(key) if settings.origins.get(key) == "stored" else getattr(settings.config, key)
        for key in REVISION_KEYS
    }


def is_finished(run: StoredRun, settings: Mapping[str, Any], now: Manifest, steps: int) -> bool:
    """Whether there is nothing left to do. Refuses an attempt that would mix two runs in one folder.

    `settings` and `now` are what this attempt would record, and `steps` is how many updates it has.
    """
    folder, saved, done = run.folder, run.folder.saved_steps(), run.last_step
    if not (run.settings or run.manifest.model):
        if any(not path.name.startswith(".") for path in folder.path.glob("*")):
            raise UserError(f"{folder.location} holds files but no config.yml, so it is not a run. Change run_name.")
        return False
    if not done:
        return False
    warn_if_unchecked(run)
    other_tokens = _check_same_inputs(run, settings, now)
    if not run.settings:
        log.warning("%s is missing, and is written again from this command.", folder.path / CONFIG_FILE)
        return False
    changed = _changed_settings(run, settings, now, has_new_rules=bool(other_tokens))
    is_complete = _is_complete(run)
    if other_tokens:
        _warn_of_new_rules(run.manifest, other_tokens, is_complete and not changed)
    edited = edited_metrics(run, now)
    best = Ranking.of(settings).metric.rpartition("/")[2]
    if settings["reward"] and REWARD in edited:
        changed.append("reward: the code of the reward is different")
    elif any(is_value_of(best, name) for name in edited):
        changed.append(f"best_metric: the code of {best} is different, and the best step was chosen by the old one")
    if is_complete and not changed:
        if edited or now.report_metrics not in ({}, run.manifest.report_metrics):
            log.info("This run is finished, but a metric has changed, so its last step is scored again.")
            return False
        if settings["enable_checkpointing"] and done not in saved:
            log.warning("%s is missing.", folder.checkpoints / str(done))
        return done in saved or not saved
    if changed and (steps < done or (is_complete and steps == done)):
        message = f"{folder.location} has already run {done} steps, with other settings:"
        raise UserError(message + _listed(changed) + WAY_OUT)
    if changed:
        log.warning("Continuing with changed settings:%s", _listed(changed))
    return False


def warn_if_unchecked(run: StoredRun) -> None:
    if not run.manifest.model:
        log.warning("%s is missing, so the base model and the data are not checked.", run.folder.path / MANIFEST_FILE)


def has_new_eval_data(run: StoredRun, settings: Mapping[str, Any], now: Manifest) -> bool:
    """Whether the eval lines so far cannot be compared with this attempt's. With no digest, the files' names decide."""
    if run.manifest.eval_data:
        return now.eval_data not in (None, run.manifest.eval_data)
    before, after = run.settings.get("eval_file"), settings["eval_file"]
    return bool(before and after) and Path(str(before)).name != Path(str(after)).name


def edited_metrics(run: StoredRun, now: Manifest) -> list[str]:
    """Those of `eval_metrics` whose code is not what gave the scores so far."""
    return [name for name, digest in now.metrics.items() if run.manifest.metrics.get(name, digest) != digest]


def _has_resized_stream(run: StoredRun, now: Manifest) -> bool:
    return bool(run.manifest.data and now.data and run.manifest.data.streamed_bytes != now.data.streamed_bytes)


def _is_complete(run: StoredRun) -> bool:
    return run.folder.read_log("summary.json").get("status") in FINISHED


def _check_same_inputs(run: StoredRun, settings: Mapping[str, Any], now: Manifest) -> list[str]:
    """Refuses another model, objective, batch or data. Returns how the tokens differ if only the rules are new."""
    stored = run.manifest
    refused, other_tokens = identity.weights_differences(stored, now), differences(stored.data, now.data)
    refused += differences(stored.training, now.training)
    if other_tokens and not _only_the_rules_differ(run, settings, now):
        refused += other_tokens
    if refused:
        raise UserError(f"{run.folder.location} holds a different run:{_listed(refused)}{WAY_OUT}")
    if stored.data and now.data:
        # The shipped template may have changed in ways that leave these tokens as they were.
        return differences(stored.data.model_copy(update={"chat_template": now.data.chat_template}), now.data)
    return other_tokens


def _warn_of_new_rules(stored: Manifest, other_tokens: list[str], is_complete: bool) -> None:
    cause = "which read its data by other rules"
    if stored.data and stored.data.files is None:
        cause += ", unless its files have changed since"
    outcome = "It goes on from its checkpoint under today's rules, so its batches are not those of an unbroken run"
    if is_complete:
        outcome = "To train on the data as it is read today, change run_name"
    log.warning("This run was begun by sft-jax %s, %s. %s:%s", stored.version, cause, outcome, _listed(other_tokens))


def _only_the_rules_differ(run: StoredRun, settings: Mapping[str, Any], now: Manifest) -> bool:
    before, after = run.manifest.data, now.data
    assert before and after
    if before.rules == after.rules or before.files not in (None, after.files):
        return False
    if before.files is None or not all(before.files):
        # With no digest of each source, all that is known is that the command names the same ones.
        names = [(run.settings.get(key), settings[key]) for key in DATA_SOURCE_KEYS if key in run.settings]
        if any(Path(str(a)).name != Path(str(b)).name for a, b in names):
            return False
    return all(run.settings.get(key, settings[key]) == settings[key] for key in DATA_KEYS)


def _changed_settings(run: StoredRun, settings: Mapping[str, Any], now: Manifest, has_new_rules: bool) -> list[str]:
    """What the user has changed. Under new rules, a value that was chosen anew is not the user's doing."""
    skipped = NEUTRAL_KEYS | (now.automatic.keys() if has_new_rules else set())
    before = {key: value for key, value in run.settings.items() if key in settings and key not in skipped}
    changed = [f"{key}: {value} -> {settings[key]}" for key, value in before.items() if value != settings[key]]
    if has_new_eval_data(run, settings, now) and not has_new_rules:
        changed.append("eval_file: the eval data is different, so the best checkpoint is chosen afresh")
    if _has_resized_stream(run, now):
        changed.append("train_file: its size is different. If rows have moved, some may be repeated or skipped")
    return changed


def name_near_match(run: StoredRun, settings: Mapping[str, Any], now: Manifest) -> None:
    """A default name ends in a hash of the keys, so changing one starts a new run where the user may mean the old."""
    folder = run.folder
    if run.settings or run.manifest.model or folder.mirror:
        return
    if not (name := re.fullmatch(r"(.*-)[0-9a-f]{6}", folder.path.name)):
        return
    for path in sorted(folder.path.parent.glob(f"{glob.escape(name[1])}??????*/"), key=os.path.getmtime, reverse=True):
        try:
            other = StoredRun.read(RunFolder(path))
        except UserError as error:
            log.info("%s", error)
            continue
        if other.has_checkpoints and not identity.input_differences(other.manifest, now):
            changed = _listed(_changed_settings(other, settings, now, has_new_rules=False)) or " none that matter"
            message = "This is a new run, from step 0. To continue %s instead, add run_name=%s. Changed keys:%s"
            log.warning(message, path, path.name, changed)
            return


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
