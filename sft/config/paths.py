"""The keys that hold paths."""

import glob
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sft.config.presets import find_preset
from sft.config.schema import SHIPPED_TEMPLATE

PATH_KEYS = ("model", "teacher_model", "tokenizer_path", "chat_template_path", "lora.lora_restore_path")
PATH_KEYS += ("load_parameters_path", "train_file", "eval_file", "hf_path")


def map_paths(values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """The keys of the flat `values` that may hold paths, with `change` applied to each path or Hub id."""

    def changed(key: str, value: Any) -> Any:
        if isinstance(value, Mapping) and key == "eval_file":
            return {name: change(path) for name, path in value.items()}
        if isinstance(value, Mapping):
            return {change(path): share for path, share in value.items()}
        return change(value) if isinstance(value, str) else [change(path) for path in value]

    found = {key: changed(key, values[key]) for key in PATH_KEYS if values.get(key)}
    if values.get("chat_template_path") == SHIPPED_TEMPLATE:
        found["chat_template_path"] = SHIPPED_TEMPLATE  # A name, even beside a file or folder that is called so.
    for key in filter(values.get, ("eval_metrics", "reward")):
        entries = (entry.rpartition(":") for entry in values[key])
        found[key] = [f"{change(source)}:{name}" if source else name for source, _, name in entries]
    if ":" in (values.get("formatting_func_path") or ""):
        source, _, name = values["formatting_func_path"].rpartition(":")
        found["formatting_func_path"] = f"{change(source)}:{name}"
    if isinstance(template := (values.get("formatting_func_kwargs") or {}).get("template_path"), str):
        found["formatting_func_kwargs"] = values["formatting_func_kwargs"] | {"template_path": change(template)}
    if values.get("eval_sets"):
        found["eval_sets"] = {name: own | map_paths(own, change) for name, own in values["eval_sets"].items()}
    return found


def absolute_paths(values: Mapping[str, Any]) -> list[str]:
    """Every absolute path in the flat `values`."""
    found: list[str] = []
    map_paths(values, lambda path: found.append(path) or path)
    return [path for path in found if Path(path).is_absolute()]


def names_files(path: str) -> bool:
    """Whether there is a file or folder at `path`, which may be a glob."""
    expanded = Path(path).expanduser()
    return expanded.exists() or any(glob.iglob(str(expanded), recursive=True))  # noqa: PTH207


def absolute(value: str) -> str:
    """A path that holds from any working directory. A preset, a Hub id or a URL stays as it is."""
    return str(Path(value).expanduser().resolve()) if names_files(value) and not find_preset(value) else value
