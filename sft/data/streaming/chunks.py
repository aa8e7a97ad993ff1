"""A chunk is some consecutive records of a stream, tokenized and packed. Hosts send one another their chunks."""

import base64
import dataclasses
import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sft.data.audit import Audit
from sft.data.batching.packing import Packing, Rows
from sft.data.examples import Examples
from sft.data.files.sources import Source
from sft.data.streaming.records import Record
from sft.data.tokenize import Tokenization


class Row(NamedTuple):
    examples: Examples
    numbers: np.ndarray


@dataclass(frozen=True)
class Chunk:
    examples: Examples
    packed: Rows
    audit: Audit

    @classmethod
    def of(
        cls, records: Sequence[Record], names: tuple[str, ...], tokenization: Tokenization, packing: Packing
    ) -> "Chunk":
        """`names` are those of the stream's sources."""
        if packing.repacks:
            # Packing shuffles anew, so each source's records can go to the tokenizer together.
            records = sorted(records, key=lambda record: record.source)
        numbers, sources, tokens = [], [], io.BytesIO()
        for number, run in itertools.groupby(records, lambda record: record.source):
            numbered = [(record.number, record.content) for record in run]
            numbers.append(number)
            sources.append(Source(names[number], lambda header, note, numbered=numbered: iter(numbered)))
        index = tokenization.write(sources, tokens)
        index["source"] = np.array(numbers)[index["source"]]
        examples = Examples(np.frombuffer(tokens.getbuffer(), np.int32), index, names, tokenization.weight_runs)
        return cls(examples, packing.rows(examples), tokenization.audit)

    @property
    def rows(self) -> list[Row]:
        return [Row(self.examples, self.packed[row]) for row in range(len(self.packed))]

    def to_json(self) -> dict[str, Any]:
        examples, packed, buffer = self.examples, self.packed, io.BytesIO()
        np.savez(buffer, examples.tokens, examples.index, examples.weight_runs, packed.examples, packed.edges)
        arrays = base64.b64encode(buffer.getbuffer()).decode()
        return {"arrays": arrays, "tokens": int(packed.tokens), "audit": dataclasses.asdict(self.audit)}

    @classmethod
    def from_json(cls, content: dict[str, Any], names: tuple[str, ...]) -> "Chunk":
        tokens, index, runs, members, edges = np.load(io.BytesIO(base64.b64decode(content["arrays"]))).values()
        packed = Rows(members, edges, content["tokens"])
        return cls(Examples(tokens, index, names, runs), packed, Audit(**content["audit"]))


def joined(rows: Sequence[Row]) -> tuple[Examples, list[np.ndarray]]:
    """The examples of rows from several chunks as one `Examples`, and each row's numbers in it."""
    members = [(examples, number) for examples, numbers in rows for number in numbers]
    index = np.concatenate([examples.index[numbers] for examples, numbers in rows])
    index["start"] = np.cumsum(index["length"]) - index["length"]
    index["first_run"] = np.cumsum(index["runs"]) - index["runs"]
    tokens = np.concatenate([examples.encoded(number) for examples, number in members])
    runs = np.concatenate([examples.runs(number) for examples, number in members])
    ends = np.cumsum([len(numbers) for _, numbers in rows])
    examples = replace(rows[0].examples, tokens=tokens, index=index, weight_runs=runs)
    return examples, np.split(np.arange(len(index)), ends[:-1])
