"""Shows that eval does not leak into train step times, and that the parts of a run add up to its wall time.

usage: python scripts/benchmark_step_times.py

Short runs with and without eval after every step take turns, since a shared machine's speed drifts by more than the
effect looked for. Then the demo runs as a command, and is timed from outside. Exits 1 if a check fails.
"""

import itertools
import logging
import statistics
import subprocess
import sys
import tempfile
import time

import sft

SETTINGS = {
    "model": "smollm2-135m",
    "steps": 4,
    "max_target_length": 128,
    "eval_steps": 1,
    "enable_checkpointing": False,
}
EVAL_INTERVALS = (-1, 1, 1, -1) * 4


class StepEnds(logging.Handler):
    """A step is logged as it ends, so the gaps between these moments are what timing from hook to hook would give."""

    def __init__(self) -> None:
        super().__init__()
        self.moments: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        if "tokens/s" in record.getMessage():
            self.moments.append(time.perf_counter())


def compare_step_times(folder: str) -> bool:
    reported: dict[int, list[float]] = {-1: [], 1: []}
    end_to_end: dict[int, list[float]] = {-1: [], 1: []}
    logger, ends = logging.getLogger("sft"), StepEnds()
    logger.setLevel(logging.INFO)
    logger.addHandler(ends)
    logger.propagate = False
    for number, interval in enumerate(EVAL_INTERVALS):
        ends.moments.clear()
        run = sft.finetune(**SETTINGS, eval_interval=interval, base_output_directory=folder, run_name=str(number))
        reported[interval] += [line["perf/step_time_seconds"] for line in run.metrics if "learning/loss" in line][1:]
        end_to_end[interval] += [later - earlier for earlier, later in itertools.pairwise(ends.moments)]

    print(f"{'median step, seconds':<24}{'no eval':>10}{'eval each step':>16}{'ratio':>8}")
    ratios = []
    for name, times in [("as reported", reported), ("from end to end", end_to_end)]:
        without, with_eval = statistics.median(times[-1]), statistics.median(times[1])
        ratios.append(with_eval / without)
        print(f"{name:<24}{without:>10.3f}{with_eval:>16.3f}{ratios[-1]:>8.3f}", flush=True)
    return abs(ratios[0] - 1) <= 0.05


def compare_wall_time(folder: str) -> bool:
    command = [
        sys.executable,
        "-m",
        "sft.train",
        "model=smollm2-135m",
        f"base_output_directory={folder}",
        "run_name=demo",
    ]
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    wall, parts = time.perf_counter() - started, sft.open_run(f"{folder}/demo").summary["seconds"]
    covered, other = sum(parts.values()) / wall, parts["other"] / wall
    print(f"The demo took {wall:.1f} s. Its parts add up to {covered:.1%} of that, and 'other' is {other:.1%}.")
    return abs(covered - 1) <= 0.02 and other <= 0.05


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not all([compare_step_times(temporary), compare_wall_time(temporary)]))
