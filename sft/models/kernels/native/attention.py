"""Flash attention on all cores of a CPU."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from sft.models.basic import SAVED_NAME
from sft.models.kernels import native
from sft.models.kernels.mask import ByHead, TokenPositions
from sft.models.kernels.sinks import add_sinks, sinks_gradient
from sft.models.spec import AttentionSpec

# Queries in a tile. Head sizes are padded to a multiple of it too.
TILE = 32
ITEMS_PER_CORE = 3
UNLIMITED = np.iinfo(np.int32).max


def native_attention(
    q: ByHead,
    k: ByHead,
    v: ByHead,
    q_positions: TokenPositions,
    kv_positions: TokenPositions,
    spec: AttentionSpec,
    sinks: Any = None,
) -> ByHead:
    """Attention on one device's shard of the arrays, which are float32."""
    by_head = (_padded(x).swapaxes(1, 2) for x in (k, v))
    y: Any = _attend(_padded(q), *by_head, sinks, _stacked(q_positions), _stacked(kv_positions), spec)
    return y[..., : v.shape[-1]]


def native_cached_attention(
    q: ByHead, q_positions: TokenPositions, parts: Sequence[Any], spec: AttentionSpec, sinks: Array | None
) -> ByHead:
    """As `cached_attention`, on one CPU. The parts' outputs are weighted by their shares of the softmax."""
    outputs, totals = [], []
    for part in parts:
        (k, v), layer, rows = part.state, 0, len(part.state[0])
        if part.stored and all(x.dtype == jnp.float32 and x.shape[-1] % TILE == 0 for x in part.state):
            (k, v), layer = part.stored
        # The sequences that share a part are one row of queries to it.
        arrays = (_padded(x.astype(jnp.float32)) for x in (_in_rows(rows, q), k, v))
        tokens = _in_rows(rows, _stacked(q_positions)), _stacked(part.token_positions)
        y, logsumexp = _run_forward(*arrays, *tokens, jnp.int32(layer), spec=spec)
        outputs.append(_in_rows(len(q), y)[..., : part.state[1].shape[-1]])
        totals.append(_in_rows(len(q), logsumexp))
    total = functools.reduce(jnp.logaddexp, totals if sinks is None else [*totals, sinks])
    shares = (y * jnp.exp(logsumexp - total)[..., None] for y, logsumexp in zip(outputs, totals, strict=True))
    return functools.reduce(jnp.add, shares).astype(q.dtype)


def _in_rows(rows: int, x: Array) -> Array:
    return x.reshape(rows, -1, *x.shape[2:])


def _padded(x: Array) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % TILE)])


def _stacked(positions: TokenPositions) -> Array:
    """[batch, length, 4], as `Token` in problem.h."""
    ends = jnp.full_like(positions.order, UNLIMITED) if positions.subtree_end is None else positions.subtree_end
    return jnp.stack([positions.order, positions.position, positions.segment, ends], axis=-1, dtype=jnp.int32)


def _call(name: str, shapes: list[tuple[int, ...]], spec: AttentionSpec, *arrays: Array) -> Any:
    native.load("attention", name)
    return jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes])(
        *arrays,
        scale=np.float32(spec.query_scale),
        soft_cap=np.float32(spec.soft_cap or 0),
        window=np.int32(min(spec.window or UNLIMITED, UNLIMITED)),
        most_lanes=np.int32(native.MOST_LANES),
        in_bfloat16=native.may_round(),
    )


def _run_forward(*arrays: Array, spec: AttentionSpec) -> Any:
    """The keys and values may be stacked over layers. The last array is the index of the one to read."""
    q, _, v, *_ = arrays
    return _call("sft_attention_forward", [(*q.shape[:3], v.shape[-1]), q.shape[:3]], spec, *arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(6,))
def _attend(*arguments: Any) -> Array:
    return _forward(*arguments)[0]


def _forward(q: Array, k: Array, v: Array, sinks: Any, queries: Array, keys: Array, spec: AttentionSpec) -> Any:
    outputs = _run_forward(q, k, v, queries, keys, jnp.int32(0), spec=spec)
    outputs = outputs if sinks is None else add_sinks(*outputs, sinks=sinks)
    y, logsumexp = (checkpoint_name(x, SAVED_NAME) for x in outputs)
    return y, (q, k, v, sinks, queries, keys, y, logsumexp)


def _backward(spec: AttentionSpec, residuals: Any, d_y: Array) -> Any:
    q, k, v, sinks, queries, keys, y, logsumexp = residuals
    (batch, q_length, heads, _), (_, kv_heads, kv_length, _) = q.shape, k.shape
    # A thread takes one KV head, and sums its own gradients of the keys and values. If the heads are too few for the
    # cores, their queries are divided into parts.
    wanted = math.ceil(ITEMS_PER_CORE * (os.cpu_count() or 1) / (batch * kv_heads))
    parts = min(wanted, math.ceil(q_length * heads / kv_heads / (4 * TILE)))
    partial_shapes = [(batch, kv_heads, parts, kv_length, x.shape[3]) for x in (k, v)]
    arrays = q, k, v, queries, keys, y, logsumexp, d_y
    d_q, *partial_sums = _call("sft_attention_backward", [q.shape, *partial_shapes], spec, *arrays)
    # As additions, which fuse with the transposition. XLA's reduction over a middle axis takes several times as long.
    d_k, d_v = (functools.reduce(jnp.add, jnp.unstack(x, axis=2)) for x in partial_sums)
    return d_q, d_k, d_v, None if sinks is None else sinks_gradient(y, d_y, logsumexp, sinks), None, None


_attend.defvjp(_forward, _backward)
