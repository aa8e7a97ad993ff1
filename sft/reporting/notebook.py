"""A progress bar and a loss curve that update in a notebook's cell, with no widget extension."""

import datetime
import math
import sys
import time
from collections.abc import Sequence

from sft.metrics.sinks import Line, Sink
from sft.reporting import render
from sft.reporting.charts import loss_chart

REFRESH_SECONDS = 1.0
# Drawing a long curve takes a while, and must not hold up the steps.
DRAWING_SHARE = 0.02


def is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class NotebookSink(Sink):
    def __init__(self, steps: int, devices: int) -> None:
        from IPython.display import DisplayHandle

        self._steps, self._devices, self._handle = steps, devices, DisplayHandle()
        self._lines: list[Line] = []
        self._step, self._status, self._next_drawing = 0, "Loading the model and compiling.", -math.inf
        self._handle.display(self._content(self._status), raw=True)

    def begin(self, history: Sequence[Line]) -> None:
        self._lines, self._step = list(history), history[-1]["step"] if history else 0

    def write(self, line: Line) -> None:
        self._lines.append(line)
        if "learning/loss" in line:
            self._step, speed = line["step"], line["perf/per_device_tokens_per_sec"] * self._devices
            seconds = line["perf/step_time_seconds"] + line.get("perf/sampling_seconds", 0)
            left = datetime.timedelta(seconds=round((self._steps - self._step) * seconds))
            self._status = f"step {self._step}/{self._steps}, loss {line['learning/loss']:.4f}, {speed:,.0f} tokens/s"
            if "learning/reward" in line:
                self._status += f", reward {line['learning/reward']:.4g}"
            self._status += f", {left} left" * (self._step < self._steps)
        self._draw(self._status)

    def eval_progress(self, done: int, batches: int) -> None:
        self._draw(f"step {self._step}/{self._steps}, eval batch {done}/{batches}")

    def close(self) -> None:
        self._handle.update(self._content(self._status), raw=True)

    def _draw(self, status: str) -> None:
        if (started := time.perf_counter()) >= self._next_drawing:
            self._handle.update(self._content(status), raw=True)
            self._next_drawing = started + max(REFRESH_SECONDS, (time.perf_counter() - started) / DRAWING_SHARE)

    def _content(self, status: str) -> dict[str, str]:
        html = render("progress", self._step, self._steps, status, loss_chart(self._lines))
        return {"text/html": html, "text/plain": status}
