"""Choosing what a run recomputes and what it offloads to the host: the fastest way that fits."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from sft.data.batching.batches import BatchShape
from sft.setup import memory
from sft.setup.estimate import StepEstimate
from sft.setup.load import build_model
from sft.setup.reuse import train_step_key
from sft.setup.run_spec import RunSpec
from sft.sharding import Layout
from sft.training.optimizer import state_shapes

# Keeping the projections' outputs is worth no risk. A GPU also holds the buffers of generation, autotuning and the
# collectives. A TPU pads arrays and prefetches weights by amounts that only its compiler knows.
SHARE_FOR_MINIMAL = {"gpu": 2 / 3, "tpu": 1 / 2}
# Offloading slows every step, so it is kept for a run whose estimate is within its own error of the limit.
SHARE_WITHOUT_OFFLOAD = 0.95
# The fields of a `RunSpec` that `_with_first_fit` sets.
ESTIMATED = ("options", "offloads_optimizer", "needed_memory", "needed_host_memory")


class Choice(NamedTuple):
    remat_policy: str
    offloads_optimizer: bool


def with_memory_estimate(spec: RunSpec) -> RunSpec:
    """Decides `remat_policy=auto` and an unset `optimizer_memory_host_offload` by the estimate, too."""
    # A job is estimated again whenever more is known of it, and a sweep's trials ask the same questions.
    known = spec.reuse.get("memory estimates", None, list)
    key = train_step_key(spec.config), spec.job, spec.options, spec.train_shape, spec.eval_shape
    key += spec.base.spec, spec.teacher and (spec.teacher.base.spec, spec.teacher.options)
    found = next((estimated for other, estimated in known if other == key), None)
    if found is None:
        fitted = _with_first_fit(spec, _choices(spec))
        found = {name: getattr(fitted, name) for name in ESTIMATED}
        known.append((key, found))
    return replace(spec, **found)


def remat_policy_at(spec: RunSpec, length: int) -> str:
    """The policy for train batches of `length`. Under `auto`, a few long batches do not slow down the others."""
    return (spec if length == spec.longest_row else _at_length(spec, length)).options.remat_policy


def has_room_at(spec: RunSpec, length: int) -> bool:
    """Whether a train batch of `length` fits too, with the optimizer where it is."""
    sized = _at_length(spec, length)
    has_host_room = sized.needed_host_memory <= spec.job.host_memory
    return has_host_room and sized.needed_memory <= SHARE_WITHOUT_OFFLOAD * spec.available_memory


def _at_length(spec: RunSpec, length: int) -> RunSpec:
    assert spec.train_shape
    sized = replace(spec, train_shape=spec.train_shape._replace(length=length), eval_shape=None)
    choices = [choice for choice in _choices(spec) if choice.offloads_optimizer == spec.offloads_optimizer]
    return _with_first_fit(sized, choices)


def _choices(spec: RunSpec) -> list[Choice]:
    """Those that the keys leave open, fastest first. A CPU's memory is the host's, so it offloads only if asked."""
    config, may_offload = spec.config, spec.job.trains and spec.devices[0].platform != "cpu"
    policies = ["minimal", "full", "offload"] if may_offload else ["minimal", "full"]
    optimizer = [False, True] if may_offload else [False]
    if config.remat_policy != "auto":
        policies = [config.remat_policy]
    if config.optimizer_memory_host_offload is not None:
        optimizer = [config.optimizer_memory_host_offload and spec.job.trains]
    return [Choice(policy, offloads) for offloads in optimizer for policy in policies]


def _with_first_fit(spec: RunSpec, choices: list[Choice]) -> RunSpec:
    model = build_model(spec.base.spec, spec.options)
    teacher = spec.teacher and build_model(spec.teacher.base.spec, spec.teacher.options)
    state = state_shapes(spec.config, spec.job.own_optimizer, model) if spec.job.trains else None
    # GRPO's KL term keeps the trained weights of step 0.
    has_reference = spec.job.trains and spec.config.reward and spec.config.rl.grpo_beta
    copied = model.parameters(model.trainable) if has_reference else ()
    reference = sum(memory.local_size(x, spec.train_layout) * x.dtype.itemsize for _, _, x in copied)

    def step_needs(layout: Layout, shape: BatchShape, *options: Any) -> tuple[float, float]:
        step = StepEstimate(model, layout, shape, *options)
        return step.peak + (StepEstimate(teacher, layout, shape).peak if teacher else 0), step.on_host

    @functools.cache
    def chosen(choice: Choice) -> RunSpec:
        peak = on_host = 0.0
        if spec.train_shape:
            peak, on_host = step_needs(spec.train_layout, spec.train_shape, choice[0], state, choice[1])
        if spec.eval_shape:
            # Eval runs beside all that training keeps. On a mesh of its own, it works on a copy of the weights.
            kept = memory.resident(model, spec.train_layout, None if choice.offloads_optimizer else state)
            if spec.eval_layout.mesh == spec.train_layout.mesh:
                kept -= memory.resident(model, spec.eval_layout)
            peak = max(peak, kept + step_needs(spec.eval_layout, spec.eval_shape, choice.remat_policy)[0])
        return replace(
            spec,
            options=replace(spec.options, remat_policy=choice.remat_policy),
            offloads_optimizer=choice.offloads_optimizer,
            needed_memory=peak + reference,
            needed_host_memory=on_host,
        )

    def safe_share(choice: Choice) -> float:
        if choice.remat_policy == "minimal" and spec.config.remat_policy == "auto":
            return SHARE_FOR_MINIMAL.get(spec.devices[0].platform, memory.SAFE_SHARE)
        return SHARE_WITHOUT_OFFLOAD

    def has_host_room(choice: Choice) -> bool:
        return chosen(choice).needed_host_memory <= spec.job.host_memory

    for choice in choices:
        if has_host_room(choice) and chosen(choice).needed_memory <= safe_share(choice) * spec.available_memory:
            return chosen(choice)
    # None is safe. Take the smallest, unless a faster one is hardly larger.
    possible = [chosen(choice) for choice in filter(has_host_room, choices)] or [chosen(choices[0])]
    least = min(other.needed_memory for other in possible)
    limit = spec.available_memory if least <= spec.available_memory else math.inf
    return next(x for x in possible if x.needed_memory <= min(limit, least / SHARE_WITHOUT_OFFLOAD))
