"""Attention a tile at a time, in plain JAX.

Memory grows linearly with length, and no work is spent on tiles in which no query sees any key: those in the future,
outside the window, in padding, or between packed examples. How many are left depends on the data, and such a loop
cannot be differentiated, so the backward pass is written out.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from sft.models.basic import SAVED_NAME, soft_cap
from sft.models.spec import AttentionSpec

_HIDDEN = -1e30
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Places(NamedTuple):
    """Where each token stands. A token sees itself and the earlier tokens of its segment. Segment 0 is padding."""

    order: Int[Array, "batch length"]
    position: Int[Array, "batch length"]
    segment: Int[Array, "batch length"]


def tile_size(platform: str, length: int) -> int:
    # A CPU wants a tile's scores in its cache; an accelerator wants few turns of the loop.
    return 1024 if platform != "cpu" else 128 if length <= 1024 else 256


def tiled_attention(
    q: Float[Array, "batch queries heads size"],
    k: Float[Array, "batch keys kv_heads size"],
    v: Float[Array, "batch keys kv_heads value_size"],
    queries: Places,
    keys: Places,
    spec: AttentionSpec,
    tile: int,
) -> Float[Array, "batch queries heads value_size"]:
    """Runs on one device's part of the arrays."""
    batch, length, heads, _ = q.shape
    kv_heads = k.shape[2]

    def split(x: Array) -> Array:
        """[batch, length, ...] to [tiles of all rows, tile, ...]."""
        size = min(tile, x.shape[1])
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(-1, size, *x.shape[2:])

    q, k, v, queries, keys = jax.tree.map(split, (q, k, v, queries, keys))
    tiles, size = q.shape[:2]
    # The query heads that share a key head become more rows of one matrix product.
    q = q.swapaxes(1, 2).reshape(tiles, kv_heads, -1, q.shape[-1])
    y: Any = _attend(
        q, k.swapaxes(1, 2), v.swapaxes(1, 2), queries, keys, _key_ranges(queries, keys, batch, spec), spec
    )
    return y.reshape(tiles, heads, size, -1).swapaxes(1, 2).reshape(batch, -1, heads, y.shape[-1])[:, :length]


def _key_ranges(queries: Places, keys: Places, batch: int, spec: AttentionSpec) -> tuple[Array, Array]:
    """For each tile of queries, the first tile of keys that it may see and the one after the last."""

    def extremes(places: Places, shape: tuple[int, ...]) -> tuple[Places, Places]:
        real = places.segment != 0
        least = Places(*(x.min(axis=1, where=real, initial=2**30).reshape(shape) for x in places))
        return least, Places(*(x.max(axis=1, where=real, initial=-1).reshape(shape) for x in places))

    (q_least, q_most), (k_least, k_most) = extremes(queries, (batch, -1, 1)), extremes(keys, (batch, 1, -1))
    may_see = (
        (k_least.order <= q_most.order) & (k_least.segment <= q_most.segment) & (k_most.segment >= q_least.segment)
    )
    if spec.window is not None:
        may_see &= q_least.position - k_most.position < spec.window
    numbers = jnp.arange(len(keys.order)).reshape(batch, 1, -1)
    first = jnp.where(may_see, numbers, numbers.size).min(axis=-1)
    return first.reshape(-1), jnp.where(may_see, numbers + 1, 0).max(axis=-1).reshape(-1)


def _scores(q: Array, k: Array, queries: Places, keys: Places, spec: AttentionSpec) -> tuple[Array, Array]:
    """One tile's scores, and which of them count."""
    order, position, segment = (a[:, None] - b for a, b in zip(queries, keys, strict=True))
    visible = (order >= 0) & (segment == 0) & (keys.segment != 0)
    if spec.window is not None:
        visible &= position < spec.window
    scores = soft_cap(_einsum("hqd,hkd->hqk", q, k) * spec.query_scale, spec.soft_cap)
    return scores, jnp.tile(visible, (q.shape[1] // len(visible), 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(6,))
def _attend(q: Array, k: Array, v: Array, queries: Places, keys: Places, ranges: Any, spec: AttentionSpec) -> Array:
    return _forward(q, k, v, queries, keys, ranges, spec)[0]


def _forward(q: Array, k: Array, v: Array, queries: Places, keys: Places, ranges: Any, spec: AttentionSpec) -> Any:
    def query_tile(tile: Any) -> tuple[Array, Array]:
        q, queries, (first, last) = tile

        def add_keys(j: Array, sums: Any) -> Any:
            top, total, y = sums
            scores, visible = _scores(q, k[j], queries, Places(*(x[j] for x in keys)), spec)
            scores = jnp.where(visible, scores, _HIDDEN)
            new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            y = y * fade + _einsum("hqk,hkd->hqd", weights.astype(v.dtype), v[j])
            return new_top, total * fade + weights.sum(axis=-1, keepdims=True), y

        zeros = jnp.zeros((*q.shape[:2], 1))
        # Starting above `_HIDDEN` gives hidden scores no weight even in a row that has seen nothing yet.
        start = zeros + _HIDDEN / 2, zeros, jnp.zeros((*q.shape[:2], v.shape[-1]))
        top, total, y = jax.lax.fori_loop(first, last, add_keys, start)
        total = jnp.where(total == 0, 1, total)
        return (y / total).astype(v.dtype), top + jnp.log(total)

    y, normalizer = (checkpoint_name(x, SAVED_NAME) for x in jax.lax.map(query_tile, (q, queries, ranges)))
    return y, (q, k, v, queries, keys, ranges, y, normalizer)


def _backward(spec: AttentionSpec, saved: Any, d_y: Array) -> Any:
    q, k, v, queries, keys, ranges, y, normalizer = saved

    def query_tile(d_kv: Any, tile: Any) -> Any:
        q, queries, (first, last), y, normalizer, d_y = tile
        mean = (d_y.astype(jnp.float32) * y).sum(axis=-1, keepdims=True)

        def add_keys(j: Array, sums: Any) -> Any:
            d_q, d_k, d_v = sums
            scores, visible = _scores(q, k[j], queries, Places(*(x[j] for x in keys)), spec)
            weights = jnp.exp(jnp.where(visible, scores, _HIDDEN) - normalizer)
            d_scores = weights * (_einsum("hqd,hkd->hqk", d_y, v[j]) - mean) * spec.query_scale
            if spec.soft_cap:
                d_scores *= 1 - (scores / spec.soft_cap) ** 2
            weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
            # Held as [size, keys], so that the small factor is the one to be transposed.
            d_k = d_k.at[j].set(d_k[j] + _einsum("hdq,hqk->hdk", q.mT, d_scores))
            d_v = d_v.at[j].set(d_v[j] + _einsum("hdq,hqk->hdk", d_y.mT, weights))
            return d_q + _einsum("hqk,hkd->hqd", d_scores, k[j]), d_k, d_v

        d_q, *d_kv = jax.lax.fori_loop(first, last, add_keys, (jnp.zeros(q.shape), *d_kv))
        return d_kv, d_q.astype(q.dtype)

    zeros = [jnp.zeros(k.mT.shape), jnp.zeros(v.mT.shape)]
    (d_k, d_v), d_q = jax.lax.scan(query_tile, zeros, (q, queries, ranges, y, normalizer, d_y))
    return d_q, d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None, None, None


_attend.defvjp(_forward, _backward)
