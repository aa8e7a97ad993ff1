"""Where each of a decoder's tensors lies in a MaxText checkpoint, and the reversible map between the two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sft.errors import UserError
from sft.hf.tensors import Region
from sft.models.decoder import Decoder
from sft.models.families import FAMILIES
from sft.models.families.common import Family
from sft.models.families.maxtext import MaxTextFormat, Stored, attention
from sft.models.merging import TABLES
from sft.models.spec import ModelSpec
from sft.models.weights import Slot, stored_tensors

SCAN_AXIS = 1
# For `apparent_rope_type`. In SmolLM2 and Granite the ratio is over 1.7 for the right order, and under 1 for the other.
CLEAR_RATIO = 1.5
LEAST_ROWS = 1024


@dataclass(frozen=True)
class Place:
    """One tensor of ours (a layer's, or an expert's) within an array of MaxText's."""

    array: str
    stored: Stored
    shape: tuple[int, ...]
    """As we hold it, but a table has as many rows as in MaxText."""
    head_dim: int
    interleaved: bool
    """RoPE turns neighbouring values together, and not a head's two halves."""
    scale: float
    expert: tuple[int, int] | None
    """Its index among the array's experts, and their number. A unit axis counts as one expert."""
    repeat: tuple[int, int] | None
    """The same for a scanned array's layers."""

    @property
    def changes_values(self) -> bool:
        return (self.scale, self.stored.offset) != (1, 0)

    @property
    def array_shape(self) -> tuple[int, ...]:
        return self._in_array(self._split(self.shape), 1)

    @property
    def stacked_axes(self) -> list[int]:
        """The array's axes of experts and of layers."""
        return [axis for axis, stack in [(0, self.expert), (SCAN_AXIS, self.repeat)] if stack]

    def index(self, region: Region | None = None) -> tuple[Any, ...]:
        """The part of the array that holds a region of the tensor, widened to whole heads. None is all of it."""
        axes = [[part] for part in self._widened(region)]
        if (axis := self.stored.heads_axis) is not None:
            (part,) = axes[axis]
            axes[axis] = [slice(part.start // self.head_dim, part.stop // self.head_dim), slice(None)]
        return self._in_array(axes, 0)

    def decode(self, values: np.ndarray, region: Region) -> np.ndarray:
        """A region of the tensor, from the values at its `index`. Rows that MaxText's table lacks are zeros."""
        widened = self._widened(region)
        if self.interleaved:
            values = np.concatenate([values[..., 0::2], values[..., 1::2]], axis=-1)
        if self.changes_values:
            values = values.astype(np.float32)
            values -= np.float32(self.stored.offset)
            values /= np.float32(self.scale)
        values = values.reshape([widened[axis].stop - widened[axis].start for axis in self._order])
        values = values.transpose(np.argsort(self._order))
        values = values[tuple(slice(x.start - y.start, x.stop - y.start) for x, y in zip(region, widened, strict=True))]
        return _with_rows(values, region[0].stop - region[0].start)

    def encode(self, tensor: np.ndarray) -> np.ndarray:
        """The values for `index()`: the inverse of `decode`."""
        values = _with_rows(tensor, self.shape[0])
        if self.changes_values:
            values = values.astype(np.float32)
            values *= np.float32(self.scale)
            values += np.float32(self.stored.offset)
        shape = self._in_order(self._split(self.shape))
        values = values.transpose(self._order).reshape(shape)
        return np.stack(np.split(values, 2, axis=-1), axis=-1).reshape(shape) if self.interleaved else values

    @property
    def _order(self) -> tuple[int, ...]:
        """Our axes in MaxText's order."""
        axes = tuple(range(len(self.shape)))
        return self.stored.axes or (axes[::-1] if self.stored.transposed else axes)

    def _widened(self, region: Region | None) -> list[slice]:
        widened = []
        for axis, size in enumerate(self.shape):
            start, stop, _ = region[axis].indices(size) if region else (0, size, 1)
            if axis == self.stored.heads_axis or (self.interleaved and len(self.shape) == 1):
                start, stop = start - start % self.head_dim, stop + -stop % self.head_dim
            widened.append(slice(start, stop))
        return widened

    def _split(self, shape: tuple[int, ...]) -> list[list[int]]:
        return [
            [size // self.head_dim, self.head_dim] if axis == self.stored.heads_axis else [size]
            for axis, size in enumerate(shape)
        ]

    def _in_order(self, axes: list[list[Any]]) -> list[Any]:
        """From the one or two entries for each axis of ours, to one for each of MaxText's."""
        return [entry for axis in self._order for entry in axes[axis]]

    def _in_array(self, axes: list[list[Any]], field: int) -> tuple[Any, ...]:
        """`_in_order`, with that `field` of `expert` and `repeat` on the stacked axes."""
        entries = self._in_order(axes)
        for axis, stack in zip(self.stacked_axes, filter(None, (self.expert, self.repeat)), strict=True):
            entries.insert(axis, stack[field])
        return tuple(entries)


@dataclass(frozen=True)
class MaxTextLayout:
    """What decides a checkpoint's arrays besides the model."""

    scanned_layers: int
    """How many layers one step of the scan runs. 0 if the layers are not scanned."""
    vocab_size: int
    interleaved: bool
    converted: bool = False
    """The checkpoint is as `to_maxtext` wrote it."""

    @property
    def rope_type(self) -> str:
        return "llama3.1" if self.interleaved else "default"


def maxtext_format(family: Family, spec: ModelSpec, where: str) -> MaxTextFormat:
    """The family's table. Refuses a model that MaxText's layers of this family cannot hold."""
    if (format := family.maxtext) is None:
        covered = ", ".join(name for name, each in FAMILIES.items() if each.maxtext)
        model_type = next(name for name, each in FAMILIES.items() if each.spec_from_hf is family.spec_from_hf)
        raise UserError(
            f"{where}: MaxText's checkpoints of model_type {model_type} are not covered. These are: {covered}."
        )
    if len({layer.mlp for layer in spec.layers}) > 1:
        raise UserError(f"{where}: MaxText cannot mix dense layers and layers with experts in this family.")
    if len(spec.layers) % len(format.suffixes):
        raise UserError(f"{where}: MaxText holds this family's layers in pairs, and there are {len(spec.layers)}.")
    if lacking := [path for path, _, _ in Decoder(spec).base_parameters() if path not in format.weights]:
        raise UserError(f"{where}: MaxText's models of this family have no {lacking[0]}.")
    return format


def places(format: MaxTextFormat, layout: MaxTextLayout, spec: ModelSpec, slot: Slot) -> list[Place]:
    """The place of a slot's tensor, or one for each of the experts that it stacks."""
    stored, shape, repeat = format.weights[slot.path], slot.shape, None
    array, head_dim = stored.name, attention(spec).head_dim
    experts: Sequence[tuple[int, int] | None] = [(0, 1) if stored.has_unit_axis else None]
    if spec.tower and slot.path.startswith("tower."):
        array, head_dim = stored.name.format(*slot.index), spec.tower.width // spec.tower.heads
    elif slot.layers:
        array, repeat = _in_layer(format, layout, stored.name, slot.layers[slot.index[0]], len(spec.layers))
    elif slot.path in TABLES:
        shape = (layout.vocab_size, *shape[1:])
    if slot.layers and slot.variable.ndim == 4:
        count = slot.variable.shape[1]
        shape, experts = shape[-2:], [(expert, count) for expert in slot.index[1:] or range(count)]
    scale = (layout.converted and stored.converter_scale) or stored.scale
    interleaved = layout.interleaved and stored.rotated
    return [Place(array, stored, shape, head_dim, interleaved, scale(spec), expert, repeat) for expert in experts]


def places_by_name(family: Family, layout: MaxTextLayout, spec: ModelSpec) -> dict[str, Place]:
    """By the tensor's Hugging Face name. `family` stores each expert by itself."""
    assert family.maxtext
    slots = stored_tensors(Decoder(spec), family)
    return {name: places(family.maxtext, layout, spec, slot)[0] for name, (slot,) in slots.items()}


def apparent_rope_type(norms: np.ndarray) -> str | None:
    """The order that the norms of some heads' query rows, [heads, head_dim], show. None if they are as good as random.

    Training gives rows of one frequency, or of neighbouring ones, similar norms. So rows half a head apart are alike
    if RoPE turns them together, and unlike if it is interleaved.
    """
    if norms.size < LEAST_ROWS or not norms.all():
        return None
    logs, size = np.log(norms), norms.shape[1]
    next_row, quarter, half = (np.abs(logs[:, lag:] - logs[:, :-lag]).mean() for lag in (1, -(-size // 4), size // 2))
    if half > CLEAR_RATIO * next_row:
        return "llama3.1"
    return "default" if quarter > CLEAR_RATIO * half else None


def _in_layer(
    format: MaxTextFormat, layout: MaxTextLayout, name: str, layer: int, count: int
) -> tuple[str, tuple[int, int] | None]:
    """The array that holds `name` for one of `count` layers, and its `Place.repeat`."""
    joined = len(format.suffixes)
    module, dot, rest = name.partition(".")
    name = module + format.suffixes[layer % joined] + dot + rest
    if not (period := layout.scanned_layers):
        return f"decoder.layers_{layer // joined}.{name}", None
    repeat, position = divmod(layer, period)
    if period == joined:
        return f"decoder.layers.{name}", (repeat, count // period)
    if repeat < count // period:
        return f"decoder.layers.layers_{position}.{name}", (repeat, count // period)
    return f"decoder.layers_remainder.layers_{position}.{name}", None


def _with_rows(values: np.ndarray, rows: int) -> np.ndarray:
    if len(values) >= rows:
        return values[:rows]
    return np.concatenate([values, np.zeros((rows - len(values), *values.shape[1:]), values.dtype)])
