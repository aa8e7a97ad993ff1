"""Laying out groups of sampled replies as a batch. A group is one trie, so its prompt is computed once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sft.data.batching.batches import Batch, Tokens, Work, lay_out
from sft.data.batching.row_length import doubled_to_hold
from sft.data.batching.trie import Trie


class Group(NamedTuple):
    example: int
    """The prompt's number in its split."""
    prompt: Sequence[int]
    replies: list[list[int]]


class _Sample(NamedTuple):
    number: int
    """Among the replies of all groups."""
    ids: np.ndarray
    prompt_length: int


@dataclass(frozen=True)
class GroupLayout:
    """Chooses a batch's shape for the replies that it has, among few shapes, since each is compiled."""

    lengths: Sequence[int]
    """Those that a row may have, from the shortest. The longest holds any one prompt with a reply."""
    rows: int
    """In a microbatch."""
    least_microbatches: int
    overhead: int
    """What a microbatch costs besides its tokens, in tokens a row."""
    shares: bool
    packs: bool

    def batch(self, groups: Sequence[Group]) -> Batch:
        """Its `target_places` are those of each reply's own tokens."""
        pieces = sorted(self._pieces(groups), key=lambda piece: -self._growth(Trie(), piece))
        largest = self._growth(Trie(), pieces[0]) if pieces else 0
        packed = {length: self._pack(pieces, length) for length in self.lengths if length >= largest}
        length = min(packed, key=lambda length: math.ceil(len(packed[length]) / self.rows) * (length + self.overhead))
        microbatches = doubled_to_hold(self.least_microbatches, math.ceil(len(packed[length]) / self.rows))

        tokens = Tokens.of(lambda dtype: np.zeros((microbatches * self.rows, length), dtype), self.shares)
        places = {}
        for row, samples in enumerate(packed[length]):
            weighted = [(x.ids, (np.arange(len(x.ids)) >= x.prompt_length).astype(np.float32)) for x in samples]
            in_row = lay_out(weighted, tokens.map(lambda x, row=row: x[row]))
            for sample, indices in zip(samples, in_row, strict=True):
                places[sample.number] = row * length + indices[sample.prompt_length - 1 :]
        return Batch(
            tokens.map(lambda x: x.reshape(microbatches, self.rows, length)),
            np.array([group.example for group in groups], int),
            sum(len(sample.ids) for piece in pieces for sample in piece),
            Work(tokens.positions[tokens.segment_ids != 0], int(np.count_nonzero(tokens.weights))),
            target_places=[places[number] for number in range(len(places))],
        )

    def _pieces(self, groups: Sequence[Group]) -> Iterator[list[_Sample]]:
        """What goes into one row together: a whole group, unless the longest row is too short for it."""
        first = 0
        for _, prompt, replies in groups:
            samples = [
                [_Sample(number, np.array([*prompt, *reply], np.int32), len(prompt))]
                for number, reply in enumerate(replies, first)
            ]
            first += len(replies)
            yield from self._fill(samples, self.lengths[-1]) if self.shares else samples

    def _pack(self, pieces: list[list[_Sample]], length: int) -> list[list[_Sample]]:
        return self._fill(pieces, length) if self.packs else pieces

    def _fill(self, pieces: list[list[_Sample]], length: int) -> list[list[_Sample]]:
        """Fills one row after another."""
        rows, trie, free = [], Trie(), 0
        for piece in pieces:
            if not rows or self._growth(trie, piece) > free:
                rows.append([])
                trie, free = Trie(), length
            free -= self._growth(trie, piece)
            rows[-1] += piece
            for sample in piece:
                trie.add(sample.ids.tobytes())
        return rows

    def _growth(self, trie: Trie, piece: list[_Sample]) -> int:
        return trie.growth([x.ids.tobytes() for x in piece]) if self.shares else sum(len(x.ids) for x in piece)


def row_lengths(unit: int, longest: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12… times `unit`, up to `longest`. So at most a third of a longer row is padding."""
    multiples = sorted({factor * 2**power for factor in (1, 3) for power in range(longest.bit_length())})
    return [*(unit * multiple for multiple in multiples if unit * multiple < longest), longest]


def by_target(batch: Batch, values: Sequence[np.ndarray | Sequence[float] | float], adds: bool) -> np.ndarray:
    """An array like `targets`, from a value for each reply or for each of its tokens.

    At a token that replies share, their values are added with `adds`, and are otherwise taken to be equal.
    """
    found = np.zeros(batch.tokens.ids.size, np.float32)
    for places, value in zip(batch.target_places, values, strict=True):
        found[places] = found[places] + value if adds else value
    return found.reshape(batch.tokens.ids.shape)
