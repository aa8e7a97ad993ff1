"""What the readers of all file formats share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TextIO

MAX_RECORD_CHARACTERS = 4 * 2**20

NumberedRecords = Iterator[tuple[int, Any]]
"""A record that cannot be read is a `BadRow` in its place. One that hides all later records is raised as `BadFile`."""
Note = Callable[[str, str], None]
"""Takes a warning's kind and its message, as `Audit.note` does."""
Opener = Callable[[], AbstractContextManager[TextIO]]
"""Opens a text file at its start. A compressed file cannot seek, so a reader that looks ahead opens it twice."""


@dataclass
class Cursor:
    """Lets a reader that can seek begin in the middle of its file. One that cannot leaves this alone."""

    start: Any = None
    """What `tell` gave on an earlier reading of the same file."""
    tell: Callable[[], Any] = lambda: None
    """Set by the reader: gives the place after its latest record, as JSON data."""


class BadFile(ValueError):
    """The file cannot be read past the record with this number."""

    def __init__(self, number: int, reason: str) -> None:
        super().__init__(reason)
        self.number = number


def column_name(header: Any) -> str:
    return str(header).strip().lower()
