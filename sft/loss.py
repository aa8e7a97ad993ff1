"""Cross-entropy that never holds tokens x vocabulary logits, and skips tokens that are not supervised.

Each shard of the batch moves its supervised tokens to the front, and a loop takes them a chunk at a time until none are
left. A loop of unknown length cannot be differentiated, so each chunk's gradient is taken as the chunk goes by.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sft.models.basic import soft_cap
from sft.sharding import constrain, ways

SHARDS = ("activation_batch", "activation_length")


def chunk_size(platform: str) -> int:
    # Half a chunk is wasted on average, but each chunk passes over the whole table; accelerators mind the latter more.
    return 256 if platform == "cpu" else 1024


def summed_cross_entropy(
    hidden: Float[Array, "batch length embed"],
    table: Float[Array, "vocab embed"],
    targets: Int[Array, "batch length"],
    supervised: Bool[Array, "batch length"],
    *,
    cap: float | None,
    chunk: int,
) -> Float[Array, ""]:
    batch, length = targets.shape
    rows, columns = (
        ways(name) if size % ways(name) == 0 else 1 for name, size in zip(SHARDS, targets.shape, strict=True)
    )
    tokens = batch * length // (rows * columns)
    chunk = min(chunk, tokens)

    def by_shard(x: Array) -> Array:
        """[batch, length, ...] to [rows of shards, columns of shards, a whole number of chunks, ...]."""
        rest = x.shape[2:]
        x = x.reshape(rows, batch // rows, columns, length // columns, *rest).swapaxes(1, 2)
        x = x.reshape(rows, columns, tokens, *rest)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -tokens % chunk)] + [(0, 0)] * len(rest))
        return constrain(x, *SHARDS, *[None] * (x.ndim - 2))

    hidden, targets, supervised = map(by_shard, (hidden, targets, supervised))
    order = jnp.argsort(~supervised, axis=2, stable=True)
    hidden = jnp.take_along_axis(hidden, order[..., None], axis=2, mode="promise_in_bounds")
    targets, supervised = (jnp.take_along_axis(x, order, axis=2) for x in (targets, supervised))
    return _chunked(hidden, table, targets, supervised, cap, chunk)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _chunked(hidden: Array, table: Array, targets: Array, supervised: Array, cap: float | None, chunk: int) -> Array:
    return _loop(hidden, table, targets, supervised, cap, chunk, want_hidden=False, want_table=False)[0]


def _forward(hidden: Any, table: Any, targets: Any, supervised: Any, cap: float | None, chunk: int) -> Any:
    values = hidden.value, table.value, targets.value, supervised.value
    total, *gradients = _loop(*values, cap, chunk, want_hidden=hidden.perturbed, want_table=table.perturbed)
    return total, gradients


def _backward(cap: float | None, chunk: int, gradients: Any, scale: Array) -> Any:
    return *jax.tree.map(lambda g: (g * scale).astype(g.dtype), gradients), None, None


_chunked.defvjp(_forward, _backward, symbolic_zeros=True)


def _loop(
    hidden: Array,
    table: Array,
    targets: Array,
    supervised: Array,
    cap: float | None,
    chunk: int,
    *,
    want_hidden: bool,
    want_table: bool,
) -> tuple[Array, Array | None, Array | None]:
    # Gathered once, here, and not for each chunk.
    weights = constrain(table.astype(hidden.dtype), "activation_vocab", None)
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def add_chunk(index: Array, carry: Any) -> Any:
        total, d_hidden, d_table = carry
        x, target, counts = (
            jax.lax.dynamic_slice_in_dim(a, index * chunk, chunk, 2) for a in (hidden, targets, supervised)
        )
        logits = soft_cap(constrain(einsum("abte,ve->abtv", x, weights), *SHARDS, None, "activation_vocab"), cap)
        normalizer = jax.nn.logsumexp(logits, axis=-1)
        is_target = target[..., None] == jnp.arange(table.shape[0])
        total += jnp.where(counts, normalizer - jnp.where(is_target, logits, 0).sum(-1), 0).sum(-1)

        d_logits = jnp.exp(logits - normalizer[..., None]) - is_target
        if cap:
            d_logits *= 1 - (logits / cap) ** 2
        d_logits = jnp.where(counts[..., None], d_logits, 0).astype(x.dtype)
        if want_hidden:
            d_x = einsum("abtv,ve->abte", d_logits, weights).astype(x.dtype)
            d_hidden = jax.lax.dynamic_update_slice_in_dim(d_hidden, d_x, index * chunk, 2)
        if want_table:
            d_table = constrain(d_table + einsum("abtv,abte->abve", d_logits, x), *SHARDS, "activation_vocab", None)
        return total, d_hidden, d_table

    # Each shard keeps its own sums, so that devices exchange them once, after the loop.
    shards = hidden.shape[:2]
    start = (
        jnp.zeros(shards, jnp.float32),
        jnp.zeros_like(hidden) if want_hidden else None,
        jnp.zeros((*shards, *table.shape), jnp.float32) if want_table else None,
    )
    chunks = -(-supervised.sum(axis=2).max() // chunk)
    total, d_hidden, d_table = jax.lax.fori_loop(0, chunks, add_chunk, start)
    if want_table:
        d_table = constrain(d_table.sum(axis=(0, 1)), "vocab", "embed").astype(table.dtype)
    return total.sum(), d_hidden, d_table
