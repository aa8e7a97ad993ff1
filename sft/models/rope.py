"""Rotary position embeddings."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sft.models.spec import LinearScaling, Llama3Scaling, RopeSpec, YarnScaling

Rotation = tuple[Float[Array, "batch length 1 half"], Float[Array, "batch length 1 half"]]


def frequencies(spec: RopeSpec, size: int) -> np.ndarray:
    base = spec.theta ** -(np.arange(0, size, 2) / size)
    match spec.scaling:
        case None:
            return base
        case LinearScaling(factor):
            return base / factor
        case Llama3Scaling(factor, low, high, original_length):
            # Waves that turn often within the original context stay; slow ones are stretched.
            turns = original_length * base / (2 * np.pi)
            return base * np.interp(turns, [low, high], [1 / factor, 1])
        case YarnScaling() as yarn:
            # The same idea, with the blend linear in the dimension's index.
            turns = np.array([yarn.beta_fast, yarn.beta_slow])
            low, high = (
                size / 2 * np.log(yarn.original_max_position_embeddings / (2 * np.pi * turns)) / np.log(spec.theta)
            )
            low, high = (np.floor(low), np.ceil(high)) if yarn.truncate else (low, high)
            low, high = max(low, 0), min(high, size - 1)
            return base * np.interp(np.arange(size // 2), [low, max(high, low + 1e-3)], [1, 1 / yarn.factor])


def rotation(spec: RopeSpec, size: int, positions: Int[Array, "batch length"]) -> Rotation:
    angles = positions[..., None, None].astype(jnp.float32) * frequencies(spec, size).astype(np.float32)
    gain = spec.scaling.rotary_factor if isinstance(spec.scaling, YarnScaling) else 1.0
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(x: Float[Array, "batch length heads size"], by: Rotation) -> Float[Array, "batch length heads size"]:
    cos, sin = by
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
