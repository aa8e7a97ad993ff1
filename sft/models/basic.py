"""Linear and RMSNorm. Parameters start as shapes, so a model can be sized and sharded before it has weights."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from sft.models.kernels.matmul import Hints, is_one_cpu, matmul
from sft.models.spec import NormSpec
from sft.sharding import logical_axes

SAVED_NAME = "costly"


def parameter(
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    initial: float | None = None,
    *,
    kind: type[nnx.Variable] = nnx.Param,
    active_share: float = 1.0,
) -> nnx.Variable:
    """A variable that holds only a shape and logical axes so far.

    With random weights it is filled with the constant `initial`, or with noise if that is None. `active_share` is the
    fraction of it that one token uses, for the FLOP count: less than 1 for routed experts.
    """
    # Eager sharding is a global Flax switch that resolves rules its own way; `Layout` places parameters instead.
    metadata = {"out_sharding": axes, "eager_sharding": False, "initial": initial, "active_share": active_share}
    return kind(jax.ShapeDtypeStruct(shape, jnp.float32), **metadata)


def saved(x: jax.Array) -> jax.Array:
    """Marks a result that remat_policy=minimal keeps for the backward pass."""
    return _saved_as_bits(x) if x.dtype == jnp.bfloat16 and is_one_cpu() else checkpoint_name(x, SAVED_NAME)


@jax.custom_jvp
def _saved_as_bits(x: jax.Array) -> jax.Array:
    """The identity, whose bfloat16 result is saved for the backward pass as uint16.

    To write one layer's bfloat16 values into the scan's stack, XLA's CPU back end would convert the whole stack to
    float32 and back.
    """
    return x


@_saved_as_bits.defjvp
def _save_bits(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return checkpoint_name(primals[0].view(jnp.uint16), SAVED_NAME).view(jnp.bfloat16), tangents[0]


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return jnp.tanh(x / cap) * cap if cap else x


class Linear(nnx.Module):
    """The kernel is [outputs, inputs], as Hugging Face stores it."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str | None], bias: bool = False) -> None:
        input_axis, output_axis = axes
        self.kernel = parameter((outputs, inputs), (output_axis, input_axis))
        self.kernel_scale: nnx.Variable | None = nnx.data(None)  # See `quantized.hold_quantized`.
        self.bias = parameter((outputs,), (output_axis,), initial=0.0) if bias else None
        self.kernel_lora_a: nnx.Variable | None = nnx.data(None)
        self.kernel_lora_b: nnx.Variable | None = nnx.data(None)
        self.kernel_lora_magnitude: nnx.Variable | None = nnx.data(None)
        self.lora_scale, self.lora_dropout = 1.0, 0.0
        self.dropout_key: jax.Array | None = nnx.data(None)  # Only on the copy that a train step runs.
        self.hints: Hints | None = nnx.data(None)  # Only on the copy that a layer's scan runs.

    def add_adapter(self, rank: int, scale: float, dropout: float, has_magnitude: bool) -> None:
        (outputs, inputs), (output_axis, input_axis) = self.kernel.shape, logical_axes(self.kernel)
        self.kernel_lora_a = parameter((inputs, rank), (input_axis, None), kind=nnx.LoRAParam)
        self.kernel_lora_b = parameter((rank, outputs), (None, output_axis), 0.0, kind=nnx.LoRAParam)
        if has_magnitude:
            self.kernel_lora_magnitude = parameter((outputs,), (output_axis,), 1.0, kind=nnx.LoRAParam)
        self.lora_scale, self.lora_dropout = scale, dropout

    def __call__(self, x: jax.Array) -> jax.Array:
        """The matrices arrive already dequantized and cast: see `layer.cast_matrices`."""
        project = functools.partial(matmul, matrix=self.kernel[...], transposed=True, hints=self.hints)
        if self.kernel_lora_a is None or self.kernel_lora_b is None:
            y = project(x)
        else:
            y = self._adapted(x, project, self.kernel_lora_a[...], self.kernel_lora_b[...])
        y = saved(y)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    def _adapted(self, x: jax.Array, project: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
        """The kernel's output, which `project` gives, with the adapter's change."""
        change = jax.tree_util.Partial(functools.partial(_low_rank, self.lora_scale), a, b)
        if self.dropout_key is None and self.kernel_lora_magnitude is None:
            return project(x, plus=change)
        y, kept = project(x), x
        if self.dropout_key is not None:
            kept = x * jax.random.bernoulli(self.dropout_key, 1 - self.lora_dropout, x.shape) / (1 - self.lora_dropout)
        if self.kernel_lora_magnitude is None:
            return y + change(kept)
        # DoRA: rescale each output by its learned magnitude over the norm of the merged kernel's row.
        merged = jax.lax.stop_gradient(self.kernel[...] + (a @ b).T.astype(jnp.float32) * self.lora_scale)
        gain = self.kernel_lora_magnitude[...] / jnp.linalg.norm(merged, axis=1)
        return y + ((gain - 1) * (y if kept is x else project(kept)) + gain * change(kept)).astype(y.dtype)


def _low_rank(scale: float, a: jax.Array, b: jax.Array, x: jax.Array) -> jax.Array:
    # With A transposed and B not, the backward pass transposes only the low-rank activations.
    return matmul(saved(matmul(x, a.T, transposed=True)) * scale, b, transposed=False)


class Buffer(nnx.Variable):
    """A tensor of the checkpoint that is not a parameter: gradients, weight decay and rounding leave it alone."""


def normalize(x: jax.Array, eps: float) -> jax.Array:
    """Divides by the root mean square of the last axis. The result is float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, spec: NormSpec) -> None:
        self.spec = spec
        self.scale = parameter((size,), ("norm",), initial=1.0 - spec.offset)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim > 2 and len(x) == 1 and is_one_cpu():
            # With a leading axis of 1, XLA's library takes ten times as long over the backward pass's sums.
            return self(x[0])[None]
        return (normalize(x, self.spec.eps) * (self.scale[...].astype(jnp.float32) + self.spec.offset)).astype(x.dtype)
