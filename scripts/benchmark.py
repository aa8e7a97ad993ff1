"""Times us, TRL and stock Tunix on the CPU, in turn, on the same model and data. Run nothing else meanwhile.

Each is a process of its own, timed from outside by the lines that it prints as steps end. A shared machine drifts, so
the trainers take turns for several rounds, and each ratio is the median of the rounds' ratios.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import numpy as np

import sft
from scripts.peers.common import LENGTH

ROOT = Path(__file__).parent.parent
WARM_UP_STEPS = 2
STEP_LINE = re.compile(r"^step \d+(?:/\d+)?: loss [\d.]+, (?:(\d+) real tokens)?")


@dataclass(frozen=True)
class Result:
    first_step_seconds: float
    peak_gib: float
    tokens_per_second: float
    flops_per_token: float = 0.0


def measure_matmul_rate() -> float:
    """FLOP/s of the best of several large float32 products, through NumPy's BLAS."""
    a, seconds = np.ones((3072, 3072), np.float32), []
    for _ in range(6):
        started = time.perf_counter()
        np.matmul(a, a)
        seconds.append(time.perf_counter() - started)
    return 2 * len(a) ** 3 / min(seconds)


def watch(command: list[str], cache: Path) -> tuple[list[float], list[int], float]:
    """When each step ended, the tokens that each reported, and the peak memory in GiB."""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
    started, ends, tokens, output = time.perf_counter(), [], [], []
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            output.append(line)
            if match := STEP_LINE.match(line):
                ends.append(time.perf_counter() - started)
                tokens.append(int(match[1] or 0))
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(output[-30:])}")
    return ends, tokens, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def run(trainer: str, method: str, options: argparse.Namespace, folder: Path) -> Result:
    cache, flops_per_token = folder / f"{trainer}-{method}-compiled", 0.0
    if trainer == "sft":
        output = tempfile.mkdtemp(dir=folder)
        keys = {"model": options.model, "train_file": options.train_file, "steps": options.steps}
        keys |= {"per_device_batch_size": 2, "max_target_length": LENGTH, "lora.enable_lora": method == "lora"}
        keys |= {"enable_checkpointing": False, "base_output_directory": output, "run_name": "run"}
        ends, _, peak = watch([sys.executable, "-m", "sft.train", *(f"{k}={v}" for k, v in keys.items())], cache)
        lines = sft.open_run(f"{output}/run").metrics
        tokens = [line["perf/tokens"] for line in lines]
        flops = sum(line["perf/per_device_tflops_per_sec"] * line["perf/step_time_seconds"] for line in lines) * 1e12
        flops_per_token = flops / sum(tokens)
    else:
        python, shape = (options.trl_python, options.trl_shape) if trainer == "trl" else (sys.executable, (4, 1))
        arguments = [options.model, options.train_file, method, options.steps, *shape]
        ends, tokens, peak = watch([python, "-m", f"scripts.peers.{trainer}_peer", *map(str, arguments)], cache)
    speed = sum(tokens[WARM_UP_STEPS:]) / (ends[-1] - ends[WARM_UP_STEPS - 1])
    return Result(ends[0], peak, speed, flops_per_token)


def print_table(method: str, results: dict[str, list[Result]], rate: float) -> None:
    ours = results["sft"]
    for trainer, rounds in results.items():
        speed = statistics.median(result.tokens_per_second for result in rounds)
        ratios = [a.tokens_per_second / b.tokens_per_second for a, b in zip(ours, rounds, strict=True)]
        warm = [result.first_step_seconds for result in rounds[1:]]
        cells = [
            method,
            trainer,
            f"{speed:.0f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if trainer != "sft" else "",
            f"{speed * ours[0].flops_per_token / rate:.0%}",
            f"{max(result.peak_gib for result in rounds):.1f}",
            f"{rounds[0].first_step_seconds:.0f}",
            f"{statistics.median(warm):.0f}" if warm else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("train_file", type=lambda path: Path(path).resolve(), help='JSONL of {"messages": [...]}')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama: Hub id or folder")
    parser.add_argument("--methods", nargs="+", default=["full", "lora"], choices=["full", "lora"])
    parser.add_argument("--peers", nargs="*", default=["trl", "tunix"], choices=["trl", "tunix"])
    parser.add_argument("--steps", type=int, default=8, help=f"of which the first {WARM_UP_STEPS} are not timed")
    parser.add_argument("--rounds", type=int, default=3, help="the first compiles; later ones start warm")
    parser.add_argument("--trl-shape", type=int, nargs=2, default=(1, 4), help="rows a batch, and batches an update")
    parser.add_argument("--trl-python", default=sys.executable, help="to run TRL in an environment of its own")
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than {WARM_UP_STEPS}")
    if not Path(options.model).is_dir():
        options.model = huggingface_hub.snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
    options.model = Path(options.model).resolve()

    print(
        "| Method | Trainer | Real tokens/s | Ours over it | Matmul rate | Peak GiB | First step: cold, s | Warm, s |"
    )
    print("|---" * 8 + "|")
    for method in options.methods:
        results: dict[str, list[Result]] = defaultdict(list)
        rates = []
        with tempfile.TemporaryDirectory() as folder:
            for trainer in ["sft", *options.peers] * options.rounds:
                rates.append(measure_matmul_rate())
                results[trainer].append(run(trainer, method, options, Path(folder)))
                print(f"{method} {trainer}: {results[trainer][-1]}, {rates[-1] / 1e9:.0f} GFLOP/s", file=sys.stderr)
        print_table(method, results, statistics.median(rates))


if __name__ == "__main__":
    main()
