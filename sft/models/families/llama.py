"""Llama 2 and 3 and SmolLM2, and SmolLM3, which leaves RoPE out of some layers."""

from dataclasses import replace

from sft.models.families import maxtext
from sft.models.families.common import USUAL_DEFAULTS, USUAL_WEIGHTS, Family, HfConfig
from sft.models.spec import LayerSpec, MlpSpec, ModelSpec


def llama(config: HfConfig) -> ModelSpec:
    return config.model([LayerSpec(config.attention(), _mlp(config))] * config["num_hidden_layers"])


def smollm3(config: HfConfig) -> ModelSpec:
    layers = range(config["num_hidden_layers"])
    rotates = config.get("no_rope_layers") or [(layer + 1) % config["no_rope_layer_interval"] for layer in layers]
    windows = config.windows(slides=lambda layer: bool(config.get("use_sliding_window")) and not rotates[layer])
    usual = config.attention()
    return config.model(
        LayerSpec(replace(usual, window=window, rotary_dim=usual.rotary_dim if has_rope else 0), _mlp(config))
        for window, has_rope in zip(windows, rotates, strict=False)
    )


def _mlp(config: HfConfig) -> MlpSpec:
    return config.mlp(bias=bool(config.get("mlp_bias")))


IN_MAXTEXT = maxtext.MaxTextFormat(
    maxtext.WITH_SCALED_QUERY, lambda model: {"model_name": "llama3-8b"}, has_both_rope_types=True
)
LLAMA = Family(llama, USUAL_WEIGHTS, USUAL_DEFAULTS, maxtext=IN_MAXTEXT, ollama_imports=True)
SMOLLM3 = Family(
    smollm3,
    USUAL_WEIGHTS,
    USUAL_DEFAULTS
    | {"rope_theta": 2e6, "tie_word_embeddings": True, "num_key_value_heads": 4, "no_rope_layer_interval": 4}
    | {"pad_token_id": 128004},
)
