"""Rotary position embeddings."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sft.models.spec import LinearScaling, Llama3Scaling, RopeSpec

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


def rotation(spec: RopeSpec, size: int, positions: Int[Array, "batch length"]) -> Rotation:
    angles = positions[..., None, None].astype(jnp.float32) * frequencies(spec, size).astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "batch length heads size"], by: Rotation) -> Float[Array, "batch length heads size"]:
    cos, sin = by
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
