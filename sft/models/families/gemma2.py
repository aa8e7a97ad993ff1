"""Gemma 2."""

from dataclasses import replace

from sft.models.families.common import USUAL_WEIGHTS, Family, HfConfig
from sft.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec


def spec_from_hf(config: HfConfig) -> ModelSpec:
    attention = AttentionSpec(
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        query_scale=config["query_pre_attn_scalar"] ** -0.5,
        rope=config.rope(),
        soft_cap=config.get("attn_logit_softcapping"),
        qkv_bias=config["attention_bias"],
        out_bias=config["attention_bias"],
    )
    mlp = MlpSpec(config["intermediate_size"], config.activation("hidden_activation"))
    windows = config.windows(slides=lambda layer: layer % 2 == 0)
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        layers=tuple(LayerSpec(replace(attention, window=window), mlp, output_norms=True) for window in windows),
        norm=NormSpec(config["rms_norm_eps"], offset=1.0),
        tied_embeddings=config["tie_word_embeddings"],
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_soft_cap=config.get("final_logit_softcapping"),
        padding_token=config.padding_token(),
    )


FAMILY = Family(
    spec_from_hf,
    USUAL_WEIGHTS
    | {
        "attention_output_norm.scale": "model.layers.{}.post_attention_layernorm.weight",
        "mlp_norm.scale": "model.layers.{}.pre_feedforward_layernorm.weight",
        "mlp_output_norm.scale": "model.layers.{}.post_feedforward_layernorm.weight",
    },
    defaults={
        "attention_bias": False,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "num_key_value_heads": 4,
        "pad_token_id": 0,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
)
