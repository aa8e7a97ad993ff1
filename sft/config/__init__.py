"""The settings of a run. Nothing here imports JAX, so a typo is reported at once."""

from sft.config.load import load_config, parse_arguments
from sft.config.schema import MESH_AXES, Config, LoraConfig

__all__ = ["MESH_AXES", "Config", "LoraConfig", "load_config", "parse_arguments"]
