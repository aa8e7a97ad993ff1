"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from typing import Any

from sft.models.families import maxtext
from sft.models.families.common import (
    FUSED_EXPERTS,
    MOE_WEIGHTS,
    ROUTER_DEFAULTS,
    USUAL_DEFAULTS,
    USUAL_WEIGHTS,
    Family,
    HfConfig,
)
from sft.models.spec import LayerSpec, ModelSpec, NormSpec

DEFAULTS = USUAL_DEFAULTS | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}


def qwen2(config: HfConfig) -> ModelSpec:
    return _dense(config, qkv_bias=True, out_bias=False)


def qwen3(config: HfConfig) -> ModelSpec:
    return _dense(config, qk_norm=NormSpec(config["rms_norm_eps"]))


def qwen3_moe(config: HfConfig) -> ModelSpec:
    attention = config.attention(window=_window(config), qk_norm=NormSpec(config["rms_norm_eps"]))
    count = config.get("num_local_experts") or config["num_experts"]
    moe = config.experts(count, config["moe_intermediate_size"], normalize=bool(config.get("norm_topk_prob")))

    def is_dense(layer: int) -> bool:
        return layer in (config.get("mlp_only_layers") or []) or (layer + 1) % config["decoder_sparse_step"] != 0

    layers = range(config["num_hidden_layers"])
    return config.model(LayerSpec(attention, config.mlp() if is_dense(layer) else moe) for layer in layers)


def _window(config: HfConfig) -> int | None:
    return config.get("sliding_window") if config.get("use_sliding_window") else None


def _dense(config: HfConfig, **attention: Any) -> ModelSpec:
    windows = config.changed(sliding_window=_window(config)).windows(lambda layer: layer >= config["max_window_layers"])
    return config.model(LayerSpec(config.attention(window=window, **attention), config.mlp()) for window in windows)


MAXTEXT_BIASES = {
    f"self_attn.{name[0]}_proj.bias": maxtext.vector(
        f"self_attention.{name}.bias", heads_axis=0, rotated=name != "value"
    )
    for name in ("query", "key", "value")
}
QWEN2_IN_MAXTEXT = maxtext.MaxTextFormat(
    maxtext.USUAL_WEIGHTS | MAXTEXT_BIASES, lambda model: {"model_name": "qwen2.5-7b"}
)
QWEN3_IN_MAXTEXT = maxtext.MaxTextFormat(maxtext.USUAL_WEIGHTS, lambda model: {"model_name": "qwen3-8b"})
QWEN3_MOE_IN_MAXTEXT = maxtext.MaxTextFormat(
    {path: x for path, x in maxtext.USUAL_WEIGHTS.items() if not path.startswith("mlp.")}
    | maxtext.experts("moe_block"),
    lambda model: {"model_name": "qwen3-30b-a3b"},
)
QWEN2 = Family(qwen2, USUAL_WEIGHTS, DEFAULTS, maxtext=QWEN2_IN_MAXTEXT, ollama_imports=True)
QWEN3 = Family(qwen3, USUAL_WEIGHTS, DEFAULTS | {"head_dim": 128}, maxtext=QWEN3_IN_MAXTEXT)
QWEN3_MOE = Family(
    qwen3_moe,
    MOE_WEIGHTS,
    DEFAULTS | ROUTER_DEFAULTS | {"num_key_value_heads": 4, "decoder_sparse_step": 1},
    FUSED_EXPERTS,
    maxtext=QWEN3_MOE_IN_MAXTEXT,
)
