"""The sizes of generation's steps and of its KV cache, from the devices' memory. They are few, so few are compiled."""

import functools
import math
from typing import Any, NamedTuple

import jax

from sft.inference.programs import Programs, Shape
from sft.models.decoder import Decoder
from sft.setup import memory
from sft.sharding import Layout
from sft.sharding.hosts import gather


class Limits(NamedTuple):
    """Slots and prefill tokens are counted for each replica."""

    memory_share: float
    """Of the free memory, for the KV cache. While the cache grows, the old one is there too."""
    least_slots: int
    most_slots: int
    least_capacity: int
    least_open_capacity: int
    """For a batch whose later requests are not known."""
    prefill_tokens: int
    least_width: int
    """Tokens for each slot in a prefill step."""
    decode_tokens: int
    """The most tokens that are decoded between two waits of the host for the devices."""


# A CPU pays for every idle slot and padding token, and shares its memory. An accelerator pays for compiling.
ON_CPU = Limits(0.125, 1, 128, 64, 128, 512, 16, 16)
ON_ACCELERATOR = Limits(0.4, 16, 256, 512, 1024, 2048, 128, 16)
# Of the free memory, for a prefill step's attention scores.
SCORES_SHARE = 0.2
# How many float32 copies of the logits, or of the attention scores, a step holds at once.
LOGITS_COPIES, SCORES_COPIES = 4, 2


class Sizes:
    def __init__(self, programs: Programs, free_memory: float) -> None:
        """`free_memory` is in bytes on each device."""
        self._programs, self._free_memory, self.replicas = programs, free_memory, programs.replicas
        layout = programs.layout
        self._limits = ON_CPU if layout.platform == "cpu" else ON_ACCELERATOR
        # One CPU loses nothing by waiting for each token, and would lose the steps after the last reply's end.
        self.decode_tokens = 1 if layout.platform == "cpu" and layout.mesh.size == 1 else self._limits.decode_tokens
        self.least_open_capacity = self._limits.least_open_capacity
        self._slot_bytes = functools.cache(self._count_slot_bytes)

    def capacity(self, length: int) -> int:
        return max(self._limits.least_capacity, _at_least(length))

    def prefix_capacity(self, length: int) -> int:
        return math.ceil(length / self._limits.least_capacity) * self._limits.least_capacity

    def most_slots(self, length: int) -> int:
        """For sequences of `length`. Each replica gets one slot, even if that may not fit."""
        fitting = self._limits.memory_share * self._free_memory / self._slot_bytes(self.capacity(length))
        return self.replicas * _at_most(min(fitting, self._limits.most_slots))

    def shape(self, count: int, length: int, growth: int = 2) -> Shape:
        """A cache for `count` sequences of `length`, or for as many as fit. Its slots go up by factors of `growth`."""
        slots = self.replicas * self._limits.least_slots
        while slots < count:
            slots *= growth
        return Shape(min(slots, self.most_slots(length)), self.capacity(length))

    def width(self, tokens: int, attended: int) -> int:
        """A prefill step's tokens for each slot, for a prompt of `tokens` that attends to `attended`."""
        return max(self._limits.least_width, min(_at_least(tokens), self._prefill_tokens(attended) // 2))

    def prefill_rows(self, width: int, shape: Shape, attended: int) -> int:
        """How many slots of each replica a prefill step takes."""
        return max(1, min(shape.slots // self.replicas, self._prefill_tokens(attended) // width))

    def _prefill_tokens(self, attended: int) -> int:
        heads = max(layer.mixer.heads for layer in self._programs.spec.layers)
        scores = SCORES_COPIES * 4 * heads * attended * self.replicas / self._programs.layout.mesh.size
        return _at_most(min(self._limits.prefill_tokens, SCORES_SHARE * self._free_memory / scores))

    def _count_slot_bytes(self, capacity: int) -> float:
        """On one device."""
        logits = LOGITS_COPIES * 4 * self._programs.spec.vocab_size / self._programs.layout.ways("activation_vocab")
        return device_bytes(self._programs.shapes(Shape(self.replicas, capacity))) + logits


def device_bytes(tree: Any) -> int:
    """What one device holds of some arrays."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def free_memory(model: Decoder, layout: Layout) -> float:
    """Bytes on the fullest device. All hosts get the same number, since they must choose the same sizes."""

    def free(device: Any) -> float:
        stats = device.memory_stats()
        return memory.device_memory(device) - (stats["bytes_in_use"] if stats else device_bytes(model))

    return min(gather(min(map(free, layout.mesh.local_devices))))


def _at_least(number: int) -> int:
    """The next power of two."""
    return 1 << max(number - 1, 0).bit_length()


def _at_most(number: float) -> int:
    """The previous power of two, or 1."""
    return 1 << max(int(number), 1).bit_length() - 1
