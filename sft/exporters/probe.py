"""The logits by which an export is checked. They are computed with one layer in memory at a time, on one device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sft.models.decoder import Decoder
from sft.models.kernels.mask import TokenPositions
from sft.models.layer import Hidden, LayerInputs, ScannedGroup
from sft.models.merging import TABLES
from sft.models.quantized import kernel_shape
from sft.models.spec import LayerGroup
from sft.process import compiler_options

LENGTH = 32
SAMPLED_TOKENS = 1024
# A layer's values as they are stored, and in float32.
BYTES_PER_VALUE = 8


def fits(model: Decoder, available_bytes: float) -> bool:
    layers = [layer for group in model.groups for layer in group.layers]
    values = max(sum(math.prod(kernel_shape(x)[1:]) for x in jax.tree.leaves(layer)) for layer in layers)
    return values * BYTES_PER_VALUE <= available_bytes


def sample_vocabulary(model: Decoder, size: int) -> np.ndarray:
    """The ids of the tokens that a probe reads and predicts. Those with trained rows come first."""
    drawn = np.random.default_rng(0).permutation(size)[:SAMPLED_TOKENS]
    return np.array(list(dict.fromkeys([*model.token_rows, *drawn.tolist()])))


def probe(model: Decoder, vocabulary: np.ndarray, device: Any, round_to: Any = None) -> np.ndarray:
    """The logits of `vocabulary` after each of its first tokens. The model's values are `LazyArray`s."""

    def place(values: np.ndarray) -> jax.Array:
        return jax.device_put(values.astype(round_to) if round_to else values, device)

    embed, run_layer, predict = (_compiled(step, device.platform) for step in (_embed, _run_layer, _predict))
    ends = nnx.clone(model)
    ends.groups, ends.token_rows = nnx.List([]), tuple(range(len(model.token_rows)))
    ends.tower = None
    for path, _, variable in ends.parameters():
        variable.set_raw_value(place(variable.get_raw_value()[()][vocabulary if path in TABLES else ...]))
    # Layers that share their keys and values leave them here for later ones.
    shared_kv: dict[str, Any] = {}
    with model.precision():
        x, per_layer = embed(ends, np.arange(LENGTH)[None] % len(vocabulary))
        for group in model.groups:
            for count, (repeat, slot) in enumerate(np.ndindex(group.spec.repeats, len(group.layers))):
                number = group.spec.start + count
                embedding = None if per_layer is None else np.asarray(per_layer)[number][None]
                x, shared_kv = jax.block_until_ready(
                    run_layer(_one_layer(group, repeat, slot, place), x, embedding, shared_kv)
                )
        return np.asarray(predict(ends, x))


def _one_layer(group: ScannedGroup, repeat: int, slot: int, place: Callable[[np.ndarray], jax.Array]) -> ScannedGroup:
    one = nnx.clone(group)
    one.spec, one.layers = LayerGroup(0, (group.spec.pattern[slot],), 1), nnx.List([one.layers[slot]])
    return jax.tree.map(lambda stacked: place(stacked[repeat,][None]), one)


@functools.cache
def _compiled(step: Callable[..., Any], platform: str) -> Callable[..., Any]:
    return jax.jit(step, compiler_options=compiler_options(platform))


def _embed(ends: Decoder, tokens: jax.Array) -> Any:
    return ends.embed(tokens)


def _run_layer(group: ScannedGroup, x: Hidden, embedding: Any, shared_kv: dict[str, Any]) -> Any:
    numbers, shared_kv = jnp.arange(LENGTH)[None], dict(shared_kv)
    positions = TokenPositions(order=numbers, position=numbers, segment=jnp.ones_like(numbers))
    context = group.spec.pattern[0].mixer.context(positions, None)
    x, _ = group(x, positions, [context], [LayerInputs([], embedding, None)], [], shared_kv, "none")
    return x, shared_kv


def _predict(ends: Decoder, x: Hidden) -> jax.Array:
    return ends.logits(ends.final_norm(x))
