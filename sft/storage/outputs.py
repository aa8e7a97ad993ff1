"""Guards for a command's output: one writer at a time, and a chance to clean up after a signal."""

import contextlib
import logging
import re
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Self

import filelock

from sft.config.urls import URL
from sft.errors import Interrupted, RunFailed, UserError
from sft.storage import remote

log = logging.getLogger(__name__)

# The name of a lease's object holds the time at which the lease ends, so one listing shows all live writers.
LEASE_NAME = re.compile(r"\.sft-lease-(\d+)-[0-9a-f]{32}")


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keeps other writers from `path`, a file or a folder that need not exist. Its parent folder is created.

    The lock ends with the process. A lock file that a killed process left stops nobody.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    lock_file = target.parent / f".{target.name}.sft-lock"
    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise UserError(f"output={path} is being written by another command. Wait for it, or change output.") from error
    try:
        yield
    finally:
        # Deleted while still locked. Whoever opened it meanwhile is refused, as filelock rejects a deleted file.
        try:
            lock_file.unlink(missing_ok=True)
        finally:
            lock.release()


def check_output_file(output: str, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuses to replace a file without leave, and to replace one of `inputs` at all."""
    path = Path(output).expanduser()
    if URL.fullmatch(output) or path.is_dir():
        raise UserError(f"output={output} must be a file on this machine.")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise UserError(f"output={output} is the input, which is never overwritten. Choose another name.")
    if path.exists() and not overwrite:
        raise UserError(f"output={output} exists. Choose another name, or add overwrite=true to replace it.")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Gives another name to write under, which becomes `path` at the end. So `path` is never half a file."""
    new = path.with_name(f".{path.name}.new")
    try:
        yield new
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


class Lease:
    """While entered, keeps other writers from a folder in an object store, which has no locks.

    Each writer adds an object of its own and then lists the folder, so of two writers at least one sees the other.
    """

    def __init__(self, folder: Any) -> None:
        self._folder, self._writer = folder, uuid.uuid4().hex
        self._objects: list[Any] = []
        self._until = 0
        self._has_lapsed = False
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        try:
            remote.request(lambda: self._folder.mkdir(parents=True, exist_ok=True))
            self._renew()
            self._refuse_if_taken()
        except BaseException:
            self._delete_objects(keep=0)
            raise
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        self._delete_objects(keep=0)

    def check(self) -> None:
        """Fails if the lease has run out at any time, since another writer may then have started."""
        if self._has_lapsed or time.time() > self._until:
            raise RunFailed(f"{self._folder} could not be kept from other writers. Run the command again.")

    def _refuse_if_taken(self) -> None:
        # Opened again, so that the listing is not a cached one.
        for entry in remote.request(lambda: list(remote.open_url(str(self._folder)).iterdir())):
            match = LEASE_NAME.fullmatch(entry.name)
            if not match or entry.name.endswith(self._writer):
                continue
            seconds_left = int(match[1]) - time.time()
            if seconds_left > 0:
                raise UserError(
                    f"output={self._folder} is being written by another command. Wait for it, or change output. "
                    f"If that one was killed, try again in {seconds_left:.0f} seconds."
                )
            remote.request(lambda entry=entry: entry.unlink(missing_ok=True))

    def _renew(self) -> None:
        until = int(time.time() + remote.LEASE_SECONDS)
        if until == self._until:
            return
        newest = self._folder / f".sft-lease-{until}-{self._writer}"
        self._objects.append(newest)
        remote.request(lambda: newest.write_text(""))
        if self._until and time.time() > self._until:
            self._has_lapsed = True
        self._until = until
        self._delete_objects(keep=1)

    def _keep_renewing(self) -> None:
        while not self._ended.wait(remote.UPLOAD_SECONDS):
            try:
                self._renew()
            except remote.StoreError as error:
                log.warning("The lease on %s was not renewed, and will be tried again: %s", self._folder, error)

    def _delete_objects(self, keep: int) -> None:
        """Deletes this writer's objects, but for the newest `keep`."""
        while len(self._objects) > keep:
            oldest = self._objects.pop(0)
            try:
                remote.request(lambda oldest=oldest: oldest.unlink(missing_ok=True))
            except remote.StoreError as error:
                log.warning("%s was not deleted, and expires by itself: %s", oldest, error)


class SignalsAsErrors:
    """While entered, Ctrl-C, SIGTERM and SIGHUP raise `Interrupted`, so that `finally` blocks run.

    Python lets only the main thread handle signals. On another thread this does nothing.
    """

    def __init__(self) -> None:
        self._number = 0
        self._is_deferred = False
        self._handlers_before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`, where the work is meant to go on.
                    self._handlers_before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.defer()
        for number, handler in self._handlers_before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if error_type is None:
            self.check()

    def defer(self) -> None:
        """From now on a signal waits for the end of the block."""
        self._is_deferred = True

    def check(self) -> None:
        """Raises if a signal has come. Python drops an exception that is raised during garbage collection."""
        if self._number:
            raise Interrupted(f"Stopped by {signal.Signals(self._number).name}.", self._number)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self._number = number
        # A scheduler may repeat SIGTERM, which must not cut the cleanup short.
        if not self._is_deferred and not isinstance(sys.exception(), Interrupted):
            self.check()
