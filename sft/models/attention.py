"""Causal attention within segments, with grouped queries, a sliding window and a soft cap."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sft.models import rope
from sft.models.basic import Linear
from sft.models.spec import AttentionSpec
from sft.models.tiled import Places, tile_size, tiled_attention
from sft.sharding import constrain, on_each_device, ways


class Attention(nnx.Module):
    def __init__(self, hidden_size: int, spec: AttentionSpec) -> None:
        self.spec = spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear(hidden_size, queries, ("embed", "heads"), spec.qkv_bias)
        self.k_proj = Linear(hidden_size, keys, ("embed", "kv_heads"), spec.qkv_bias)
        self.v_proj = Linear(hidden_size, keys, ("embed", "kv_heads"), spec.qkv_bias)
        self.o_proj = Linear(queries, hidden_size, ("heads", "embed"), spec.out_bias)

    def __call__(
        self, x: Float[Array, "batch length embed"], places: Places, rotation: rope.Rotation
    ) -> Float[Array, "batch length embed"]:
        def heads(projection: Linear) -> Array:
            y = projection(x).reshape(*x.shape[:2], -1, self.spec.head_dim)
            return constrain(y, "activation_batch", "activation_length", "activation_heads", None)

        q, k = rope.rotate(heads(self.q_proj), rotation), rope.rotate(heads(self.k_proj), rotation)
        y = attend(q, k, heads(self.v_proj), places, self.spec)
        return self.o_proj(y.reshape(*x.shape[:2], -1))


def attend(
    q: Float[Array, "batch length heads size"],
    k: Float[Array, "batch length kv_heads size"],
    v: Float[Array, "batch length kv_heads size"],
    places: Places,
    spec: AttentionSpec,
) -> Float[Array, "batch length heads size"]:
    """Each device takes its own rows, queries and heads, and all the keys of those rows."""
    if k.shape[2] % ways("activation_heads"):
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    mine, whole = ("activation_batch", "activation_length"), ("activation_batch", None)
    head = ("activation_heads", None)
    kernel = functools.partial(tiled_attention, spec=spec, tile=tile_size(jax.default_backend()))
    inputs = [(q, mine + head), (k, whole + head), (v, whole + head), (places, mine), (places, whole)]
    return on_each_device(kernel, inputs)
