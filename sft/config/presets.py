"""Models whose shape is known without a download."""

import functools
from dataclasses import dataclass
from typing import Any

from sft.config.files import shipped, shipped_names


@dataclass(frozen=True)
class Preset:
    repo: str | None
    """The Hub id; None for a shape that nobody has trained."""
    hf_config: dict[str, Any]


@functools.cache
def presets() -> dict[str, Preset]:
    found = {}
    for shape in (shipped(f"models/{name}") for name in shipped_names("models")):
        for name, variant in shape["presets"].items():
            found[name] = Preset(variant.pop("repo"), shape["config"] | variant)
    return found
