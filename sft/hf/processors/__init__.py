"""Finding a model's image processor. Each family's is a module here, and `base.py` has what they share."""

import functools
from typing import Any

from sft.config.presets import find_preset
from sft.config.schema import ModelKeys
from sft.errors import UserError
from sft.hf.hub import Repository
from sft.hf.processors.base import ImageProcessor
from sft.hf.processors.gemma3 import Gemma3Processor
from sft.hf.processors.idefics3 import Idefics3Processor
from sft.hf.processors.qwen3 import Qwen3Processor

IMAGE_PROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
SEEING_MODELS = "SmolVLM, Gemma 3 (4B and up) and Qwen3.5"
PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3Processor,
    "gemma3": Gemma3Processor,
    "qwen3_5": Qwen3Processor,
    "qwen3_5_moe": Qwen3Processor,
}


def load_processor(keys: ModelKeys, tokenizer: Any) -> ImageProcessor | None:
    """None for a model that takes no images here."""
    if (preset := find_preset(keys.model)) and keys.weights == "random":
        return None  # A preset's shape is that of its text model.
    repository = Repository.of_model(keys)
    config = (repository.read_json("config.json") if not preset or preset.repo else None) or {}
    if (kind := PROCESSORS.get(config.get("model_type", ""))) is None:
        return None

    def token_text(token: int) -> str:
        if token not in tokenizer.added_tokens_decoder:
            raise UserError(
                f"{repository.setting} marks images with token {token}, which is no special token of its tokenizer. "
                "Set tokenizer_path to the model's own."
            )
        return tokenizer.convert_ids_to_tokens(token)

    # An adapter that was trained on images comes with the processor that it was trained with.
    adapter = keys.lora.lora_restore_path
    published = adapter and _read_settings(Repository.find("lora.lora_restore_path", adapter, None, repository.token))
    processor = kind(config, published or _read_settings(repository), functools.cache(token_text), keys.max_image_size)
    processor.check(repository.setting)
    return processor


def _read_settings(repository: Repository) -> dict[str, Any]:
    """transformers 5 saves them inside the whole processor's file, and prefers those."""
    nested = (repository.read_json(PROCESSOR_FILE) or {}).get("image_processor")
    return nested or repository.read_json(IMAGE_PROCESSOR_FILE) or {}
