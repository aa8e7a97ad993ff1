"""Times us, TRL and stock Tunix on the CPU, in turn, on the same model and data. Run nothing else meanwhile.

Each is a process of its own, timed from outside by the lines that it prints as steps end. A shared machine drifts, so
the trainers take turns for several rounds, and each ratio is the median of the rounds' ratios.
"""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

import sft

ROOT = Path(__file__).parent.parent
WARM_UP_STEPS = 2
PEER_LENGTH = 1024  # TRL's default.
STEP_LINE = re.compile(r"^step \d+(?:/\d+)?: loss [\d.]+, (?:(\d+) real tokens)?")
REFERENCE_LINE = re.compile(r"scored (\d+) train pairs in ([\d.]+) s")


@dataclass(frozen=True)
class Result:
    first_step_seconds: float
    peak_gib: float
    tokens_per_second: float
    examples_per_second: float
    flops_per_token: float = 0.0


class Rate(NamedTuple):
    """FLOP/s of the fastest library's large products."""

    best: float
    sustained: float


def measure_matmul_rate(dtype: str) -> Rate:
    """It runs apart, so that no library's threads stay around."""
    command = [sys.executable, "-m", "scripts.peers.matmul", dtype]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    return Rate(*map(float, output.split()))


def watch(command: list[str], cache: Path) -> tuple[list[float], list[int], float, str]:
    """When each step ended, the tokens that each reported, the peak memory in GiB, and the output."""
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
    return ends, tokens, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), "".join(output)


def run(trainer: str, method: str, shape: tuple[int, int], options: argparse.Namespace, folder: Path) -> Result:
    """`shape` is a peer's examples in a batch, and its batches in an update."""
    cache, flops_per_token = folder / f"{trainer}-{method}-compiled", 0.0
    if trainer == "sft":
        output = tempfile.mkdtemp(dir=folder)
        keys = {"model": options.model, "train_file": options.train_file, "steps": options.steps}
        keys |= {"per_device_batch_size": options.rows, "max_target_length": options.length}
        keys |= {"lora.enable_lora": method == "lora", "dtype": options.our_dtype or options.dtype}
        keys |= {"enable_checkpointing": False, "base_output_directory": output, "run_name": "run"}
        keys |= {"use_dpo": options.dpo}
        ends, _, peak, log = watch([sys.executable, "-m", "sft.train", *(f"{k}={v}" for k, v in keys.items())], cache)
        lines = sft.open_run(f"{output}/run").metrics
        tokens, examples = ([line[f"perf/{key}"] for line in lines] for key in ("tokens", "examples"))
        flops = sum(line["perf/per_device_tflops_per_sec"] * line["perf/step_time_seconds"] for line in lines) * 1e12
        flops_per_token = flops / sum(tokens)
        if scored := REFERENCE_LINE.search(log):
            # Our reference pass comes before the steps, so each step is charged its share, compiling included.
            ends = [end + sum(examples[: n + 1]) * float(scored[2]) / int(scored[1]) for n, end in enumerate(ends)]
    else:
        python = options.trl_python if trainer == "trl" else sys.executable
        length = PEER_LENGTH if options.length == "auto" else options.length
        arguments = [options.model, options.train_file, method, options.steps, *shape, length, options.dtype]
        peer = "trl_dpo" if options.dpo else trainer
        ends, tokens, peak, _ = watch([python, "-m", f"scripts.peers.{peer}_peer", *map(str, arguments)], cache)
        examples = [shape[0] * shape[1]] * len(ends)
    seconds = ends[-1] - ends[WARM_UP_STEPS - 1]
    token_rate, example_rate = (sum(x[WARM_UP_STEPS:]) / seconds for x in (tokens, examples))
    return Result(ends[0], peak, token_rate, example_rate, flops_per_token)


def take_turns(method: str, options: argparse.Namespace, folder: Path) -> tuple[dict[str, list[Result]], list[Rate]]:
    """Each trainer's rounds, and the matmul rates. TRL tries all of its shapes first, and then keeps its best."""
    results, rates = defaultdict(list), []
    shapes = {"sft": [(0, 0)], "trl": options.trl_shapes, "tunix": [(4, 1)]}
    for trainer in ["sft", *options.peers] * options.rounds:
        rates.append(measure_matmul_rate(options.dtype))
        tried = {shape: run(trainer, method, shape, options, folder) for shape in shapes[trainer]}
        print(f"{method} {trainer}: {tried}, {rates[-1]}", file=sys.stderr)
        shapes[trainer] = [max(tried, key=lambda shape: tried[shape].tokens_per_second)]
        results[trainer].append(tried[shapes[trainer][0]])
    return results, rates


def describe_shares(ours: list[Result], rates: list[Rate]) -> str:
    """Our FLOP/s over the highest reading. Other work on the host only slows a round, so the best is the quietest."""
    best, sustained = max(rate.best for rate in rates), statistics.median(rate.sustained for rate in rates)
    shares = [result.tokens_per_second * result.flops_per_token / best for result in ours]
    return f"{max(shares):.1%}, {statistics.median(shares):.1%} of {best / 1e9:.0f} ({sustained / 1e9:.0f} sustained)"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|model|flags)\s*: (.*)", info, re.MULTILINE))
    name = fields.get("model name", platform.processor())
    name += f" (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else ""
    extensions = [flag for flag in ("avx512f", "avx512_bf16", "amx_bf16") if flag in fields.get("flags", "").split()]
    return ", ".join([f"{os.cpu_count()} x {name}", *extensions])


def print_table(method: str, results: dict[str, list[Result]], rates: list[Rate]) -> None:
    ours = results["sft"]
    for trainer, rounds in results.items():
        speed = statistics.median(result.tokens_per_second for result in rounds)
        ratios = [a.tokens_per_second / b.tokens_per_second for a, b in zip(ours, rounds, strict=True)]
        warm = [result.first_step_seconds for result in rounds[1:]]
        cells = [
            method,
            trainer,
            f"{speed:.0f}",
            f"{statistics.median(result.examples_per_second for result in rounds):.2f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if trainer != "sft" else "",
            describe_shares(ours, rates) if trainer == "sft" else "",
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
    parser.add_argument("--rows", type=int, default=2, help="our per_device_batch_size")
    parser.add_argument("--length", default="512", help="max_target_length, or auto")
    parser.add_argument("--dpo", action="store_true", help="train_file has prompt, chosen and rejected, as turns")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="the peers'")
    parser.add_argument("--our-dtype", choices=["auto", "float32", "bfloat16"], help="ours, if it is not --dtype")
    parser.add_argument(
        "--trl-shapes",
        type=lambda text: tuple(map(int, text.split("x"))),
        nargs="+",
        default=[(1, 4), (4, 1)],
        help="examples a batch x batches an update, as in 1x4",
    )
    parser.add_argument("--trl-shape", type=int, nargs=2, help="one such shape alone")
    parser.add_argument("--trl-python", default=sys.executable, help="to run TRL in an environment of its own")
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than {WARM_UP_STEPS}")
    if (options.dpo or options.dtype != "float32") and "tunix" in options.peers:
        parser.error("the Tunix peer runs fine-tuning in float32 only: add --peers trl")
    options.trl_shapes = [tuple(options.trl_shape)] if options.trl_shape else options.trl_shapes
    if not Path(options.model).is_dir():
        options.model = huggingface_hub.snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
    options.model = Path(options.model).resolve()

    print(f"{cpu_name()}; {options.dtype}{f', and ours {options.our_dtype}' * bool(options.our_dtype)}\n")
    rates = "Real tokens/s | Examples/s | Ours over it | Share of matmul GFLOP/s: best round, median"
    print(f"| Method | Trainer | {rates} | Peak GiB | First step: cold, s | Warm, s |\n{'|---' * 9}|")
    for method in options.methods:
        with tempfile.TemporaryDirectory() as folder:
            print_table(method, *take_turns(method, options, Path(folder)))


if __name__ == "__main__":
    main()
