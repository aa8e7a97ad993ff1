"""Each training example's loss, every time that a step saw it. A run keeps them to find its suspect rows."""

import os
from pathlib import Path

import numpy as np

from sft.metrics.sinks import AppendingSink, Line

VISIT = np.dtype([("step", "<u4"), ("example", "<u4"), ("loss", "<f4")])
"""The file is an array of these with no header, in the order of the steps. A loss is from before its step's update."""


def read_visits(path: Path) -> np.ndarray:
    """Leaves out the part of an entry that a killed run may have left at the end."""
    return np.fromfile(path, VISIT) if path.exists() else np.empty(0, VISIT)


class ExampleLossSink(AppendingSink):
    def __init__(self, path: Path, first_step: int) -> None:
        """Drops what an earlier attempt wrote after `first_step`, since those steps are about to run again."""
        if path.exists():
            visits = read_visits(path)
            os.truncate(path, visits[visits["step"] <= first_step].nbytes)
        super().__init__(path)

    def write(self, line: Line) -> None:
        """The lines hold only means."""

    def write_example_losses(self, step: int, examples: np.ndarray, losses: np.ndarray) -> None:
        visits = np.empty(len(examples), VISIT)
        visits["step"], visits["example"], visits["loss"] = step, examples, losses
        self.append(visits.tobytes())
