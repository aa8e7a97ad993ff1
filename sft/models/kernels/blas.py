"""Large products of float32 arrays on one CPU, by oneDNN or OpenBLAS, unless a trial finds XLA's much faster.

Unlike XLA's, these read a layer's matrix where it is stored, and skip the rows that are not needed. Under
`jax.default_matmul_precision("bfloat16")`, a CPU that has instructions for it rounds the factors, as a TPU does.
"""

import ctypes.util
import functools
import importlib.metadata
import logging
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sft.models.kernels import native

log = logging.getLogger(__name__)

# A matrix with a shorter side, such as an adapter's, is left to XLA.
LEAST_SIDE = 128
# A product of so few rows takes as long as reading its matrix, which XLA would first copy.
FEW_ROWS = 64
# XLA must be this many times as fast in the trial, since its copies and unneeded rows are not in that.
XLA_MARGIN = 1.25
TRIAL_ROWS, TRIAL_SIDE, TRIAL_ROUNDS = 512, 768, 32
# Sets of instructions, as oneDNN numbers them. Each later set has the bits of those that it includes.
AVX512, AVX512_BFLOAT16 = 0x27, 0xE7


class Stored(NamedTuple):
    """Where a matrix is: `matrices[layer]`, in float32 or bfloat16."""

    matrices: Float[Array, "count _m _n"]
    layer: Int[Array, ""] | int = 0


def is_faster(rows: int, matrix_shape: tuple[int, ...]) -> bool:
    return min(matrix_shape) >= LEAST_SIDE and _is_loaded() and (rows <= FEW_ROWS or _rounds() or _wins_trial())


def has_bfloat16() -> bool:
    return _is_loaded() and _onednn_has(AVX512_BFLOAT16)


def can_read(matrices: Array) -> bool:
    return matrices.dtype in (jnp.float32, jnp.bfloat16)


def product(
    x: Float[Array, "*rows inputs"],
    matrix: Stored,
    needed: Bool[Array, "*rows"],
    total: Array | None = None,
    *,
    transposed: bool,
) -> Float[Array, "*rows outputs"]:
    """`x @ matrix` or `x @ matrix.T`, added to `total` in its own memory. Rows that are not `needed` may be skipped."""
    result = jax.ShapeDtypeStruct((needed.size, matrix.matrices.shape[1 if transposed else 2]), jnp.float32)
    totals, aliases = ([], {}) if total is None else ([_flat(total)], {4: 0})
    call = jax.ffi.ffi_call("sft_rows_times_matrix", result, vmap_method="sequential", input_output_aliases=aliases)
    factors = _factor(x), matrix.matrices, jnp.int32(matrix.layer)
    y = call(*factors, needed.ravel(), *totals, transposed=transposed)
    return y.reshape(*x.shape[:-1], -1)


def summed_outer_products(
    a: Float[Array, "*rows m"], b: Float[Array, "*rows n"], needed: Bool[Array, "*rows"], total: Array | None = None
) -> Float[Array, "... m n"]:
    """`a.T @ b`, added to `total` in its own memory. Rows that are not `needed` must add nothing."""
    result = jax.ShapeDtypeStruct((a.shape[-1], b.shape[-1]) if total is None else total.shape, jnp.float32)
    totals, aliases = ([], {}) if total is None else ([total], {3: 0})
    call = jax.ffi.ffi_call("sft_summed_outer_products", result, vmap_method="sequential", input_output_aliases=aliases)
    return call(_factor(a), _factor(b), needed.ravel(), *totals)


def _rounds() -> bool:
    return native.may_round() and has_bfloat16()


def _factor(x: Array) -> Array:
    """XLA rounds an activation as it computes it, once for all of its products. The kernel rounds the weights."""
    return jnp.astype(_flat(x), jnp.bfloat16) if _rounds() else _flat(x)


def _flat(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


@functools.cache
def _is_loaded() -> bool:
    """False if `pip install` had no compiler, or if SciPy has another library, as on macOS."""
    cython_blas = importlib.import_module("scipy.linalg.cython_blas")
    set_threads = getattr(ctypes.CDLL(cython_blas.__file__), "openblas_set_num_threads_local", None)
    if not native.is_built("blas") or set_threads is None:
        return False
    library = native.load("blas", "sft_rows_times_matrix", "sft_summed_outer_products")
    products = [_address(cython_blas.__pyx_capi__[name]) for name in ("sgemm", "sgemv")]
    library.sft_use_openblas(_pointers(*products, set_threads))
    if _onednn_has(AVX512):
        # It is a twentieth faster there. A trial could not tell that, and two runs would differ in their last bits.
        names = "dnnl_sgemm", "dnnl_gemm_bf16bf16f32", "omp_get_max_threads", "omp_set_num_threads"
        library.sft_use_onednn(_pointers(*(getattr(_onednn(), name) for name in names)))
    return True


@functools.cache
def _onednn() -> ctypes.CDLL | None:
    """None where its wheel is not installed: that is for Linux on x86."""
    packages = importlib.metadata.distributions(name="onednn-cpu-gomp")
    files = [Path(file.locate()) for package in packages for file in package.files or () if file.name == "libdnnl.so"]
    return ctypes.CDLL(str(files[0])) if files and files[0].exists() and ctypes.util.find_library("gomp") else None


def _onednn_has(instructions: int) -> bool:
    library = _onednn()
    return library is not None and library.dnnl_get_effective_cpu_isa() & instructions == instructions


def _pointers(*functions: Any) -> Any:
    """A struct of function pointers, as gemm.h declares them."""
    return (ctypes.c_void_p * len(functions))(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))


def _address(capsule: Any) -> ctypes.c_void_p:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.c_void_p(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule)))


@functools.cache
def _wins_trial() -> bool:
    """The two take turns, and each counts its best time, so that other work on the machine misleads neither."""

    def by_blas(x: Array, matrix: Array) -> Array:
        return product(x, Stored(matrix[None]), jnp.ones(len(x), bool), transposed=True)

    with jax.ensure_compile_time_eval():  # The first caller is being traced.
        factors = [jax.device_put(np.ones((rows, TRIAL_SIDE), np.float32)) for rows in (TRIAL_ROWS, TRIAL_SIDE)]
        programs = [jax.jit(function).lower(*factors).compile() for function in (by_blas, jnp.inner)]
        runs = [lambda program=program: program(*factors).block_until_ready() for program in programs]
        seconds = np.min([[timeit.timeit(run, number=1) for run in runs] for _ in range(TRIAL_ROUNDS)], axis=0)
    ours, xla = 2 * TRIAL_ROWS * TRIAL_SIDE**2 / seconds / 1e9
    wins, name = XLA_MARGIN * ours > xla, "oneDNN" if _onednn_has(AVX512) else "OpenBLAS"
    log.info(
        "Float32 matmuls: %s. In a trial %s ran %.0f GFLOP/s, and XLA %.0f.", name if wins else "XLA", name, ours, xla
    )
    return wins
