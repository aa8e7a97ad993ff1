"""Data files that are read where they are, in a bucket or on the Hub, through fsspec."""

import contextlib
import glob
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sft.errors import UserError


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int = 0
    """0 if it is not known."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For the file system, such as a token."""

    def open(self, mode: str) -> io.BufferedReader:
        filesystem, path = _locate(self.url, self.options)
        return io.BufferedReader(filesystem.open(path, mode))


def list_bucket(key: str, url: str) -> list[RemoteFile]:
    """The files that a `gs://` file, folder or glob names, in name order."""
    with explain_failure(f"{key}={url}"):
        filesystem, path = _locate(url, {})
        filesystem.invalidate_cache()  # gcsfs keeps listings for ever.
        found = filesystem.glob(path, detail=True) if glob.has_magic(path) else filesystem.find(path, detail=True)
    # A folder that was made in the cloud console lists a placeholder object.
    names = [name for name in sorted(found) if found[name]["type"] == "file" and not name.endswith("/")]
    return [RemoteFile(f"gs://{name.lstrip('/')}", found[name]["size"]) for name in names]


@contextlib.contextmanager
def explain_failure(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A store's client raises its own errors, and those of its HTTP and auth libraries.
        reason = " ".join(str(error).split()) or repr(error)
        raise UserError(f"{name}: cannot be read: {reason}. Check the name, the network and your access.") from error


def _locate(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    import fsspec

    return fsspec.url_to_fs(url, **options)
