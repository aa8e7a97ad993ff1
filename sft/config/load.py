"""From a command line or keyword arguments to a checked `Config`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from sft.config.files import parse_yaml, read_yaml, shipped
from sft.config.maxtext import without_maxtext_keys
from sft.config.presets import find_preset, presets
from sft.config.schema import Config, DpoConfig, LoraConfig, RlConfig
from sft.config.text import read_text
from sft.errors import UserError, did_you_mean

GROUPS = {"lora": LoraConfig, "dpo": DpoConfig, "rl": RlConfig}
FIELDS: dict[str, FieldInfo] = {
    **{key: field for key, field in Config.model_fields.items() if key not in GROUPS},
    **{f"{name}.{key}": field for name, group in GROUPS.items() for key, field in group.model_fields.items()},
}
ALIASES = {"model_name": "model"}
# The schema cannot type the values in these mappings, so YAML does.
UNTYPED_KEYS = ("chat_template_kwargs", "formatting_func_kwargs")
SYSTEM_KEYS = {"system_prompt", "system_prompt_file", "data_encoding"}
EVAL_SET_KEYS = ("eval_metrics", "system_prompt", "system_prompt_file", "eval_data_columns")
REPLACED_SOURCES = {
    "train_file": ("hf_path", "hf_name", "hf_data_dir", "train_split", "hf_eval_split"),
    "eval_file": ("hf_eval_split",),
    "eval_holdout_fraction": ("hf_eval_split",),
}


def read_keys_file(path: str) -> dict[str, Any]:
    """The keys of a YAML file, flat."""
    keys = flatten(read_yaml(path))
    for key in UNTYPED_KEYS:
        if isinstance(keys.get(key), dict):
            keys[key] = flatten(yaml.safe_load(read_text(path, encoding_key=None)))[key]
    return keys


def parse_arguments(
    arguments: Sequence[str], read_file: Callable[[str], dict[str, Any]] = read_keys_file
) -> dict[str, Any]:
    """The keys of `[file.yml] key=value ...`. The command line overrides the file, and a later key an earlier one."""
    from_files, typed = {}, {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if equals and not key.startswith("-"):
            typed |= flatten({key: value})
        elif argument.lower().endswith((".yml", ".yaml")) and not equals:
            from_files |= read_file(argument)
        else:
            example = f"{key.lstrip('-').replace('-', '_')}={value or '...'}" if key.startswith("-") else "steps=10"
            raise UserError(f"Cannot read {argument!r}. Settings are written key=value, such as {example}")
    # Data that is named on the command line replaces the file's, as when MaxText's sft.yml names a Hub data set.
    replaced = {key for typed_key, keys in REPLACED_SOURCES.items() if typed.get(typed_key) for key in keys}
    return {key: value for key, value in from_files.items() if key not in replaced} | typed


def flatten(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Writes `{"lora": {"lora_rank": 4}}` as `{"lora.lora_rank": 4}`, and aliases as the keys they stand for."""

    def walk(prefix: str, mapping: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in mapping.items():
            if isinstance(value, Mapping) and prefix + key not in FIELDS:
                yield from walk(f"{prefix}{key}.", value)
            else:
                yield ALIASES.get(prefix + key, prefix + key), value

    return dict(walk("", keys))


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`, with the keys in the same order."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        group, dot, name = key.partition(".")
        if dot:
            nested.setdefault(group, {})[name] = value
        else:
            nested[key] = value
    return nested


def read_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keys, flat and under their own names, with lists and nulls parsed. Refuses an unknown key."""
    given = {key: _read_value(key, value) for key, value in without_maxtext_keys(flatten(keys), FIELDS).items()}
    if isinstance(name := given.get("model"), str) and find_preset(name) and find_preset(name.lower()):
        given["model"] = name.lower()
    if str(given.get("gradient_accumulation_steps")).lower() == "auto":
        given |= {"gradient_accumulation_steps": 1, "split_batch_to_fit": True}
    if path := given.get("system_prompt_file"):
        encoding = validate({"model": "-"} | {key: given[key] for key in SYSTEM_KEYS & given.keys()}).data_encoding
        given |= {"system_prompt": _read_system_prompt(path, encoding), "system_prompt_file": None}
    if given.get("eval_sets") is not None:
        given["eval_sets"] = _read_eval_sets(given["eval_sets"], given.get("data_encoding")) or None
    return given


def load_config(keys: Mapping[str, Any]) -> Config:
    """Checks `keys`, and fills in training's defaults that depend on other keys."""
    given = read_keys(keys)
    return validate(given | dependent_defaults(validate(given), given))


def validate(flat: Mapping[str, Any]) -> Config:
    """The one place where a `Config` is made."""
    if not flat.get("model"):
        raise UserError(f"Set model= to a Hub id, a Hugging Face folder or a preset: {', '.join(presets())}.")
    try:
        return Config.model_validate(nest(flat))
    except ValidationError as error:
        # Of train_file's several forms, the one that was meant has the most specific complaint.
        first = max(error.errors(), key=lambda found: len(found["loc"]) * (found["loc"][:1] == ("train_file",)))
        if not first["loc"]:
            raise UserError(first["msg"].removeprefix("Value error, ")) from error
        key = ".".join(map(str, first["loc"][: 2 if first["loc"][0] in GROUPS else 1]))
        raise UserError(f"{key}={flat[key]}: {first['msg']}. {FIELDS[key].description}") from error


def stored_values(config: Config) -> dict[str, Any]:
    """Every key but the Hub token, flat, as JSON and YAML hold it."""
    return flatten(config.model_dump(mode="json"))


def dependent_defaults(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Training's defaults that depend on other keys, for the keys that `given` leaves unset."""
    defaults: dict[str, Any] = {}
    if config.lr_schedule_type == "constant":
        defaults["warmup_steps_fraction"] = 0.0
    elif config.recipe:
        defaults["warmup_steps_fraction"] = 0.1
    if not config.has_eval_data:
        defaults["eval_interval"] = -1
    if config.reward and config.evaluates:
        defaults["best_metric"] = "reward"
    if config.lr_schedule_type == "linear":
        defaults["learning_rate_final_fraction"] = 0.0
    if recipe := config.recipe:
        defaults |= shipped(f"recipes/{recipe}")
        if config.lora.enable_lora:
            defaults |= shipped(f"recipes/{recipe}-lora")
    if "num_epoch" in given:
        defaults.pop("steps", None)
    return {key: value for key, value in defaults.items() if given.get(key) is None}


def defaults_for(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each key's default, for a run with these settings."""
    plain = {key: None if field.is_required() else field.default for key, field in FIELDS.items()}
    return plain | dependent_defaults(validate({key: settings[key] for key in settings.keys() & FIELDS}), {})


def _read_value(key: str, value: Any) -> Any:
    if key not in FIELDS:
        raise UserError(_unknown_key(key))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if key == "eval_file" and isinstance(value, Mapping):
        return {str(name): os.fspath(path) if isinstance(path, os.PathLike) else path for name, path in value.items()}
    if key in ("train_file", "eval_file") and isinstance(value, Mapping | list | tuple):
        return {str(path): share for path, share in value.items()} if isinstance(value, Mapping) else [*map(str, value)]
    if not isinstance(value, str):
        return value
    if key in ("train_file", "eval_file") and re.fullmatch(r"\{.*\}|\[.*\]", value, re.DOTALL):
        return parse_yaml(value, key)
    if key == "trainable_parameters_mask" and not value.startswith("["):
        return [value] if value else []
    if value in ("", "null", "None", "~") and type(None) in get_args(FIELDS[key].annotation):
        if key == "train_file" and not value:
            # Most likely an unset shell variable; training on the demo instead would go unnoticed.
            raise UserError("train_file is empty. Give a file, or leave the key out to train on the demo set.")
        return None
    if value.strip("'\"") in get_args(FIELDS[key].annotation):
        return value.strip("'\"")  # MaxText reads each value as YAML, so its scripts may quote a choice.
    if key in UNTYPED_KEYS:
        parse_yaml(value, key)  # Explains a syntax error.
        return yaml.safe_load(value)
    if isinstance(FIELDS[key].default, tuple):
        return _parse_list(key, value)
    return value


def read_list(key: str, value: Any) -> list[str]:
    """A command's own list of names, in the forms that a key's list takes."""
    entries = _parse_list(key, value) if isinstance(value, str) else value or []
    if not (isinstance(entries, list | tuple) and all(isinstance(entry, str) for entry in entries)):
        raise UserError(f"{key}={value}: expected a name, or a list of names.")
    return list(entries)


def _parse_list(key: str, text: str) -> Any:
    return parse_yaml(text if text.startswith("[") else f"[{text}]", key)


def _read_eval_sets(sets: Any, encoding: str | None) -> dict[str, dict[str, Any]]:
    """Each set keeps only the keys that it gives. An empty `system_prompt` means none."""
    sets = parse_yaml(sets, "eval_sets") if isinstance(sets, str) else sets
    if not (isinstance(sets, Mapping) and all(isinstance(own, Mapping) for own in sets.values())):
        raise UserError(f"eval_sets={sets}: give each set's name and its keys. {FIELDS['eval_sets'].description}")
    found = {}
    for name, own in sets.items():
        if unknown := [key for key in own if key not in EVAL_SET_KEYS]:
            raise UserError(f"eval_sets: {name} cannot have its own {unknown[0]}. Use {', '.join(EVAL_SET_KEYS)}.")
        values = read_keys({**own, "data_encoding": encoding})
        checked = stored_values(validate({"model": "-"} | values))
        found[str(name)] = {key: checked[key] for key in ("eval_metrics", "eval_data_columns") if key in values}
        if "system_prompt" in values:
            found[str(name)]["system_prompt"] = checked["system_prompt"] or ""
    return found


def _unknown_key(key: str) -> str:
    if key == "lora":
        return "lora is a group of keys. Did you mean lora.enable_lora=true?"
    if grouped := next((f"{group}.{key}" for group in GROUPS if f"{group}.{key}" in FIELDS), None):
        return f"Unknown key {key}. Did you mean {grouped}?"
    nearest = did_you_mean(key, [*FIELDS, *ALIASES])
    return f"Unknown key {key}.{nearest} --help lists the keys."


def _read_system_prompt(path: str, encoding: str | None) -> str:
    if not (text := read_text(path, encoding).strip()):
        raise UserError(f"system_prompt_file={path} is empty.")
    return text
