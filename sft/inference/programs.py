"""The compiled programs of generation: the model's forward pass on a KV cache, and the moves of that cache's slots."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sft.models.cache import Cache, map_states
from sft.models.decoder import Decoder
from sft.models.spec import ModelSpec
from sft.models.tower import ImageInputs
from sft.process import compiler_options
from sft.sharding import Layout, on_each_device

# The id of a padding token in a step's input.
PADDING = -1

States = list[list[Any]]
"""`Cache.groups`."""


class Shape(NamedTuple):
    """Of a KV cache."""

    slots: int
    capacity: int
    """Tokens in each slot."""


class Inputs(NamedTuple):
    ids: Int[Array, "rows width"]
    cached: Int[Array, " rows"]
    """How many of each row's tokens come before `ids`."""
    lengths: Int[Array, " rows"]
    """Each row's length, of which `ids` may be a chunk."""
    images: ImageInputs | None = None


class _Key(NamedTuple):
    """All that the programs depend on. Those of equal keys are shared, as by the evals of one run."""

    layout: Layout
    spec: ModelSpec
    dtype: str


class Programs:
    """Each replica of the mesh holds an equal run of the cache's slots, and no slot's content leaves its replica."""

    def __init__(self, model: Decoder, layout: Layout) -> None:
        """`layout` is `stationary`. The model may have shapes in place of weights."""
        self.spec, self.layout, self.replicas = model.spec, layout, layout.ways("activation_batch")
        self._key = _Key(layout, model.spec, model.dtype)
        # Flattened once, since that takes longer than dispatching a step.
        self._weights, structure = jax.tree.flatten(model)
        self._forward = _forward_programs(self._key, structure)

    def shapes(self, shape: Shape) -> States:
        """The arrays of a cache, with their shardings."""
        return _shapes(self._key, shape)

    def empty(self, shape: Shape) -> States:
        with self.layout.active():
            return _slot_program(self._key, _empty, shape)()

    def take(self, states: States, slots: Sequence[int], shape: Shape) -> States:
        """A cache of these slots, cut or padded to `shape`. Each replica gets an equal run of `slots`."""
        with self.layout.active():
            return _slot_program(self._key, _take, shape)(states, self._indices(slots))

    def put(self, states: States, slots: Sequence[int], part: States, shape: Shape) -> States:
        """The reverse of `take`. `states`, of `shape`, is donated."""
        with self.layout.active():
            return _slot_program(self._key, _put, shape, 0)(states, self._indices(slots), part)

    def forward(
        self, prefix: Cache | None, states: States, shape: Shape, inputs: Inputs
    ) -> tuple[Float[Array, "rows vocab"], States, Inputs]:
        """Adds the ids to `states`, which is donated. All rows continue `prefix`.

        Returns the logits of each row's next token, the cache, and the inputs of a decode step but for their ids.
        """
        with self.layout.active():
            return self._forward(shape)(self._weights, prefix, states, inputs)

    def compile_forward(self, shape: Shape, width: int) -> Any:
        """What `forward` runs, for its compiler's report."""
        rows: Any = jax.ShapeDtypeStruct((shape.slots,), jnp.int32, sharding=self.layout.sharding())
        inputs = Inputs(rows.update(shape=(shape.slots, width)), rows, rows)
        with self.layout.active():
            return self._forward(shape).lower(self._weights, None, self.shapes(shape), inputs).compile()

    def _indices(self, slots: Sequence[int]) -> Array:
        return replicated(self.layout, np.array(slots, np.int32))


def replicated(layout: Layout, tree: Any) -> Any:
    """NumPy arrays on every device. Unlike `device_put`, this does not wait to compare the hosts' values."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, layout.sharding(), x.__getitem__), tree)


def with_cast_table(model: Decoder, layout: Layout) -> Decoder:
    """Casts the output table once, and not at every token. The result shares all other weights with `model`."""
    model = nnx.clone(model)
    table = model.embedding if model.lm_head is None else model.lm_head
    value = table.get_raw_value()
    if isinstance(value, jax.ShapeDtypeStruct):
        table.set_raw_value(value.update(dtype=model.dtype))
    elif value.dtype != model.dtype:
        with layout.active():
            table.set_raw_value(value.astype(model.dtype))
    return model


@functools.lru_cache(maxsize=256)
def _shapes(key: _Key, shape: Shape) -> States:
    def placed(axes: Any, x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=key.layout.sharding(axes, x.shape))

    return map_states(placed, key.spec, jax.eval_shape(lambda: _empty(key, shape)))


def _shardings(key: _Key, shape: Shape) -> States:
    return jax.tree.map(lambda x: x.sharding, _shapes(key, shape))


@functools.lru_cache(maxsize=4)
def _forward_programs(key: _Key, structure: Any) -> Callable[[Shape], Any]:
    layout = key.layout

    @functools.cache
    def program(shape: Shape) -> Any:
        def forward(weights: list[Array], prefix: Cache | None, states: States, inputs: Inputs) -> Any:
            model: Decoder = jax.tree.unflatten(structure, weights)
            is_real = inputs.ids != PADDING
            positions = inputs.cached[:, None] + jnp.arange(inputs.ids.shape[1])
            start = jnp.int32(0) if prefix is None else prefix.end[0]
            cache = Cache(states, jnp.arange(shape.capacity), start, inputs.cached)
            caches = [cache] if prefix is None else [prefix, cache]
            last = jnp.maximum(is_real.sum(axis=1) - 1, 0)
            is_last = is_real & (jnp.arange(inputs.ids.shape[1]) == last[:, None])
            with model.precision():
                ids, images = inputs.ids * is_real, inputs.images
                output = model.forward(
                    ids, positions, is_real, None, caches, inputs.lengths, needed=is_last, images=images
                )
                logits = model.logits(jnp.take_along_axis(output.hidden, last[:, None, None], axis=1))[:, 0]
            assert output.cache
            following = images and ImageInputs(images.rope_offsets[:, -1:])
            return logits, output.cache.groups, Inputs(inputs.ids, output.cache.end, output.cache.end + 1, following)

        logits = layout.sharding(("activation_batch", "activation_vocab"), (shape.slots, key.spec.vocab_size))
        shardings = logits, _shardings(key, shape), layout.sharding()
        options = compiler_options(layout.platform)
        return jax.jit(forward, donate_argnums=2, out_shardings=shardings, compiler_options=options)

    return program


@functools.lru_cache(maxsize=256)
def _slot_program(key: _Key, function: Callable[..., States], shape: Shape, *donated: int) -> Any:
    bound, options = functools.partial(function, key, shape), compiler_options(key.layout.platform)
    return jax.jit(bound, donate_argnums=donated, out_shardings=_shardings(key, shape), compiler_options=options)


def _empty(key: _Key, shape: Shape) -> States:
    return Cache.empty(key.spec, *shape, key.dtype).groups


def _take(key: _Key, shape: Shape, states: States, slots: Array) -> States:
    def take(axes: Any, x: Array, wanted: Any) -> Array:
        part = on_each_device(lambda x, slots: x[:, slots % x.shape[1]], [(x, axes), (slots, axes[1:2])])
        padding = [(0, size - old, 0) for size, old in zip(wanted.shape, part.shape, strict=True)]
        return jax.lax.pad(part, jnp.zeros((), part.dtype), padding)

    return map_states(take, key.spec, states, _shapes(key, shape))


def _put(key: _Key, shape: Shape, states: States, slots: Array, part: States) -> States:
    def put_locally(x: Array, slots: Array, part: Array) -> Array:
        return x.at[:, slots % x.shape[1]].set(part)

    def put(axes: Any, x: Array, part: Array) -> Array:
        return on_each_device(put_locally, [(x, axes), (slots, axes[1:2]), (part, axes)])

    return map_states(put, key.spec, states, part)
