"""A run folder in an object store, which has no appending, renaming or locks.

Checkpoints go to the store directly. All other files are small, and live in a local copy that is uploaded now and then.
"""

import contextlib
import json
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sft.errors import UserError

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 30
# A live run renews this file with each upload. One that was killed is taken for dead after three missed turns.
LEASE_FILE, LEASE_SECONDS = ".live.json", 3 * UPLOAD_SECONDS


def open_url(url: str) -> Any:
    from etils import epath

    return epath.Path(url)


class Mirror:
    def __init__(self, url: str) -> None:
        if not url.startswith("gs://"):
            raise UserError(f"{url}: of object stores, only gs:// is supported. Mount others as a folder.")
        self.remote, self._temporary = open_url(url), tempfile.TemporaryDirectory(prefix="sft-")
        self.local = Path(self._temporary.name, self.remote.name)
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._lock = threading.Lock()
        try:
            self._download(self.remote, self.local)
        except OSError as error:
            raise UserError(f"Cannot read {url}: {error}. Check the bucket's name and your access to it.") from error
        self._uploaded = self._versions()

    def upload(self) -> None:
        """Makes the store's small files the same as the local ones."""
        with self._lock:
            versions = self._versions()
            for name in self._uploaded.keys() - versions.keys():
                (self.remote / name).unlink(missing_ok=True)
            for name in [name for name in versions if versions[name] != self._uploaded.get(name)]:
                (self.remote / name).parent.mkdir(parents=True, exist_ok=True)
                (self.remote / name).write_bytes((self.local / name).read_bytes())
            self._uploaded = versions

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Keeps other runs out, and uploads in the background and at the end."""
        lease, ended = self.remote / LEASE_FILE, threading.Event()
        if lease.exists() and (left := json.loads(lease.read_text())["until"] - time.time()) > 0:
            raise UserError(
                f"{self.remote} is in use by a live run. If that one was killed, try again in {left:.0f} seconds."
            )

        def renew() -> None:
            lease.write_text(json.dumps({"until": time.time() + LEASE_SECONDS}))

        def keep_uploading() -> None:
            while not ended.wait(UPLOAD_SECONDS):
                try:
                    renew()
                    self.upload()
                except OSError as error:
                    log.warning("An upload to %s failed, and will be tried again: %s", self.remote, error)

        self.remote.mkdir(parents=True, exist_ok=True)
        renew()
        thread = threading.Thread(target=keep_uploading, name="upload", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.upload()
            lease.unlink()

    def _download(self, remote: Any, local: Path) -> None:
        local.mkdir()
        for entry in remote.iterdir() if remote.exists() else ():
            if entry.name == "checkpoints" or entry.name.startswith("."):
                continue
            if entry.is_dir():
                self._download(entry, local / entry.name)
            else:
                (local / entry.name).write_bytes(entry.read_bytes())

    def _versions(self) -> dict[Path, tuple[int, int]]:
        files = {path: path.stat() for path in self.local.rglob("[!.]*") if path.is_file()}
        return {path.relative_to(self.local): (stat.st_mtime_ns, stat.st_size) for path, stat in files.items()}
