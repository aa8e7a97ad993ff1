"""The gated delta net: linear attention, behind a short causal convolution."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from sft.models.basic import Linear, RMSNorm, parameter
from sft.models.kernels.delta_rule import CHUNK, delta_rule
from sft.models.kernels.mask import TokenPositions
from sft.models.mixers.attention import Hidden, split_heads
from sft.models.mixers.mixer import CachedState, Mixer
from sft.models.spec import NormSpec
from sft.sharding import on_each_device

# The recurrence needs whole sequences, so the mesh axes that shard the sequence elsewhere shard the heads here.
WHOLE_SEQUENCES = ("activation_batch", None, ("activation_heads", "activation_length"), None)
RECURRENT_STATE_AXES = ("activation_batch", "activation_heads", None, None)


@dataclass(frozen=True)
class DeltaNetMixer(Mixer):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The convolution's kernel size, in tokens."""
    norm: NormSpec

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    def build(self, hidden_size: int, kernel: Any) -> nnx.Module:
        return DeltaNet(hidden_size, self)

    def context(self, token_positions: TokenPositions, lengths: Any) -> TokenPositions:
        assert token_positions.subtree_end is None, "A recurrent state cannot branch, so share_prefixes must be off."
        return token_positions

    def empty_cache(self, batch: int, capacity: int, dtype: Any) -> Any:
        conv_state = jnp.zeros((batch, self.taps - 1, self.channels), dtype)
        return conv_state, jnp.zeros((batch, self.heads, self.key_dim, self.value_dim))

    def cache_axes(self, dimensions: int) -> tuple[Any, ...]:
        is_convolution = dimensions == 3
        return ("activation_batch", None, "activation_heads") if is_convolution else RECURRENT_STATE_AXES

    def flops(self, positions: np.ndarray) -> float:
        # A token reads the state twice and writes it once.
        return float(3 * 6 * self.heads * self.key_dim * self.value_dim * len(positions))

    @property
    def saved_size(self) -> float:
        return self.channels + self.heads * (self.value_dim + 2)

    def scratch_bytes(self, platform: str, length: int) -> float:
        # Each chunk's state, its matrices of tokens by tokens, and copies of its inputs, in float32 and with gradients.
        per_token = 5 * self.key_dim * self.value_dim / CHUNK + 8 * CHUNK + 18 * (self.key_dim + self.value_dim)
        return self.heads * length * per_token * 4


class DeltaNet(nnx.Module):
    def __init__(self, hidden_size: int, spec: DeltaNetMixer) -> None:
        self.spec, values = spec, spec.heads * spec.value_dim
        self.in_proj_qkv = Linear(hidden_size, spec.channels, ("embed", "heads"))
        self.in_proj_z = Linear(hidden_size, values, ("embed", "heads"))
        self.in_proj_a, self.in_proj_b = (Linear(hidden_size, spec.heads, ("embed", None)) for _ in range(2))
        self.convolution = parameter((spec.channels, 1, spec.taps), ("heads", None, None))
        self.log_decay_rate, self.step_bias = (parameter((spec.heads,), ("norm",), 0.0) for _ in range(2))
        self.norm = RMSNorm(spec.value_dim, spec.norm)
        self.out_proj = Linear(values, hidden_size, ("heads", "embed"))

    def __call__(self, x: Hidden, token_positions: TokenPositions, cached: list[CachedState]) -> tuple[Hidden, Any]:
        spec, is_real = self.spec, (token_positions.segment != 0)[..., None]
        conv_state, state = self._cached_states(cached, x)
        inputs = jnp.concatenate([conv_state, self.in_proj_qkv(x)], axis=1)
        key_size = spec.key_heads * spec.key_dim
        q, k, v = jnp.split(
            jax.nn.silu(self._convolve(inputs, token_positions.position)), [key_size, 2 * key_size], axis=-1
        )
        q, k, v = (
            self._normalized_heads(q) * spec.key_dim**-0.5,
            self._normalized_heads(k),
            split_heads(v, spec.value_dim),
        )
        step = jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + self.step_bias[...])
        log_decay = -jnp.exp(self.log_decay_rate[...]) * step * is_real
        beta = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)) * is_real
        starts = (token_positions.position == 0) & is_real[..., 0]
        cache_update = None
        if cached:
            y, state = delta_rule(q, k, v, log_decay, beta, starts, state)
            last = is_real.sum(axis=1) + jnp.arange(spec.taps - 1)
            cache_update = jnp.take_along_axis(inputs, last[..., None], axis=1), state
        else:
            arrays = [(array, WHOLE_SEQUENCES[: array.ndim]) for array in (q, k, v, log_decay, beta, starts)]
            y = on_each_device(lambda *local: delta_rule(*local)[0], arrays)
        y = self.norm(y).astype(x.dtype) * jax.nn.silu(split_heads(self.in_proj_z(x), spec.value_dim))
        return self.out_proj(y.reshape(*x.shape[:2], -1)), cache_update

    def _cached_states(self, cached: list[CachedState], x: Array) -> Any:
        """Each sequence's convolution state and recurrent state, from the newest cache that holds any of its tokens."""
        states = self.spec.empty_cache(len(x), 0, x.dtype)
        for state, token_positions, _ in cached:
            is_used = token_positions.segment[:, 0] != 0
            states = [
                jnp.where(is_used.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(state, states, strict=True)
            ]
        return states

    def _convolve(self, inputs: Array, positions: Array) -> Array:
        """A causal convolution that never reaches into the previous example. `inputs` begin `taps - 1` tokens early."""
        taps, length, weights = self.spec.taps, positions.shape[1], self.convolution[...][:, 0].astype(jnp.float32)
        shifted = (jnp.where((positions >= taps - 1 - i)[..., None], inputs[:, i : i + length], 0) for i in range(taps))
        return jnp.asarray(sum(x * weights[:, i] for i, x in enumerate(shifted)))

    def _normalized_heads(self, x: Array) -> Array:
        """L2-normalized queries or keys, repeated for each value head that shares them."""
        x = jnp.repeat(split_heads(x, self.spec.key_dim), self.spec.heads // self.spec.key_heads, axis=2)
        return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
