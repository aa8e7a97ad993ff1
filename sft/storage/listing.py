"""What a folder of runs holds, on a disk or in an object store."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sft.config.urls import bucket_url
from sft.errors import UserError
from sft.storage import remote
from sft.storage.run_folder import CONFIG_FILE, RunFolder

T = TypeVar("T")


def runs_in(parent: str) -> list[RunFolder]:
    """By name. Other folders, such as exports, are passed over."""
    return [RunFolder.named(parent, name) for name in names_in(parent) if is_run(posixpath.join(parent, name))]


def is_run(location: str) -> bool:
    """Unlike opening a `RunFolder`, this downloads nothing."""
    if not bucket_url("run", location):
        # A folder that may not be entered, such as lost+found, is no run. `Path.is_file` would raise.
        return os.path.isfile(Path(location, CONFIG_FILE).expanduser())  # noqa: PTH113
    return _ask(location, lambda path: (path / CONFIG_FILE).exists())


def names_in(parent: str) -> list[str]:
    """Empty if there is no such folder."""

    def list_names(path: Any) -> list[str]:
        return sorted(entry.name for entry in path.iterdir() if entry != path) if path.is_dir() else []

    return _ask(parent, list_names)


def _ask(location: str, question: Callable[[Any], T]) -> T:
    url = bucket_url("base_output_directory", location)
    try:
        return remote.request(lambda: question(remote.open_url(url))) if url else question(Path(location).expanduser())
    except OSError as error:
        raise UserError(f"Cannot read {location}: {error}. Check its name and your access to it.") from error
