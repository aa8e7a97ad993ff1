"""The size of an update, for a user who gives none: enough to keep an accelerator busy, if the data has that much."""

import math

import numpy as np

from sft.data.batching.split import Split
from sft.data.prepare import Data
from sft.models.kernels.attention import SPLASH_MULTIPLE
from sft.setup.memory_advice import has_room
from sft.setup.resolve import checked, revise
from sft.setup.run_spec import RunSpec
from sft.setup.tuning import ENOUGH_UPDATES, MOST_EPOCHS
from sft.storage.stored import StoredRun

# In tokens a device. A step reads all weights, and under FSDP gathers them, however few its tokens are. With fewer than
# the first number that costs more than recomputing layers does, and beyond the second it is negligible.
STARVED, SATURATED = 4096, 16384
# One long example pads all rows of its batch. A larger batch may lengthen the average row by this factor.
MOST_PADDING = 1.25
# Rows are shortened for a small data set only down to these numbers of tokens.
SHORTEST_ROW, SMALLEST_UPDATE = 256, 1024
BATCH_KEYS = ("per_device_batch_size", "gradient_accumulation_steps", "split_batch_to_fit", "enable_rampup_batch_size")


def with_chosen_batch(spec: RunSpec, train: Split, run: StoredRun) -> RunSpec:
    """A run that has begun keeps the size of its update, on any devices that can share it."""
    if run.last_step and run.manifest.training and not _is_given(spec):
        return _with_rows(spec, run.manifest.training.rows_per_update)
    if not _is_open(spec) or spec.config.recipe:
        return spec
    config, devices = spec.config, len(spec.devices)
    rows = len(train.rows) * (1 if config.steps else config.num_epoch)
    # A stream is taken to have enough rows for any batch.
    most_rows = devices * SATURATED if train.is_sample else rows / max(config.steps or 0, ENOUGH_UPDATES)
    if most_rows < devices:
        # The devices of a tensor or context axis can share a row.
        fewest = spec.train_layout.ways("activation_batch")
        return _with_rows(spec, max(1, int(most_rows / fewest)) * fewest)
    most_padded = MOST_PADDING * _mean_length(train, devices)
    size = 1
    while 2 * size * devices <= most_rows and _mean_length(train, 2 * size * devices) <= most_padded:
        size *= 2
    return checked(with_largest_batch(spec, train.packing.capacity, size))


def with_largest_batch(spec: RunSpec, row_length: int, most: float = math.inf) -> RunSpec:
    """Doubles `per_device_batch_size`, up to `most`, while that makes a token cheaper and safely fits."""
    while _is_open(spec) and 2 * (size := spec.config.per_device_batch_size) <= min(most, SATURATED / row_length):
        larger = revise(spec, {"per_device_batch_size": 2 * size})
        recomputes_more = larger.options.remat_policy != spec.options.remat_policy
        if not has_room(larger) or (recomputes_more and size * row_length >= STARVED):
            break
        spec = larger
    return spec


def wants_shorter_rows(spec: RunSpec, data: Data) -> bool:
    """Whether one row for each device leaves the data too few updates, and rows of half the length would do."""
    if not (_is_open(spec) and data.train) or spec.config.recipe or data.train.is_sample:
        return False
    if any(split.examples.index["is_text"].any() for split in data.splits):
        return False  # Shorter rows would take context from plain text, which is divided to fit.
    half, fewest = data.limits.row // 2, spec.train_layout.ways("activation_batch")
    block = SPLASH_MULTIPLE * math.lcm(*(layout.ways("activation_length") for layout in spec.layouts.values()))
    if half < SHORTEST_ROW or half * fewest < SMALLEST_UPDATE or half % block:
        return False
    epochs = spec.config.num_epoch if "num_epoch" in spec.settings.given else MOST_EPOCHS
    return epochs * len(data.train.rows) / fewest < (spec.config.steps or ENOUGH_UPDATES)


def _is_given(spec: RunSpec) -> bool:
    return any(spec.settings.given.get(key) for key in BATCH_KEYS)


def _is_open(spec: RunSpec) -> bool:
    """A CPU is busy with one row."""
    return spec.job.trains and spec.train_layout.platform != "cpu" and not _is_given(spec)


def _with_rows(spec: RunSpec, rows: int) -> RunSpec:
    """An update of this many rows if the mesh can split that, in as many parts as the memory needs."""
    if rows == len(spec.devices) or rows % spec.train_layout.ways("activation_batch"):
        return spec
    sized = revise(spec, {"per_device_batch_size": rows / len(spec.devices)})
    if not has_room(sized):
        sized = revise(sized, {"split_batch_to_fit": True})
    return checked(sized)


def _mean_length(train: Split, batch_rows: int) -> float:
    """The expected length of a batch of rows that are drawn by chance, which is that of its longest."""
    lengths = np.unique([train.packing.capacity, *train.row_lengths])
    # An example that is longer than a packed row has a row of its own.
    longer = np.array([(train.examples.row_tokens > length).sum() for length in lengths[:-1]]) / len(train.rows)
    return lengths[0] + (np.diff(lengths) * (1 - (1 - np.minimum(longer, 1)) ** batch_rows)).sum()
