"""Reading YAML: the user's, and the presets, rules and recipes that ship in configs/."""

import copy
import functools
import re
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from sft.config.text import read_text
from sft.errors import UserError


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to type, since YAML reads `1e-4` as text and `007` as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        reason = re.sub(r"\s+in \".*", "", str(error), flags=re.DOTALL)
        raise UserError(f"{where}: not valid YAML: {reason}.") from error


def read_yaml(path: str | Path) -> dict[str, Any]:
    """A user's file of `key: value` lines, with every scalar as text."""
    content = parse_yaml(read_text(path, encoding_key=None), str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected lines of `key: value`.")
    return content


def shipped(name: str) -> Any:
    return copy.deepcopy(_parse_shipped(name))


@functools.cache
def _parse_shipped(name: str) -> Any:
    return yaml.safe_load((resources.files("sft.configs") / f"{name}.yml").read_text(encoding="utf-8"))


def shipped_names(folder: str) -> list[str]:
    entries = (resources.files("sft.configs") / folder).iterdir()
    return sorted(entry.name.removesuffix(".yml") for entry in entries if entry.name.endswith(".yml"))
