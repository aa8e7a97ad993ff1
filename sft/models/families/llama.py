"""Llama 2 and 3 and SmolLM2, and Mistral, which is Llama with a window."""

from sft.models.families.common import USUAL_DEFAULTS, USUAL_WEIGHTS, Family, HfConfig
from sft.models.spec import LayerSpec, ModelSpec


def llama(config: HfConfig) -> ModelSpec:
    layer = LayerSpec(config.attention(), config.mlp(bias=bool(config.get("mlp_bias"))))
    return config.model([layer] * config["num_hidden_layers"])


def mistral(config: HfConfig) -> ModelSpec:
    config.refuse_unless("layer_types", None)
    layer = LayerSpec(config.attention(window=config.get("sliding_window")), config.mlp())
    return config.model([layer] * config["num_hidden_layers"])


LLAMA = Family(llama, USUAL_WEIGHTS, USUAL_DEFAULTS)
MISTRAL = Family(mistral, USUAL_WEIGHTS, USUAL_DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096})
