"""Settings of the whole process: signals, compiler options, and imports."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Self

import psutil

# The share of a GPU's memory that a command takes. By itself JAX would leave a quarter unused.
GPU_MEMORY_FRACTION = 0.9


class StopSignal:
    """While entered, Ctrl-C, SIGTERM and SIGHUP only set `number`. A second Ctrl-C acts as usual."""

    def __init__(self, message: str = "Stopping after the steps under way, and saving.") -> None:
        self.number, self._message = 0, message
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # Under `nohup`, SIGHUP is ignored and the run is meant to go on.
            hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
            self._before = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM, *hangup)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.number = number
        # A scheduler may repeat SIGTERM, which must not cut the save short.
        if number == signal.SIGINT:
            signal.signal(number, self._before[number])
        # Not through `logging`: the signal may have come in the middle of a write to the same stream.
        with unless_closed(2):
            os.write(2, f"\n{self._message} A second Ctrl-C gives up on that.\n".encode())


@contextlib.contextmanager
def received_signals() -> Iterator[Callable[[], int]]:
    """Gives a function that returns a stop signal that has come since it was last called, or 0.

    That includes a signal that the block has handled by itself. Only the main thread gets signals.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: 0
        return
    reader, writer = socket.socketpair()
    with reader, writer:

        def received() -> int:
            writer.send(b"\0")  # So that there is something to read.
            return max({*reader.recv(2**16)} & {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}, default=0)

        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield received
        finally:
            signal.set_wakeup_fd(before)


def end_on_sigterm_in_container() -> None:
    """A container's first process gets no default action for a signal, so SIGTERM would be lost while it starts."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))


@contextlib.contextmanager
def unless_closed(descriptor: int) -> Iterator[None]:
    """If a write in the block fails, as to a dead pipe or terminal, that descriptor's later output is discarded."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def host_memory() -> int:
    """Bytes that this process may use: the machine's, or its container's."""
    limits = [psutil.virtual_memory().total]
    for file in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.exists() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


@functools.cache
def has_avx512() -> bool:
    import numpy as np

    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return any(name.startswith(("AVX512", "X86_V4")) for name in found)


def compiler_options(platform_name: str, offloads: bool = False) -> dict[str, Any]:
    """On a CPU, neither fusing the elementwise work nor splitting the cores into two devices makes a step faster."""
    if platform_name == "gpu" and offloads:
        # This pass counts the host's buffers against the card's memory, and would recompute much for nothing.
        return {"xla_disable_hlo_passes": "rematerialization"}
    if platform_name != "cpu":
        return {}
    return {
        # The compiler widens bfloat16 weights to slice them, and this pass would then widen all layers ahead of the
        # scan, tripling the memory of a frozen base.
        "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
        # XLA's default of 256 leaves AVX-512 unused, and 512 slows down a CPU that lacks it.
        "xla_cpu_prefer_vector_width": 512 if has_avx512() else 256,
        # That scheduler starts independent collectives side by side, which can deadlock simulated devices.
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
    }


@contextlib.contextmanager
def torch_hidden() -> Iterator[None]:
    """With `USE_TORCH=0`, keeps transformers and tensorboardX from importing an installed PyTorch along with them."""
    if os.environ.get("USE_TORCH") != "0" or "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore (Python's way to mark a module as absent)
    try:
        yield
    finally:
        del sys.modules["torch"]
