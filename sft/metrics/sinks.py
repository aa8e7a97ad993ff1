"""Where metrics go."""

import abc
import json
import logging
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sft.errors import UserError
from sft.metrics.best import is_score
from sft.progress import terminal_bar

log = logging.getLogger(__name__)

Line = dict[str, Any]


class Sink(abc.ABC):
    def begin(self, history: Sequence[Line]) -> None:  # noqa: B027 (optional)
        """Called before the first step, with the lines that earlier attempts wrote."""

    @abc.abstractmethod
    def write(self, line: Line) -> None:
        """Takes a train line or an eval line of `metrics.jsonl`."""

    def write_example_losses(self, step: int, examples: np.ndarray, losses: np.ndarray) -> None:  # noqa: B027
        """Takes the numbers of an update's examples, and the loss of each. Optional."""

    def eval_progress(self, done: int, batches: int) -> None:  # noqa: B027 (optional)
        """Called after each eval batch."""

    def sync(self) -> None:  # noqa: B027 (optional)
        """Called before a checkpoint and at the end. Raises if lines that a resume needs cannot be stored."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Called once, however the run ends."""


class Guarded(Sink):
    """Switches a sink off at its first error, with a warning, so that no sink can end training."""

    def __init__(self, sink: Sink, name: object) -> None:
        self._sink, self._name, self._is_on = sink, name, True

    def begin(self, history: Sequence[Line]) -> None:
        self._call(self._sink.begin, history)

    def write(self, line: Line) -> None:
        self._call(self._sink.write, line)

    def eval_progress(self, done: int, batches: int) -> None:
        self._call(self._sink.eval_progress, done, batches)

    def close(self) -> None:
        self._is_on = True
        self._call(self._sink.close)

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._is_on:
                method(*arguments)
        except Exception as error:  # noqa: BLE001 (a sink's library may raise anything)
            self._is_on = False
            log.warning("Metrics no longer go to %s: %s", self._name, error)


class AppendingSink(Sink):
    """Appends to a file. What a full disk refuses is kept, and written with the next."""

    def __init__(self, path: Path) -> None:
        self._path, self._size, self._unwritten = path, path.stat().st_size if path.exists() else 0, b""

    def append(self, content: bytes) -> None:
        is_failing = bool(self._unwritten)
        self._unwritten += content
        try:
            self.sync()
        except OSError as error:
            if not is_failing:
                log.warning("Cannot write %s (%s). Training goes on, and tries again.", self._path, error.strerror)

    def sync(self) -> None:
        if self._unwritten:
            with self._path.open("ab") as file:
                file.truncate(self._size)  # Removes what a failed write left of a line.
                file.write(self._unwritten)
            self._size, self._unwritten = self._size + len(self._unwritten), b""


class JsonlSink(AppendingSink):
    def write(self, line: Line) -> None:
        self.append(json.dumps(line).encode() + b"\n")


class TensorBoardSink(Sink):
    """Rewrites its events from the history, so that a step that is run twice still has one value.

    It writes in the calling thread. tensorboardX's `SummaryWriter` blocks for ever once a write has killed its own.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._writer = folder, None

    def begin(self, history: Sequence[Line]) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._folder.mkdir(exist_ok=True)
        for file in self._folder.glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = EventsWriter(str(self._folder / "events"))
        for line in history:
            self.write(line)

    def write(self, line: Line) -> None:
        from tensorboardX.proto import event_pb2

        assert self._writer
        values = [{"tag": tag, "simple_value": line[tag]} for tag in line if tag != "step"]
        event = event_pb2.Event(wall_time=time.time(), step=line["step"], summary={"value": values})  # type: ignore
        self._writer.write_event(event)
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WandbSink(Sink):
    """All attempts at a run are one W&B run, whose id is kept in the run folder.

    Charts follow our `step` key and not W&B's own counter, which refuses a step that is run again after a kill.
    """

    def __init__(self, folder: Path, project: str, settings: dict[str, Any]) -> None:
        import wandb

        id_file = folder / "wandb_id.txt"
        run_id = id_file.read_text().strip() if id_file.exists() else None
        try:
            self._run = wandb.init(
                project=project,
                name=folder.name,
                dir=folder,
                config=settings,
                id=run_id or None,
                resume="allow",
                allow_val_change=True,
            )
        except wandb.Error as error:
            raise UserError(f"enable_wandb=true: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        id_file.write_text(self._run.id)
        self._run.define_metric("*", step_metric="step")

    def begin(self, history: Sequence[Line]) -> None:
        """Sends the lines that W&B lacks. A kill loses its buffer, and an offline run starts empty."""
        last, held = (self._run.summary.get("step", -1), self._run.step) if self._run.resumed else (-1, 0)
        for number, line in enumerate(history):
            # A step has up to two lines, so the count of lines that W&B holds decides for its last step.
            if line["step"] > last or (line["step"] == last and number >= held):
                self.write(line)

    def write(self, line: Line) -> None:
        self._run.log(line)

    def close(self) -> None:
        self._run.finish()


class ConsoleSink(Sink):
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, first_step: int, steps: int, devices: int, unit: str) -> None:
        """`unit` is what the eval loss is a mean over, such as tokens."""
        self._steps, self._devices, self._unit, self._status = steps, devices, unit, ""
        self._bar, self._first_line = None, None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {remaining} left{postfix}"
            self._bar = terminal_bar(steps, initial=first_step, bar_format=layout if steps else "{postfix}")

    def write(self, line: Line) -> None:
        if "eval/avg_loss" in line:
            loss, weight, seconds = line["eval/avg_loss"], line["eval/total_weights"], line["eval/seconds"]
            scores = "".join(f", {key[5:]} {line[key]:.4g}" for key in line if is_score(key))
            count = f"{round(weight, 3):,} {self._unit}"
            log.info("step %d: eval loss %.4f over %s%s, %.1f s", line["step"], loss, count, scores, seconds)
            return
        speed = line["perf/per_device_tokens_per_sec"] * self._devices
        self._status = f"loss {line['learning/loss']:.4f}, {speed:,.0f} tokens/s"
        if "learning/reward" in line:
            self._status = f"reward {line['learning/reward']:.4g} ± {line['learning/reward_std']:.2g}"
        if "learning/reply_length" in line:
            self._status += f", replies of {line['learning/reply_length']:.0f} tokens"
        if self._bar is None:
            step, seconds = line["step"], line["perf/step_time_seconds"] + line.get("perf/sampling_seconds", 0)
            # The pace so far includes evals and checkpoints.
            begun, since = self._first_line = self._first_line or (step - 1, time.monotonic() - seconds)
            left = tqdm.format_interval((self._steps - step) * (time.monotonic() - since) / (step - begun))
            log.info("step %d/%d: %s, %.3f s, %s left", step, self._steps, self._status, seconds, left)
        else:
            self._bar.set_postfix_str(self._status, refresh=False)
            self._bar.update()

    def eval_progress(self, done: int, batches: int) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"eval batch {done}/{batches}" if done < batches else self._status)
        elif batches >= 20 and done < batches and done % (batches // 4) == 0:
            log.info("eval batch %d/%d", done, batches)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
