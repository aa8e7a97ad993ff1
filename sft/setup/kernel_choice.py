"""Choosing the kernels for a run's devices, and saying why if attention's is not a fused one."""

import functools
import logging
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sft.models.kernels import native
from sft.models.kernels.attention import SPLASH_MULTIPLE, Kernel
from sft.models.kernels.mask import TokenPositions
from sft.models.mixers.attention import AttentionMixer
from sft.models.spec import ModelSpec
from sft.sharding import Layout

log = logging.getLogger(__name__)

TRIAL_LENGTH = 256
# The largest error allowed in a trial, relative to the largest value. bfloat16 rounding takes about a fifth of it.
TRIAL_TOLERANCE = 0.05


def choose_kernel(attention: str, dtype: str, device: Any) -> Kernel:
    """The device's kernels, with the attention that the setting asks for. On a GPU that must still pass `verified`."""
    generation = _generation(device)
    has_triton = device.platform == "gpu" and not 0 < generation < 8
    plain = Kernel(device.platform, groups_experts=has_triton or device.platform == "tpu", generation=generation)
    if attention == "dot_product":
        return plain
    reason = None
    if device.platform not in ("cpu", "gpu", "tpu"):
        reason = f"there is no fused kernel for {device.platform}"
    elif device.platform == "cpu" and not native.is_built("attention"):
        reason = "the CPU kernel was not built, since the package was installed with no C++ compiler"
    elif device.platform == "gpu" and dtype != "bfloat16":
        reason = "the GPU kernel needs dtype=bfloat16"
    elif device.platform == "gpu" and not has_triton:
        reason = f"the GPU kernel needs compute capability 8.0, which {device.device_kind} lacks"
    return replace(plain, is_fused=reason is None, unsupported_reason=reason)


def _generation(device: Any) -> int:
    """The major number of an NVIDIA card's compute capability. It is 0 for other devices, such as AMD's gfx942."""
    major = str(device.compute_capability).partition(".")[0] if device.platform == "gpu" else ""
    return int(major) if major.isdecimal() else 0


def verified(kernel: Kernel, spec: ModelSpec) -> Kernel:
    """Runs a fused GPU kernel once for each kind of attention layer, and falls back to plain JAX if it fails."""
    if kernel.platform != "gpu" or not kernel.is_fused:
        return kernel
    for layer in spec.layers:
        if isinstance(layer.mixer, AttentionMixer):
            reason = trial_failure(layer.mixer, kernel)
            if reason:
                return replace(kernel, is_fused=False, unsupported_reason=reason)
    return kernel


def unsupported_reason(kernel: Kernel, layout: Layout, length: int) -> str | None:
    """Why sequences of `length` get no fused kernel in this layout, which may shard them. None if they get one."""
    ways = layout.ways("activation_length")
    if kernel.is_fused and kernel.name(length // ways) == "dot_product":
        padded = SPLASH_MULTIPLE * ways * math.ceil(length / ways / SPLASH_MULTIPLE)
        return f"splash needs a multiple of {SPLASH_MULTIPLE} tokens a device, as max_target_length={padded} gives"
    return kernel.unsupported_reason


def announce(kernel: Kernel, layout: Layout, length: int, phase: str) -> None:
    """Logs which fused kernel `phase` uses, or that it falls back to plain JAX. On an accelerator that is a warning."""
    reason = unsupported_reason(kernel, layout, length)
    if reason:
        level = logging.INFO if kernel.platform == "cpu" else logging.WARNING
        log.log(level, "Attention in %s falls back to plain JAX, which is slower: %s.", phase, reason)
    elif kernel.is_fused:
        log.info("Attention in %s: the %s kernel.", phase, kernel.name(SPLASH_MULTIPLE))


@functools.cache
def trial_failure(spec: AttentionMixer, kernel: Kernel) -> str | None:
    """Compares the kernel's values and gradients with plain JAX's on this device. Returns what went wrong, or None.

    Cards differ in what Triton can compile for them, so only a trial can tell.
    """
    rng, order = np.random.default_rng(0), np.arange(TRIAL_LENGTH, dtype=np.int32)[None]
    positions = TokenPositions(*map(jnp.asarray, (order, order % 150, 1 + order // 150, order + 99)))
    sizes = [(spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim), (spec.kv_heads, spec.value_dim)]
    q, k, v, d_y = (
        rng.normal(size=(1, TRIAL_LENGTH, *size)).astype(jnp.bfloat16)
        for size in [*sizes, (spec.heads, spec.value_dim)]
    )

    def values_and_gradients(run: Any) -> list[np.ndarray]:
        def both(q: Any, k: Any, v: Any) -> Any:
            y, pull_back = jax.vjp(lambda q, k, v: run(q, k, v, positions, positions, spec), q, k, v)
            return y, *pull_back(d_y)

        return [np.asarray(x, np.float32) for x in jax.jit(both)(q, k, v)]

    with jax.set_mesh(None):
        expected = values_and_gradients(kernel.run_portable)
        try:
            found = values_and_gradients(kernel.run)
        except (RuntimeError, ValueError) as error:
            return f"the GPU kernel does not compile here ({str(error).strip().splitlines()[0][:200]})"
    agree = all(np.abs(a - b).max() <= TRIAL_TOLERANCE * np.abs(b).max() for a, b in zip(found, expected, strict=True))
    return None if agree else "the GPU kernel gave wrong values in a trial"
