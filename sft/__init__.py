"""Fine-tune Hugging Face language models in JAX.

run = sft.finetune(model="smollm2-135m", train_file="chats.jsonl")
"""

import importlib
from typing import TYPE_CHECKING, Any

from sft.errors import Interrupted, RunFailed, UserError
from sft.version import __version__ as __version__

if TYPE_CHECKING:
    from sft.api import Model, Run, Runs, finetune, list_runs, load, open_run, preview_data, run_sweep, write_report
    from sft.metrics.scores import score
    from sft.training.objectives.base import Objective

__all__ = [
    "Interrupted",
    "Model",
    "Objective",
    "Run",
    "RunFailed",
    "Runs",
    "UserError",
    "finetune",
    "list_runs",
    "load",
    "open_run",
    "preview_data",
    "run_sweep",
    "score",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        module = {"Objective": "sft.training.objectives.base", "score": "sft.metrics.scores"}.get(name, "sft.api")
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'sft' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
