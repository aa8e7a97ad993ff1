"""Compares the start-up time of a sweep over four learning rates with that of four commands.

usage: python scripts/benchmark_sweep.py [key=value ...]

Start-up is `startup` plus `compile` in each run's summary.json, which count from the start of the process. The sweep
and the commands each begin with an empty compilation cache, and are then timed with it filled. Further keys go to
every command. Exits 1 if a trial's losses are not those of its command.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sft

RATES = (1e-4, 3e-4, 1e-3, 3e-3)
KEYS = "model=smollm2-135m lora.enable_lora=true steps=2 max_target_length=64 eval_steps=1 report_prompts=0"


def run(command: str, rate: object, folder: Path, name: str) -> float:
    """Returns the wall time. The runs go in `folder / name`, and each command has a compilation cache of its own."""
    keys = [*KEYS.split(), f"train_file={folder}/sums.jsonl", "eval_holdout_fraction=0.1", f"learning_rate={rate}"]
    keys += [f"base_output_directory={folder / name}", f"jax_cache_dir={folder}/cache-{command}", *sys.argv[1:]]
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", f"sft.{command}", *keys], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def by_rate(*parents: Path) -> list[sft.Run]:
    runs = [run for parent in parents for run in sft.list_runs(parent)]
    return sorted(runs, key=lambda run: max(line.get("learning/current_learning_rate", 0) for line in run.metrics))


def start_up(runs: list[sft.Run]) -> list[float]:
    return [run.summary["seconds"]["startup"] + run.summary["seconds"]["compile"] for run in runs]


def losses(runs: list[sft.Run]) -> list[list[float | None]]:
    return [[line.get("learning/loss", line.get("eval/avg_loss")) for line in run.metrics] for run in runs]


def main(folder: Path) -> bool:
    rows = [{"prompt": f"What is {n} + {n}?", "completion": str(2 * n)} for n in range(100)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # Only the first command meets an empty cache, so the other three count in both comparisons.
    later, are_equal = [], True
    for cache in ("empty", "filled"):
        sweep_wall = run("sweep", list(RATES), folder, f"sweep-{cache}")
        first_wall = run("train", RATES[0], folder, f"first-{cache}")
        later = later or [run("train", rate, folder, "later") for rate in RATES[1:]]
        trials, alone = by_rate(folder / f"sweep-{cache}"), by_rate(folder / f"first-{cache}", folder / "later")
        print(f"With the cache {cache}:")
        for name, runs, wall in [("four commands", alone, first_wall + sum(later)), ("the sweep", trials, sweep_wall)]:
            parts = " + ".join(f"{seconds:.2f}" for seconds in start_up(runs))
            print(f"  {name:<14} start-up {parts} = {sum(start_up(runs)):.1f} s, of {wall:.1f} s in all")
        print(f"  The sweep's start-up is {sum(start_up(trials)) / sum(start_up(alone)):.2f} of the commands'.")
        are_equal &= losses(trials) == losses(alone)
    print("Each trial has the losses of its command." if are_equal else "THE LOSSES DIFFER.")
    return are_equal


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(Path(temporary)) else 1)
