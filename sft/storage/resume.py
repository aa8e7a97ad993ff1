"""Deciding whether a command may continue the run in its folder, and what it must keep from that run."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sft.config import Config
from sft.config.load import PROCESS_KEYS, flatten
from sft.config.schema import DataKeys, ModelKeys, OutputKeys, ShardingKeys
from sft.errors import UserError
from sft.storage import checkpoints
from sft.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# A change in these keys is not reported: they say where a run executes, or `inputs.json` compares their content.
NEUTRAL_KEYS = {*PROCESS_KEYS, *ShardingKeys.model_fields, *OutputKeys.model_fields, "remat_policy", "attention"}
NEUTRAL_KEYS |= {"model", "tokenizer_path", "chat_template_path", "train_file", "per_device_batch_size"}
NEUTRAL_KEYS |= {"teacher_model", "gradient_accumulation_steps", "lora.lora_restore_path"}
# Each key that holds a revision, and the key of its repository.
REVISION_KEYS = {"revision": "model", "tokenizer_revision": "tokenizer_path", "teacher_revision": "teacher_model"}
NEUTRAL_KEYS |= REVISION_KEYS.keys()
# What the runs of release 0.2 had, and did not record.
FIRST_INPUTS = {
    "optimizer": "adamw",
    "optimizer state": None,
    "objective": "CrossEntropy",
    "trainable_parameters_mask": [],
    "lora.quantize_experts": False,
}
FIRST_INPUTS |= {"lora.use_rslora": False, "lora.use_dora": False, "restored adapter": None, "data shares": None}
FINISHED = ("finished", "target_reached", "stopped_early")


def stored_commits(folder: RunFolder, config: ModelKeys) -> dict[str, str]:
    """The commits that the run in `folder` loaded, for the repositories that `config` asks for as that run did."""
    stored, asked = folder.settings() if folder.exists else {}, folder.inputs().get("revisions", {})
    return {
        key: stored[key]
        for key, repository in REVISION_KEYS.items()
        if stored.get(key)
        and stored[repository] == getattr(config, repository)
        and getattr(config, key) in (None, asked.get(key), stored[key])
    }


def stored_data_keys(folder: RunFolder, config: DataKeys) -> dict[str, Any]:
    """The keys with which a run that has checkpoints gets the tokens and rows that it began with."""
    if not has_checkpoints(folder):
        return {}
    stored = folder.settings()
    kept = {"data_version": stored["data_version"]}
    if stored["data_version"] == 1 and config.eval_file == config.train_file and not stored["eval_file"]:
        kept |= {"eval_file": None, "eval_interval": stored["eval_interval"]}  # It trains on the folder's eval files.
    if stored["data_version"] != config.data_version:
        log.info("This run reads its data by the rules that it began with: data_version=%d.", stored["data_version"])
    return kept


def find_folder(config: Config, open_keys: Collection[str], is_named: bool) -> tuple[Config, RunFolder]:
    """A default name also tells a key that is left open from one that is given. In release 0.2 it did not."""
    folder = RunFolder.of(config)
    if is_named or not open_keys or (folder.exists and folder.settings()["data_version"] == 1):
        return config, folder
    digest = hashlib.sha256(f"{config.run_name} {sorted(open_keys)}".encode()).hexdigest()[:6]
    config = config.model_copy(update={"run_name": str(config.run_name)[:-6] + digest})
    return config, RunFolder.of(config)


def stored_choices(folder: RunFolder, open_keys: Collection[str]) -> dict[str, Any]:
    """The values that a run which has begun took for the keys that its command leaves open."""
    stored = folder.settings() if folder.exists and (folder.metrics() or has_checkpoints(folder)) else {}
    return {key: stored[key] for key in open_keys if stored.get(key, -1) != -1}


def asked_revisions(folder: RunFolder, config: ModelKeys) -> dict[str, str | None]:
    """The branches or tags that the run's commits were found by, to be stored with it."""
    earlier, kept = folder.inputs().get("revisions", {}), stored_commits(folder, config)
    return {key: earlier.get(key) if key in kept else getattr(config, key) for key in REVISION_KEYS}


def stored_adapters(folder: RunFolder | None, config: ModelKeys) -> dict[str, Any]:
    """What a LoRA run trains, as arguments of `resolve`. It holds even if a later release would choose otherwise."""
    if not (config.lora.enable_lora and folder and has_checkpoints(folder)):
        return {}
    inputs, is_same = (
        folder.inputs(),
        folder.settings()["lora.lora_module_path"] == config.lora.lora_module_path,
    )
    projections = inputs.get("lora.lora_module_path") if is_same else None
    return {"projections": projections, "token_rows": inputs.get("trained token rows", ())}


def has_checkpoints(folder: RunFolder) -> bool:
    return folder.exists and bool(checkpoints.saved_steps(folder.checkpoints))


def differences(stored: dict[str, Any], now: dict[str, Any]) -> str:
    """A line for each key whose value changed. A key that `stored` lacks is from a later release, and is skipped."""
    return "".join(f"\n  {key}: {stored[key]} -> {now[key]}" for key in now if stored.get(key, now[key]) != now[key])


def recorded_inputs(folder: RunFolder) -> dict[str, Any]:
    if not (inputs := folder.inputs()):
        log.warning("%s is missing, so the base model and the data are not checked.", folder.path / "inputs.json")
    return inputs


def is_finished(folder: RunFolder, config: Config, now: dict[str, Any], eval_data: str | None, steps: int) -> bool:
    """Whether there is nothing left to do. Refuses settings that would mix two runs in one folder."""
    if not (folder.exists or folder.inputs()):
        if any(not path.name.startswith(".") for path in folder.path.glob("*")):
            raise UserError(f"{folder.location} holds files but no config.yml, so it is not a run. Change run_name.")
        _name_near_match(folder, config, now)
        return False
    saved = checkpoints.saved_steps(folder.checkpoints)
    if not (done := max([0, *(line["step"] for line in folder.metrics()), *saved])):
        return False
    way_out = "\nChange run_name to start a new run, or change these back."
    if different := differences(FIRST_INPUTS | recorded_inputs(folder), now):
        raise UserError(f"{folder.location} holds a different run:{different}{way_out}")
    if not folder.exists:
        log.warning("%s is missing, and is written again from this command.", folder.path / "config.yml")
        return False
    changed = _changed_settings(folder, config)
    if has_new_eval_data(folder, config, eval_data):
        changed += "\n  eval_file: the eval data is different, so the best checkpoint is chosen afresh"
    status = folder.read_log("summary.json").get("status")
    if status in FINISHED and not changed:
        if config.enable_checkpointing and done not in saved:
            log.warning("%s is missing.", folder.checkpoints / str(done))
        return done in saved or not saved
    if steps < done or (status in FINISHED and steps == done):
        raise UserError(f"{folder.location} has already run {done} steps, with other settings:{changed}{way_out}")
    if changed:
        log.warning("Continuing with changed settings:%s", changed)
    return False


def has_new_eval_data(folder: RunFolder, config: DataKeys, eval_data: str | None) -> bool:
    """`eval_data` is a digest of the examples that eval uses. Release 0.2 stored only the file's name."""
    if "eval data" in (inputs := folder.inputs()):
        return None not in (inputs["eval data"], eval_data) and inputs["eval data"] != eval_data
    before = folder.exists and folder.settings()["eval_file"]
    return bool(before and config.eval_file) and Path(str(before)).name != Path(str(config.eval_file)).name


def _changed_settings(folder: RunFolder, config: Config) -> str:
    settings = flatten(config.model_dump(mode="json"))
    return differences(folder.settings(), {key: settings[key] for key in settings if key not in NEUTRAL_KEYS})


def _name_near_match(folder: RunFolder, config: Config, now: dict[str, Any]) -> None:
    """A default name ends in a hash of the keys, so changing one starts a new run where the user may mean the old."""
    if folder.mirror or not (name := re.fullmatch(r"(.*-)[0-9a-f]{6}", folder.path.name)):
        return
    for path in sorted(folder.path.parent.glob(f"{glob.escape(name[1])}??????"), key=os.path.getmtime, reverse=True):
        try:
            if has_checkpoints(other := RunFolder(path)) and not differences(other.inputs(), now):
                changed = _changed_settings(other, config) or " none that matter"
                message = "This is a new run, from step 0. To continue %s instead, add run_name=%s. Changed keys:%s"
                log.warning(message, path, path.name, changed)
                return
        except UserError as error:
            log.info("%s", error)
