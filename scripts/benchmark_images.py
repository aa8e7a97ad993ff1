"""Times LoRA on questions about images beside TRL, with one question to an image and with four.

Make the folder with scripts/make_digits.py. Both sides compute in float32, with the same image size and adapters. Ours
starts with no features on disk, and its training time includes loading, compiling and running the vision tower.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.peers import common

# About as many as one of our rows holds, with one question to an image.
TRL_BATCH = 12


def timed(*command: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        sys.exit(done.stdout)
    return time.perf_counter() - started, done.stdout


def compare(arguments: argparse.Namespace, name: str, rows: int, scratch: Path) -> None:
    lines = (arguments.folder / name).read_text().splitlines()[:rows]
    records = [row | {"image": str(arguments.folder.resolve() / row["image"])} for row in map(json.loads, lines)]
    (data := scratch / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    keys = {"model": arguments.model, "train_file": data, "num_epoch": arguments.epochs, "data_cache_dir": ""}
    keys |= {"max_image_size": arguments.image_size, "lora.lora_rank": common.LORA_RANK, "dtype": "float32"}
    keys |= {"learning_rate": common.LEARNING_RATE, "enable_checkpointing": False, "report_prompts": 0}
    keys |= {"base_output_directory": scratch, "run_name": data.stem}

    our_total, log = timed("-m", "sft.train", *(f"{key}={value}" for key, value in keys.items()))
    seconds = json.loads((scratch / data.stem / "summary.json").read_text())["seconds"]
    tower = float(re.findall(r"The vision tower took ([\d.]+) s", log)[0])
    ours = tower + seconds["train"] + seconds["data_wait"]
    peer = arguments.model, data, arguments.epochs, TRL_BATCH, arguments.image_size
    their_total, log = timed("-m", "scripts.peers.trl_image_peer", *peer)
    theirs = json.loads(re.findall(r'\{"seconds".*\}', log)[0])

    print(f"{name}: {len(records)} questions about {len({x['image'] for x in records})} images; TRL took {theirs}")
    print(f"  training: sft {ours:.1f} s ({tower:.1f} in the tower), TRL {theirs['seconds']:.1f} s", end=", ")
    print(f"{theirs['seconds'] / ours:.2f} times as fast")
    print(
        f"  whole command: sft {our_total:.1f} s, TRL {their_total:.1f} s, {their_total / our_total:.2f} times as fast",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--image-size", type=int, default=512)
    parser.add_argument("--one", type=int, default=200, help="images with one question; 0 leaves that out")
    parser.add_argument("--four", type=int, default=200, help="images with four")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in [("train.jsonl", arguments.one), ("train-four.jsonl", 4 * arguments.four)]:
            if rows:
                compare(arguments, name, rows, Path(scratch))


if __name__ == "__main__":
    main()
