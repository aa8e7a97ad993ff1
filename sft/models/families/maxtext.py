"""What the families' tables for MaxText share: where its checkpoints hold each parameter, and how its values differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sft.models.spec import AttentionSpec, ModelSpec


@dataclass(frozen=True)
class Stored:
    """MaxText's array `name` holds `parameter * scale + offset`, with the axes reversed if `transposed`."""

    name: str
    transposed: bool = True
    axes: tuple[int, ...] | None = None
    """Our axes in MaxText's order, for an order that is neither of those."""
    has_unit_axis: bool = False
    """The array has a further first axis, of length 1."""
    heads_axis: int | None = None
    """The axis of ours that MaxText splits in two: the heads, and a head's values."""
    rotated: bool = False
    """RoPE turns these outputs, so their order follows `rope_type`."""
    scale: Callable[[ModelSpec], float] = lambda model: 1.0
    converter_scale: Callable[[ModelSpec], float] | None = None
    """What MaxText's `to_maxtext` multiplies by, where that is not the `scale` that keeps the model's outputs."""
    offset: float = 0.0


@dataclass(frozen=True)
class MaxTextFormat:
    weights: Mapping[str, Stored]
    """By our parameter's path. The name of a layer's array is the one within its layer, and in a vision tower's `{}`
    is the number of its block."""
    keys: Callable[[ModelSpec], dict[str, Any]]
    """The `model_name` of a MaxText model of this family, and the keys that only this family has."""
    slides: tuple[bool, ...] = (False,)
    """The pattern of layers that MaxText repeats and scans: whether each has a sliding window."""
    suffixes: tuple[str, ...] = ("",)
    """With several, that many layers are one in MaxText, and each one's modules end in its suffix."""
    multimodal_key: Callable[[str], str] | None = None
    """For a family whose `weights` have a vision tower: the key of a tensor in the published multimodal files."""
    has_both_rope_types: bool = False
    """Whether MaxText interleaves RoPE in some of the family's models, and not in others."""
    fixed_norm_eps: float | None = None
    """For a family whose layers ignore `normalization_layer_epsilon`."""
    vocab_sizes: Mapping[int, int] = field(default_factory=dict)
    """MaxText's size of the tables, by the published size, where the two differ."""


def attention(model: ModelSpec) -> AttentionSpec:
    """That of the first layer. In MaxText, layers differ only in their window and RoPE."""
    mixer = model.layers[0].mixer
    assert isinstance(mixer, AttentionSpec)
    return mixer


def vector(name: str, **differences: Any) -> Stored:
    return Stored(name, transposed=False, **differences)


def experts(module: str) -> dict[str, Stored]:
    names = {"router": "gate.kernel", "gate": "wi_0", "up": "wi_1", "down": "wo"}
    return {f"mlp.{ours}": Stored(f"{module}.{theirs}") for ours, theirs in names.items()}


QUERY = Stored("self_attention.query.kernel", heads_axis=0, rotated=True)
USUAL_WEIGHTS = {
    "embedding": Stored("token_embedder.embedding", transposed=False),
    "final_norm.scale": vector("decoder.decoder_norm.scale"),
    "lm_head": Stored("decoder.logits_dense.kernel"),
    "attention_norm.scale": vector("pre_self_attention_layer_norm.scale"),
    "mlp_norm.scale": vector("post_self_attention_layer_norm.scale"),
    "self_attn.q_proj.kernel": QUERY,
    "self_attn.k_proj.kernel": Stored("self_attention.key.kernel", heads_axis=0, rotated=True),
    "self_attn.v_proj.kernel": Stored("self_attention.value.kernel", heads_axis=0),
    "self_attn.o_proj.kernel": Stored("self_attention.out.kernel", heads_axis=1),
    "self_attn.q_norm.scale": vector("self_attention.query_norm.scale", rotated=True),
    "self_attn.k_norm.scale": vector("self_attention.key_norm.scale", rotated=True),
    "mlp.gate_proj.kernel": Stored("mlp.wi_0.kernel"),
    "mlp.up_proj.kernel": Stored("mlp.wi_1.kernel"),
    "mlp.down_proj.kernel": Stored("mlp.wo.kernel"),
}
# For the families whose attention scores MaxText does not scale.
SCALED_QUERY = replace(QUERY, scale=lambda model: attention(model).query_scale)
WITH_SCALED_QUERY = USUAL_WEIGHTS | {"self_attn.q_proj.kernel": SCALED_QUERY}
