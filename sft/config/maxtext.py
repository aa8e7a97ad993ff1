"""Keys of MaxText that this tool lacks: accepted where they change nothing that is learned, and refused otherwise."""

import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any

from sft.config.files import shipped
from sft.errors import UserError

log = logging.getLogger(__name__)

WORDS = {"true": 1.0, "false": 0.0, "": None, "null": None, "none": None, "~": None}
# With these as `hf_path`, MaxText reads the files that other keys name.
FILE_FORMATS = ("parquet", "json", "csv", "arrow", "text")
FILE_KEYS = {"hf_train_files": "train_file", "hf_eval_files": "eval_file"}
# The data set of MaxText's sft.yml. It has no split `train`, and MaxText's commands leave its split to that file.
ULTRACHAT = "HuggingFaceH4/ultrachat_200k"


def without_maxtext_keys(keys: Mapping[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """Returns the keys that are left to check. One error names all that are refused, so one edit mends a command."""
    # MaxText writes 0 for "unset". Its sft.yml does so for the adapter's size, beside enable_lora=false.
    zeros = ["eval_per_device_batch_size"]
    zeros += ["lora.lora_rank", "lora.lora_alpha"] if _plain(keys.get("lora.enable_lora")) == 0 else []
    keys = {key: value for key, value in keys.items() if not (key in zeros and _plain(value) == 0)}
    keys = _with_our_data_keys(keys)
    if not (foreign := [key for key in keys if key not in ours and key in _known_keys()]):
        return keys
    fixed, advice = _table()["fixed"], _table()["advice"]
    refusals = []
    for key in foreign:
        way_out = advice.get(key, "Leave it out.")
        if key in fixed and _plain(keys[key]) == _plain(fixed[key]):
            continue
        if key in _table()["any_value"].split():
            if key in advice:
                log.warning("%s=%s is not followed. %s", key, keys[key], way_out)
        elif key not in fixed:
            refusals.append(f"{key} is a MaxText key that this tool does not have. {way_out}")
        else:
            only = "empty" if fixed[key] is None else str(fixed[key]).lower()
            refusals.append(f"{key}={keys[key]}: {key} is a MaxText key that can only be {only} here. {way_out}")
    if refusals:
        raise UserError("\n".join(refusals))
    log.info("These MaxText keys change nothing here: %s.", ", ".join(foreign))
    return {key: value for key, value in keys.items() if key not in foreign}


def _with_our_data_keys(keys: dict[str, Any]) -> dict[str, Any]:
    hf_path = keys.get("hf_path")
    if keys.get("dataset_type") == "grain" and hf_path:
        keys = keys | {"dataset_type": "hf"}  # Which of its pipelines MaxText reads `hf_path` with.
    if keys.get("eval_image_column") == keys.get("train_image_column"):
        keys = {key: value for key, value in keys.items() if key != "eval_image_column"}
    if not isinstance(hf_path, str):
        return keys
    if hf_path in FILE_FORMATS and keys.get("hf_train_files"):
        files = {ours: keys[theirs] for theirs, ours in FILE_KEYS.items() if keys.get(theirs)}
        replaced = ("hf_path", "train_split", "hf_eval_split", *FILE_KEYS)
        return {key: value for key, value in keys.items() if key not in replaced} | files
    return {"train_split": "train_sft"} | keys if hf_path == ULTRACHAT else keys


@functools.cache
def _table() -> dict[str, Any]:
    return shipped("maxtext_keys")


@functools.cache
def _known_keys() -> set[str]:
    return {*_table()["fixed"], *_table()["advice"], *_table()["any_value"].split(), *_table()["others"].split()}


def _plain(value: Any) -> float | str | None:
    """One form for each way to write a value, such as `True`, `true` and `1`."""
    text = str(value).lower()
    try:
        return float(text)
    except ValueError:
        return WORDS.get(text, text)
