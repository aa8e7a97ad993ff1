"""The Python interface. JAX is imported only once a job's settings have passed their checks."""

from sft.api.model import Model, predict_once, sample_once
from sft.api.runs import Run, Runs, list_runs, load, open_run, write_report
from sft.api.training import finetune, preview_data, run_sweep, sweep_from

__all__ = [
    "Model",
    "Run",
    "Runs",
    "finetune",
    "list_runs",
    "load",
    "open_run",
    "predict_once",
    "preview_data",
    "run_sweep",
    "sample_once",
    "sweep_from",
    "write_report",
]
