"""The only code that imports Tunix."""

from sft.adapters.model import TunixMaxTextAdapter
from sft.adapters.trainer import PeftTrainer

__all__ = ["PeftTrainer", "TunixMaxTextAdapter"]
