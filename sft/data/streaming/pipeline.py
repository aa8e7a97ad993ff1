"""The Grain pipeline of one part of a stream: files, a shuffle, the mix, and chunks that a thread makes ahead."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import grain

from sft.data.batching.split import Split
from sft.data.streaming.chunks import Chunk
from sft.data.streaming.records import Reading, Record, SetRecords
from sft.data.streaming.sample import SAMPLE_BYTES, Stream
from sft.data.tokenize import Tokenization

# The sets' shuffle windows together hold this many samples' worth of records. Changing these changes a run's rows.
SAMPLES_PER_WINDOW = 32
# If later records are longer, a window may take this many times the bytes that the sample suggests.
WINDOW_GROWTH = 4
# A chunk's last row is not full, so a chunk should have at least this many.
ROWS_PER_CHUNK = 64
# Parts have files of their own only if the largest part is at most this many times the smallest.
MOST_IMBALANCE = 1.1


@dataclass(frozen=True)
class Pipeline:
    stream: Stream
    split: Split
    """Made of the stream's sample. It has the packing, the seed and the shares."""
    tokenization: Callable[[], Tokenization]

    def divides_by_file(self, parts: int) -> list[bool]:
        """For each set, whether the parts can read different files and still come to its end at about the same time."""

        def is_even(members: range) -> bool:
            sizes = [self.stream.sources[number].size or 1 for number in members]
            totals = [sum(sizes[part::parts]) for part in range(parts)]
            return max(totals) <= MOST_IMBALANCE * min(totals)

        return [is_even(members) for members, _ in self._sets()]

    def chunks(self, part: int, parts: int, by_file: Sequence[bool]) -> grain.IterDataset[Chunk]:
        """`by_file` is what `divides_by_file` gave as the run began."""
        sets, seed, notes = self._sets(), self.split.packing.seed, []
        shares = [share / sum(share for _, share in sets) for _, share in sets]
        datasets: list[grain.IterDataset[Record]] = []
        for number, (members, _) in enumerate(sets):
            samples = 1 if seed is None else math.ceil(SAMPLES_PER_WINDOW * shares[number])
            files = members[part::parts] if by_file[number] else members
            reading = Reading(
                {file: self.stream.sources[file] for file in files},
                samples * self.stream.sample.usual_records,
                samples * SAMPLE_BYTES * WINDOW_GROWTH,
                None if seed is None else (seed, number),
            )
            if not by_file[number]:
                reading = replace(reading, parts=parts, part=part)
            datasets.append(SetRecords(reading, self.stream.header, lambda *note: notes.append(note)))

        def chunk(records: Sequence[Record]) -> Chunk:
            packing = replace(self.split.packing, mix=())
            made = Chunk.of(records, self.split.examples.sources, self.tokenization(), packing)
            while notes:
                made.audit.note(*notes.pop(0))
            return made

        mixed = grain.IterDataset.mix(datasets, shares)
        chunks = mixed.batch(self._chunk_records(parts), batch_fn=list).map(chunk)
        return grain.experimental.ThreadPrefetchIterDataset(chunks, prefetch_buffer_size=1)

    def _sets(self) -> Sequence[tuple[range, float]]:
        return self.split.packing.mix or [(range(len(self.stream.sources)), 1.0)]

    def _chunk_records(self, parts: int) -> int:
        sample = self.stream.sample
        if sample.is_whole:
            return math.ceil(sample.records / parts)  # An epoch, so that no row holds an example twice.
        return max(sample.usual_records, math.ceil(ROWS_PER_CHUNK * sample.records / len(self.split.rows)))
