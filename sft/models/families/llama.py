"""Llama 2 and 3, and SmolLM2."""

from sft.models.families.common import USUAL_WEIGHTS, Family, HfConfig
from sft.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec


def spec_from_hf(config: HfConfig) -> ModelSpec:
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    attention = AttentionSpec(
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        query_scale=head_dim**-0.5,
        rope=config.rope(),
        qkv_bias=config["attention_bias"],
        out_bias=config["attention_bias"],
    )
    mlp = MlpSpec(config["intermediate_size"], config.activation("hidden_act"), config["mlp_bias"])
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        layers=(LayerSpec(attention, mlp),) * config["num_hidden_layers"],
        norm=NormSpec(config["rms_norm_eps"]),
        tied_embeddings=config["tie_word_embeddings"],
        padding_token=config.padding_token(),
    )


FAMILY = Family(
    spec_from_hf,
    USUAL_WEIGHTS,
    defaults={
        "attention_bias": False,
        "hidden_act": "silu",
        "mlp_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
    },
)
