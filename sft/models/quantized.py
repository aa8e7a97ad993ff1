"""Frozen kernels in 4 or 8 bits, through qwix. A layer's are expanded just before it runs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

from sft.models.basic import Linear, parameter
from sft.sharding import logical_axes

BLOCK = 64


def hold_quantized(linear: Linear, qtype: str) -> None:
    """Changes a projection that is still only shapes to hold codes, and a scale for each block of inputs."""
    (outputs, inputs), axes = linear.kernel.shape, tuple(logical_axes(linear.kernel))
    linear.kernel_scale = parameter((outputs, inputs // _block(inputs)), axes)
    # Two nf4 codes share a byte, since not every backend keeps 4-bit arrays packed.
    codes = ((outputs, inputs // 2), jnp.uint8) if qtype == "nf4" else ((outputs, inputs), jnp.int8)
    linear.kernel.set_raw_value(jax.ShapeDtypeStruct(*codes))


def is_quantized(variable: nnx.Variable) -> bool:
    return jnp.issubdtype(variable.dtype, jnp.integer)


def kernel_shape(codes: Any) -> tuple[int, ...]:
    """The shape of the values that a variable or array stands for."""
    return (*codes.shape[:-1], 2 * codes.shape[-1]) if codes.dtype == jnp.uint8 else codes.shape


@functools.partial(jax.jit, static_argnums=1)
def quantize(kernel: jax.Array, code_dtype: Any) -> tuple[jax.Array, jax.Array]:
    qtype, block = "nf4" if code_dtype == jnp.uint8 else jnp.int8, _block(kernel.shape[1])
    array = qwix.quantize(kernel.astype(jnp.float32), qtype, channelwise_axes=[0], tiled_axes={1: block})
    codes = array.qvalue.astype(code_dtype)
    return codes[:, ::2] | codes[:, 1::2] << 4 if qtype == "nf4" else codes, array.scale


def dequantize(codes: jax.Array, scale: jax.Array) -> jax.Array:
    if codes.dtype == jnp.int8:
        return qwix.dequantize(qwix.QArray(codes, scale, qtype=jnp.int8))
    unpacked = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(kernel_shape(codes))
    return qwix.dequantize(qwix.QArray(unpacked, scale, qtype="nf4"))


def _block(inputs: int) -> int:
    return math.gcd(inputs, BLOCK)
