"""The text model of Qwen3.5, dense or with experts. Three layers in four have linear attention."""

from dataclasses import replace

from sft.models.families.common import (
    FUSED_EXPERTS,
    MOE_WEIGHTS,
    ROUTER_DEFAULTS,
    USUAL_DEFAULTS,
    Family,
    HfConfig,
    in_layers,
    projections,
)
from sft.models.mixers.delta_net import DeltaNetMixer
from sft.models.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec, NormSpec

WEIGHTS = (
    MOE_WEIGHTS
    | projections("self_attn", "out_proj", *(f"in_proj_{x}" for x in ("qkv", "z", "a", "b")), stored_as="linear_attn")
    | projections("mlp.shared_experts", "gate_proj", "up_proj", "down_proj", stored_as="mlp.shared_expert")
    | in_layers(
        {
            "self_attn.convolution": "linear_attn.conv1d.weight",
            "self_attn.log_decay_rate": "linear_attn.A_log",
            "self_attn.step_bias": "linear_attn.dt_bias",
            "self_attn.norm.scale": "linear_attn.norm.weight",
            "mlp.shared_gate.kernel": "mlp.shared_expert_gate.weight",
        }
    )
)
DEFAULTS = USUAL_DEFAULTS | {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "vocab_size": 248320}


def qwen3_5(config: HfConfig) -> ModelSpec:
    return _model(config, config.mlp())


def qwen3_5_moe(config: HfConfig) -> ModelSpec:
    config.refuse_unless("norm_topk_prob", True)
    config.refuse_unless("mlp_only_layers", [])
    shared = MlpSpec(config["shared_expert_intermediate_size"], config.activation("hidden_act"))
    return _model(
        config, config.experts(config["num_experts"], config["moe_intermediate_size"], shared=shared, gated_shared=True)
    )


def _model(config: HfConfig, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    config.refuse_unless("hidden_act", "silu")
    config.refuse_unless("attn_output_gate", True)
    norm = NormSpec(config["rms_norm_eps"], offset=1.0)
    full = replace(config, has_partial_rotary=True).attention(qk_norm=norm, gated=True)
    sections = config.rope_keys().get("mrope_section") or (11, 11, 10)
    full = replace(full, rope=replace(full.rope, sections=tuple(sections)))
    linear = DeltaNetMixer(
        heads=config["linear_num_value_heads"],
        key_heads=config["linear_num_key_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        norm=NormSpec(norm.eps),
    )
    kinds = config.layer_types("linear_attention", lambda layer: (layer + 1) % config["full_attention_interval"] != 0)
    return replace(config.model(LayerSpec(full if x == "full_attention" else linear, mlp) for x in kinds), norm=norm)


QWEN3_5 = Family(
    qwen3_5,
    WEIGHTS,
    DEFAULTS | {"num_key_value_heads": 4},
    other_tensors=lambda model: r"^mtp\.",
    vllm_refuses=("float32",),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    spec_from_hf=qwen3_5_moe,
    defaults=DEFAULTS | ROUTER_DEFAULTS | {"num_key_value_heads": 2},
    other_experts=FUSED_EXPERTS,
)
