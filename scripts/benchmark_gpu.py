"""On one GPU: our bfloat16 losses against PyTorch's float32 ones, then gemma2-2b's speed beside a transformers loop.

Weights and tokens are random, so nothing is downloaded. Needs a CUDA build of torch. Exits 1 if the losses differ.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

import sft
from sft.config.presets import presets
from sft.data.generated import synthetic_examples
from sft.data.prepare import SYNTHETIC_TRAIN_ROWS

PARITY_SHAPE = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
PARITY_SHAPE |= {"sliding_window": 100, "initializer_range": 0.06}
TOLERANCES = {"learning/loss": 0.005, "learning/grad_norm": 0.03}
LEARNING_RATE, LORA_RANK, WARM_UP_STEPS = 1e-4, 8, 3


class Sizes(NamedTuple):
    """Named as the keys that set them."""

    steps: int
    gradient_accumulation_steps: int
    per_device_batch_size: int
    max_target_length: int


def ours(folder: Path, sizes: Sizes, **keys: Any) -> sft.Run:
    """In a process of its own, which gives the card back when it ends."""
    keys |= sizes._asdict()
    keys |= {"dataset_type": "synthetic", "enable_data_shuffling": False, "enable_checkpointing": False}
    keys |= {"dtype": "bfloat16", "learning_rate": LEARNING_RATE, "lr_schedule_type": "constant"}
    keys |= {"base_output_directory": folder.parent, "run_name": folder.name}
    subprocess.run([sys.executable, "-m", "sft.train", *(f"{k}={v}" for k, v in keys.items())], check=True)
    return sft.open_run(folder)


def theirs(model: Any, sizes: Sizes, in_bfloat16: bool) -> Iterator[dict[str, float]]:
    """Fused AdamW, on the tokens that `dataset_type=synthetic` gives."""
    steps, accumulation, rows, length = sizes
    examples = synthetic_examples("train", SYNTHETIC_TRAIN_ROWS, length, model.config.vocab_size, 0)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    tokens = np.stack([examples[row % SYNTHETIC_TRAIN_ROWS][0] for row in range(steps * accumulation * rows)])
    for batch in torch.tensor(tokens, dtype=torch.long, device=model.device).reshape(sizes):
        loss, started = torch.zeros((), device=model.device), time.perf_counter()
        for ids in batch:  # Every microbatch has as many targets, so their means weigh the same.
            with torch.autocast(model.device.type, torch.bfloat16, enabled=in_bfloat16):
                share = model(ids, labels=ids, use_cache=False).loss / accumulation
            share.backward()
            loss += share.detach()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield {"learning/loss": loss.item(), "learning/grad_norm": norm.item(), "time": time.perf_counter() - started}


def make_model(shape: dict[str, Any], attention: str, device: str) -> Any:
    config = transformers.AutoConfig.for_model(**presets()["gemma2-2b"].hf_config | shape)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)


def agrees_with_pytorch(folder: Path, small: Any, attention: str) -> bool:
    sizes = Sizes(steps=3, gradient_accumulation_steps=2, per_device_batch_size=2, max_target_length=256)
    found = ours(folder / "parity", sizes, model=folder / "small", attention=attention).metrics
    expected, agrees = list(theirs(small, sizes, in_bfloat16=False)), True
    for key, tolerance in TOLERANCES.items():
        gap = max(abs(a[key] / b[key] - 1) for a, b in zip(found, expected, strict=True))
        print(f"{key}: within {gap:.1e} of PyTorch's; {tolerance:.0e} is allowed")
        agrees &= gap <= tolerance
    return agrees


def time_theirs(method: str, sizes: Sizes, on_cpu: bool) -> tuple[list[float], int]:
    """Seconds of each step, and peak bytes. As ours does, LoRA keeps float32 adapters on a bfloat16 base."""
    gc.collect()
    # SDPA leaves out Gemma's soft cap on attention, but is the faster choice.
    model = make_model(PARITY_SHAPE, "sdpa", "cpu") if on_cpu else make_model({}, "sdpa", "cuda")
    if method == "lora":
        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    if not on_cpu:
        torch.cuda.reset_peak_memory_stats()
    times = [step["time"] for step in theirs(model, sizes, in_bfloat16=True)]
    return times, 0 if on_cpu else torch.cuda.max_memory_allocated()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--methods", nargs="+", default=["full", "lora"], choices=["full", "lora"])
    parser.add_argument("--rows", type=int, default=1, help="rows in a microbatch")
    parser.add_argument("--accumulation", type=int, default=4, help="microbatches in an update")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=23, help=f"of which the first {WARM_UP_STEPS} are not timed")
    parser.add_argument("--cpu", action="store_true", help="try this script out with no GPU, on the small model")
    options = parser.parse_args()
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Install a CUDA build of it, or add --cpu.")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    sizes = Sizes(options.steps, options.accumulation, options.rows, options.length)

    # All our runs come first, since torch keeps its hold on the card.
    with tempfile.TemporaryDirectory() as temporary:
        folder, small, runs = Path(temporary), make_model(PARITY_SHAPE, "eager", "cpu"), {}
        small.save_pretrained(folder / "small")
        agrees = agrees_with_pytorch(folder, small, "dot_product" if options.cpu else "flash")
        keys = {"model": folder / "small" if options.cpu else "gemma2-2b", "weights": "random"}
        for method in options.methods:
            lora = {"lora.enable_lora": True, "lora.lora_rank": LORA_RANK} if method == "lora" else {}
            run = ours(folder / method, sizes, **keys, **lora)
            runs[method] = run.metrics, run.summary["peak_memory_bytes"]

    print("| Method | Trainer | Tokens/s | MFU | Peak GiB |\n|---|---|---|---|---|")
    for method, (lines, peak) in runs.items():
        busy_seconds = lines[0].get("perf/mfu", 0) * lines[0]["perf/step_time_seconds"]
        results = {"sft": ([line["perf/step_time_seconds"] for line in lines], peak)}
        for name, (times, memory) in (results | {"transformers": time_theirs(method, sizes, options.cpu)}).items():
            seconds = statistics.median(times[WARM_UP_STEPS:])
            speed = options.accumulation * options.rows * options.length / seconds
            mfu = f"{busy_seconds / seconds:.0%}" * bool(busy_seconds)
            print(f"| {method} | {name} | {speed:,.0f} | {mfu} | {f'{memory / 2**30:.1f}' if memory else ''} |")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
