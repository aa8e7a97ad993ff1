"""Causal attention within segments, with grouped queries, a sliding window and a soft cap."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sft.models import rope
from sft.models.basic import Linear, soft_cap
from sft.models.spec import AttentionSpec
from sft.sharding import constrain, ways

QUERY_BLOCK = 512


class Places(NamedTuple):
    """Where each token stands. A token sees the earlier tokens of its own segment."""

    index: Int[Array, "batch length"]
    position: Int[Array, "batch length"]
    segment: Int[Array, "batch length"]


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
    """Takes the queries a block at a time, so that memory grows linearly with length."""
    k, v = (constrain(x, "activation_batch", None, "activation_heads", None) for x in (k, v))
    batch, length = q.shape[:2]
    shards = ways("activation_length")
    blocks = -(-length // (shards * QUERY_BLOCK))
    if blocks == 1:
        return _attend_block(q, places, k, v, places, spec)
    per_shard = length // shards
    size = -(-per_shard // blocks)

    # Each block takes a part of every shard's queries, so no query leaves its device.
    def split(x: Array) -> Array:
        x = x.reshape(batch, shards, per_shard, *x.shape[2:])
        x = jnp.pad(x, [(0, 0), (0, 0), (0, blocks * size - per_shard)] + [(0, 0)] * (x.ndim - 3))
        x = jnp.moveaxis(x.reshape(batch, shards, blocks, size, *x.shape[3:]), 2, 0)
        return x.reshape(blocks, batch, shards * size, *x.shape[4:])

    one_block = jax.checkpoint(lambda block: _attend_block(*block, k, v, places, spec), prevent_cse=False)
    y = jax.lax.map(one_block, jax.tree.map(split, (q, places)))
    y = jnp.moveaxis(y.reshape(blocks, batch, shards, size, *y.shape[3:]), 0, 2)
    y = y.reshape(batch, shards, blocks * size, *y.shape[4:])[:, :, :per_shard]
    return y.reshape(batch, length, *y.shape[3:])


def _attend_block(q: Array, queries: Places, k: Array, v: Array, keys: Places, spec: AttentionSpec) -> Array:
    axes = ("activation_batch", "activation_length", "activation_heads", None)
    grouped = constrain(q, *axes).reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    scores = soft_cap(scores * spec.query_scale, spec.soft_cap)

    index, position, segment = (a[:, :, None] - b[:, None, :] for a, b in zip(queries, keys, strict=True))
    visible = (index >= 0) & (segment == 0)
    if spec.window is not None:
        visible &= position < spec.window
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, jnp.finfo(scores.dtype).min), axis=-1)
    y = jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)
    return constrain(y.reshape(*q.shape[:3], -1), *axes)
