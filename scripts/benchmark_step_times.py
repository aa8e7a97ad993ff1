"""Shows that eval does not leak into train step times, and that the parts of a run add up to its wall time.

usage: python scripts/benchmark_step_times.py [key=value ...]

Runs the same training with and without eval after every step, in alternating order. Exits 1 if a check fails.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SETTINGS = ["model=smollm2-135m", "steps=16", "max_target_length=256", "eval_steps=2", "enable_checkpointing=false"]
WARM_UP_STEPS = 2


def run(folder: Path, eval_interval: int) -> dict[str, Any]:
    keys = [
        *SETTINGS,
        *sys.argv[1:],
        f"eval_interval={eval_interval}",
        f"base_output_directory={folder}",
        "run_name=run",
    ]
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "sft.train", *keys], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as job:
        lines = [(time.perf_counter(), line) for line in job.stderr or []]
    wall = time.perf_counter() - started
    if job.returncode:
        sys.exit("".join(line for _, line in lines))
    # A step is logged as it ends, so the gaps between these lines are what timing from hook to hook would give.
    logged = [moment for moment, line in lines if line.startswith("step ") and "tokens/s" in line]
    metrics = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return {
        "steps": [line["perf/step_time_seconds"] for line in metrics if "learning/loss" in line][WARM_UP_STEPS:],
        "gaps": [later - earlier for earlier, later in itertools.pairwise(logged)][WARM_UP_STEPS:],
        "parts": json.loads((folder / "run/summary.json").read_text())["seconds"],
        "wall": wall,
    }


def main() -> int:
    runs: dict[int, list[dict[str, Any]]] = {-1: [], 1: []}
    for interval in (-1, 1, 1, -1):
        with tempfile.TemporaryDirectory() as folder:
            runs[interval].append(run(Path(folder), interval))

    def median(interval: int, key: str) -> float:
        return statistics.median(value for one in runs[interval] for value in one[key])

    print(f"{'median step, seconds':<24}{'no eval':>10}{'eval each step':>16}{'ratio':>8}")
    for name, key in [("as reported", "steps"), ("from end to end", "gaps")]:
        print(f"{name:<24}{median(-1, key):>10.3f}{median(1, key):>16.3f}{median(1, key) / median(-1, key):>8.3f}")
    everything = runs[-1] + runs[1]
    missing = max(abs(1 - sum(one["parts"].values()) / one["wall"]) for one in everything)
    other = max(one["parts"]["other"] / one["wall"] for one in everything)
    print(f"At worst, the parts are {missing:.1%} from the process's wall time, and 'other' is {other:.1%} of it.")
    return int(abs(median(1, "steps") / median(-1, "steps") - 1) > 0.05 or missing > 0.02 or other > 0.05)


if __name__ == "__main__":
    sys.exit(main())
