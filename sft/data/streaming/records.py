"""One set's records without end: its files side by side, shuffled a window at a time, epoch after epoch."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from sft.data.files.paragraphs import Unfinished
from sft.data.files.reading import Cursor, Note
from sft.data.files.sources import Source
from sft.data.files.tables import Header
from sft.data.streaming.sample import text_size
from sft.errors import UserError

# With shuffling, records are taken in turn from this many files.
OPEN_FILES = 8

Position = dict[str, Any]
"""JSON data. It holds no records, so reading goes on by opening the files at the start of the window."""


@dataclass(frozen=True)
class Record:
    source: int
    number: int
    content: Any


@dataclass(frozen=True)
class Reading:
    """What one part of a stream reads of one set."""

    sources: Mapping[int, Source]
    """By their numbers in the stream."""
    window: int
    """How many records are shuffled together."""
    window_bytes: float
    """A window ends sooner at this size, which only records far longer than the sample's reach."""
    seed: Sequence[int] | None
    """None keeps file order."""
    parts: int = 1
    part: int = 0
    """Where several parts read the same files, each keeps one record in `parts`."""


class SetRecords(grain.IterDataset[Record]):
    def __init__(self, reading: Reading, header: Header, note: Note) -> None:
        super().__init__()
        self._arguments = reading, header, note

    def __iter__(self) -> grain.DatasetIterator[Record]:
        return _Windows(*self._arguments)


class _Windows(grain.DatasetIterator[Record]):
    """A window ends with its epoch, so no record comes again before all have come once."""

    def __init__(self, reading: Reading, header: Header, note: Note) -> None:
        super().__init__()
        self._reading, self._header, self._note = reading, header, note
        self._files: _Files | None = None
        self.set_state({"files": {"epoch": 0, "read": 0, "opened": 0, "open": []}, "taken": 0})

    def __next__(self) -> Record:
        turn = [self._next_record() for _ in range(self._reading.parts)]
        return turn[self._reading.part]

    def get_state(self) -> Position:
        return {"files": self._window_start, "taken": self._taken}

    def set_state(self, state: Position) -> None:
        self._close_files()
        self._window: list[Record] = []
        self._window_start, self._taken = state["files"], state["taken"]

    def close(self) -> None:
        self._close_files()
        super().close()

    def _next_record(self) -> Record:
        while self._taken >= len(self._window):
            self._taken -= len(self._window)
            self._read_window()
        self._taken += 1
        return self._window[self._taken - 1]

    def _read_window(self) -> None:
        reading = self._reading
        self._files = self._files or _Files(reading, self._header, self._note, self._window_start)
        self._window.clear()
        self._window_start = start = self._files.position()
        self._window = self._files.take(reading.window, reading.window_bytes)
        if reading.seed is not None:
            order = np.random.default_rng([*reading.seed, start["epoch"], start["read"], 1])
            self._window = [self._window[index] for index in order.permutation(len(self._window))]

    def _close_files(self) -> None:
        if self._files:
            self._files.close()
        self._files = None


class _Files:
    """Takes a record from each open file in turn. A file that ends makes room for the next."""

    def __init__(self, reading: Reading, header: Header, note: Note, position: Position) -> None:
        self._reading, self._header, self._note = reading, header, note
        self._epoch, self._read, self._opened = position["epoch"], position["read"], position["opened"]
        self._open = collections.deque(self._file(*place) for place in position["open"])

    def position(self) -> Position:
        places = [[file.source_number, file.position()] for file in self._open]
        return {"epoch": self._epoch, "read": self._read, "opened": self._opened, "open": places}

    def take(self, count: int, room: float) -> list[Record]:
        """Fewer at the end of an epoch, or if they fill `room` bytes."""
        order, records = self._order(), []
        most_open = 1 if self._reading.seed is None else OPEN_FILES
        while len(records) < count and room > 0 and (self._open or self._opened < len(order)):
            if len(self._open) < most_open and self._opened < len(order):
                self._open.append(self._file(order[self._opened], None))
                self._opened += 1
            elif record := self._open[0].next():
                records.append(record)
                room -= text_size(record.content)
                self._open.rotate(-1)
            else:
                self._open.popleft()
        self._read += len(records)
        if not self._open and self._opened == len(order):
            if not self._read:
                names = ", ".join(source.name for source in self._reading.sources.values())
                raise UserError(f"{names}: there are no rows to stream.")
            self._epoch, self._read, self._opened = self._epoch + 1, 0, 0
        return records

    def close(self) -> None:
        for file in self._open:
            file.close()

    def _order(self) -> list[int]:
        numbers, seed = list(self._reading.sources), self._reading.seed
        return numbers if seed is None else np.random.default_rng([*seed, self._epoch]).permutation(numbers).tolist()

    def _file(self, number: int, position: Position | None) -> "_OpenFile":
        return _OpenFile(number, self._reading.sources[number], self._header, self._note, position)


class _OpenFile:
    """Goes on from a saved position by seeking. If the file cannot seek, or has been edited, it skips by count."""

    def __init__(self, number: int, source: Source, header: Header, note: Note, position: Position | None) -> None:
        self.source_number, self._name, self._version = number, source.name, [source.name, source.size]
        self._read, self._last_number = position["read"] if position else 0, 0
        start = position["cursor"] if position and position["version"] == self._version else None
        self._cursor = Cursor(start, tell=lambda: start)
        self._reader = source.records_from(header, note, self._cursor)
        self._records = itertools.islice(self._reader, 0 if start else self._read, None)

    def next(self) -> Record | None:
        try:
            found = next(self._records, None)
        except UserError as error:
            if not self._last_number:
                raise
            raise UserError(f"{error} The last row that was read is {self._name}:{self._last_number}.") from error
        if found is None:
            return None
        self._read += 1
        self._last_number, content = found
        # A long paragraph's parts do not stay together in a stream, so each is a document of its own.
        return Record(self.source_number, found[0], dict(content) if isinstance(content, Unfinished) else content)

    def position(self) -> Position:
        return {"version": self._version, "read": self._read, "cursor": self._cursor.tell()}

    def close(self) -> None:
        self._reader.close()
