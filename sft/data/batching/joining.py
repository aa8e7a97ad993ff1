"""Laying several packed rows out as one trie, so that the prefix which all examples share is computed once for them.

An update keeps its examples, and so its loss. Only its shape changes.
"""

import math
from typing import NamedTuple

from sft.data.batching.trie import common_prefix
from sft.data.examples import Examples

# A shorter prefix saves too little for a further shape. As a share of a packed row.
LEAST_PREFIX_SHARE = 1 / 8
# A joined row's length is a multiple of every kernel's tile.
LENGTH_MULTIPLE = 128


class Joining(NamedTuple):
    """Each `rows` packed rows become one of `length` tokens."""

    rows: int
    length: int

    @classmethod
    def of(cls, rows: int, capacity: int, prefix: int) -> "Joining | None":
        """For rows of `capacity` that all begin with the same `prefix` tokens. None if that saves nothing."""
        length = math.ceil((prefix + rows * (capacity - prefix)) / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        return cls(rows, length) if length < rows * capacity else None


def prefix_of_all(examples: Examples, capacity: int) -> int:
    """How many first tokens all examples have in common. 0 if they are too few to matter in rows of `capacity`."""
    prefix = examples.sequences(0)[0][0]
    for number in range(len(examples)):
        prefix = prefix[: common_prefix(prefix.tobytes(), examples.sequences(number)[0][0].tobytes())]
        if len(prefix) < LEAST_PREFIX_SHARE * capacity:
            return 0
    return len(prefix)
