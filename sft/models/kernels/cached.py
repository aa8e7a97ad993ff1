"""Attention during generation: a few queries against the keys and values of several KV caches."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sft.models.basic import soft_cap
from sft.models.kernels.mask import MASK_VALUE, ByHead, TokenPositions, attention_mask
from sft.models.spec import AttentionSpec
from sft.sharding import constrain

# Of cached keys and values. The cached tokens are split among all the devices that the KV heads leave without a part.
BATCH, HEADS, TOKENS = "activation_batch", "activation_heads", ("activation_heads", "activation_embed")
CACHE_AXES = (BATCH, HEADS, TOKENS, None)


def cached_attention(
    q: ByHead,
    q_positions: TokenPositions,
    parts: Sequence[Any],
    spec: AttentionSpec,
    sinks: Array | None,
    platform: str,
) -> ByHead:
    """One softmax over all `parts`, without concatenating them.

    Each part is a `CachedState` of keys and values, which are [batch, kv_heads, length, size]. A part with a batch
    size of one is shared by all sequences. The last part is the new tokens, which are not split among devices.
    """
    batch, length, heads, _ = q.shape
    grouped = q.swapaxes(1, 2).reshape(batch, spec.kv_heads, -1, q.shape[-1])
    grouped = constrain(grouped, BATCH, HEADS, None, None)  # The queries go to the keys, which stay in place.
    q_positions = q_positions.map(lambda x: jnp.tile(x, (1, heads // spec.kv_heads))[:, None, :, None])
    dtype = jnp.float32 if platform == "cpu" else q.dtype

    def product(left: Array, right: Array, inputs: str, output: str) -> Array:
        left, right = left.astype(dtype), right.astype(dtype)
        right, batch_axis = (right[0], "") if len(right) == 1 else (right, "b")
        return jnp.einsum(f"{inputs.format(batch_axis)}->{output}", left, right, preferred_element_type=jnp.float32)

    scores = []
    for number, ((k, _), kv_positions, _) in enumerate(parts, 1):
        mask = attention_mask(q_positions, kv_positions.map(lambda x: x[:, None, None]), spec.window)
        logits = soft_cap(product(grouped, k, "bhqd,{}hkd", "bhqk") * spec.query_scale, spec.soft_cap)
        tokens = TOKENS if number < len(parts) else None
        scores.append(constrain(jnp.where(mask, logits, MASK_VALUE), BATCH, HEADS, None, tokens))
    if sinks is not None:
        scores.append(jnp.repeat(sinks, length).reshape(1, spec.kv_heads, -1, 1))
    max_score = jax.tree.reduce(jnp.maximum, [x.max(axis=-1, keepdims=True) for x in scores])
    weights = [jnp.exp(x - max_score) for x in scores]
    y = sum(product(weight, v, "bhqk,{}hkd", "bhqd") for weight, ((_, v), *_) in zip(weights, parts, strict=False))
    y = constrain(jnp.asarray(y), BATCH, HEADS, None, None) / sum(x.sum(axis=-1, keepdims=True) for x in weights)
    return y.reshape(batch, heads, length, -1).swapaxes(1, 2).astype(q.dtype)
