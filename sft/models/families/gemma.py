"""Gemma 2, and the text model of Gemma 3."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import ml_dtypes

from sft.models.families import gemma3_vision, maxtext
from sft.models.families.common import USUAL_DEFAULTS, USUAL_WEIGHTS, Family, HfConfig
from sft.models.mixers.attention import AttentionMixer
from sft.models.spec import LayerSpec, MlpSpec, ModelSpec, NormSpec

WEIGHTS = USUAL_WEIGHTS | {
    "attention_output_norm.scale": "model.layers.{}.post_attention_layernorm.weight",
    "mlp_norm.scale": "model.layers.{}.pre_feedforward_layernorm.weight",
    "mlp_output_norm.scale": "model.layers.{}.post_feedforward_layernorm.weight",
}
DEFAULTS = USUAL_DEFAULTS | {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: HfConfig) -> ModelSpec:
    windows = config.windows(slides=lambda layer: layer % 2 == 0)
    return _model(config, (config.attention(window=w, soft_cap=config.get("attn_logit_softcapping")) for w in windows))


def gemma3(config: HfConfig) -> ModelSpec:
    # transformers reads this soft cap but never applies it, so there is no reference to match.
    config.refuse_unless("attn_logit_softcapping", None)
    by_kind = config.get("rope_parameters") or {}
    local = {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
    local_config = config.changed(rope_parameters=by_kind.get("sliding_attention"), **local)
    global_config = config.changed(rope_parameters=by_kind.get("full_attention"))
    windows = config.windows(slides=lambda layer: (layer + 1) % config["sliding_window_pattern"] != 0)
    layers = ((local_config if w else global_config).attention(window=w, qk_norm=_norm(config)) for w in windows)
    return replace(_model(config, layers), two_way_images=True)


def _norm(config: HfConfig) -> NormSpec:
    return NormSpec(config["rms_norm_eps"], offset=1.0)


def _model(config: HfConfig, attentions: Iterable[AttentionMixer]) -> ModelSpec:
    mlp = MlpSpec(config["intermediate_size"], config.activation("hidden_activation"))
    scale = config["query_pre_attn_scalar"] ** -0.5
    return replace(
        config.model(
            LayerSpec(replace(attention, query_scale=scale), mlp, output_norms=True) for attention in attentions
        ),
        norm=_norm(config),
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_soft_cap=config.get("final_logit_softcapping"),
    )


def _maxtext_keys(model: ModelSpec, model_name: str) -> dict[str, Any]:
    keys = {"model_name": model_name, "final_logits_soft_cap": model.logit_soft_cap or 0.0}
    first = maxtext.attention(model)
    return keys | {"attn_logits_soft_cap": first.soft_cap or 0.0, "sliding_window_size": first.window or 0}


def _gemma3_maxtext_keys(model: ModelSpec) -> dict[str, Any]:
    """MaxText chooses the queries' scale by the model's name."""
    first = maxtext.attention(model)
    name = "gemma3-4b" if first.query_scale == first.head_dim**-0.5 else "gemma3-27b"
    return _maxtext_keys(model, name) | {"local_rope_max_timescale": int(first.rope.theta)}


# MaxText stores a norm's whole scale, and the embedding already multiplied.
MAXTEXT_EMBEDDING = replace(maxtext.USUAL_WEIGHTS["embedding"], scale=lambda model: model.embedding_scale)
MAXTEXT_WEIGHTS = maxtext.USUAL_WEIGHTS | {
    "embedding": MAXTEXT_EMBEDDING,
    "attention_norm.scale": maxtext.vector("pre_self_attention_norm.scale"),
    "attention_output_norm.scale": maxtext.vector("post_self_attention_norm.scale"),
    "mlp_norm.scale": maxtext.vector("pre_ffw_norm.scale"),
    "mlp_output_norm.scale": maxtext.vector("post_ffw_norm.scale"),
}
MAXTEXT_WEIGHTS |= {path: replace(x, offset=1.0) for path, x in MAXTEXT_WEIGHTS.items() if path.endswith("norm.scale")}
# `to_maxtext` ignores Gemma 2's `query_pre_attn_scalar`, and rounds the scale of Gemma 3's embedding to bfloat16.
GEMMA2_QUERY = replace(maxtext.SCALED_QUERY, converter_scale=lambda model: maxtext.attention(model).head_dim ** -0.5)
GEMMA3_EMBEDDING = replace(
    MAXTEXT_EMBEDDING, converter_scale=lambda model: float(ml_dtypes.bfloat16(model.embedding_scale))
)
GEMMA2_IN_MAXTEXT = maxtext.MaxTextFormat(
    MAXTEXT_WEIGHTS | {"self_attn.q_proj.kernel": GEMMA2_QUERY},
    lambda model: _maxtext_keys(model, "gemma2-2b"),
    slides=(True, False),
    suffixes=("_local", "_global"),
    fixed_norm_eps=1e-6,
    vocab_sizes={256000: 256128},
)
GEMMA3_IN_MAXTEXT = maxtext.MaxTextFormat(
    MAXTEXT_WEIGHTS | {"embedding": GEMMA3_EMBEDDING} | gemma3_vision.MAXTEXT_WEIGHTS,
    _gemma3_maxtext_keys,
    slides=(True, True, True, True, True, False),
    multimodal_key=gemma3_vision.published_key,
    fixed_norm_eps=1e-6,
    vocab_sizes={262208: 262144},
)
GEMMA2 = Family(
    gemma2,
    WEIGHTS,
    DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    maxtext=GEMMA2_IN_MAXTEXT,
    ollama_imports=True,
    vllm_refuses=("float16",),
)
GEMMA3 = Family(
    gemma3,
    WEIGHTS,
    DEFAULTS
    | {"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
    | {"max_position_embeddings": 131072},
    maxtext=GEMMA3_IN_MAXTEXT,
    ollama_imports=True,
    vllm_refuses=("float16",),
)
