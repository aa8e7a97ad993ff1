"""Choosing how many of a batch's rows are joined into one: see `data/batching/joining.py`."""

import math

from sft.data.batching.joining import Joining
from sft.data.batching.split import Split
from sft.setup.memory_advice import has_room
from sft.setup.resolve import revise
from sft.setup.run_spec import RunSpec
from sft.sharding import Layout

# One CPU evaluates further rows at once, up to about this many tokens.
EVAL_TOKENS = 4096


def train_joining(spec: RunSpec, split: Split) -> Joining | None:
    """All the rows that a device has in a microbatch."""
    assert spec.train_shape
    return _joining(spec, spec.train_layout, split, spec.train_shape.rows)


def eval_joining(spec: RunSpec, split: Split) -> Joining | None:
    assert spec.eval_shape
    layout, rows, capacity = spec.eval_layout, spec.eval_shape.rows, split.packing.capacity
    if layout.platform == "cpu" and layout.mesh.size == 1 and "eval_per_device_batch_size" not in spec.settings.given:
        total = min(len(split.rows), rows * spec.config.eval_steps) if spec.config.eval_steps > 0 else len(split.rows)
        batches = math.ceil(total * (capacity - split.prefix_of_all) / EVAL_TOKENS) or 1
        larger = _joining(spec, layout, split, max(rows, math.ceil(total / batches)))
        if larger and has_room(revise(spec, {"eval_per_device_batch_size": math.ceil(larger.length / capacity)})):
            return larger
    return _joining(spec, layout, split, rows)


def _joining(spec: RunSpec, layout: Layout, split: Split, batch_rows: int) -> Joining | None:
    """Only where attention skips the tiles between branches, and needs no dense mask for a long row."""
    rows, capacity = batch_rows // layout.ways("activation_batch"), split.packing.capacity
    skips_tiles = layout.platform == "cpu" or spec.options.kernel.name(capacity) == "triton"
    if rows < 2 or not skips_tiles or layout.ways("activation_length") > 1 or not split.prefix_of_all:
        return None
    return Joining.of(rows, capacity, split.prefix_of_all)
