"""Causal attention within segments, with grouped queries, a sliding window and a soft cap."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from sft.models import rope
from sft.models.basic import Linear, RMSNorm, normalize, parameter
from sft.models.kernels.attention import Kernel
from sft.models.kernels.cached import CACHE_AXES, cached_attention
from sft.models.kernels.mask import ByHead, TokenPositions
from sft.models.kernels.matmul import is_one_cpu
from sft.models.kernels.native.attention import native_cached_attention
from sft.models.kernels.tiled import tile_size
from sft.models.mixers.mixer import CachedState, Mixer
from sft.models.spec import AttentionSpec, LongRopeScaling, NormSpec
from sft.sharding import constrain, on_each_device, ways

KeysAndValues = tuple[ByHead, ByHead]
Hidden = Float[Array, "batch length embed"]


class SharedKV(NamedTuple):
    """What a layer passes on to the later layers that reuse its keys and values."""

    cached: list[CachedState]
    new_kv: KeysAndValues


class AttentionContext(NamedTuple):
    token_positions: TokenPositions
    rotation: rope.Rotation


@dataclass(frozen=True, kw_only=True)
class AttentionMixer(AttentionSpec, Mixer):
    value_dim: int
    rotary_dim: int
    """How many of a head's `head_dim` dimensions RoPE rotates."""
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None
    norm_spans_heads: bool = False
    """`qk_norm` normalizes all heads together, instead of each by itself."""
    value_norm: NormSpec | None = None
    """An RMS norm of the values, with no learned scale."""
    keys_as_values: bool = False
    """The key projection also gives the values."""
    fused: bool = False
    """One projection gives queries, keys and values."""
    gated: bool = False
    """The query projection also gives a sigmoid gate for each head's output."""
    sinks: bool = False
    """Attention sinks: each head has a learned logit that enters the softmax's denominator only."""
    query_growth: tuple[float, int] | None = None
    """(rate, period): queries are scaled by 1 + rate * log(1 + position // period)."""
    shares_kv_as: str | None = None
    reuses_kv_from: str | None = None
    can_rewind: bool = True
    own_token_projections: ClassVar[tuple[str, ...]] = ("q_proj", "o_proj")

    @property
    def switch_length(self) -> int | None:  # type: ignore (read-only, as in every frozen mixer)
        return self.rope.scaling.original_length if isinstance(self.rope.scaling, LongRopeScaling) else None

    def build(self, hidden_size: int, kernel: Kernel) -> nnx.Module:
        return Attention(hidden_size, self, kernel)

    def context(self, token_positions: TokenPositions, lengths: Any) -> AttentionContext:
        rotation = rope.rotation(self.rope, self.rotary_dim, token_positions, lengths)
        return AttentionContext(token_positions._replace(rope_offsets=None), rotation)

    def empty_cache(self, batch: int, capacity: int, dtype: Any) -> Any:
        sizes = () if self.reuses_kv_from else (self.head_dim, self.value_dim)
        return tuple(jnp.zeros((batch, self.kv_heads, capacity, size), dtype) for size in sizes)

    def cache_axes(self, dimensions: int) -> tuple[Any, ...]:
        return CACHE_AXES

    def store(self, state: Any, cache_update: Any, slots: Any) -> Any:
        # The cache is [layers, batch, heads, capacity, size], and the update [layers, batch, length, heads, size].
        index = np.s_[:, jnp.arange(len(slots))[:, None, None], jnp.arange(self.kv_heads), slots[..., None]]
        return tuple(old.at[index].set(new, mode="drop") for old, new in zip(state, cache_update or (), strict=True))

    def flops(self, positions: np.ndarray) -> float:
        visible_pairs = np.minimum(positions + 1.0, self.window or np.inf).sum()
        return float(6 * self.heads * (self.head_dim + self.value_dim) * visible_pairs)

    @property
    def saved_size(self) -> float:
        return (self.heads + 2 * self.kv_heads) * self.head_dim + self.heads * (self.head_dim + self.value_dim) / 2

    def scratch_bytes(self, platform: str, length: int) -> float:
        # One tile's scores, weights and their two gradients, in float32.
        return self.heads * min(length, tile_size(platform, length)) ** 2 * 4 * 4


class Attention(nnx.Module):
    def __init__(self, hidden_size: int, spec: AttentionMixer, kernel: Kernel) -> None:
        self.spec, self.kernel = spec, kernel
        q_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        has_k_proj = not (spec.fused or spec.reuses_kv_from)

        def projection(size: int, axis: str) -> Linear:
            return Linear(hidden_size, size, ("embed", axis), spec.qkv_bias)

        def norm(all_heads: int) -> RMSNorm | None:
            return spec.qk_norm and RMSNorm(all_heads if spec.norm_spans_heads else spec.head_dim, spec.qk_norm)

        if spec.fused:
            self.qkv_proj = projection(q_size + 2 * kv_size, "heads")
        else:
            self.q_proj = projection(2 * q_size if spec.gated else q_size, "heads")
        if has_k_proj:
            self.k_proj = projection(kv_size, "kv_heads")
        if has_k_proj and not spec.keys_as_values:
            self.v_proj = projection(kv_size, "kv_heads")
        self.o_proj = Linear(q_size, hidden_size, ("heads", "embed"), spec.out_bias)
        self.q_norm = norm(q_size)
        self.k_norm = None if spec.reuses_kv_from else norm(kv_size)
        self.sinks = parameter((spec.heads,), ("norm",), 0.0) if spec.sinks else None

    def __call__(self, x: Hidden, context: AttentionContext, cached: Any) -> tuple[Hidden, KeysAndValues | None]:
        """Returns the output, and the new keys and values if a KV cache or a later layer needs them.

        A layer that reuses another's keys and values gets that layer's `SharedKV` as `cached`.
        """
        spec, gate = self.spec, None
        q, *k_and_v = self._project(x)
        if spec.gated:
            q, gate = (part.reshape(*x.shape[:2], -1) for part in jnp.split(split_heads(q, 2 * spec.head_dim), 2, -1))
        q = rope.rotate(self._normalized(q, self.q_norm), context.rotation)
        if spec.query_growth:
            rate, period = spec.query_growth
            q *= (1 + rate * jnp.log1p(context.token_positions.position // period))[..., None, None].astype(q.dtype)
        if spec.reuses_kv_from:
            cached, (k, v) = cached
        else:
            k = rope.rotate(self._normalized(k_and_v[0], self.k_norm), context.rotation)
            v = split_heads(k_and_v[-1], spec.head_dim)
            v = normalize(v, spec.value_norm.eps).astype(v.dtype) if spec.value_norm else v
        sinks = None if self.sinks is None else self.sinks[...]
        y = attend(q, k, v, context.token_positions, cached, spec, self.kernel, sinks)
        writes_cache = bool(cached) and not spec.reuses_kv_from
        new_kv = (k, v) if writes_cache or spec.shares_kv_as else None
        return self.o_proj(y if gate is None else y * jax.nn.sigmoid(gate)), new_kv

    def _project(self, x: Array) -> list[Array]:
        """The queries, then the keys and the values if the layer has its own."""
        spec = self.spec
        if spec.fused:
            return jnp.split(self.qkv_proj(x), np.array([spec.heads, spec.heads + spec.kv_heads]) * spec.head_dim, -1)
        return [getattr(self, name)(x) for name in ("q_proj", "k_proj", "v_proj") if hasattr(self, name)]

    def _normalized(self, x: Array, norm: RMSNorm | None) -> ByHead:
        if norm is None or self.spec.norm_spans_heads:
            return split_heads(x if norm is None else norm(x), self.spec.head_dim)
        return norm(split_heads(x, self.spec.head_dim))


def split_heads(x: Float[Array, "batch length all_heads"], size: int) -> ByHead:
    return constrain(
        x.reshape(*x.shape[:2], -1, size), "activation_batch", "activation_length", "activation_heads", None
    )


def attend(
    q: ByHead,
    k: ByHead,
    v: ByHead,
    token_positions: TokenPositions,
    cached: list[CachedState],
    spec: AttentionSpec,
    kernel: Kernel,
    sinks: Any = None,
) -> Float[Array, "batch length all_heads"]:
    """Attention over the KV caches and the new tokens in generation, or through `kernel` in training.

    In training, each device gets its shard of the batch, the heads and the queries, and the keys of whole sequences.
    """
    if cached:
        parts = [*cached, CachedState((k.swapaxes(1, 2), v.swapaxes(1, 2)), token_positions)]
        if kernel.name(q.shape[1]) == "native" and is_one_cpu():
            return native_cached_attention(q, token_positions, parts, spec, sinks).reshape(*q.shape[:2], -1)
        return cached_attention(q, token_positions, parts, spec, sinks, kernel.platform).reshape(*q.shape[:2], -1)
    if k.shape[2] % ways("activation_heads"):
        # The KV heads do not divide among the devices, so give each query head its own copy.
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    token_positions = token_positions._replace(copies=None)
    sharded, whole = ("activation_batch", "activation_length"), ("activation_batch", None)
    head = ("activation_heads", None)
    inputs = [
        (q, sharded + head),
        (k, whole + head),
        (v, whole + head),
        (token_positions, sharded),
        (token_positions, whole),
    ]
    if sinks is not None:
        inputs.append((sinks, head[:1]))

    def on_device(
        q: Array, k: Array, v: Array, q_positions: TokenPositions, kv_positions: TokenPositions, sinks: Any = None
    ) -> Array:
        return kernel.run(q, k, v, q_positions, kv_positions, spec, sinks)

    return on_each_device(on_device, inputs).reshape(*q.shape[:2], -1)
