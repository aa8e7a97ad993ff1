"""Fitting the data's lengths and the job to each other, under `max_target_length=auto`."""

import logging
from collections.abc import Callable
from dataclasses import replace

from sft.data.lengths.limits import UNLIMITED, Limits
from sft.data.long_rows import with_long_rows
from sft.data.prepare import Data
from sft.hf.configs import why_prefixes_are_not_shared
from sft.setup.batch_size import wants_shorter_rows
from sft.setup.context import model_context
from sft.setup.memory_advice import has_room
from sft.setup.remat_choice import has_room_at
from sft.setup.resolve import checked, with_longest_rows
from sft.setup.run_spec import RunSpec
from sft.storage.manifest import LengthRecord
from sft.storage.stored import StoredRun

log = logging.getLogger(__name__)


def read_to_fit(spec: RunSpec, run: StoredRun | None, read: Callable[[RunSpec, Limits], Data]) -> tuple[RunSpec, Data]:
    """The data, and the job with its longest rows. If those do not fit in memory, it is read again for shorter ones."""
    limits = Limits.of(spec.config, model_context(spec.config, spec.base.family.defaults | spec.base.hf_config))
    if spec.config.max_target_length != "auto":
        return spec, read(spec, limits)
    limits, kept = replace(limits, row=spec.longest_row), run and run.last_step and run.manifest.lengths
    if kept:
        # Other eval data is not bound by the memory that training left.
        is_bound = spec.job.trains or not spec.settings.given.keys() & {"eval_file", "hf_eval_split"}
        longest_row = (is_bound and kept.longest_row) or UNLIMITED
        limits = replace(limits, row=kept.row, longest_row=longest_row, row_may_grow=False)
    may_shorten = spec.config.check_memory and not (kept and spec.job.trains)
    while True:
        data = read(spec, limits) if kept else _with_long_rows(spec, read(spec, limits))
        train = data.train.longest_row if data.train and spec.train_shape else data.limits.row
        eval = data.eval.longest_row if data.eval and spec.eval_shape else data.limits.row
        longest, sized = max(train, eval), with_longest_rows(spec, train, eval)
        while may_shorten and sized.needed_memory > spec.available_memory and longest > limits.row:
            longest //= 2
            sized = with_longest_rows(spec, min(train, longest), min(eval, longest))
        if longest < max(train, eval):
            log.info("The memory has room for rows of %d tokens, and not of %d.", longest, 2 * longest)
            limits = replace(limits, longest_row=longest)
        elif sized.config.shares_prefixes != spec.config.shares_prefixes:
            spec = replace(spec, settings=sized.settings)
        elif not kept and data.limits.row == limits.row and wants_shorter_rows(spec, data):
            limits = replace(limits, row=limits.row // 2)
        else:
            log.info("max_target_length=auto: rows of %d tokens, and the longest has %d.", data.limits.row, longest)
            return checked(sized), data


def _with_long_rows(spec: RunSpec, data: Data) -> Data:
    """Only for one CPU, and only if such rows fit safely and can share their prefixes."""
    if not spec.job.trains or spec.train_layout.platform != "cpu" or len(spec.devices) > 1:
        return data
    if not (longer := with_long_rows(data, spec.config)).has_long_rows:
        return data
    sized = with_longest_rows(spec, longer.limits.row, longer.limits.row)
    return longer if has_room(sized) and sized.config.shares_prefixes else data


def with_room_for_stream(spec: RunSpec, data: Data) -> Data:
    """A stream may bring longer examples than its sample has. Its rows may be as long as the chosen batch allows."""
    if not data.stream or data.limits.longest_row != UNLIMITED:
        return data
    hf_config, longest = spec.base.family.defaults | spec.base.hf_config, spec.longest_row
    while longest < data.limits.context and has_room_at(spec, 2 * longest):
        if spec.config.shares_prefixes and why_prefixes_are_not_shared(hf_config, 2 * longest):
            break
        longest *= 2
    return replace(data, limits=replace(data.limits, longest_row=longest))


def as_recorded(spec: RunSpec, data: Data) -> LengthRecord | None:
    """`Manifest.lengths`."""
    if spec.config.max_target_length != "auto":
        return None
    longest_row = data.limits.longest_row
    return LengthRecord(row=data.limits.row, longest_row=None if longest_row == UNLIMITED else longest_row)
