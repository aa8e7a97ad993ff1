"""The train and eval steps, each compiled ahead of the loop, once for each length that its batches have.

They replace Tunix's, which keep a second copy of the model, build all logits, and average microbatches by count instead
of by tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from sft.data.batching.batches import BatchShape, Tokens
from sft.models.kernels.loops import loop_up_to
from sft.process import compiler_options
from sft.sharding import Layout, offload
from sft.training import balance
from sft.training.feed import TOKEN_AXES
from sft.training.objectives.base import EXPERT_LOADS, UNSUMMED, Metrics, Model, Objective
from sft.training.spikes import skipped_last

RECYCLED_SIZE = 2**20


class Steps(NamedTuple):
    """A `TrainStep` and an `EvalStep`. One that the job does not use is None."""

    train: Any
    eval: Any


class TrainStep:
    """Updates `model` and `optimizer` in place, and returns what Tunix expects: loss, metrics, gradient norm."""

    def __init__(
        self,
        model: Model,
        objective: Objective,
        optimizer: nnx.Optimizer,
        schedule: optax.Schedule | None,
        layout: Layout,
        shape: BatchShape,
        remat_policies: Mapping[int, str] | None = None,
        programs: dict[tuple[int, int], Any] | None = None,
    ) -> None:
        """`remat_policies` has each length to compile for, in place of that of `shape`. `compiled` is the longest's.

        What `programs` lacks is added. Steps that differ only in `schedule` may share them.
        """
        self._remat_policies = {shape.length: model.base.remat_policy} if remat_policies is None else {**remat_policies}
        self._model_structure, self._trained, self._frozen = nnx.split(model, optimizer.wrt, ...)
        self._optimizer_structure, self._optimizer = nnx.split(optimizer)
        self._objective, self._layout = objective, layout
        self._spec = model.base.spec
        self._healthy: Any = jax.ShapeDtypeStruct((), bool, sharding=layout.sharding())
        state = (self._trained, self._optimizer, self._healthy)
        # The state must come out sharded as it went in, since the next call reuses the compiled program.
        out_shardings = (layout.sharding(), jax.tree.map(lambda x: x.sharding, state), layout.sharding())
        # On CPU, page faults on each step's fresh temporaries cost a tenth of the step. So the large activations and
        # gradients are returned too, and donated to the next step.
        self._recycles = layout.platform == "cpu" and layout.mesh.size == 1
        self._donated: list[jax.Array] | None = None
        self._latest_size = 0, 0
        step = jax.jit(self._step)

        def train_step(donated: Any, state: Any, frozen: nnx.State, tokens: Tokens, rate: Any) -> Any:
            return step(state, frozen, tokens, rate)

        jitted = jax.jit(train_step, donate_argnums=(0, 1), keep_unused=True, out_shardings=out_shardings)
        self._jitted_step, self._jitted, self._shape, self._precision = step, jitted, shape, model.base.precision
        self._counter = optimizer.step
        with layout.active():
            self._schedule = schedule and _compile_schedule(schedule, self._counter.get_raw_value(), layout)
        self.programs: dict[tuple[int, int], Any] = {} if programs is None else programs
        """By microbatches and row length: the compiled step, and the shapes of the buffers that it recycles."""
        for length, remat_policy in sorted(self._remat_policies.items()):
            if (shape.microbatches, length) not in self.programs:
                self.compile(shape.microbatches, length, remat_policy)
            self.compiled = self.programs[shape.microbatches, length][0]

    def compile(self, microbatches: int, length: int, remat_policy: str) -> None:
        self._remat_policies[length], layout = remat_policy, self._layout
        tokens = _token_shapes(self._shape._replace(microbatches=microbatches, length=length), layout, self._objective)
        rate = self._schedule and jax.ShapeDtypeStruct((), jnp.float32, sharding=layout.sharding())
        inputs = (self._trained, self._optimizer, self._healthy), self._frozen, tokens, rate
        offloads = remat_policy == "offload" or any(map(offload.is_offloaded, _variables(self._optimizer)))
        with layout.active(), self._precision(trains=True):
            donated = jax.eval_shape(self._jitted_step, *inputs)[0]
            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding()) for x in donated]
            compiled = self._jitted.lower(shapes, *inputs).compile(compiler_options(layout.platform, offloads))
        self.programs[microbatches, length] = compiled, shapes

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics, jax.Array]:
        if isinstance(self._healthy, jax.ShapeDtypeStruct):
            self._healthy = jax.device_put(True, self._healthy.sharding)
        size = len(tokens.ids), tokens.ids.shape[-1]
        if size != self._latest_size:
            self._donated, self._latest_size = None, size
        program, shapes = self.programs[size]
        donated = self._donated or [jnp.empty(x.shape, x.dtype, device=x.sharding) for x in shapes]
        rate = self._schedule and self._schedule(self._counter.get_raw_value())
        inputs = (self._trained, self._optimizer, self._healthy), self._frozen, tokens, rate
        self._donated, (trained, optimizer, self._healthy), metrics = program(donated, *inputs)
        # `nnx.split` shares variables with the model and the optimizer, so this updates both in place.
        for old, new in zip(*map(_variables, [(self._trained, self._optimizer), (trained, optimizer)]), strict=True):
            old.set_raw_value(new.get_raw_value())
        return metrics["learning/loss"], metrics, metrics["learning/grad_norm"]

    def release(self) -> None:
        """Frees the buffers that would be donated to the next step."""
        self._donated = None

    def _step(self, state: Any, frozen: nnx.State, tokens: Tokens, rate: jax.Array | None) -> Any:
        trained, optimizer_state, healthy = state
        total_weights = jax.vmap(self._objective.weight)(tokens).sum()
        divisor = jnp.where(total_weights == 0, 1, total_weights)
        shardings = jax.tree.map(lambda x: x.sharding, self._trained)
        updates_made = nnx.merge(self._optimizer_structure, optimizer_state).step[...].astype(jnp.int32)

        def model_and_batch(trained: nnx.State, index: Any) -> tuple[Model, Tokens]:
            model = nnx.merge(self._model_structure, trained, frozen)
            model.base.remat_policy = self._remat_policies[tokens.ids.shape[-1]]
            if self._objective.uses_dropout:
                # Dropout follows from the step's number, so a resumed run draws the same masks.
                model.base.dropout_key = jax.random.fold_in(jax.random.key(updates_made), index)
            return model, tokens.map(lambda x: x[index])

        update_load = balance.update_load(self._spec, lambda index: model_and_batch(trained, index), len(tokens.ids))

        def share_of_loss(trained: nnx.State, index: Any) -> Any:
            model, batch = model_and_batch(trained, index)
            total, sums = self._objective.loss(model, batch)
            balance_loss, sums = balance.share_of_loss(model, batch, sums, update_load)
            return total / divisor + balance_loss, (total / divisor, sums)

        @jax.jit  # Shares one trace between `eval_shape` and the real call.
        def microbatch(index: Any) -> Any:
            _, pull_back, (loss, sums) = jax.vjp(lambda trained: share_of_loss(trained, index), trained, has_aux=True)
            gradients = jax.tree.map(lambda g: g.astype(jnp.float32), pull_back(jnp.float32(1))[0])
            for name in sums.keys() & UNSUMMED:  # Each microbatch fills a slot of its own, so adding them stacks them.
                sums[name] = jnp.zeros((len(tokens.ids), *sums[name].shape)).at[index].set(sums[name])
            weights = {x.shape for x in jax.tree.leaves((trained, frozen))}
            activations = [x for x in jax.tree.leaves(pull_back) if x.shape not in weights]
            return (loss, sums, jax.lax.with_sharding_constraint(gradients, shardings)), activations

        if len(tokens.ids) == 1:
            (loss, sums, gradients), activations = microbatch(0)
        else:
            # Empty microbatches, from a ramp-up or the last batch, come last and add nothing.
            filled, activations = tokens.segment_ids.any(axis=(1, 2)).sum(), []
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(microbatch, jnp.int32(0))[0])
            loss, sums, gradients = loop_up_to(
                filled, len(tokens.ids), lambda index, total: jax.tree.map(jnp.add, total, microbatch(index)[0]), zeros
            )

        unsummed = {name: sums.pop(name) for name in UNSUMMED if name in sums}
        metrics = {
            "learning/loss": loss,
            "learning/total_weights": total_weights,
            "learning/grad_norm": optax.tree.norm(gradients),
            **{f"learning/{name}": total / divisor for name, total in sums.items() if name != EXPERT_LOADS},
            **balance.metrics(self._spec, sums),
        }
        if rate is not None:
            metrics["learning/current_learning_rate"] = rate

        def update(trained: nnx.State, optimizer_state: nnx.State) -> tuple[nnx.State, nnx.State]:
            model = nnx.merge(self._model_structure, trained, frozen, copy=True)
            optimizer = nnx.merge(self._optimizer_structure, optimizer_state, copy=True)
            optimizer.update(model, gradients, loss=loss, learning_rate=rate)
            return nnx.state(model, optimizer.wrt), nnx.state(optimizer)

        # The host sees a NaN one step late, after the old state was donated. So the device skips this update and
        # every later one.
        healthy &= jnp.isfinite(loss) & jnp.isfinite(metrics["learning/grad_norm"])
        before = trained, offload.loaded(optimizer_state, after=healthy)
        # XLA copies the whole state for `where` on CPU, and for `cond` on accelerators.
        if self._layout.platform == "cpu":
            kept = jax.lax.cond(healthy, update, lambda *state: state, *before)
        else:
            kept = jax.tree.map(lambda new, old: jnp.where(healthy, new, old), update(*before), before)
        if (was_skipped := skipped_last(kept[1])) is not None:
            metrics["learning/skipped"] = was_skipped
        donated = [x for x in jax.tree.leaves((activations, gradients)) if self._recycles and x.size >= RECYCLED_SIZE]
        return donated, (kept[0], offload.stored(kept[1]), healthy), metrics | unsummed


class EvalStep:
    """Returns a batch's summed loss, and all its sums by the names of their means.

    Parameters keep their layout, unless `layout` has another mesh. Then a pass's first batch copies them to it.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        layout: Layout,
        shape: BatchShape,
        lengths: Sequence[int] = (),
        programs: dict[int, Any] | None = None,
    ) -> None:
        """`lengths` stand in for that of `shape`. `compiled` is the longest's. `programs` are as for `TrainStep`."""
        lengths = lengths or [shape.length]
        structure, self._state = nnx.split(model)
        self._layout, self._copy = layout, None
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), self._state)

        def eval_step(state: nnx.State, tokens: Tokens) -> Metrics:
            batch = tokens.map(lambda x: x[0])
            total, sums = objective.eval_loss(nnx.merge(structure, state), batch)
            sums.pop(EXPERT_LOADS, None)
            return sums | {"avg_loss": total, "total_weights": objective.weight(batch)}

        jitted = jax.jit(eval_step, out_shardings=layout.sharding())
        self._programs: dict[int, Any] = {} if programs is None else programs
        with layout.active(), model.base.precision():
            for length in sorted(set(lengths) - self._programs.keys()):
                inputs = layout.adopt(shapes), _token_shapes(shape._replace(length=length), layout, objective)
                self._programs[length] = jitted.lower(*inputs).compile(compiler_options(layout.platform))
        self.compiled = self._programs[max(lengths)]

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        self._copy = self._copy or self._layout.adopt(self._state)
        with self._layout.active():
            metrics = self._programs[tokens.ids.shape[-1]](self._copy, tokens)
        return metrics["avg_loss"], metrics

    def end_pass(self) -> None:
        self._copy = None


def _compile_schedule(schedule: optax.Schedule, counter: Any, layout: Layout) -> Any:
    """From the optimizer's step counter to the learning rate. Both stay on the devices, so the host never waits."""

    def learning_rate(updates_made: jax.Array) -> jax.Array:
        return jnp.float32(schedule(updates_made.astype(jnp.int32)))

    return jax.jit(learning_rate, out_shardings=layout.sharding()).lower(counter).compile()


def _token_shapes(shape: BatchShape, layout: Layout, objective: Objective) -> Tokens:
    def array(dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape[:3], dtype, sharding=layout.sharding(TOKEN_AXES, shape[:3]))

    tokens = Tokens.of(array, shape.shares, objective.inputs)
    prepared = {name: array(jnp.float32) for name in objective.prepared_inputs}
    images = {name: array(dtype).update(shape=(*shape[:3], width)) for name, width, dtype in shape.images}
    return tokens._replace(loss_inputs={**tokens.loss_inputs, **prepared}, images=images)


def _variables(states: Any) -> list[nnx.Variable]:
    return jax.tree.leaves(states, is_leaf=lambda x: isinstance(x, nnx.Variable))
