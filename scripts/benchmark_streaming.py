"""Shows that a streamed run starts as soon on a large file as on a small one, and that its memory stays flat.

usage: python scripts/benchmark_streaming.py files FOLDER ROWS.jsonl | start FOLDER [NAME ...] | memory FOLDER

`files` repeats the rows into 5 GB of lines and an array of 250 MB. `start` times each command from outside, to its
first logged step; run it twice, so that the step is in the compile cache. The model is tiny, so that its loading hides
nothing. `memory` takes batches from the large file without training.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SIZES = {"small.jsonl": 10**5, "large.jsonl": 5 * 10**9, "array.json": 250 * 10**6}
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPE |= {"num_key_value_heads": 2, "vocab_size": 49152, "max_position_embeddings": 8192}
KEYS = {"weights": "random", "tokenizer_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "streaming": True}
KEYS |= {"report_prompts": 0, "enable_checkpointing": False}


def write_files(folder: Path, rows: Path) -> None:
    (folder / "model").mkdir(parents=True, exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(SHAPE | {"model_type": "llama"}))
    lines = rows.read_bytes().splitlines()
    for name, size in SIZES.items():
        opening, separator, closing = (b"[", b",", b"]") if name.endswith(".json") else (b"", b"\n", b"\n")
        with (folder / name).open("wb") as file:
            written = file.write(opening + lines[0])
            for line in itertools.islice(itertools.cycle(lines), 1, None):
                if (written := written + file.write(separator + line)) >= size:
                    break
            file.write(closing)


def time_first_steps(folder: Path, names: list[str]) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as output:
            keys = KEYS | {"model": folder / "model", "train_file": folder / name, "steps": 1, "run_name": "run"}
            arguments = [f"{key}={value}" for key, value in (keys | {"base_output_directory": output}).items()]
            started, metrics = time.perf_counter(), Path(output, "run/metrics.jsonl")
            with subprocess.Popen([sys.executable, "-m", "sft.train", *arguments]) as process:
                while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                    time.sleep(0.02)
                seconds = time.perf_counter() - started
            peak = json.loads(metrics.with_name("summary.json").read_text())["peak_memory_bytes"]
            print(f"{name}: the first step is done after {seconds:.1f} s. Peak memory {peak / 2**20:.0f} MiB.")


def watch_memory(folder: Path) -> None:
    from sft.data.prepare import prepare_data
    from sft.setup.settings import for_training
    from sft.training.source import Start
    from sft.training.stream import StreamedBatches

    keys = {"model": folder / "model", "train_file": folder / "large.jsonl", "steps": 200, "per_device_batch_size": 128}
    config = for_training(KEYS | keys).config
    source = StreamedBatches(prepare_data(config, {}), config, 1, SHAPE["vocab_size"])
    started, examples, tokens = time.perf_counter(), 0, 0
    for step, batch in enumerate(source.batches(Start(0, None, None, lambda batch: batch)), 1):  # type: ignore
        examples, tokens = examples + len(batch.examples), tokens + batch.total_length
        if step % 20 == 0:
            rate, memory = tokens / (time.perf_counter() - started), psutil.Process().memory_info().rss
            print(f"{examples:,} examples, {rate:,.0f} tokens/s, {memory / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    task, place = sys.argv[1], Path(sys.argv[2])
    if task == "files":
        write_files(place, Path(sys.argv[3]))
    elif task == "start":
        time_first_steps(place, sys.argv[3:] or list(SIZES))
    else:
        watch_memory(place)
