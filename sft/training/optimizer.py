"""The optimizer: optax's or the user's own, its learning-rate schedule, gradient clipping, and its state's layout."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from sft.config.schema import OptimizerKeys
from sft.errors import UserError
from sft.models.decoder import Decoder
from sft.sharding.offload import HOST_MEMORY, mark_offloaded
from sft.training.spikes import skip_spikes

# Muon's updates are scaled to this size, so that one learning rate serves both.
ADAMW_UPDATE_RMS = 0.2
# Adam's first updates move every weight by the whole rate, however small its gradient. So where no warm-up is given,
# the rate rises no faster than over this many steps, and a shorter run never reaches its peak.
USUAL_WARMUP, LEAST_WARMUP_STEPS = 0.1, 10


def learning_rate_schedule(config: OptimizerKeys, steps: int) -> optax.Schedule:
    """Maps the number of updates already made to the next one's learning rate."""
    peak = config.learning_rate or 0.0
    fraction = config.warmup_steps_fraction
    warmup = int(steps * (USUAL_WARMUP if fraction is None else fraction))
    rest = steps - warmup
    if config.lr_schedule_type == "cosine":
        after = optax.cosine_decay_schedule(peak, max(rest - 1, 1), config.learning_rate_final_fraction)
    elif config.lr_schedule_type == "linear":
        # As in transformers, the line reaches its end one step after the last, so that no update has a rate of 0.
        after = optax.linear_schedule(peak, peak * config.learning_rate_final_fraction, rest)
    elif config.lr_schedule_type == "wsd":
        decay = min(int(steps * config.wsd_decay_steps_fraction), rest - 1)
        final = peak * config.learning_rate_final_fraction
        after = optax.linear_schedule(peak, final, decay, transition_begin=rest - decay - 1)
    else:
        after = optax.constant_schedule(peak)
    schedule = optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), after], [warmup])
    if fraction is not None or warmup >= LEAST_WARMUP_STEPS:
        return schedule
    return lambda updates: jnp.minimum(schedule(updates), peak * (updates + 1) / LEAST_WARMUP_STEPS)


def create_optimizer(config: OptimizerKeys, schedule: optax.Schedule, own: Any = None) -> optax.GradientTransformation:
    """`own` replaces `opt_type`. It is a transformation, or a function from the schedule to one.

    `update` may be given this step's `learning_rate`, which keeps the schedule out of a compiled step. The state is the
    same either way. An optimizer of the user's keeps to `schedule`, which it may ask about any step.
    """
    scheduled = _whole_optimizer(config, schedule, own)

    def update(updates: Any, state: Any, params: Any = None, *, learning_rate: Any = None, **extra: Any) -> Any:
        optimizer = scheduled
        if own is None and learning_rate is not None:
            optimizer = _whole_optimizer(config, optax.constant_schedule(learning_rate), None)
        return optimizer.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(scheduled.init, update)


def _whole_optimizer(config: OptimizerKeys, schedule: optax.Schedule, own: Any) -> optax.GradientTransformation:
    if own is None:
        own = _named_optimizer(config, schedule)
    elif callable(own):
        own = own(schedule)
    threshold = config.gradient_clipping_threshold
    optimizer = optax.chain(_clip(threshold) if threshold else optax.identity(), own)
    if config.skip_step_on_spikes:
        optimizer = skip_spikes(optimizer, config.skip_step_interval, config.skip_step_scaling_factor)

    # In bfloat16, a decay of 0.999 rounds to no decay at all, so the moments are float32 whatever the weights are.
    def widen(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32), tree)

    return optax.GradientTransformationExtraArgs(
        lambda params: optimizer.init(widen(params)),
        lambda updates, state, params=None, **extra: optimizer.update(widen(updates), state, widen(params), **extra),
    )


def _named_optimizer(config: OptimizerKeys, schedule: optax.Schedule) -> optax.GradientTransformation:
    """No `inject_hyperparams`: Tunix would wait for the device each step to read the learning rate from it."""
    decay = config.adam_weight_decay
    moments: dict[str, Any] = {"eps": config.adam_eps, "mu_dtype": config.mu_dtype}
    if config.opt_type == "sgd":
        return optax.sgd(schedule)
    if config.opt_type == "adafactor":
        # Scaling by a parameter's size, as optax does by default, would hold a new adapter at zero.
        return optax.adafactor(schedule, multiply_by_parameter_scale=False)
    if config.opt_type == "muon":
        adam: dict[str, Any] = {"adam_b1": config.adam_b1, "adam_b2": config.adam_b2, "adam_weight_decay": decay}
        matrices = functools.partial(jax.tree.map_with_path, _muon_axes)
        options: dict[str, Any] = {
            "weight_decay": decay,
            "muon_weight_dimension_numbers": matrices,
            "consistent_rms": ADAMW_UPDATE_RMS,
        }
        return optax.contrib.muon(schedule, **moments | adam | options)
    return optax.adamw(schedule, config.adam_b1, config.adam_b2, weight_decay=decay, **moments)


def _muon_axes(path: Any, x: Any) -> optax.contrib.MuonDimensionNumbers | None:
    """Each layer's and each expert's matrix is orthogonalized by itself. None leaves a parameter to AdamW."""
    is_matrix = x.ndim > 2 and not re.search("bias|convolution", jax.tree_util.keystr(path))
    return optax.contrib.MuonDimensionNumbers(x.ndim - 1, x.ndim - 2) if is_matrix else None


def state_shapes(config: OptimizerKeys, own: Any, model: Decoder) -> Any:
    """The optimizer's state for `model`, as shapes."""
    with _explain_own_optimizer():
        return jax.eval_shape(create_optimizer(config, optax.constant_schedule(1.0), own).init, _trained_shapes(model))


def fingerprint(own: Any, model: Decoder) -> str:
    """Identifies a user's optimizer by the program that its first update lowers to."""

    def first_update(gradients: Any, parameters: Any) -> Any:
        optimizer: Any = own(optax.linear_schedule(1.0, 0.0, 2)) if callable(own) else own
        return optimizer.update(gradients, optimizer.init(parameters), parameters)

    with _explain_own_optimizer():
        program = jax.jit(first_update).lower(*[_trained_shapes(model)] * 2).as_text()
    return f"given from Python, digest {hashlib.sha256(program.encode()).hexdigest()[:16]}"


def optimizer_shapes(model: Any, updater: optax.GradientTransformation, on_host: bool) -> nnx.Optimizer:
    """A pre-sharded optimizer with shapes in place of its state."""
    # Not `nnx.eval_shape`, which would resolve the logical axes in its own way.
    optimizer = jax.eval_shape(lambda model: nnx.Optimizer(model, updater, wrt=model.trainable), model)
    shard_like_parameters(optimizer, model, on_host)
    return optimizer


def sharded_optimizer(model: Any, updater: optax.GradientTransformation, on_host: bool) -> nnx.Optimizer:
    """A new, pre-sharded optimizer. With `on_host`, its moments are made in the host's memory."""
    if not on_host:
        optimizer = nnx.Optimizer(model, updater, wrt=model.trainable)
        shard_like_parameters(optimizer, model)
        return optimizer

    def first_value(index: int, model: Any) -> jax.Array:
        return jax.tree.leaves(nnx.Optimizer(model, updater, wrt=model.trainable))[index]

    shapes, structure = jax.tree.flatten(optimizer_shapes(model, updater, on_host))
    values = []
    for index, shape in enumerate(shapes):  # One at a time, since the device has no room for them all.
        make = jax.jit(functools.partial(first_value, index), out_shardings=shape.sharding.with_memory_kind("device"))
        values.append(jax.device_put(make(model), shape.sharding).block_until_ready())
    return structure.unflatten(values)


def shard_like_parameters(optimizer: nnx.Optimizer, model: Any, on_host: bool = False) -> None:
    """Pre-shards the optimizer's state, whether it holds arrays or shapes. Does nothing if the model is on no mesh.

    `on_host` puts the state that has a parameter's shape in the host's memory.
    """
    parameters = {path: x.get_raw_value() for path, x in nnx.to_flat_state(nnx.state(model, optimizer.wrt))}
    meshes = [x.sharding.mesh for x in parameters.values() if isinstance(x.sharding, NamedSharding)]
    for path, variable in nnx.to_flat_state(nnx.state(optimizer)) if meshes else ():
        if isinstance(variable.get_raw_value(), optax.MaskedNode):
            continue  # A parameter that another part of the optimizer updates.
        # A moment's path ends in its parameter's. Other state, such as the step counters, is replicated.
        owner = next((parameters[path[i:]] for i in range(len(path)) if path[i:] in parameters), None)
        follows = owner is not None and owner.shape == variable.shape
        sharding = owner.sharding if owner is not None and follows else NamedSharding(meshes[0], PartitionSpec())
        if follows and on_host:
            sharding = sharding.with_memory_kind(HOST_MEMORY)
            mark_offloaded(variable)
        if isinstance(value := variable.get_raw_value(), jax.ShapeDtypeStruct):
            variable.set_raw_value(jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding))
        else:
            variable.set_raw_value(jax.device_put(value, sharding))


def _trained_shapes(model: Decoder) -> nnx.State:
    """The tree that the optimizer is given, in which the decoder is the adapter's `base`."""
    return nnx.State({"base": nnx.as_pure(nnx.state(model, model.trainable))})


@contextlib.contextmanager
def _explain_own_optimizer() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"optimizer cannot make an update from gradients and parameters alone: {error}") from error


def _clip(threshold: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one product, which fuses into the update instead of copying the gradient."""

    def clip(updates: Any, params: Any) -> Any:
        return optax.tree.scale(threshold / jnp.maximum(optax.tree.norm(updates), threshold), updates)

    return optax.stateless(clip)
