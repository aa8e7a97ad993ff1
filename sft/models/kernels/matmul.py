"""Matrix products of activations and weights. On one CPU they go to BLAS, or take the forms that XLA runs fastest.

On a CPU, XLA multiplies bfloat16 natively only if the result is float32, and it calls its AVX-512 library only if the
left operand is contiguous along the contracted axis. JAX's own gradient of a matmul meets neither condition, so the
backward pass is written out.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float

from sft.models.kernels import blas
from sft.process import has_avx512
from sft.sharding import ways


class Hints(NamedTuple):
    """What lets BLAS do less."""

    stored: blas.Stored | None = None
    """Where the matrix was sliced and cast from. It gets no gradient."""
    needed: Bool[Array, "*rows"] | None = None
    """The rows whose results are used. The others may lack the product."""


def matmul(
    x: Float[Array, "*rows inputs"],
    matrix: Array,
    *,
    transposed: bool,
    hints: Hints | None = None,
    plus: jax.tree_util.Partial | None = None,
) -> Float[Array, "*rows outputs"]:
    """`matrix` is [inputs, outputs], or [outputs, inputs] if `transposed`.

    `plus(x)` is added to the product. BLAS does that as it multiplies, forward and back.
    """
    if uses_blas(x.dtype, x.size // x.shape[-1], matrix):
        stored, needed = hints or Hints()
        stored = jax.lax.stop_gradient(stored or blas.Stored(matrix[None]))
        needed = jnp.ones(x.shape[:-1], bool) if needed is None else needed
        result: Any = _by_blas(x, matrix.astype(x.dtype), stored, needed, plus, transposed)
        return result
    # Flattening a sharded sequence axis into the batch would move data between devices.
    rows = x.reshape(-1, x.shape[-1]) if ways("activation_length") == 1 else x
    y: Any = _on_cpu(rows, matrix, transposed) if is_one_cpu() else rows @ (matrix.T if transposed else matrix)
    y = y.reshape(*x.shape[:-1], -1)
    return y + plus(x) if plus else y


def summed_outer_products(a: Float[Array, "rows m"], b: Float[Array, "rows n"]) -> Float[Array, "m n"]:
    """`a.T @ b` in float32, on one CPU."""
    # Copying `a` into the transposed layout pays only with AVX-512: an EPYC without it measured slower with the copy.
    # Fixing the result's layout keeps XLA from swapping the operands, which makes a narrow matmul several times slower.
    return _row_major(_product(_row_major(a.T) if has_avx512() else a.T, b, False))


def uses_blas(dtype: Any, rows: int, matrix: Array) -> bool:
    """For `rows` of this dtype."""
    is_float32 = jnp.dtype(dtype) == jnp.float32
    return is_one_cpu() and is_float32 and blas.can_read(matrix) and blas.is_faster(rows, matrix.shape)


def is_one_cpu() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size == 1 and mesh.abstract_device is not None and mesh.abstract_device.platform == "cpu"


def _product(x: Array, matrix: Array, transposed: bool) -> Array:
    return jax.lax.dot_general(x, matrix, (((1,), (int(transposed),)), ((), ())), preferred_element_type=jnp.float32)


def _row_major(x: Array) -> Array:
    """Keeps XLA from folding a transposition into the product beside it."""
    return with_layout_constraint(x, Layout((0, 1)))


def _matrix_gradient(a: Array, b: Array) -> Array:
    """`a.T @ b`, arranged so that the operand which `summed_outer_products` copies is the narrower one.

    XLA recomputes an MLP's wide activation inside that copy with strided reads, which can cost more than the matmul.
    """
    if has_avx512() and a.shape[1] > b.shape[1]:
        return _row_major(summed_outer_products(b, a).T)
    return summed_outer_products(a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _on_cpu(x: Array, matrix: Array, transposed: bool) -> Array:
    if transposed and 1 < len(x) <= blas.FEW_ROWS and x.dtype == jnp.float32:
        # The library repacks its right operand in each call. For a decode step's few rows, that must not be the matrix.
        return _row_major(_product(matrix, _row_major(x.T), False)).T
    return _forward(x, matrix, transposed)[0]


def _forward(x: Array, matrix: Array, transposed: bool) -> Any:
    return _product(x, matrix, transposed).astype(x.dtype), (x, matrix)


def _backward(transposed: bool, residuals: Any, d_y: Array) -> Any:
    x, matrix = residuals
    d_matrix = _matrix_gradient(d_y, x) if transposed else _matrix_gradient(x, d_y)
    return _product(d_y, matrix, not transposed).astype(x.dtype), d_matrix.astype(matrix.dtype)


_on_cpu.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _by_blas(*arguments: Any) -> Array:
    return _blas_forward(*arguments)[0]


def _blas_forward(x: Array, matrix: Array, stored: blas.Stored, needed: Array, plus: Any, transposed: bool) -> Any:
    """`matrix` is only there to take the gradient. Nothing reads it, so XLA drops the slice and cast that make it."""
    added, pull_back = jax.vjp(lambda plus, x: plus(x), plus, x) if plus else (None, None)
    return blas.product(x, stored, needed, added, transposed=transposed), (x, stored, needed, pull_back)


def _blas_backward(transposed: bool, residuals: Any, d_y: Array) -> Any:
    x, stored, needed, pull_back = residuals
    d_plus, d_x = pull_back(d_y) if pull_back else (None, None)
    d_matrix = blas.summed_outer_products(*((d_y, x) if transposed else (x, d_y)), needed)
    return blas.product(d_y, stored, needed, d_x, transposed=not transposed), d_matrix, None, None, d_plus


_by_blas.defvjp(_blas_forward, _blas_backward)
