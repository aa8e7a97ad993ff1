"""Longer rows for data whose examples all begin with one long prefix, under `max_target_length=auto`.

On one CPU an update is one row, and computes that prefix once. So longer rows make an epoch cheaper.
"""

import math
from dataclasses import replace

from sft.config.schema import Config
from sft.data.batching.split import Split
from sft.data.prepare import Data

ROW_MULTIPLE = 256
# Fewer and larger updates score worse: see "A whole task" in docs/performance.md.
LEAST_EPOCH_UPDATES = 50


def with_long_rows(data: Data, config: Config) -> Data:
    """Lengthens the rows until the prefix is at most half of one, if an epoch then keeps enough updates."""
    has_text = any(split.examples.index["is_text"].any() for split in data.splits)  # It was divided to fit the rows.
    if not data.train or data.stream or has_text or config.per_device_batch_size > 1:
        return data
    if config.lora.enable_lora:  # Adapters need more updates, and lose several points on longer rows.
        return data
    row = math.ceil(2 * data.train.prefix_of_all / ROW_MULTIPLE) * ROW_MULTIPLE
    if not data.limits.row < row <= data.limits.longest_row:
        return data
    train, eval = _repacked(data.train, row), data.eval and _repacked(data.eval, row)
    if len(train.rows) < LEAST_EPOCH_UPDATES * config.gradient_accumulation_steps:
        return data
    return replace(data, train=train, eval=eval, limits=replace(data.limits, row=row), has_long_rows=True)


def _repacked(split: Split, row: int) -> Split:
    return replace(split, packing=replace(split.packing, capacity=row))
