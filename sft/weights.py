"""Filling a decoder's parameters, one tensor at a time, straight into their shards."""

import zlib
from collections.abc import Callable, Iterable

import jax
import numpy as np
from flax import nnx

from sft.hf.tensors import TensorFiles
from sft.models.decoder import Decoder
from sft.models.families.common import Family
from sft.sharding import Layout

RANDOM_WEIGHT_STD = 0.02


def fill_weights(model: Decoder, family: Family, files: TensorFiles | None, layout: Layout, seed: int) -> None:
    """Reads the base weights from `files`, or draws them if there are none. New LoRA adapters change no output."""
    if files is not None:
        tied = {family.weights["lm_head"]: family.weights["embedding"]} if model.spec.tied_embeddings else {}
        files.check(hf_shapes(model, family), copies=tied)
    for path, layers, variable in model.parameters():

        def read(layer: int | None, path: str = path, variable: nnx.Variable = variable) -> np.ndarray:
            if files is not None and not isinstance(variable, nnx.LoRAParam):
                return files.read(family.weights[path].format(layer))
            return _initial_value(path, layer, variable, seed)

        variable.set_raw_value(_assemble(variable, layers, read, layout))


def hf_shapes(model: Decoder, family: Family) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor in the model's Hugging Face files."""
    return {
        family.weights[path].format(layer): variable.shape[1:] if layers else variable.shape
        for path, layers, variable in model.parameters()
        if not isinstance(variable, nnx.LoRAParam)
        for layer in layers or [None]
    }


def _assemble(
    variable: nnx.Variable, layers: Iterable[int] | None, read: Callable[[int | None], np.ndarray], layout: Layout
) -> jax.Array:
    sharding = layout.sharding_of(variable)
    indices = sharding.addressable_devices_indices_map(variable.shape).values()
    shards = {index: np.empty(sharding.shard_shape(variable.shape), variable.dtype) for index in map(_bounds, indices)}
    for row, layer in enumerate(layers or [None]):
        tensor = read(layer)
        for bounds, shard in shards.items():
            index = tuple(slice(*pair) for pair in bounds)
            if layer is None:
                shard[...] = tensor[index]
            elif row in (rows := range(variable.shape[0])[index[0]]):
                shard[rows.index(row)] = tensor[index[1:]]
    return jax.make_array_from_callback(variable.shape, sharding, lambda index: shards[_bounds(index)])


def _bounds(index: tuple[slice, ...] | None) -> tuple[tuple[int | None, int | None], ...]:
    return tuple((part.start, part.stop) for part in index or ())


def _initial_value(path: str, layer: int | None, variable: nnx.Variable, seed: int) -> np.ndarray:
    """Drawn on the host from the tensor's name, so that every mesh starts from the same values."""
    shape = variable.shape if layer is None else variable.shape[1:]
    constant = 0.0 if path.endswith("lora_b") else variable.get_metadata().get("initial")
    if constant is not None:
        return np.full(shape, constant, np.float32)
    # Uniform. For an adapter's input side, the bound that peft uses.
    bound = shape[0] ** -0.5 if path.endswith("lora_a") else RANDOM_WEIGHT_STD * 3**0.5
    values = np.random.default_rng([seed, zlib.crc32(f"{layer}.{path}".encode())]).random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values
