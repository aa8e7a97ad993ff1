"""Times whole GRPO updates, sampling included, here and in TRL: the same model, prompts, group size and token limit.

The reward is a checksum of the reply, so that a group's rewards differ and no update is skipped.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from scripts.peers import common

GROUP = 8


def checksum(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def read_prompts(options: argparse.Namespace) -> list[dict[str, Any]]:
    with options.train_file.open(newline="", encoding="utf-8") as file:
        if options.train_file.suffix == ".csv":
            texts = [row["text"] for row in csv.DictReader(file)]
        else:
            texts = [row.get("question") or row["messages"][0]["content"] for row in map(json.loads, file)]
    system = [{"role": "system", "content": options.system.read_text().strip()}] if options.system else []
    return [
        {"prompt": [*system, {"role": "user", "content": text}]} for text in texts[: options.prompts * options.updates]
    ]


def ours(options: argparse.Namespace) -> list[tuple[float, float]]:
    """Each update's seconds, from one call of the reward to the next, and the mean length of its replies.

    The prompts are taken twice, and the first pass, which compiles, is left out.
    """
    import sft

    calls = []

    def timed_checksum(completion_ids: list[list[int]]) -> list[float]:
        calls.append(time.perf_counter())
        return checksum(completion_ids)

    with tempfile.TemporaryDirectory() as output:
        run = sft.finetune(
            options.model,
            read_prompts(options),
            reward=timed_checksum,
            rl={"num_generations": GROUP, "max_new_tokens": options.max_new_tokens},
            lora=options.method == "lora",
            per_device_batch_size=options.prompts,
            steps=2 * options.updates + 1,
            learning_rate=1e-6,
            enable_data_shuffling=False,
            enable_checkpointing=False,
            report_prompts=0,
            base_output_directory=output,
        )
        lines = run.metrics
    if any(line["learning/tied_groups"] for line in lines):
        raise RuntimeError("A group's rewards were equal, so its update was skipped. Use a model whose replies vary.")
    for line in lines:
        parts = f"sampling {line['perf/sampling_seconds']:.1f} s, step {line['perf/step_time_seconds']:.1f} s"
        print(
            f"  step {line['step']}: {parts}, {line['perf/computed_tokens']} of {line['perf/tokens']} tokens computed"
        )
    seconds = [end - start for start, end in itertools.pairwise(calls)]
    return list(zip(seconds, (line["learning/reply_length"] for line in lines), strict=False))[options.updates :]


def theirs(options: argparse.Namespace) -> list[tuple[float, float]]:
    import datasets
    import transformers
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    from scripts.peers import trl_peer

    times = []

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **values: Any) -> None:
            times.append(-time.perf_counter())

        def on_step_end(self, *arguments: Any, **values: Any) -> None:
            times[-1] += time.perf_counter()

    batch = {"rows": options.trl_rows, "batches": options.prompts * GROUP // options.trl_rows}
    settings = trl_peer.shared_settings(
        argparse.Namespace(dtype="float32", length=None, steps=options.updates, **batch)
    )
    del settings["max_length"]
    settings |= {"learning_rate": 1e-6, "shuffle_dataset": False}
    settings |= {"num_generations": GROUP, "max_completion_length": options.max_new_tokens}
    with tempfile.TemporaryDirectory() as output:
        trainer = GRPOTrainer(
            options.model,
            checksum,  # type: ignore (a list of floats is allowed)
            GRPOConfig(output, **settings),
            datasets.Dataset.from_list(read_prompts(options)),
            peft_config=trl_peer.lora_config(options),
            callbacks=[Timer()],
        )
        trainer.train()
    return list(zip(times, (line["completions/mean_length"] for line in trainer.state.log_history), strict=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file", type=Path, help="a CSV file with a text column, or JSON lines of questions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--system", type=Path, help="a file with the system prompt")
    parser.add_argument("--method", choices=["full", "lora"], default="lora", help=f"LoRA has rank {common.LORA_RANK}")
    parser.add_argument("--prompts", type=int, default=1, help="in an update")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument("--trl-rows", type=int, default=2, help="replies in one of TRL's forward passes")
    options = parser.parse_args()
    found = {}
    for name, side in [("ours", ours), ("TRL", theirs)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found[name] = process.submit(side, options).result()
        print(
            f"{name}: " + ", ".join(f"{seconds:.1f} s ({length:.0f} tokens a reply)" for seconds, length in found[name])
        )
    our_mean, their_mean = (statistics.fmean(seconds for seconds, _ in updates) for updates in found.values())
    print(f"An update takes {our_mean:.1f} s here and {their_mean:.1f} s in TRL: {their_mean / our_mean:.1f} times.")


if __name__ == "__main__":
    main()
