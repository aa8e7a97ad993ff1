"""The batch source of `streaming=true`.

The stream has a part for each host that began the run. In a round, every part makes one chunk of packed rows, and the
hosts exchange them. So all hosts hold the same batches and the same state, on any mesh. The state is where each part's
chunk began, and how many of the round's rows are used.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import grain
import jax
import numpy as np

from sft.config import Config
from sft.data.audit import Audit
from sft.data.batching.batches import Batch, UpdateSizes, assemble
from sft.data.dialects.formatting import load_formatter
from sft.data.prepare import Data
from sft.data.streaming.chunks import Chunk, Row, joined
from sft.data.streaming.pipeline import Pipeline
from sft.data.tokenize import Tokenization
from sft.errors import UserError
from sft.sharding.hosts import fail_together, gather
from sft.training.source import BatchSource, Start

log = logging.getLogger(__name__)

# An example's number is its source's number, followed by this many bits for its line.
LINE_BITS = 40

State = dict[str, Any]


class StreamedBatches(BatchSource):
    def __init__(self, data: Data, config: Config, devices: int, vocab_size: int) -> None:
        """`data.train` was made of the stream's first sample."""
        assert data.train and data.stream and data.renderer and config.steps
        arguments = data.renderer, config, config.train_data_columns, data.limits, load_formatter(config)
        tokenization = functools.partial(Tokenization, *arguments)
        self._sample, self._pipeline = data.train, Pipeline(data.stream, data.train, tokenization)
        self._config, self._vocab_size, self.steps = config, vocab_size, config.steps
        self._sizes, self._audit = UpdateSizes.of(config, devices), Audit()

    def batches(self, start: Start) -> Generator[Batch]:
        if start.step and not start.state:
            raise UserError("This run began without streaming=true. Leave that out, or change run_name.")
        state = start.state or self._first_state()
        self._audit = Audit(**state["audit"])
        return self._batches(start, state)

    def row_lengths(self, step: int) -> list[int]:
        return self._sample.row_lengths[:1]

    def where(self, example: int) -> str:
        source, line = divmod(int(example), 2**LINE_BITS)
        return f"{self._sample.examples.sources[source]}:{line}"

    def report(self) -> list[str]:
        lines = [f"{self._audit.rows:,} rows were read.", *self._audit.remarks(), *self._audit.warnings()]
        return [f"stream: {line}" for line in lines]

    def _first_state(self) -> State:
        parts = jax.process_count()
        by_file = self._pipeline.divides_by_file(parts)
        return {"by_file": by_file, "positions": [None] * parts, "rows_used": 0, "audit": {}}

    def _batches(self, start: Start, state: State) -> Generator[Batch]:
        sizes, microbatches = self._sizes, self._config.gradient_accumulation_steps
        with contextlib.ExitStack() as stack:
            own_parts = range(jax.process_index(), len(state["positions"]), jax.process_count())
            readers = {part: stack.enter_context(contextlib.closing(self._reader(part, state))) for part in own_parts}
            stream = self._rows(readers, state)
            for update in range(start.step, self.steps):
                count = sizes.rows_before(update + 1) - sizes.rows_before(update)
                rows, states = zip(*itertools.islice(stream, count), strict=True)
                examples, numbers = joined(rows)
                split = replace(self._sample, examples=examples)
                batch = assemble(split, numbers, microbatches, sizes.full // microbatches)
                places = (examples.index["source"].astype(np.int64) << LINE_BITS) + examples.index["row"]
                yield start.place(replace(batch, examples=places, source_state=states[-1]))

    def _reader(self, part: int, state: State) -> grain.DatasetIterator[Chunk]:
        positions = state["positions"]
        reader = self._pipeline.chunks(part, len(positions), state["by_file"]).__iter__()
        if positions[part]:
            reader.set_state(positions[part])
        return reader

    def _rows(self, readers: Mapping[int, grain.DatasetIterator[Chunk]], state: State) -> Iterator[tuple[Row, State]]:
        """Each row, and the state after it. The parts take turns."""
        used = state["rows_used"]
        while True:
            positions, chunks = self._next_round(readers)
            if not used:  # Otherwise an earlier attempt has counted this round.
                self._add_to_audit(chunks)
            state = state | {"positions": positions, "audit": dataclasses.asdict(self._audit)}
            turns = itertools.zip_longest(*(chunk.rows for chunk in chunks))
            rows = [row for turn in turns for row in turn if row]
            for count, row in enumerate(rows[used:], used + 1):
                yield row, state | {"rows_used": count}
            used = 0

    def _next_round(self, readers: Mapping[int, grain.DatasetIterator[Chunk]]) -> tuple[list[Any], list[Chunk]]:
        """Every part's position, and the chunk that follows it."""
        own = []
        with fail_together():
            for part, reader in readers.items():
                position, chunk = reader.get_state(), next(reader)
                self._check_token_ids(chunk)
                own.append([part, position, chunk.to_json()])
        found = sorted(itertools.chain(*gather(own)), key=lambda entry: entry[0])
        names = self._sample.examples.sources
        return [position for _, position, _ in found], [Chunk.from_json(chunk, names) for *_, chunk in found]

    def _check_token_ids(self, chunk: Chunk) -> None:
        """The device would clamp an id that the model lacks, and silently read another token's embedding."""
        examples = chunk.examples
        if len(examples) and (largest := examples.largest_id()) >= self._vocab_size:
            number = next(number for number in range(len(examples)) if largest in examples[number][0])
            raise UserError(
                f"{examples.where(number)} has token id {largest}, but model={self._config.model} has only "
                f"{self._vocab_size} embeddings. Mend the row, or set tokenizer_path to the model's own tokenizer."
            )

    def _add_to_audit(self, chunks: Sequence[Chunk]) -> None:
        """Logs each kind of finding once, unless the sample has shown it."""
        shown = self._audit.plus(self._sample.audit)
        for chunk in chunks:
            self._audit = self._audit.plus(chunk.audit)
        new = self._audit.without_kinds_of(shown)
        for line in new.remarks():
            log.info("train: %s", line)
        for line in new.warnings():
            log.warning("train: %s", line)
