"""Rotary position embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sft.models.kernels.mask import TokenPositions
from sft.models.spec import LinearScaling, Llama3Scaling, LongRopeScaling, ProportionalScaling, RopeSpec, YarnScaling

Rotation = tuple[Float[Array, "batch length 1 half"], Float[Array, "batch length 1 half"]]


def frequencies(spec: RopeSpec, size: int) -> np.ndarray:
    base = spec.theta ** -(np.arange(0, size, 2) / size)
    match spec.scaling:
        case None:
            return base
        case LinearScaling(factor):
            return base / factor
        case LongRopeScaling(short):
            return base / short
        case ProportionalScaling(share, factor):
            return base / factor * (np.arange(size // 2) < int(share * size // 2))
        case Llama3Scaling(factor, low, high, original_length):
            # Keep the frequencies with many rotations in the original context, divide the low ones by `factor`,
            # and interpolate between them.
            rotations = original_length * base / (2 * np.pi)
            return base * np.interp(rotations, [low, high], [1 / factor, 1])
        case YarnScaling() as yarn:
            # As Llama 3's scaling, but the interpolation is linear in the dimension's index.
            rotations = np.array([yarn.beta_fast, yarn.beta_slow])
            low, high = (
                size / 2 * np.log(yarn.original_max_position_embeddings / (2 * np.pi * rotations)) / np.log(spec.theta)
            )
            low, high = (np.floor(low), np.ceil(high)) if yarn.truncate else (low, high)
            low, high = max(low, 0), min(high, size - 1)
            return base * np.interp(np.arange(size // 2), [low, max(high, low + 1e-3)], [1, 1 / yarn.factor])


def rotation(
    spec: RopeSpec, size: int, token_positions: TokenPositions, lengths: Int[Array, " batch"] | None
) -> Rotation:
    """RoPE's cosines and sines. In generation, `lengths` has each sequence's total length, which LongRoPE needs."""
    inv_freq: Any = frequencies(spec, size).astype(np.float32)
    scaling = spec.scaling
    if isinstance(scaling, LongRopeScaling):
        is_long = (_example_lengths(token_positions) if lengths is None else lengths[:, None]) > scaling.original_length
        long_inv_freq = frequencies(RopeSpec(spec.theta), size) / scaling.long
        inv_freq = jnp.where(is_long[..., None, None], long_inv_freq.astype(np.float32), inv_freq)
    positions = token_positions.position[..., None, None]
    if spec.sections and token_positions.rope_offsets is not None:
        # The frequencies take time, height and width in turn. Once an axis has its share, time takes its turns.
        numbers = np.arange(size // 2)
        axes = np.where(numbers // 3 < np.array(spec.sections)[numbers % 3], numbers % 3, 0)
        positions += token_positions.rope_offsets[:, :, None, axes]
    angles = positions.astype(jnp.float32) * inv_freq
    gain = scaling.rotary_factor if isinstance(scaling, YarnScaling | LongRopeScaling) else 1.0
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(x: Float[Array, "batch length heads size"], by: Rotation) -> Float[Array, "batch length heads size"]:
    """Rotates as many of each head's leading values as `by` has angles for."""
    cos, sin = by
    half = cos.shape[-1]
    if not half:
        return x
    cuts = [half, 2 * half] if 2 * half < x.shape[-1] else [half]
    first, second, *rest = jnp.split(x.astype(jnp.float32), cuts, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1).astype(x.dtype)


def _example_lengths(token_positions: TokenPositions) -> Int[Array, "batch length"]:
    def in_sequence(position: Array, segment: Array) -> Array:
        return jax.ops.segment_max(position + 1, segment, len(segment) + 1)[segment]

    return jax.vmap(in_sequence)(token_positions.position, token_positions.segment)
