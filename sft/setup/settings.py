"""A job's settings: given, stored and automatic values as one validated `Config`. Loads no JAX.

`for_training`, `for_shapes` and `for_inference` build them from the user's keys. A value that can only be chosen later,
once the devices or the data are known, is added by `Settings.decide`.
"""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from sft.config.load import FIELDS, dependent_defaults, flatten, read_keys, stored_values, validate
from sft.config.paths import names_files
from sft.config.presets import find_preset, presets
from sft.config.schema import PROCESS_KEYS, Config, DataKeys, EvalKeys, ModelKeys, ObjectiveKeys, Step
from sft.config.splits import has_eval_split
from sft.errors import UserError
from sft.hf.adapter import Adapter
from sft.hf.configs import why_prefixes_are_not_shared
from sft.hf.hub import known_config
from sft.setup.stages import MODEL_KEYS, Checkpoint, find_checkpoint, find_source
from sft.storage.stored import StoredRun

log = logging.getLogger(__name__)

Origin = Literal["given", "stored", "automatic"]

EVAL_SOURCE_KEYS = ("eval_file", "hf_eval_split", "eval_holdout_fraction")
# A run's values for these hold only for its own eval data.
OF_EVAL_SOURCE = ("eval_steps", "eval_sets")
# What a job takes from a run that it does not train. The run's mesh, batch and optimizer are no concern of it.
INFERENCE_KEYS = {*ModelKeys.model_fields, *DataKeys.model_fields, *EvalKeys.model_fields, *ObjectiveKeys.model_fields}
INFERENCE_KEYS |= {"run_name", "jax_cache_dir"}
TOKENIZER_KEYS = ["tokenizer_path", "tokenizer_revision", "chat_template_path"]
NO_OBJECTIVE = {"teacher_model": None, "use_dpo": False, "reward": (), "distill_on_policy": False}
# Decoding reads a KV cache, which the fused kernels do not.
GENERATING = NO_OBJECTIVE | {"attention": "dot_product"}
# An export is compared with its run in float32, where a wrong merge cannot hide in rounding.
# It never holds the whole model.
EXPORTING = GENERATING | {"dtype": "float32", "check_memory": False}


@dataclass(frozen=True)
class Settings:
    config: Config
    given: Mapping[str, Any]
    """The keys that the user set to something other than null, as JSON holds them."""
    origins: Mapping[str, Origin]
    """Where each value of `config` came from. A key that is not here has its default."""

    def decide(self, values: Mapping[str, Any], origin: Origin = "automatic") -> "Settings":
        """These settings with `values`, validated again. A given `auto` or branch name may be decided too."""
        config = validate(self.values() | dict(values))
        return replace(self, config=config, origins={**self.origins, **dict.fromkeys(values, origin)})

    def values(self) -> dict[str, Any]:
        return flatten(self.config.model_dump()) | {"hf_access_token": self.config.hf_access_token}

    def of_origin(self, *origins: Origin) -> dict[str, Any]:
        return {key: value for key, value in stored_values(self.config).items() if self.origins.get(key) in origins}


def for_training(keys: Mapping[str, Any]) -> Settings:
    given = read_keys(keys)
    automatic = _implied_by_adapter(given, trains=True)
    if any(key.startswith("lora.") and value is not None for key, value in given.items()):
        automatic["lora.enable_lora"] = True  # Unless that key is given itself.
    automatic |= _eval_files_of_folder(validate(automatic | given))
    given = {key: value for key, value in given.items() if value is not None or key != "eval_file"}
    settings = _combine(given, automatic=automatic, defaults=dependent_defaults(validate(automatic | given), given))
    _check_nothing_is_ignored(settings.config)
    return settings if settings.config.run_name else settings.decide({"run_name": _default_run_name(settings)})


def for_shapes(keys: Mapping[str, Any]) -> Settings:
    """For a job that reads no weights. An earlier run or an adapter stands for its base model, with its tokenizer."""
    settings = for_training(keys)
    for key, revision_key in MODEL_KEYS.items():
        if source := find_source(key, settings.config):
            earlier = for_merging(source).values()
            values = {key: earlier["model"], revision_key: earlier["revision"]}
            inherited = ["add_tokens", "system_prompt"]
            inherited += [] if "tokenizer_path" in settings.given else TOKENIZER_KEYS
            values |= {name: earlier[name] for name in inherited if key == "model" and name not in settings.given}
            settings = settings.decide(values, "stored")
    return settings


def for_inference(
    run: StoredRun | None,
    step: Step,
    keys: Mapping[str, Any],
    fixed: Mapping[str, Any] | None = None,
    merge_again: Callable[[StoredRun, str], None] | None = None,
) -> tuple[Settings, Checkpoint | None]:
    """`keys` on top of what a run stored, and the run's checkpoint. A run or an adapter may also be given as `model`.

    `fixed` is what the job itself decides, such as `GENERATING`. `merge_again` makes a run's missing merged model.
    """
    given, fixed = read_keys(keys), dict(fixed or {})
    if run is None:
        implied = _implied_by_adapter(given, trains=False)
        config = validate(implied | given)
        source = find_source("model", config)
        implied |= _eval_files_of_folder(config)
        rest = {key: value for key, value in given.items() if key not in ("model", "revision")}
        if not isinstance(source, StoredRun):
            if step is not None:
                raise UserError(f"step={step} picks a checkpoint of a run. Set run=, or leave it out.")
            return _on_adapter(source, rest, fixed) if source else _combine(given, implied, fixed=fixed), None
        run, given, step = source, rest, step or as_step("revision", config.revision)
    for key in run.stages.keys() - given.keys() - fixed.keys():
        if merge_again and not Path(run.settings[key], "config.json").is_file():
            merge_again(run, key)
    return _on_run(run, given, fixed), find_checkpoint(run, step)


def for_merging(source: StoredRun | Adapter) -> Settings:
    """The settings that load an earlier stage, to merge it into a whole model."""
    return _on_run(source, {}, EXPORTING) if isinstance(source, StoredRun) else _on_adapter(source, {}, EXPORTING)


def for_reading_back(settings: Settings, folder: Path) -> Settings:
    """The settings that load an export from `folder`, on the devices and in the precision of `settings`."""
    plain = {key: field.default for key, field in FIELDS.items() if key.partition(".")[0] in ModelKeys.model_fields}
    kept = {key: getattr(settings.config, key) for key in ("dtype", "attention")}
    return settings.decide(plain | kept | {"model": str(folder), "check_memory": False})


def for_reading_again(run: StoredRun, now: Config) -> Settings:
    """The settings under which a run read its data. `now` only says where the model is, and data that has moved."""
    places = ["model", "revision", "hf_access_token", "data_cache_dir"]
    if not all(map(names_files, validate(run.settings).files("train"))):
        places.append("train_file")
    return _on_run(run, {key: getattr(now, key) for key in places}, {})


def with_possible_sharing(settings: Settings, hf_config: dict[str, Any], length: int) -> Settings:
    """Turns `share_prefixes` off for a model that cannot share them in rows of `length`."""
    if not (settings.config.shares_prefixes and (reason := why_prefixes_are_not_shared(hf_config, length))):
        return settings
    log.info("share_prefixes is off for this model: %s.", reason)
    return settings.decide({"share_prefixes": False})


def as_step(key: str, revision: str | None) -> Step:
    """A run's revision is one of its steps."""
    if revision is None or revision in ("best", "last"):
        return revision
    if not revision.isdigit():
        raise UserError(f"{key}={revision}: for a run, give a step, best or last.")
    return int(revision)


def _combine(
    given: Mapping[str, Any],
    automatic: Mapping[str, Any] | None = None,
    *,
    stored: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Settings:
    """From the weakest to the strongest: `stored`, `automatic`, `given`, `fixed`. `defaults` fill what is unset."""
    stored, automatic, fixed = stored or {}, automatic or {}, fixed or {}
    config = validate({**stored, **automatic, **given, **(defaults or {}), **fixed})
    named = {key: value for key, value in stored_values(config).items() if given.get(key) is not None}
    layers: list[tuple[Mapping[str, Any], Origin]] = [
        (stored, "stored"),
        (automatic, "automatic"),
        (named, "given"),
        (fixed, "automatic"),
    ]
    return Settings(config, named, {key: origin for values, origin in layers for key in values})


def _eval_files_of_folder(config: Config) -> dict[str, Any]:
    """A data folder may hold its own eval files."""
    has_own = not config.has_eval_data and isinstance(config.train_file, str) and has_eval_split(config.train_file)
    return {"eval_file": config.train_file} if has_own else {}


def _check_nothing_is_ignored(config: Config) -> None:
    if config.evaluates and not (config.has_eval_data or config.recipe):
        raise UserError(
            f"eval_interval={config.eval_interval} needs eval data. Set eval_file or eval_holdout_fraction."
        )
    for key in ("target_eval_loss", "early_stopping_patience"):
        if getattr(config, key) and not config.evaluates:
            raise UserError(f"{key} needs eval. Set eval_file and a positive eval_interval.")


def _default_run_name(settings: Settings) -> str:
    """Only the given keys are hashed, so a release that adds a key or changes a default still finds the folder."""
    config = settings.config
    unhashed = {"base_output_directory", *PROCESS_KEYS}
    if config.streaming:
        unhashed.add("skip_bad_rows")  # It may be added to get past a bad row in mid-run.
    hashed = {key: x for key, x in sorted(settings.given.items()) if key not in unhashed}
    digest = hashlib.sha256(json.dumps(hashed).encode()).hexdigest()[:6]
    data = Path(next(iter(config.files("train")), config.hf_path) or config.recipe or "").stem
    return re.sub(r"[^\w.-]+", "-", f"{Path(config.model).name}-{data}-{digest}").strip("-.")


def _implied_by_adapter(given: Mapping[str, Any], trains: bool) -> dict[str, Any]:
    """The keys that follow from the adapter of `lora.lora_restore_path`, if there is one."""
    if not (path := given.get("lora.lora_restore_path")):
        return {}
    adapter = Adapter.open("lora.lora_restore_path", path, given.get("hf_access_token"))
    implied = {} if "model" in given else adapter.base_keys
    implied |= {} if "tokenizer_path" in given else adapter.tokenizer_keys
    has_lora_keys = any(key.startswith("lora.") and key != "lora.lora_restore_path" for key in given)
    if not (trains or has_lora_keys or adapter.is_usual(known_config(validate(implied | dict(given))))):
        return implied  # With LoRA off, loading merges the adapter into the base.
    lora = {"lora_module_path": adapter.module_path, "lora_dropout": adapter.content.get("lora_dropout", 0)}
    implied |= flatten({"lora": adapter.fixed_keys | lora})
    found = validate(implied | dict(given)).lora
    for key, value in adapter.fixed_keys.items():
        if getattr(found, key) != value:
            raise UserError(f"lora.{key} is {value} in the adapter of lora.lora_restore_path. Leave it out.")
    return implied


def _on_adapter(adapter: Adapter, given: Mapping[str, Any], fixed: Mapping[str, Any]) -> Settings:
    repository = adapter.repository
    if given.get("lora.lora_restore_path"):
        raise UserError(
            f"{repository.setting} is an adapter, and lora.lora_restore_path names another. Give a whole model "
            "as model=."
        )
    if not adapter.base_keys["model"]:
        raise UserError(
            f"{repository.setting} names no base model. Give that as model=, and this as lora.lora_restore_path."
        )
    # In the Hub's cache, this is the folder of one commit.
    folder = next(iter(adapter.files().tensors.values())).file.parent
    stored = adapter.base_keys | {"lora.lora_restore_path": str(folder), "hf_access_token": repository.token}
    stored |= {} if "tokenizer_path" in given else adapter.tokenizer_keys
    return _combine(given, _implied_by_adapter(stored | dict(given), trains=False), stored=stored, fixed=fixed)


def _on_run(run: StoredRun, given: Mapping[str, Any], fixed: Mapping[str, Any]) -> Settings:
    if refused := [key for key in given if key in ("weights", "weight_dtype") or key.startswith("lora.")]:
        raise UserError(f"{refused[0]} is fixed by the run. Leave it out.")
    stored = {key: value for key, value in run.settings.items() if key.partition(".")[0] in INFERENCE_KEYS}
    if any(key in given for key in EVAL_SOURCE_KEYS):
        stored = {key: value for key, value in stored.items() if key not in (*EVAL_SOURCE_KEYS, *OF_EVAL_SOURCE)}
    if not {**stored, **given, **fixed}.get("use_dpo"):
        stored["lora.lora_restore_path"] = None  # The checkpoint replaces that adapter. Only DPO's reference needs it.
        if stored.get("use_dpo"):
            stored["train_data_columns"] = stored["train_data_columns"][:-1]  # Without the rejected reply.
    # The run may have been trained on other devices, where a fraction of a sequence or a fused kernel made sense.
    batch_size = stored.pop("eval_per_device_batch_size") or run.settings["per_device_batch_size"]
    stored["per_device_batch_size"] = max(1, int(batch_size))
    stored["attention"] = stored["attention"].replace("flash", "autoselected")
    if "model" in given:
        stored["revision"] = None  # The base model has moved. Loading checks it against the run's digest.
    elif Path(stored["model"]).is_absolute() and not Path(stored["model"]).exists():
        raise UserError(f"The run's base model is no longer in {stored['model']}. Say where it is now with model=.")
    elif stored["model"] in presets() and not find_preset(stored["model"]):
        stored["model"] = presets()[stored["model"]].repo or stored["model"]  # A folder here has the preset's name.
    if "tokenizer_path" not in given and run.folder.has_tokenizer(run.manifest.tokenizer_files):
        stored |= {"tokenizer_path": str(run.folder.tokenizer), "tokenizer_revision": None, "chat_template_path": None}
    return _combine(given, stored=stored, fixed=fixed)
