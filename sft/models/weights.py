"""A decoder's parameters as the tensors of its files, read one at a time: into their shards, or for an export."""

import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from sft.hf.tensors import Region, RegionReader, TensorFiles
from sft.models import quantized
from sft.models.decoder import Decoder, TokenRows
from sft.models.families.common import Family
from sft.models.families.parts import Part, stored_shape
from sft.models.lazy import Index, LazyArray
from sft.models.spec import ModelSpec
from sft.sharding import Layout

RANDOM_WEIGHT_STD = 0.02
PEFT_NAMES = {"a": "lora_A.weight", "b": "lora_B.weight", "magnitude": "lora_magnitude_vector"}

Arrays = dict[tuple[str, range | None], LazyArray]


@dataclass(frozen=True)
class Slot:
    """One layer's, or one expert's, tensor within a stacked variable."""

    part: Part
    path: str
    layers: range | None
    variable: nnx.Variable
    index: Index

    @property
    def shape(self) -> tuple[int, ...]:
        return quantized.kernel_shape(self.variable)[len(self.index) :]


def attach_weights(model: Decoder, family: Family, files: TensorFiles | None, seed: int) -> None:
    """Gives each variable a `LazyArray` over `files`, or of random values. New LoRA adapters change no output."""
    if files is not None:
        files.check(hf_shapes(model, family))
    variables = model.variables()
    for path, layers, variable in [*model.base_parameters(), *model.parameters(nnx.LoRAParam)]:
        parts = stored_parts(model.spec, family, path, layers, variable)
        dtype = np.float32 if quantized.is_quantized(variable) else variable.dtype
        source = None if isinstance(variable, nnx.LoRAParam) else files
        shape, initial = quantized.kernel_shape(variable), variable.get_metadata()["initial"]
        read = functools.partial(_read_tensor, parts, source, dtype, shape, initial, seed)
        reader = source and source.region_reader([part.name for part in parts.values()])
        read_regions = reader and functools.partial(_read_regions, parts, reader)
        values = LazyArray(shape, dtype, len(next(iter(parts))), read, read_regions)
        if quantized.is_quantized(variable):
            _attach_quantized(variable, variables[f"{path}_scale", layers], values)
        else:
            variable.set_raw_value(values)
    arrays = lazy_arrays(model)
    for path, layers, variable in model.parameters(nnx.LoRAParam):
        if path.endswith("_lora_magnitude"):
            read = functools.partial(_row_norms, arrays, path.removesuffix("_lora_magnitude"), layers)
            variable.set_raw_value(LazyArray(variable.shape, variable.dtype, variable.ndim - 1, read))
    for _, _, variable in model.parameters(TokenRows):
        variable.set_raw_value(LazyArray.of(np.zeros(variable.shape, variable.dtype)))


def place_weights(model: Decoder, layout: Layout, frozen: dict[Any, jax.Array] | None = None) -> Decoder:
    """Reads every `LazyArray` into its shards. Each host reads for itself, and never fetches from a device.

    `frozen` shares the variables that do not train between models of one base: what it lacks is read, and added.
    """
    frozen = {} if frozen is None else frozen
    trained = {(path, layers) for path, layers, _ in model.parameters(model.trainable)}
    for key, variable in model.variables().items():
        array = frozen[key] if key in frozen else _sharded(variable.get_raw_value(), layout.sharding_of(variable))
        variable.set_raw_value(array)
        if key not in trained:
            frozen[key] = array
    return model


def lazy_arrays(model: Decoder) -> Arrays:
    return {key: variable.get_raw_value() for key, variable in model.variables().items()}


def stored_parts(
    spec: ModelSpec, family: Family, path: str, layers: range | None, variable: nnx.Variable
) -> dict[Index, Part]:
    """Where each tensor that a variable stacks is stored, by its index in the variable. Adapters follow peft."""
    kernel, _, lora_part = path.partition("_lora_")
    entry = family.weights[kernel]
    part = entry if isinstance(entry, Part) else Part(entry)
    rows = part.rows(spec.layers[layers[0]]) if callable(part.rows) and layers else part.rows
    if lora_part:
        name = part.name.removesuffix("weight") + PEFT_NAMES[lora_part]
        part, rows = Part(name, transposed=lora_part != "magnitude"), None
    indices = itertools.product(*map(range, variable.shape[: part.name.count("{}")]))
    names = {
        index: part.name.format(layers[index[0]], *index[1:]) if layers else part.name.format(*index)
        for index in indices
    }
    return {index: replace(part, name=name, rows=rows) for index, name in names.items()}


def stored_tensors(model: Decoder, family: Family) -> dict[str, list[Slot]]:
    """Each tensor of the base model's files, and the parameters that it holds."""
    found = defaultdict(list)
    for path, layers, variable in model.base_parameters():
        for index, part in stored_parts(model.spec, family, path, layers, variable).items():
            found[part.name].append(Slot(part, path, layers, variable, index))
    return found


def hf_shapes(model: Decoder, family: Family) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor in the base model's files."""
    return {
        name: stored_shape([(slot.part, slot.shape) for slot in slots])
        for name, slots in stored_tensors(model, family).items()
    }


def base_tensor(arrays: Arrays, path: str, layers: range | None, index: Index) -> np.ndarray:
    """One of the tensors that a variable stacks, dequantized."""
    tensor = arrays[path, layers][index]
    if not quantized.is_quantized(tensor):
        return tensor
    scale = arrays[f"{path}_scale", layers][index]
    with jax.set_mesh(None):
        return np.asarray(quantized.dequantize(jnp.asarray(tensor), jnp.asarray(scale)))


def merged_tensor(model: Decoder, arrays: Arrays, slot: Slot, lora_scale: float) -> np.ndarray:
    """A tensor of the base model, with the adapters and token rows that were trained merged in."""

    def extra(path: str) -> Any:
        return arrays[path, slot.layers][slot.index] if (path, slot.layers) in arrays else None

    tensor = base_tensor(arrays, slot.path, slot.layers, slot.index)
    if (b := extra(f"{slot.path}_lora_b")) is not None:
        a = extra("mlp.gate_lora_a" if slot.path == "mlp.up" else f"{slot.path}_lora_a")
        merged = b.mT @ a.mT
        merged *= np.float32(lora_scale)
        tensor = np.add(merged, tensor, out=merged, dtype=np.float32)
    if (magnitude := extra(f"{slot.path}_lora_magnitude")) is not None:
        tensor *= (magnitude / np.linalg.norm(tensor, axis=1))[:, None]
    if (rows := extra(f"{slot.path}_rows")) is not None:
        tensor = tensor.astype(np.float32, copy=False)  # Each reading of a table gives a new array.
        tensor[list(model.token_rows)] += rows
    return tensor


def _read_tensor(
    parts: dict[Index, Part],
    files: TensorFiles | None,
    dtype: Any,
    shape: tuple[int, ...],
    initial: float | None,
    seed: int,
    index: Index,
) -> np.ndarray:
    part = parts[index]
    if files is None:
        return _initial_value(part, shape[len(index) :], initial, seed)
    # A table is too large to hold both as the mapped file and in another precision, so it is copied in blocks.
    return part.take(files.read(part.name) if index else files.copy(files.tensors[part.name], dtype))


def _read_regions(
    parts: dict[Index, Part], reader: RegionReader, asked: Sequence[tuple[Index, Region]]
) -> Iterator[np.ndarray]:
    """Files that have a `reader` hold each parameter as a whole tensor."""
    return reader([(parts[index].name, region) for index, region in asked])


def _row_norms(arrays: Arrays, kernel: str, layers: range | None, index: Index) -> np.ndarray:
    """What DoRA's magnitudes start as."""
    return np.linalg.norm(np.float32(base_tensor(arrays, kernel, layers, index)), axis=1)


def _attach_quantized(codes: nnx.Variable, scale: nnx.Variable, values: LazyArray) -> None:
    """Quantizing gives both, and the codes are read first. So each tensor's scales are kept until they are read."""
    code_dtype, unread_scales = codes.dtype, {}

    def read_codes(index: Index) -> np.ndarray:
        with jax.set_mesh(None):
            found, unread_scales[index] = jax.device_get(quantized.quantize(values.read(index), code_dtype))
        return found

    def read_scales(index: Index) -> np.ndarray:
        if index not in unread_scales:
            read_codes(index)
        return unread_scales.pop(index)

    for variable, read in [(codes, read_codes), (scale, read_scales)]:
        variable.set_raw_value(LazyArray(variable.shape, variable.dtype, values.stacked_axes, read))


def _sharded(values: LazyArray, sharding: Sharding) -> jax.Array:
    """The host holds only its own shards, and what it is reading: one tensor, or those shards as they are stored."""
    shape = values.shape

    def ranges(index: tuple[slice, ...] | None) -> tuple[range, ...]:
        return tuple(range(size)[part] for size, part in zip(shape, index or (), strict=True))

    local = set(map(ranges, sharding.addressable_devices_indices_map(shape).values()))
    shards = {covered: np.empty(sharding.shard_shape(shape), values.dtype) for covered in local}
    asked, targets = [], []
    for index, covered in itertools.product(np.ndindex(shape[: values.stacked_axes]), shards):
        leading = list(zip(index, covered, strict=False))
        if all(number in numbers for number, numbers in leading):
            asked.append((index, tuple(slice(numbers.start, numbers.stop) for numbers in covered[len(index) :])))
            targets.append(shards[covered][*(number - numbers.start for number, numbers in leading), ...])
    for target, region in zip(targets, values.regions(asked), strict=True):
        target[...] = region
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[ranges(index)])


def _initial_value(part: Part, shape: tuple[int, ...], constant: float | None, seed: int) -> np.ndarray:
    """Drawn on the host from the tensor's name, so that every mesh starts from the same values."""
    name = part.name + str(part.rows or "")
    if constant is not None:
        return np.full(shape, constant, np.float32)
    # Uniform noise. LoRA's A matrix takes peft's bound.
    bound = shape[-2] ** -0.5 if "lora_A" in name else RANDOM_WEIGHT_STD * 3**0.5
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values
