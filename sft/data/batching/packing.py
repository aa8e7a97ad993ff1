"""Grouping examples into rows. An epoch's rows follow from the examples, the seed and the epoch's number."""

import array
import bisect
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from sft.config.schema import DataKeys
from sft.data.batching.trie import Trie
from sft.data.examples import Examples

# The end of a row is filled from this many of the shuffled stream's next examples. Changing it changes a run's rows.
LOOKAHEAD = 256
# Shuffling keeps up to this many examples of one image together, so that a row computes its tokens once.
EXAMPLES_PER_IMAGE = 8


@dataclass(frozen=True)
class Rows:
    examples: np.ndarray
    edges: np.ndarray
    """Row `i` holds `examples[edges[i]:edges[i + 1]]`."""
    tokens: int
    """In all rows, with a shared one counted once."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.examples[self.edges[row] : self.edges[row + 1]]


@dataclass(frozen=True)
class Packing:
    capacity: int
    """Tokens in a row. A longer example gets a row of its own."""
    packs: bool = True
    shares: bool = False
    """A row stores the prefixes that its examples share once."""
    seed: int | None = None
    """None keeps file order."""
    mix: tuple[tuple[range, float], ...] = ()
    """For each data set, its sources and its share of the examples drawn. Without any, each example is drawn once."""

    @classmethod
    def of(cls, config: DataKeys, seed: int | None, capacity: int | None = None) -> "Packing":
        return cls(capacity or config.row_length, config.packing, config.shares_prefixes, seed)

    @property
    def repacks(self) -> bool:
        """Whether each epoch has rows of its own. Otherwise shuffling changes only the rows' order."""
        return bool(self.mix) or (self.packs and self.seed is not None)

    def rows(self, examples: Examples, epoch: int = 0) -> Rows:
        if self.mix:
            drawn = self._draw(examples, epoch)
            rows = replace(self, mix=()).rows(examples.select(drawn), epoch)
            return replace(rows, examples=drawn[rows.examples])
        count = len(examples)
        if self.repacks:
            order = np.random.default_rng([self.seed or 0, epoch]).permutation(examples.heads)
            if self.shares and examples.tiles:
                order = _by_image(examples, order, np.random.default_rng([self.seed or 0, epoch, 1]))
            return self._fill(examples, map(int, order), LOOKAHEAD)
        if self.packs or self.shares:
            return self._fill(examples, map(int, examples.heads), 1)
        return Rows(np.arange(count), np.arange(count + 1), int(examples.index["length"].sum()))

    def _draw(self, examples: Examples, epoch: int) -> np.ndarray:
        """An epoch's examples: as many as all sets hold. A set goes on where it stopped, and repeats when it ends."""
        total, drawn, times = sum(share for _, share in self.mix), [], []
        for number, (sources, share) in enumerate(self.mix):
            members = np.intersect1d(examples.from_sources(sources), examples.heads)
            start, stop = (round(done * len(examples.heads) * share / total) for done in (epoch, epoch + 1))
            for repeat in range(start // len(members), math.ceil(stop / len(members))):
                order = members
                if self.seed is not None:
                    order = np.random.default_rng([self.seed, number, repeat]).permutation(members)
                before = repeat * len(members)
                drawn.append(order[max(start - before, 0) : stop - before])
            # Each set's examples are spread evenly over the epoch.
            times.append((np.arange(stop - start) + 0.5) / max(stop - start, 1))
        heads = np.concatenate(drawn)[np.argsort(np.concatenate(times), kind="stable")]
        return np.array([number for head in heads.tolist() for number in examples.with_branches(head)], int)

    def _fill(self, examples: Examples, order: Iterable[int], lookahead: int) -> Rows:
        """Fills one row after another in `order`. Only a row's last examples are picked from further on, by length.

        `order` has only `examples.heads`: an example's branches go where it goes.
        """
        waiting, taken, edges, tokens = _Lookahead(examples, order, lookahead), array.array("q"), [0], 0
        # A batch needs one index of the row for each reply of a pair.
        least = 2 if examples.index["second"].any() else 0
        while waiting.ids:
            trie, free = Trie(), self.capacity
            shared = 0  # How many tokens the last example shared with the row: a guess for the next one.

            def cost(number: int, trie: Trie = trie) -> int:
                return max(trie.growth(waiting.ids[number]), least) if self.shares else waiting.length(number)

            while waiting.ids:
                number = next(iter(waiting.ids))
                needs = cost(number)
                # If the next example would leave a gap that few could fill, the longest one that fits is taken.
                if free < self.capacity and (needs > free or free - needs < waiting.short_length() - shared):
                    fitting = (waiting.longest_within(limit) for limit in (free + shared, free))
                    costs = ((other, cost(other)) for other in fitting if other is not None)
                    number, needs = next((pair for pair in costs if pair[1] <= free), (number, needs))
                if free < self.capacity and (needs > free or not self.packs):
                    break
                ids = waiting.take(number)
                for sequence in ids:
                    trie.add(sequence)
                taken.extend(examples.with_branches(number))
                free, shared = free - needs, waiting.length(number) - needs
            edges.append(len(taken))
            tokens += self.capacity - free
        return Rows(np.array(taken), np.array(edges), tokens)


def _by_image(examples: Examples, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`order` in small groups that each have one first image, or else one first user turn. The groups are shuffled."""
    keys = examples.index["groups"][order, 0]
    by_key = np.argsort(keys, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(keys[by_key], keys[by_key])
    groups = np.cumsum(ranks % EXAMPLES_PER_IMAGE == 0) - 1
    return order[by_key][np.argsort(rng.permutation(groups[-1] + 1)[groups], kind="stable")]


class _Lookahead:
    """The next `size` examples of a stream, in order and by length."""

    def __init__(self, examples: Examples, order: Iterable[int], size: int) -> None:
        self._examples, self._stream = examples, iter(order)
        self._by_length: list[tuple[int, int]] = []
        self.ids: dict[int, list[bytes]] = {}
        """The int32 tokens of each example's sequences, with its branches', by its number. The oldest is first."""
        self._lengths = examples.index["length"] + examples.index["branch_tokens"]
        self._draw(size)

    def take(self, number: int) -> list[bytes]:
        ids = self.ids.pop(number)
        del self._by_length[bisect.bisect_left(self._by_length, (self.length(number), number))]
        self._draw(1)
        return ids

    def length(self, number: int) -> int:
        return int(self._lengths[number])

    def short_length(self) -> int:
        """The length that an eighth of the waiting examples are below."""
        return self._by_length[len(self._by_length) // 8][0]

    def longest_within(self, length: int) -> int | None:
        end = bisect.bisect_left(self._by_length, (length + 1,))
        return self._by_length[end - 1][1] if end else None

    def _draw(self, count: int) -> None:
        for number in itertools.islice(self._stream, count):
            members = self._examples.with_branches(number)
            self.ids[number] = [ids.tobytes() for member in members for ids, _ in self._examples.sequences(member)]
            bisect.insort(self._by_length, (self.length(number), number))
