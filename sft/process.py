"""What belongs to the process as a whole: signals, compiler options and the memory allocator."""

import ctypes
import importlib.util
import logging
import os
import platform
import signal
import threading
from types import FrameType
from typing import Any

log = logging.getLogger(__name__)

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8


class StopSignal:
    """While entered, the first Ctrl-C or SIGTERM only sets `number`. A second acts as usual."""

    def __init__(self) -> None:
        self.number = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.number = number
        # A scheduler may repeat SIGTERM, which must not cut the save short.
        if number == signal.SIGINT:
            signal.signal(number, self._before[number])
        log.warning("Stopping after the steps under way, and saving. A second Ctrl-C gives up on that.")


def compiler_options(platform_name: str) -> dict[str, Any]:
    if platform_name != "cpu":
        return {}
    return {
        # The compiler widens bfloat16 weights to slice them, and this pass would then widen all layers ahead of the
        # scan, tripling the memory of a frozen base.
        "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
        # That scheduler starts independent collectives side by side, which can deadlock simulated devices.
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
    }


def use_one_heap() -> None:
    """Readies glibc for `keep_freed_memory`. Must come before any thread starts. Accelerator hosts are left alone."""
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator:
        _set_malloc_option(M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Spares a CPU step the page faults of fresh buffers. Fragmentation may then double the memory it takes."""
    _set_malloc_option(M_TRIM_THRESHOLD, -1)
    _set_malloc_option(M_MMAP_MAX, 0)
    _set_malloc_option(M_MXFAST, 0)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
