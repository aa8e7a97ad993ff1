"""Hugging Face architectures, each read into a `ModelSpec`."""

from dataclasses import replace
from typing import Any

from sft.errors import UserError
from sft.hf.quantized import check_method
from sft.models.families import (
    deepseek,
    gemma,
    gemma3_vision,
    gemma4,
    gpt_oss,
    granite,
    idefics3_vision,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_5,
    qwen3_5_vision,
)
from sft.models.families.common import Family, HfConfig
from sft.models.spec import ModelSpec

FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek.DEEPSEEK3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite.GRANITE_HYBRID,
    "llama": llama.LLAMA,
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "phi3": phi.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_moe": qwen.QWEN3_MOE,
    "smollm3": llama.SMOLLM3,
}
# Each multimodal model_type, and that of its text model if `text_config` does not say.
WRAPPERS = {name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")}
WRAPPERS |= {"mistral3": "mistral", "idefics3": "llama"}
# Those that take images, and what reads each one's vision tower from its config. See also `hf.processors.PROCESSORS`.
TOWERS = {"gemma3": gemma3_vision.tower, "idefics3": idefics3_vision.tower}
TOWERS |= dict.fromkeys(("qwen3_5", "qwen3_5_moe"), qwen3_5_vision.tower)
# The classes in transformers of the wrapped text models that MaxText's checkpoints hold by themselves.
TEXT_CLASSES = {"gemma3_text": ["Gemma3ForCausalLM"], "llama": ["LlamaForCausalLM"], "mistral": ["MistralForCausalLM"]}
# With these keys transformers adds noise in training only, so they do not change what a model computes.
TRAINING_NOISE_KEYS = ("attention_dropout", "resid_pdrop", "router_jitter_noise")


def text_config(hf_config: dict[str, Any]) -> dict[str, Any]:
    """The text model's part of a `config.json`, which may wrap it in a multimodal model."""
    if (model_type := hf_config.get("model_type")) not in WRAPPERS:
        return hf_config
    outer = {"model_type": WRAPPERS[model_type], "dtype": hf_config.get("dtype") or hf_config.get("torch_dtype")}
    return outer | (hf_config.get("text_config") or {})


def text_only_config(hf_config: dict[str, Any]) -> dict[str, Any]:
    """The `config.json` of a folder that holds only the text model."""
    text = text_config(hf_config)
    classes = None if text is hf_config else TEXT_CLASSES.get(text["model_type"])
    return text | {"architectures": classes} if classes else text


def read_architecture(hf_config: dict[str, Any], where: str) -> tuple[Family, ModelSpec]:
    """Reads the content of a `config.json`, and refuses one that would not be followed exactly."""
    text = text_config(hf_config)
    if (model_type := text.get("model_type")) not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *WRAPPERS]))
        raise UserError(f"{where}: model_type {model_type!r} is not supported. These are: {known}.")
    family = FAMILIES[model_type]
    config = HfConfig(family.defaults | text, where)
    for part in (hf_config, text):
        check_method(part.get("quantization_config"), where)
    config.refuse_unless("is_causal", True)
    if family not in (gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED):
        config.refuse_unless("use_bidirectional_attention", False)
        config.refuse_unless("per_layer_config", {})
    if hf_config.get("model_type") == "idefics3":
        family = replace(family, text_module="text_model", ollama_imports=False)
    return family, family.spec_from_hf(config)
