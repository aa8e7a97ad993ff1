"""The run folder. docs/runs.md describes its files."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import json
import logging
import os
import posixpath
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sft.config.urls import bucket_url
from sft.errors import RunFailed, UserError
from sft.storage import remote
from sft.storage.remote import Mirror

log = logging.getLogger(__name__)

CONFIG_FILE = "config.yml"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    """Where the files are on this machine."""
    mirror: Mirror | None = None

    @classmethod
    def named(cls, base_output_directory: str, run_name: str) -> "RunFolder":
        return cls.at(posixpath.join(base_output_directory, run_name))

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        folder = cls.at(os.fspath(path))
        if not folder.exists:
            raise UserError(f"run={path} is not a run folder: it has no config.yml.")
        return folder

    @classmethod
    def at(cls, location: str) -> "RunFolder":
        if url := bucket_url("run", location):
            mirror = Mirror(url)
            return cls(mirror.local, mirror)
        return cls(Path(location).expanduser().absolute())

    @property
    def location(self) -> Path:
        """Where the run is kept. For an object store, that is a path of etils, which acts like one of pathlib."""
        return self.mirror.remote if self.mirror else self.path

    @property
    def exists(self) -> bool:
        return (self.path / CONFIG_FILE).is_file()

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def example_losses_file(self) -> Path:
        return self.path / "example_losses.bin"

    @property
    def checkpoints(self) -> Path:
        return self.location / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other runs out. The lock ends with the process, however that ends."""
        with contextlib.ExitStack() as stack:
            with self.explain_unwritable():
                self.path.mkdir(parents=True, exist_ok=True)
                # The folder itself is locked, so that a finished run gains no lock file.
                descriptor = os.open(self.path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self.mirror:
                    stack.enter_context(self.mirror.leased())
            try:
                yield
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise RunFailed(
                    f"The disk of {self.path} is full. Finished checkpoints are intact: make room and run the "
                    "command again."
                ) from error

    @contextlib.contextmanager
    def explain_unwritable(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError as error:
            raise UserError(f"{self.path} is in use by a live run. Wait for it, or change run_name.") from error
        except OSError as error:
            kind, reason = (
                RunFailed if error.errno in (errno.ENOSPC, errno.EDQUOT) else UserError,
                error.strerror or error,
            )
            raise kind(f"Cannot write {self.location}: {reason}. Change base_output_directory.") from error

    def upload(self) -> None:
        """If the run is kept in an object store, brings that up to date. A failure is a warning."""
        if self.mirror:
            self.mirror.attempt(self.mirror.upload)

    def upload_now(self) -> None:
        """As `upload`, for files that must reach the store in order. A failure is an error."""
        if self.mirror:
            with self.explain_unwritable():
                self.mirror.upload()

    def saved_steps(self) -> list[int]:
        return saved_steps(self.checkpoints)

    def write_tokenizer(self, tokenizer: Any) -> dict[str, str]:
        """Replaces the run's tokenizer, and returns a digest of each of its files."""
        with tempfile.TemporaryDirectory(prefix=".tokenizer-", dir=self.path) as staging:
            save_tokenizer(tokenizer, new := Path(staging, "new"))
            if self.tokenizer.exists():
                self.tokenizer.rename(Path(staging, "old"))
            new.rename(self.tokenizer)
        return {path.name: file_digest(path) for path in sorted(self.tokenizer.iterdir()) if path.is_file()}

    def has_tokenizer(self, digests: Mapping[str, str]) -> bool:
        """Refuses one whose files have changed: with no template file, say, it would still load."""
        for name, digest in digests.items():
            if not (path := self.tokenizer / name).is_file() or file_digest(path) != digest:
                raise UserError(
                    f"{path} is missing or damaged. Give the tokenizer that the run used as tokenizer_path, with "
                    "chat_template_path if it had one."
                )
        return self.tokenizer.exists()

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or {} if it is absent."""
        path = self.path / name
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def read_log(self, name: str) -> dict[str, Any]:
        """As `read_json`, for a file that no checkpoint depends on. A damaged one counts as absent."""
        try:
            return self.read_json(name)
        except (ValueError, TypeError):
            _warn_once(f"{self.path / name} is damaged, and is ignored.")
            return {}

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps(content, indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        """Replaces a file atomically."""
        partial = self.path / f".{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)

    def read_array(self, name: str) -> np.ndarray | None:
        """None if the file is absent or damaged."""
        try:
            return np.load(path)["values"] if (path := self.path / name).exists() else None
        except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
            _warn_once(f"{self.path / name} is damaged, and is computed again.")
            return None

    def write_array(self, name: str, values: np.ndarray) -> None:
        with (partial := self.path / f".{name}.partial").open("wb") as file:
            np.savez(file, values=values)
        partial.replace(self.path / name)

    def discard_arrays(self) -> None:
        for path in self.path.glob(f"*-{'[0-9a-f]' * 16}.npz"):
            path.unlink()

    def metrics(self) -> list[dict[str, Any]]:
        text, lines = self.metrics_file.read_bytes() if self.metrics_file.exists() else b"", []
        # What follows the last newline is a line that was being written when the run was killed.
        for number, line in enumerate(text.split(b"\n")[:-1], 1):
            try:
                lines.append({"step": int((values := json.loads(line))["step"])} | values)
            except (ValueError, TypeError, KeyError):
                _warn_once(f"{self.metrics_file}:{number} is damaged, and is ignored.")
        return lines

    def metrics_up_to(self, step: int) -> list[dict[str, Any]]:
        """The lines of the steps that the checkpoint of `step` includes. Step 0 has no checkpoint, so none."""
        return [line for line in self.metrics() if step and line["step"] <= step]

    def rewind_metrics(self, step: int) -> None:
        """Keeps the lines up to a checkpoint. Later ones are about to be run again, and are set aside."""
        if missing := step - sum("learning/loss" in line for line in self.metrics_up_to(step)):
            log.warning("%s lacks the lines of %d of the %d steps so far.", self.metrics_file, missing, step)
        if self.discard_metrics(lambda line: not step or line["step"] > step):
            log.info("Lines after step %d have no checkpoint, and move to metrics.discarded.jsonl.", step)

    def discard_metrics(self, is_outdated: Callable[[dict[str, Any]], bool]) -> bool:
        """Moves lines to `metrics.discarded.jsonl`. Returns whether there were any."""
        lines = self.metrics()
        outdated = list(filter(is_outdated, lines))
        self._replace_metrics([line for line in lines if not is_outdated(line)], outdated)
        return bool(outdated)

    def discard_scores(self, is_outdated: Callable[[str], bool], last_step: int) -> None:
        """Takes scores out of the eval lines, by name. The line of `last_step` goes whole, to be scored again."""
        kept, outdated = [], []
        for line in self.metrics():
            scores = [key for key in line if key.startswith("eval/") and is_outdated(key.rpartition("/")[2])]
            rest = {key: value for key, value in line.items() if key not in scores}
            if rest != line:
                outdated.append(line)
            if rest == line or line["step"] != last_step:
                kept.append(rest)
        self._replace_metrics(kept, outdated)

    def _replace_metrics(self, kept: list[dict[str, Any]], outdated: list[dict[str, Any]]) -> None:
        if outdated:
            with (self.path / "metrics.discarded.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in outdated)
        self.write(self.metrics_file.name, "".join(json.dumps(line) + "\n" for line in kept))


def saved_steps(directory: Path) -> list[int]:
    """The complete checkpoints. Orbax renames a finished save on a disk, and adds a marker file in an object store."""

    def is_complete(path: Path) -> bool:
        if isinstance(path, Path):
            return True
        import orbax.checkpoint as ocp  # Loads JAX.

        return ocp.step.is_path_finalized(path)

    def list_steps() -> list[int]:
        named = [path for path in directory.glob("[0-9]*") if path.name.isdigit()]
        return sorted(int(path.name) for path in named if is_complete(path))

    try:
        return remote.request(list_steps)
    except remote.StoreError as error:
        raise RunFailed(f"Cannot list the checkpoints in {directory}: {error}. Run the command again.") from error


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        # The `tokenizers` library reports a failed write as a bare Exception, with the number in its text.
        if not (number := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(folder)) from error


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
