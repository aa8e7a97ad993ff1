"""Mistral, which is Llama with a window; Mixtral; and Ministral 3."""

from typing import Any

from sft.models.families import maxtext
from sft.models.families.common import (
    FUSED_EXPERTS,
    ROUTER_DEFAULTS,
    USUAL_DEFAULTS,
    USUAL_WEIGHTS,
    Family,
    HfConfig,
    in_layers,
)
from sft.models.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec

DEFAULTS = USUAL_DEFAULTS | {"num_key_value_heads": 8}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
MIXTRAL_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}


def mistral(config: HfConfig) -> ModelSpec:
    return _model(config, config.mlp())


def mixtral(config: HfConfig) -> ModelSpec:
    return _model(config, config.experts(config["num_local_experts"], config["intermediate_size"]))


def ministral3(config: HfConfig) -> ModelSpec:
    config = config.changed(rope_parameters=config.get("rope_parameters") or MINISTRAL_ROPE)
    rope = config.rope_keys()
    growth = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    return _model(config, config.mlp(), query_growth=growth)


def _model(config: HfConfig, mlp: MlpSpec | MoeSpec, **attention: Any) -> ModelSpec:
    config.refuse_unless("layer_types", None)
    layer = LayerSpec(config.attention(window=config.get("sliding_window"), **attention), mlp)
    return config.model([layer] * config["num_hidden_layers"])


MISTRAL_IN_MAXTEXT = maxtext.MaxTextFormat(maxtext.WITH_SCALED_QUERY, lambda model: {"model_name": "mistral-7b"})
MIXTRAL_IN_MAXTEXT = maxtext.MaxTextFormat(
    maxtext.WITH_SCALED_QUERY | maxtext.experts("MoeBlock_0"), lambda model: {"model_name": "mixtral-8x7b"}
)
MISTRAL = Family(mistral, USUAL_WEIGHTS, DEFAULTS | {"sliding_window": 4096}, maxtext=MISTRAL_IN_MAXTEXT)
MINISTRAL3 = Family(ministral3, USUAL_WEIGHTS, DEFAULTS | {"rms_norm_eps": 1e-5, "head_dim": 128, "pad_token_id": 11})
MIXTRAL = Family(
    mixtral,
    USUAL_WEIGHTS
    | in_layers({"mlp.router": "block_sparse_moe.gate.weight"})
    | in_layers({f"mlp.{a}": f"block_sparse_moe.experts.{{}}.{b}.weight" for a, b in MIXTRAL_EXPERTS.items()}),
    DEFAULTS
    | ROUTER_DEFAULTS
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    FUSED_EXPERTS,
    maxtext=MIXTRAL_IN_MAXTEXT,
)
