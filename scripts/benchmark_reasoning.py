"""Times learning every turn's reasoning: our branches in one pass, and TRL on the same conversations split by turn.

A conversation is made of several GSM8K problems, with each worked solution as the reasoning. The model gets Qwen3's
template, which leaves out earlier turns' reasoning. Both sides count the tokens of the split examples, so the ratio of
tokens a second is that of conversations a second. Run nothing else meanwhile.
"""

import argparse
import importlib.resources
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from scripts.benchmark import WARM_UP_STEPS, cpu_name, run
from scripts.peers.common import read_chats
from sft.config import load_config
from sft.data.prepare import prepare_data

Chat = list[dict[str, Any]]
TRL_SHAPE = (1, 2)


def conversations_of(problems: list[Chat], count: int, turns: int) -> list[Chat]:
    messages = []
    for question, solution in problems[: count * turns]:
        reasoning, _, result = solution["content"].rpartition("\n#### ")
        messages += [question, {"role": "assistant", "content": f"It is {result}.", "reasoning_content": reasoning}]
    return [messages[start : start + 2 * turns] for start in range(0, len(messages), 2 * turns)]


def write_chats(path: Path, chats: list[Chat]) -> Path:
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8")
    return path


def with_qwen3_template(model: str, folder: Path) -> Path:
    source = model
    if not Path(model).is_dir():
        source = huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    shutil.copytree(source, folder)
    template = importlib.resources.files("trl") / "chat_templates" / "qwen3.jinja"
    (folder / "chat_template.jinja").write_text(template.read_text(encoding="utf-8"), encoding="utf-8")
    return folder


def print_token_counts(model: Path, whole: Path, split: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def count(chats: list[Chat]) -> int:
        return sum(len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats)

    data = prepare_data(load_config({"model": str(model), "train_file": str(whole)}), {})
    assert data.train
    with_reasoning, ours = count([chat[-2:] for chat in read_chats(split)]), data.train.rows.tokens
    print(data.train.describe())
    print(f"Tokens with all reasoning left in: {with_reasoning:,}. Split by turn: {count(read_chats(split)):,}")
    print(f"We compute {ours:,}, which is {ours / with_reasoning:.2f} times the former", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help='JSONL of {"messages": [question, solution]}')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with ChatML's tokens")
    parser.add_argument("--method", default="lora", choices=["full", "lora"])
    parser.add_argument("--conversations", type=int, default=2)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--trl-steps", type=int, default=7, help=f"of {TRL_SHAPE[1]} shuffled examples each")
    parser.add_argument("--rounds", type=int, default=3, help="0 only counts the tokens")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, chats = Path(name), conversations_of(read_chats(options.gsm8k), options.conversations, options.turns)
        by_turn = [chat[:end] for chat in chats for end in range(2, len(chat) + 1, 2)]
        whole, split = write_chats(folder / "whole.jsonl", chats), write_chats(folder / "split.jsonl", by_turn)
        model = with_qwen3_template(options.model, folder / "model")
        print(cpu_name())
        print_token_counts(model, whole, split)

        shared = {"model": model, "dpo": False, "rows": 1, "trl_python": sys.executable}
        shared |= {"dtype": "float32", "our_dtype": None}
        ours = argparse.Namespace(train_file=whole, length="auto", steps=WARM_UP_STEPS + len(chats), **shared)
        trl = argparse.Namespace(train_file=split, length=2**20, steps=options.trl_steps, **shared)
        ratios = []
        for _ in range(options.rounds):
            first = run("sft", options.method, (0, 0), ours, folder)
            print(f"Ours: {first.tokens_per_second:.0f} tokens/s, {first.peak_gib:.1f} GiB", flush=True)
            second = run("trl", options.method, TRL_SHAPE, trl, folder)
            print(f"TRL: {second.tokens_per_second:.0f} tokens/s, {second.peak_gib:.1f} GiB", flush=True)
            ratios.append(first.tokens_per_second / second.tokens_per_second)
        if ratios:
            print(f"Ours over TRL: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
