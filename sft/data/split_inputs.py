"""Which sources a split reads, by the keys: files, a Hub data set, records from Python or the demo set."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sft.config.compression import plain_name
from sft.config.schema import DataKeys
from sft.data import generated
from sft.data.files.sources import Source, find_sources, hub_sources, object_source
from sft.errors import UserError


@dataclass(frozen=True)
class SplitInputs:
    """What is read for one split."""

    sources: list[Source]
    remarks: list[str] = field(default_factory=list)
    """On the files that were left out."""
    sets: dict[str, range] = field(default_factory=dict)
    """If several sets, or named ones, were given: each one's name and its sources."""
    apart: frozenset[str] = frozenset()


def check_files_exist(config: DataKeys, objects: Mapping[str, Any]) -> None:
    """Finds a mistyped path without a tokenizer, and so before anything is asked of the Hub."""
    for split in ("train", "eval"):
        if f"{split}_file" not in objects:
            for pattern in config.files(split):
                find_sources(f"{split}_file", pattern, config)


def find_inputs(split: str, config: DataKeys, objects: Mapping[str, Any], hub_token: str | None) -> SplitInputs:
    inputs = _find_sources(split, config, objects, hub_token)
    if split != "eval" or not config.eval_sets:
        return inputs
    sources = list(inputs.sources)
    for name, own in config.eval_sets.items():
        if name not in inputs.sets:
            sets = f"Its sets are {', '.join(inputs.sets)}." if inputs.sets else 'Name its sets: "{name: a.csv}".'
            raise UserError(f"eval_sets: eval_file has no set called {name}. {sets}")
        for index in inputs.sets[name]:
            changes = {"system_prompt": own.get("system_prompt"), "columns": own.get("eval_data_columns")}
            sources[index] = replace(sources[index], **changes)
    # If every set has keys of its own, the first is the headline.
    apart = list(config.eval_sets) if inputs.sets.keys() - config.eval_sets.keys() else list(inputs.sets)[1:]
    return replace(inputs, sources=sources, apart=frozenset(apart))


def _find_sources(split: str, config: DataKeys, objects: Mapping[str, Any], hub_token: str | None) -> SplitInputs:
    key = f"{split}_file"
    hub_split = config.train_split if split == "train" else config.hf_eval_split
    given = objects.get(key, getattr(config, key))
    if split == "eval" and isinstance(given, Mapping):
        _check_named_sets(given)
        return _inputs_of_sets(key, given, config)
    if key in objects:
        return SplitInputs([object_source(key, given)])
    if config.hf_path and hub_split:
        return SplitInputs(hub_sources(config, hub_split, hub_token))
    if config.is_demo and not config.files(split):
        train_records, eval_records = generated.demo_rows()
        return SplitInputs([object_source(f"demo-{split}", train_records if split == "train" else eval_records)])
    patterns = {}
    for number, pattern in enumerate(config.files(split), 1):
        name = Path(plain_name(pattern)).stem
        patterns[f"{name}-{number}" if name in patterns else name] = pattern
    inputs = _inputs_of_sets(key, patterns, config)
    return inputs if len(patterns) > 1 else replace(inputs, sets={})


def _inputs_of_sets(key: str, named: Mapping[str, Any], config: DataKeys) -> SplitInputs:
    """Each set is a path or records in memory."""
    sources, remarks, sets = [], [], {}
    for name, given in named.items():
        first = len(sources)
        if isinstance(given, str | os.PathLike):
            found, remark = find_sources(key, os.fspath(given), config)
            sources += found
            remarks += [remark] if remark else []
        else:
            sources.append(object_source(f"{key}[{name}]", given))
        sets[name] = range(first, len(sources))
    return SplitInputs(sources, remarks, sets)


def _check_named_sets(named: Mapping[Any, Any]) -> None:
    usage = 'A dict names sets, as in eval_file={"news": rows, "chat": "chat.jsonl"}.'
    if not named:
        raise UserError(f"eval_file is empty. {usage}")
    for name, given in named.items():
        if not (isinstance(name, str) and name.strip()) or "/" in name:
            raise UserError(f"eval_file: {name!r} cannot name a set in eval/NAME/avg_loss. Use text with no slash.")
        if isinstance(given, list) and given and isinstance(given[0], str):
            raise UserError(f"eval_file: {name} is a list of texts. {usage} For columns, give a DataFrame.")
