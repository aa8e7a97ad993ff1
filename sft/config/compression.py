"""Reading and writing compressed files, by their names."""

import io
from pathlib import Path, PurePath
from typing import Any, Protocol

CODECS = {".gz": "gzip", ".zst": "zstd"}


class Openable(Protocol):
    """A `Path`, or a file in a store."""

    def open(self, mode: Any, /) -> Any: ...


def plain_name(name: str) -> str:
    """The name without the ending of its compression, if it has one."""
    return name.rpartition(".")[0] if _codec(name) else name


def open_bytes(path: Openable, name: str) -> io.BufferedReader:
    """The content of the file at `path`, decompressed as `name` says."""
    codec = _codec(name)
    if codec is None:
        return path.open("rb")
    import pyarrow  # Slow to import, and most files need no codec.

    return io.BufferedReader(pyarrow.input_stream(path.open("rb"), compression=codec))


def create_bytes(path: Path, name: str) -> Any:
    """A new binary file at `path`, which compresses what is written to it as `name` says."""
    codec = _codec(name)
    if codec is None:
        return path.open("wb")
    import pyarrow

    return pyarrow.CompressedOutputStream(path.open("wb"), codec)


def _codec(name: str) -> str | None:
    return CODECS.get(PurePath(name).suffix.lower())
