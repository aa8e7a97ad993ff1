"""Builds the CPU's kernels. If that fails, as with no C++ compiler, the package installs without them."""

import importlib.util
from pathlib import Path

from setuptools import Extension, setup

FOLDER = "sft/models/kernels/native"

jaxlib = importlib.util.find_spec("jaxlib")
kernels = [
    Extension(
        f"sft.models.kernels.native._{name}",
        sources=[f"{FOLDER}/{name}.cc"],
        depends=[str(header) for header in Path(FOLDER).glob("*.h")],
        include_dirs=[str(Path(jaxlib.origin).with_name("include"))] if jaxlib and jaxlib.origin else [],
        extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast"],
        py_limited_api=True,  # It is loaded with ctypes, and uses nothing of Python's.
        optional=True,
    )
    for name in ("attention", "blas", "softmax")
]
setup(ext_modules=kernels)
