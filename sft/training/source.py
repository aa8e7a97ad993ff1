"""Where a run's updates get their batches: an iterator whose state is saved with each checkpoint."""

import abc
import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import grain

from sft.data.batching.batches import Batch, lengths_in
from sft.data.batching.joining import Joining
from sft.data.batching.split import Split
from sft.models.decoder import Decoder
from sft.training.objectives.base import Model

PREFETCH = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)


@dataclass(frozen=True)
class Start:
    """What a source is given as an attempt begins to train."""

    step: int
    """The updates that are done."""
    state: Any
    """The `source_state` of the last of them. None before the first."""
    model: Decoder
    """Updated in place, so it always has the newest weights."""
    place: Callable[[Batch], Batch]
    """Puts a batch on the devices, with the objective's loss inputs. Safe in a prefetch thread."""


class BatchSource(abc.ABC):
    steps: int
    """The run's last step. A source that has no length of its own takes the key `steps`."""
    samples = False
    """Whether it makes a batch with the newest weights. The loop then waits for them, and times it as `sampling`."""
    joining: Joining | None = None
    """How its batches' rows are joined. `row_lengths` are those from before."""

    def before_restoring(self, model: Model) -> None:  # noqa: B027 (optional)
        """Called first, while the model has the weights of step 0."""

    @abc.abstractmethod
    def batches(self, start: Start) -> Generator[Batch]:
        """The placed batches of the updates after `start.step`.

        The loop advances it on the main thread, after the callbacks and never ahead. A `UserError` or a `RunFailed`,
        which all hosts must raise together, saves the run and ends it.
        """

    @abc.abstractmethod
    def row_lengths(self, step: int) -> list[int]:
        """The lengths to compile the train step for, from the shortest. Any other is compiled when a batch has it."""

    @abc.abstractmethod
    def where(self, example: int) -> str:
        """The `file:line` of a number in a batch's `examples`."""

    def report(self) -> list[str]:
        """Lines for the run's `data.txt`, on what was found in the data while training."""
        return []


class FixedBatches(BatchSource):
    """Batches that follow from their step's number alone, and so have no state."""

    def __init__(self, dataset: grain.MapDataset[Batch], split: Split, joining: Joining | None = None) -> None:
        self.dataset, self._split, self.steps, self.joining = dataset, split, len(dataset), joining

    def batches(self, start: Start) -> Generator[Batch]:
        if start.step < self.steps:
            placed = self.dataset[start.step :].map(start.place)
            with contextlib.closing(iter(placed.to_iter_dataset(PREFETCH))) as batches:
                yield from batches

    def row_lengths(self, step: int) -> list[int]:
        return lengths_in(self.dataset[step:] if step < self.steps else self.dataset, self._split)

    def where(self, example: int) -> str:
        return self._split.examples.where(example)
