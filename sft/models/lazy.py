"""A stand-in for a variable's value that stays on the disk, and is read one tensor at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sft.hf.tensors import Region

Index = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class LazyArray:
    """Its first `stacked_axes` axes are those of the layers and the experts. `read` takes an index into them all."""

    shape: tuple[int, ...]
    dtype: Any
    stacked_axes: int
    read: Callable[[Index], np.ndarray]
    read_regions: Callable[[Sequence[tuple[Index, Region]]], Iterator[np.ndarray]] | None = None
    """Gives `regions` without reading the rest of their tensors."""

    @classmethod
    def of(cls, values: np.ndarray) -> "LazyArray":
        return cls(values.shape, values.dtype, 0, lambda _: values)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Index) -> np.ndarray:
        """The values at an index into any number of the leading axes. `()` reads them all."""
        if len(index) >= self.stacked_axes:
            return np.asarray(self.read(index[: self.stacked_axes]), self.dtype)[index[self.stacked_axes :]]
        values = np.empty(self.shape[len(index) :], self.dtype)
        for number in range(len(values)):
            values[number] = self[*index, number]
        return values

    def tensors(self) -> Iterator[tuple[Index, np.ndarray]]:
        return ((index, self.read(index)) for index in np.ndindex(self.shape[: self.stacked_axes]))

    def regions(self, asked: Sequence[tuple[Index, Region]]) -> Iterator[np.ndarray]:
        """A region of the tensor at each index. Those of one tensor are asked for together."""
        if self.read_regions:
            yield from self.read_regions(asked)
            return
        for index, of_tensor in itertools.groupby(asked, key=lambda each: each[0]):
            tensor = self.read(index)
            yield from (tensor[region] for _, region in of_tensor)
