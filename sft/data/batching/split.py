"""The train or the eval part of a run's data: its examples, and how they are packed."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sft.config.schema import BatchKeys
from sft.data.audit import Audit
from sft.data.batching.images import ImageShapes, TileInput
from sft.data.batching.joining import prefix_of_all
from sft.data.batching.packing import Packing, Rows
from sft.data.batching.row_length import doubled_to_hold
from sft.data.examples import Examples


@dataclass(frozen=True)
class Split:
    name: str
    examples: Examples
    packing: Packing
    audit: Audit = field(default_factory=Audit)
    sets: Mapping[str, range] = field(default_factory=dict)
    """If the split was given as several sets: each one's name and its sources."""
    columns: dict[str, str] = field(default_factory=dict)
    """Each column that was read, by its lower-cased name in the user's file, with the role that it first had.

    The roles are turns, prompt, template, input, system, history, tools, reply, reasoning, text, tokens and flag.
    """
    source_digests: tuple[str, ...] = ()
    """A short digest of the content of each of `examples.sources`. Empty text for a source that is no file."""
    apart: frozenset[str] = frozenset()
    """The eval sets that do not count in the headline's loss and scores."""
    read_records: Callable[[], Iterable[tuple[tuple[int, int], Any]]] = tuple
    """Reads its sources again, and yields each record as the user wrote it, after its `Examples.place`."""
    is_sample: bool = False
    """Whether it has only the first records of a stream."""
    tile_input: TileInput | None = None
    """What its batches hold for an image's tokens. `setup/images.py` gives it, once the model's files are there."""

    @property
    def image_shapes(self) -> ImageShapes:
        return self.tile_input.shapes if self.tile_input else ()

    def members(self) -> dict[str, np.ndarray]:
        """The examples of each set by its name, or all under the empty name."""
        found = {name: self.examples.from_sources(sources) for name, sources in self.sets.items()}
        return found or {"": np.arange(len(self.examples))}

    @functools.cached_property
    def rows(self) -> Rows:
        """The rows of the first epoch."""
        return self.packing.rows(self.examples)

    @functools.cached_property
    def row_lengths(self) -> list[int]:
        """The lengths that its batches may have, from the shortest."""
        sizes = np.unique(self.examples.row_tokens[self.examples.heads]).tolist()
        return sorted({doubled_to_hold(self.packing.capacity, tokens) for tokens in sizes})

    @functools.cached_property
    def prefix_of_all(self) -> int:
        """How many tokens every row begins with, if rows can be joined. Those of pairs or long examples cannot."""
        has_pairs, capacity = self.examples.index["second"].any(), self.packing.capacity
        if not self.packing.shares or has_pairs or self.row_lengths != [capacity]:
            return 0
        return prefix_of_all(self.examples, capacity)

    @property
    def longest_row(self) -> int:
        return self.row_lengths[-1]

    def describe(self) -> str:
        rows, capacity = self.rows, self.packing.capacity
        index = self.examples.index[rows.examples] if self.packing.mix else self.examples.index
        sizes = self.examples.row_tokens[rows.examples]
        tokens, long = int(index["length"].sum()), sizes[sizes > capacity]
        packed, parts = len(rows) - len(long), []
        if packed:
            fill = (rows.tokens - long.sum()) / (packed * capacity)
            parts.append(f"{packed:,} rows of {capacity} that are {fill:.0%} full")
        if len(long):
            parts.append(f"{len(long):,} longer row(s) of up to {self.longest_row} that each hold one example")
        name = f"{self.name}, in a first sample of the stream" if self.is_sample else self.name
        text = f"{name}: {len(index):,} examples, {tokens:,} tokens ({index['supervised'].sum():,} supervised), in "
        text += ", and ".join(parts)
        if rows.tokens < tokens:
            text += f". Shared prefixes leave {rows.tokens:,} tokens to compute, {tokens / rows.tokens:.2f} times fewer"
        if self.packing.mix:
            drawn = [
                f"{np.isin(rows.examples, members).sum():,} from the {len(members):,} of {name}"
                for name, members in self.members().items()
            ]
            text += f". {'The mix' if self.is_sample else 'An epoch'} draws {', '.join(drawn)}"
        return text

    def describe_updates(self, config: BatchKeys, devices: int) -> str:
        rows = config.per_device_batch_size * devices * config.gradient_accumulation_steps
        examples = rows * len(self.examples) / len(self.rows)
        text = f"On {devices} device(s), an update holds about {examples:,.0f} example(s)"
        return text if self.is_sample else f"{text}, and an epoch makes {math.ceil(len(self.rows) / rows):,} update(s)"
