"""What belongs to the process as a whole: signals and the memory allocator."""

import ctypes
import logging
import platform
import signal
import threading
from types import FrameType
from typing import Any

log = logging.getLogger(__name__)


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


def keep_freed_memory() -> None:
    """Has glibc reuse freed pages. On CPU, each step otherwise spends up to a third of its time faulting in new ones."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in [(trim_threshold, -1), (mmap_max, 0), (arena_max, 1)]:
            ctypes.CDLL(None).mallopt(option, value)
