"""Tokenized examples, stored flat."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sft.rendering.images import FIRST_TILE_ID, Tile, Tiles, tiles_in

GROUP_LEVELS = 4
INDEX = np.dtype(
    [
        ("start", "i8"),
        ("length", "i4"),
        ("uncut_length", "i4"),
        ("supervised", "i4"),
        ("second", "i4"),  # In a pair, where the rejected sequence starts. Otherwise 0.
        ("shared", "i4"),  # In a pair, the tokens that a row holds once for both sequences.
        ("is_branch", "?"),  # Whether it goes into one trie with the example before, as a branch of one conversation.
        ("branch_tokens", "i4"),  # The tokens that the branches which follow it add to its row.
        ("first_run", "i8"),  # Its weights in `Examples.weight_runs`. With no runs, they are all 1.
        ("runs", "i4"),
        ("source", "i4"),
        ("row", "i8"),  # The number of the example's record in its source, as `file:line` shows it.
        ("digest", "u8"),
        ("is_text", "?"),
        ("continues", "?"),  # Whether its document or conversation began in an earlier example.
        ("record", "u8"),  # `holdout.record_digest`.
        ("groups", "u8", GROUP_LEVELS),  # `holdout.group_keys`.
        ("has_tools", "?"),  # `Conversation.has_tools`.
    ]
)
WEIGHT_RUN = np.dtype([("tokens", "i4"), ("weight", "f4")])
"""So many supervised tokens in a row have this weight."""
NO_RUNS = np.empty(0, WEIGHT_RUN)


@dataclass(frozen=True)
class WeightedTokens:
    """A sequence on its way to becoming an example."""

    ids: np.ndarray
    weights: np.ndarray
    """In float32. A token with a weight of 0 is only context."""
    is_branch: bool = False
    """Whether the sequence before it is a branch of the same conversation."""

    @property
    def mask(self) -> np.ndarray:
        return self.weights > 0


def encode(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """One int32 for each token: its id, complemented if it is supervised."""
    return np.where(mask, ~ids, ids).astype(np.int32)


def weight_runs(weights: np.ndarray) -> np.ndarray:
    """The weights of the supervised tokens, as `WEIGHT_RUN`s. Empty if they are all 1."""
    weights = weights[weights > 0]
    if (weights == 1).all():
        return NO_RUNS
    starts = np.flatnonzero(np.diff(weights, prepend=0))
    return np.array(list(zip(np.diff(starts, append=len(weights)), weights[starts], strict=True)), WEIGHT_RUN)


def digest(encoded: np.ndarray, runs: np.ndarray = NO_RUNS) -> int:
    return int.from_bytes(hashlib.blake2b(encoded.tobytes() + runs.tobytes(), digest_size=8).digest())


@dataclass(frozen=True)
class Examples:
    tokens: np.ndarray
    """All examples, end to end, as `encode` gives them."""
    index: np.ndarray
    """An `INDEX` entry for each example."""
    sources: tuple[str, ...]
    weight_runs: np.ndarray = field(default_factory=NO_RUNS.copy)
    tiles: Tiles = field(default_factory=dict)
    """The tiles of images, by the ids that stand for them in `tokens`."""

    @classmethod
    def of(cls, name: str, sequences: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Examples":
        """Examples that come from no file, each its ids and its mask."""
        encoded, index = [encode(*sequence) for sequence in sequences], np.zeros(len(sequences), INDEX)
        index["length"] = index["uncut_length"] = list(map(len, encoded))
        index["start"], index["row"] = np.cumsum(index["length"]) - index["length"], np.arange(len(index)) + 1
        index["supervised"] = [np.count_nonzero(mask) for _, mask in sequences]
        index["digest"] = np.array(list(map(digest, encoded)), np.uint64)
        index["record"], index["groups"] = index["digest"], index["digest"][:, None]
        return cls(np.concatenate(encoded), index, (name,))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """An example's token ids, and which of them the model learns to predict."""
        encoded = self.encoded(number)
        mask = encoded < 0
        return np.where(mask, ~encoded, encoded), mask

    def encoded(self, number: int) -> np.ndarray:
        entry = self.index[number]
        return self.tokens[entry["start"] : entry["start"] + entry["length"]]

    def runs(self, number: int) -> np.ndarray:
        entry = self.index[number]
        return self.weight_runs[entry["first_run"] : entry["first_run"] + entry["runs"]]

    def weights(self, number: int) -> np.ndarray:
        """How much each of an example's tokens counts in the loss."""
        weights, runs = (self.encoded(number) < 0).astype(np.float32), self.runs(number)
        if len(runs):
            weights[weights > 0] = np.repeat(runs["weight"], runs["tokens"])
        return weights

    @functools.cached_property
    def row_tokens(self) -> np.ndarray:
        """How many tokens each example takes in a row of its own. Those of branches count for the first of them."""
        index = self.index
        return np.where(index["is_branch"], 0, index["length"] - index["shared"] + index["branch_tokens"])

    @functools.cached_property
    def heads(self) -> np.ndarray:
        """The examples that are drawn and shuffled. Each of the others is a branch, and follows the one before it."""
        return np.flatnonzero(~self.index["is_branch"])

    def with_branches(self, head: int) -> range:
        end, is_branch = head + 1, self.index["is_branch"]
        while end < len(is_branch) and is_branch[end]:
            end += 1
        return range(head, end)

    def sequences(self, number: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids and the mask of the example, or of the chosen and the rejected sequence of a pair."""
        return self._sides(number, *self[number])

    def weighted_sequences(self, number: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """As `sequences`, with weights in place of the mask."""
        return self._sides(number, self[number][0], self.weights(number))

    def _sides(self, number: int, ids: np.ndarray, values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        second = self.index[number]["second"]
        return [(ids[:second], values[:second]), (ids[second:], values[second:])] if second else [(ids, values)]

    def from_sources(self, sources: range) -> np.ndarray:
        return np.flatnonzero((self.index["source"] >= sources.start) & (self.index["source"] < sources.stop))

    def place(self, number: int) -> tuple[int, int]:
        """The number of the example's source, and that of its record there."""
        entry = self.index[number]
        return int(entry["source"]), int(entry["row"])

    def by_record(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        """Groups consecutive examples that come from one record."""
        return (list(group) for _, group in itertools.groupby(numbers, self.place))

    def where(self, number: int) -> str:
        return f"{self.sources[self.index[number]['source']]}:{self.index[number]['row']}"

    def largest_id(self) -> int:
        is_text = self.tokens < FIRST_TILE_ID if self.tiles else True
        return max(int(self.tokens.max(where=is_text, initial=0)), ~int(self.tokens.min()))

    def used_tiles(self) -> list[Tile]:
        """Each once. `tiles` also has those of examples that were dropped, or not selected."""
        numbers = range(len(self) if self.tiles else 0)
        return list(dict.fromkeys(tile for number in numbers for _, tile in tiles_in(self.encoded(number), self.tiles)))

    def occurrences(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """Those of `ids` that occur at all, and those that are supervised somewhere."""
        wanted, seen = np.array([*ids, *(~token for token in ids)], np.int32), set()
        for start in range(0, len(self.tokens), 2**22):
            chunk = self.tokens[start : start + 2**22]
            seen.update(np.unique(chunk[np.isin(chunk, wanted)]).tolist())
        return [token for token in ids if {token, ~token} & seen], [token for token in ids if ~token in seen]

    def select(self, keep: np.ndarray) -> "Examples":
        return replace(self, index=self.index[keep])

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.index["digest"].tobytes()).hexdigest()[:16]
