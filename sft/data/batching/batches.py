"""Batches, on Grain. A step's batch follows from its number alone, so resuming replays nothing."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Float, Int, Shaped

from sft.config.schema import BatchKeys
from sft.data.batching import trie
from sft.data.batching.epochs import Epochs
from sft.data.batching.images import ImageShapes, image_arrays, without_tiles
from sft.data.batching.joining import Joining
from sft.data.batching.row_length import doubled_to_hold
from sft.data.batching.split import Split

PAIR_INPUTS = {"reply_ends": np.int32, "reply_starts": np.int32, "reply_weights": np.float32}
GROUP_INPUTS = (
    "positive_advantages",
    "negative_advantages",
    "sampled_log_probs",
    "reference_log_probs",
    "left_out_tokens",
)
INPUT_TYPES = PAIR_INPUTS | dict.fromkeys(GROUP_INPUTS, np.float32)


class Tokens(NamedTuple):
    """The arrays that a step takes. Segment 0 is padding.

    With shared prefixes, a row is a trie in depth-first order, and a segment is all that follows from one first token.
    """

    ids: Int[Any, "microbatch batch length"]
    positions: Int[Any, "microbatch batch length"]
    segment_ids: Int[Any, "microbatch batch length"]
    targets: Int[Any, "microbatch batch length"]
    """The row's next token."""
    weights: Float[Any, "microbatch batch length"]
    """How much each target counts: the sum of its weights in the examples that supervise it."""
    subtree_ends: Int[Any, "microbatch batch length"] | None = None
    """With shared prefixes: the index after the last token that continues this one."""
    sources: Int[Any, "microbatch batch length"] | None = None
    """With shared prefixes: the index of the token that predicts each target. At a fork, one predicts several."""
    copies: Int[Any, "microbatch batch length"] | None = None
    """With shared prefixes: how many examples have this token."""
    loss_inputs: Mapping[str, Shaped[Any, "microbatch batch length"]] = {}
    """Further arrays by name, for the loss alone. An objective declares those that it reads.

    Pairs have `reply_ends`, the index of each reply's last token (a pair's chosen one before its rejected one, and then
    zeros), and in that order `reply_starts`, the position of each reply's first token, and `reply_weights`, the weight
    of each reply's pair.

    Groups of sampled replies have `GROUP_INPUTS`. For each target: the sums of the positive and of the negative
    advantages of the replies that have it, and its log-probability when it was sampled and under the reference model.
    `left_out_tokens` adds up to the reply tokens of the update's groups that are not in the batch.
    """
    images: Mapping[str, Shaped[Any, "microbatch batch length _values"]] = {}
    """If the split has images: the fields of `models.tower.ImageInputs`. An image's `ids` and `targets` are 0."""

    @classmethod
    def of(cls, make: Callable[[Any], Any], shares: bool, loss_inputs: Iterable[str] = ()) -> "Tokens":
        """Calls `make` with the dtype of each array that a batch has."""
        dtypes = [np.int32] * 4 + [np.float32] + [np.int32] * (3 if shares else 0)
        named = {name: make(INPUT_TYPES.get(name, np.int32)) for name in loss_inputs}
        return cls(*map(make, dtypes))._replace(loss_inputs=named)

    def map(self, function: Callable[[Any], Any]) -> "Tokens":
        arrays: list[Any] = [None if x is None else function(x) for x in self[:-2]]
        arrays += [{name: function(x) for name, x in named.items()} for named in (self.loss_inputs, self.images)]
        return Tokens(*arrays)


class BatchShape(NamedTuple):
    microbatches: int
    rows: int
    length: int
    shares: bool = False
    """Whether the rows are tries."""
    images: ImageShapes = ()

    def joined(self, joining: Joining | None) -> "BatchShape":
        return self._replace(rows=math.ceil(self.rows / joining.rows), length=joining.length) if joining else self


class Work(NamedTuple):
    """What an update computes, with a shared token counted once."""

    positions: Shaped[np.ndarray, " computed"]
    """Each token's position in its example."""
    predictions: int


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    examples: Shaped[np.ndarray, " count"]
    """The index of each of its examples in the split."""
    total_length: int
    work: Work
    set_name: str = ""
    """Which of several eval sets it is from."""
    target_places: Sequence[np.ndarray] = ()
    """For each example, or each side of a pair: where its tokens after the first are in the flattened `targets`."""
    target_weights: Sequence[np.ndarray] = ()
    """The weights of those tokens in that example alone."""
    source_state: Any = None
    """JSON data, equal on all hosts, from which its source goes on with the next batch. A checkpoint stores it."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What its source adds to the update's line in the metrics."""
    is_last: bool = False
    """Whether its source has nothing more to teach, so that the run finishes with this update."""

    @property
    def is_reply(self) -> np.ndarray:
        """For pairs: which entries of a loss input stand for a reply. They are in the order of `examples`."""
        return self.tokens.loss_inputs["reply_ends"] != 0

    def example_means(self, by_target: np.ndarray) -> np.ndarray:
        """For each example, the weighted mean of an array that is laid out as `targets`."""
        weights = np.concatenate(self.target_weights)
        owners = np.repeat(np.arange(len(self.target_places)), [len(places) for places in self.target_places])
        values = by_target.ravel()[np.concatenate(self.target_places)]
        return np.bincount(owners, values * weights) / np.bincount(owners, weights)

    def for_loss(self, inputs: Sequence[str], prepared: Mapping[str, np.ndarray]) -> Tokens:
        """The arrays with only the loss inputs of these names, and with `prepared` values for each pair's replies."""
        loss_inputs = {name: self.tokens.loss_inputs[name] for name in inputs}
        for name, values in prepared.items():
            loss_inputs[name] = np.zeros(self.tokens.ids.shape, np.float32)
            loss_inputs[name][self.is_reply] = values[self.examples].ravel()
        return self.tokens._replace(loss_inputs=loss_inputs)


@dataclass(frozen=True)
class UpdateSizes:
    """How many rows each update takes: the ramp-up's sizes, then the full one."""

    full: int
    ramp: tuple[int, ...] = ()
    short: Sequence[Sequence[int]] = ()
    """Each step at which an earlier, shorter run ended in mid-batch, and how many rows that batch lacked."""

    @classmethod
    def of(cls, config: BatchKeys, devices: int, short: Sequence[Sequence[int]] = ()) -> "UpdateSizes":
        def rows(per_device: float) -> int:
            return round(per_device * devices) * config.gradient_accumulation_steps

        full, ramp = rows(config.per_device_batch_size), []
        if config.enable_rampup_batch_size:
            stages = range(rows(config.per_device_batch_size_start), full, rows(config.per_device_batch_size_increment))
            for size in stages:
                ramp += [size] * math.ceil(config.global_rampup_samples / len(stages) / size)
        return cls(full, tuple(ramp), short)

    def rows_before(self, update: int) -> int:
        lacking = sum(rows for step, rows in self.short if step <= update)
        return sum(self.ramp[:update]) + max(0, update - len(self.ramp)) * self.full - lacking

    def total_rows(self, steps: int | None, num_epoch: float, epochs: Epochs) -> int:
        return self.rows_before(steps) if steps else epochs.rows_in(num_epoch)

    def updates_for(self, rows: int) -> int:
        rows += sum(lacking for step, lacking in self.short if self.rows_before(step) <= rows)
        during = sum(before < rows for before in itertools.accumulate(self.ramp[:-1], initial=0)) if self.ramp else 0
        return during + math.ceil(max(0, rows - sum(self.ramp)) / self.full)


def train_batches(
    epochs: Epochs, config: BatchKeys, devices: int, short: Sequence[Sequence[int]] = (), joining: Joining | None = None
) -> grain.MapDataset[Batch]:
    """One batch for each update of the run. Smaller ones are filled with empty rows, so that all have as many."""
    sizes, microbatches = UpdateSizes.of(config, devices, short), config.gradient_accumulation_steps
    total = sizes.total_rows(config.steps, config.num_epoch, epochs)

    def batch(update: int) -> Batch:
        taken = range(sizes.rows_before(update), min(sizes.rows_before(update + 1), total))
        return assemble(epochs.split, [epochs[i] for i in taken], microbatches, sizes.full // microbatches, joining)

    return grain.MapDataset.range(sizes.updates_for(total)).map(batch)


def eval_batches(split: Split, batch_rows: int, limit: int, joining: Joining | None = None) -> grain.MapDataset[Batch]:
    """Every example once, in file order; or each set's first `limit` times `batch_rows` rows, if that is positive."""
    at_once = max(batch_rows, joining.rows) if joining else batch_rows

    def of_set(name: str, members: np.ndarray) -> grain.MapDataset[Batch]:
        packed = split.packing.rows(split.examples.select(members)) if name else split.rows
        rows = grain.MapDataset.range(len(packed))[: limit * batch_rows if limit > 0 else None]
        return (
            rows.map(lambda row: members[packed[row]])
            .batch(at_once, batch_fn=list)
            .map(lambda taken: replace(assemble(split, taken, 1, at_once, joining), set_name=name))
        )

    return grain.MapDataset.concatenate([of_set(name, members) for name, members in split.members().items()])


def lengths_in(batches: grain.MapDataset[Batch], split: Split) -> list[int]:
    """The lengths that these batches of `split` have, from the shortest."""
    found: set[int] = set()
    for batch in batches if len(split.row_lengths) > 1 else ():
        found.add(batch.tokens.ids.shape[-1])
        if len(found) == len(split.row_lengths):
            break
    return sorted(found) or split.row_lengths[:1]


def assemble(
    split: Split, rows: list[Any], microbatches: int, batch_rows: int, joining: Joining | None = None
) -> Batch:
    """Only a batch with an example that is longer than a packed row is padded, to a doubling of that length."""
    examples = np.concatenate(rows)
    length = doubled_to_hold(split.packing.capacity, int(split.examples.row_tokens[examples].max()))
    if joining:
        rows = [np.concatenate(rows[first : first + joining.rows]) for first in range(0, len(rows), joining.rows)]
        batch_rows, length = batch_rows // joining.rows, joining.length
    shape, pairs = (microbatches * batch_rows, length), bool(split.examples.index[0]["second"])
    tokens = Tokens.of(lambda dtype: np.zeros(shape, dtype), split.packing.shares, PAIR_INPUTS if pairs else ())
    target_places, target_weights = [], []
    for place, row in enumerate(rows):
        sequences = [sequence for number in row for sequence in split.examples.weighted_sequences(number)]
        in_row = lay_out(sequences, tokens.map(lambda x, place=place: x[place]))
        target_places += [place * length + indices for indices in in_row]
        target_weights += [weights[1:] for _, weights in sequences]
    work = Work(tokens.positions[tokens.segment_ids != 0], int(np.count_nonzero(tokens.weights)))
    tokens = tokens.map(lambda x: x.reshape(microbatches, batch_rows, -1))
    if split.examples.tiles:
        assert split.tile_input, "A split with images needs `setup.images.with_tile_inputs`."
        images = image_arrays(
            tokens.ids, [places + 1 for places in target_places], split.examples.tiles, split.tile_input
        )
        tokens = tokens._replace(ids=without_tiles(tokens.ids), targets=without_tiles(tokens.targets), images=images)
    total_length = int(split.examples.index["length"][examples].sum())
    return Batch(tokens, examples, total_length, work, "", target_places, target_weights)


def lay_out(examples: Sequence[tuple[np.ndarray, np.ndarray]], row: Tokens) -> list[np.ndarray]:
    """Writes examples, each its ids and their weights, into an empty row. Returns the indices of each one's targets."""
    segment, targets = 0, {}
    for number, path in trie.paths([ids for ids, _ in examples], shares=row.sources is not None):
        ids, weights = examples[number]
        segment += not row.segment_ids[path[0]]
        row.ids[path], row.positions[path], row.segment_ids[path] = ids, np.arange(len(ids)), segment
        # A token is the target of the index before it, whichever token predicts it. So an index has one target.
        before = targets[number] = path[1:] - 1
        row.targets[before] = ids[1:]
        row.weights[before] += weights[1:]
        if row.subtree_ends is not None and row.sources is not None and row.copies is not None:
            row.subtree_ends[path], row.sources[before] = path[-1] + 1, path[:-1]
            row.copies[path] += 1
        if row.loss_inputs:
            row.loss_inputs["reply_ends"][number] = path[-1]
            row.loss_inputs["reply_starts"][number] = (weights > 0).argmax()
            row.loss_inputs["reply_weights"][number] = weights.max()
    return [targets[number] for number in range(len(examples))]
