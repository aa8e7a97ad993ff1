"""A stream's first records. They stand in for all data in the checks and choices that are made before training."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sft.data.files.reading import Note, NumberedRecords
from sft.data.files.sources import Source
from sft.data.files.tables import Header

# The sample has this many records, or as many as take this many bytes, from up to this many files of each set.
SAMPLE_RECORDS, SAMPLE_BYTES, SAMPLED_FILES = 1024, 2**20, 8
# With more sets than this the sample grows, so that each set keeps a useful share.
MOST_SHARES = 8


@dataclass(frozen=True)
class Sample:
    sources: list[Source]
    """For each source of the stream, the records that were taken from it. Many may have none."""
    records: int
    size: int
    """About how many bytes the records take as text."""
    is_whole: bool
    """Whether the data has no other records."""
    usual_records: int
    """How many records a sample would hold of the file that has the longest ones."""


@dataclass(frozen=True)
class Stream:
    """Training data that is read as the run goes. It holds no position, so several runs may share it."""

    sources: Sequence[Source]
    header: Header
    sample: Sample


def take_sample(sources: Sequence[Source], sets: Sequence[range], header: Header) -> Sample:
    """The first records of a few files from all over each set. `sets` are ranges of `sources`."""
    heads = [_Head() for _ in sources]
    for members in sets:
        files = members[:: math.ceil(len(members) / SAMPLED_FILES)]
        shares = min(len(sets), MOST_SHARES) * len(files)
        for number in files:
            heads[number].read(sources[number], header, max(1, SAMPLE_RECORDS // shares), SAMPLE_BYTES // shares)
    fitting = (SAMPLE_BYTES * len(head.records) // head.size for head in heads if head.size)
    return Sample(
        [Source(source.name, head.replay) for source, head in zip(sources, heads, strict=True)],
        sum(len(head.records) for head in heads),
        sum(head.size for head in heads),
        all(head.is_whole for head in heads),
        max(1, min([SAMPLE_RECORDS, *fitting])),
    )


def text_size(record: Any) -> int:
    """About how many bytes a record takes in a text file."""
    return len(repr(record).encode())


class _Head:
    """The first records of one source, and what its reader had to say."""

    def __init__(self) -> None:
        self.records: list[tuple[int, Any]] = []
        self._notes: list[tuple[str, str]] = []
        self.size, self.is_whole = 0, False

    def read(self, source: Source, header: Header, most_records: int, most_bytes: int) -> None:
        with contextlib.closing(source.records_from(header, lambda *note: self._notes.append(note))) as records:
            for number, record in records:
                if len(self.records) >= most_records or self.size >= most_bytes:
                    return
                self.records.append((number, record))
                self.size += text_size(record)
        self.is_whole = True

    def replay(self, header: Header, note: Note) -> NumberedRecords:
        for kind, message in self._notes:
            note(kind, message)
        return iter(self.records)
