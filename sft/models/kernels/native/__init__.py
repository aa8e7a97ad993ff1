"""Kernels for all cores of a CPU, in C++ behind `jax.ffi`. `pip install` builds them where there is a compiler."""

import ctypes
import functools
from pathlib import Path

import jax

LIBRARIES = {name: next(Path(__file__).parent.glob(f"_{name}.*so"), None) for name in ("attention", "blas", "softmax")}
# The kernels take the widest vectors that the CPU has, up to this many floats.
MOST_LANES = 16


def is_built(name: str) -> bool:
    return LIBRARIES[name] is not None


def may_round() -> bool:
    """Whether the code being traced lets a product round float32 factors to bfloat16, as a TPU would."""
    return jax.config.values["jax_default_matmul_precision"] == "bfloat16"


@functools.cache
def load(name: str, *handlers: str) -> ctypes.CDLL:
    """Opens a library, and makes these handlers of it known to `jax.ffi.ffi_call`."""
    library = ctypes.CDLL(str(LIBRARIES[name]))
    for handler in handlers:
        jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(getattr(library, handler)), platform="cpu")
    return library
