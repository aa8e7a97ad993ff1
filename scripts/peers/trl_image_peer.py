"""TRL's SFTTrainer on questions about images, for scripts/benchmark_images.py. Prints the seconds that it trained.

It has its fastest settings on a CPU, and adapters on the text model only, so that its tower only runs forward.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from scripts.peers import common
from scripts.peers.trl_peer import shared_settings


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("train_file", type=Path)
    for name in ("epochs", "rows", "image_size"):
        parser.add_argument(name, type=int)
    arguments = parser.parse_args(namespace=argparse.Namespace(dtype="float32", length=None, batches=1, steps=-1))

    rows = [
        {
            "image": str(arguments.train_file.parent / row["image"]),
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in map(json.loads, arguments.train_file.read_text().splitlines())
    ]
    data = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image(mode="RGB"))
    # AutoProcessor needs torchvision.
    images = Idefics3ImageProcessorPil.from_pretrained(arguments.model, size={"longest_edge": arguments.image_size})
    settings, _ = transformers.Idefics3Processor.get_processor_dict(arguments.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    processor = transformers.Idefics3Processor(images, tokenizer, settings["image_seq_len"], settings["chat_template"])
    lora = peft.LoraConfig(
        r=common.LORA_RANK, lora_alpha=2 * common.LORA_RANK, target_modules=r".*text_model\.layers\..*_proj"
    )
    with tempfile.TemporaryDirectory() as output:
        config = SFTConfig(output, num_train_epochs=arguments.epochs, **shared_settings(arguments))
        trainer = SFTTrainer(arguments.model, config, train_dataset=data, processing_class=processor, peft_config=lora)
        shape = tuple(trainer.data_collator([data[0]])["pixel_values"].shape)
        started = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "pixels": shape, "threads": torch.get_num_threads()}))


if __name__ == "__main__":
    main()
