"""One GGUF file for llama.cpp, and a Modelfile for Ollama."""

import functools
import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from sft.config import LoraConfig
from sft.errors import UserError
from sft.exporters.exporter import Exporter
from sft.exporters.gguf_architecture import Architecture
from sft.exporters.gguf_tensors import Tensor, list_tensors
from sft.exporters.gguf_vocabulary import vocabulary_keys
from sft.hf.tensors import row_blocks
from sft.models.decoder import Decoder
from sft.models.lazy import Index, LazyArray
from sft.models.weights import lazy_arrays, merged_tensor
from sft.setup.load import build_model

log = logging.getLogger(__name__)

FILE = "model.gguf"
# llama.cpp takes convolutions and biases in float32 only. Rounding a router would change which experts are chosen.
ALWAYS_FLOAT32 = re.compile(r"ffn_gate_inp|ssm_conv1d|\.bias$")
# The embedding and the output head lose the most in 4 bits, so they keep 8.
EMBEDDINGS = ("token_embd.weight", "output.weight")
QUANTIZATION_BLOCK = 32


class GgufExporter(Exporter):
    """Its `dtype` is one of f32, f16, bf16, q8_0 and q4_0."""

    library = "gguf"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.has_seen_images:
            raise UserError(
                "format=gguf cannot hold the vision tower, and this run was trained on images. Export it with "
                "format=transformers; llama.cpp's convert_hf_to_gguf.py --mmproj makes the tower's file from that."
            )
        if self.spec.base.is_wrapped:
            log.warning("The GGUF file will hold the text model only, and no vision tower.")
        self._metadata  # noqa: B018 (refuses what cannot be written)

    @functools.cached_property
    def _architecture(self) -> Architecture:
        return Architecture.of(self.spec.base.family.defaults | self.spec.base.hf_config, self.spec.base.spec)

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        if not self.served:
            raise UserError("format=gguf needs a tokenizer, and this run had none. Set tokenizer_path.")
        vocab_size, stop_ids = self.spec.base.spec.vocab_size, self.served.generation_config["eos_token_id"]
        vocabulary = vocabulary_keys(self.served.renderer, vocab_size, stop_ids, self._architecture.name)
        return self._architecture.keys() | vocabulary

    def write(self, model: Decoder, folder: Path) -> None:
        architecture, arrays = self._architecture, lazy_arrays(model)
        if architecture.context < architecture.max_positions:
            log.warning(
                "llama.cpp has no sliding window for this model, so its context is %d tokens.", architecture.context
            )
        writer = gguf.GGUFWriter(folder / FILE, architecture.name)
        writer.add_name(str(self.spec.config.run_name))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if self.dtype == "f32" else f"MOSTLY_{self.dtype.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._metadata.items():
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
        tensors, rope_tensors = list(list_tensors(model, architecture)), architecture.rope_tensors()
        for tensor in tensors:
            _declare_tensor(writer, tensor.name, tensor.shape, self._type(tensor))
        for name, values in rope_tensors.items():
            _declare_tensor(writer, name, values.shape, Type.F32)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors:
                values = tensor.to_gguf(merged_tensor(model, arrays, tensor.slot, self.spec.options.lora.scale))
                writer.write_tensor_data(_quantize(values, self._type(tensor)))
                del values  # Before the next is read.
            for values in rope_tensors.values():
                writer.write_tensor_data(values.astype(np.float32))
        finally:
            writer.close()
        self.write_modelfile(folder, f"./{FILE}", architecture.context)

    def read_back(self, folder: Path) -> Decoder:
        options = replace(self.spec.options, weight_dtype="float32", lora=LoraConfig(), projections=(), token_rows=())
        model, path = build_model(self.spec.base.spec, options), folder / FILE
        tensors = list(list_tensors(model, self._architecture))
        # The file ends in the tensors. `gguf.GGUFReader` would take hundreds of MB to parse a large vocabulary.
        sizes = [_padded(_stored_shape(tensor.shape, self._type(tensor))) for tensor in tensors]
        sizes += [_padded(_stored_shape(x.shape, Type.F32)) for x in self._architecture.rope_tensors().values()]
        starts = list(itertools.accumulate(sizes, initial=path.stat().st_size - sum(sizes)))
        found: dict[Any, dict[Index, list[tuple[Tensor, int]]]] = defaultdict(lambda: defaultdict(list))
        for tensor, start in zip(tensors, starts, strict=False):
            found[tensor.slot.path, tensor.slot.layers][tensor.slot.index].append((tensor, start))
        for (name, layers), variable in model.variables().items():
            read = functools.partial(self._read_parameter, path, found[name, layers], variable.shape)
            variable.set_raw_value(LazyArray(variable.shape, np.float32, 1 if layers else 0, read))
        return model

    def _read_parameter(
        self, path: Path, parts: Mapping[Index, list[tuple[Tensor, int]]], shape: tuple[int, ...], index: Index
    ) -> np.ndarray:
        """One layer's values, from each GGUF tensor that is a part of them and its offset in the file."""
        parameter = np.empty(shape[len(index) :], np.float32)
        with path.open("rb") as file:
            for tensor, start in parts[index]:
                file.seek(start)
                values = parameter.reshape(tensor.shape) if tensor.order is None else np.empty(tensor.shape, np.float32)
                for block in row_blocks(tensor.shape):
                    stored_shape = _stored_shape(values[block].shape, self._type(tensor))
                    stored = np.frombuffer(file.read(math.prod(stored_shape)), np.uint8).reshape(stored_shape)
                    values[block] = gguf.dequantize(stored, self._type(tensor))
                tensor.from_gguf(values, parameter)
        return parameter

    def commands(self, place: str, name: str) -> list[str]:
        return [
            f"llama-server -m {place}/{FILE} --jinja --temp 0",
            f"ollama create {name} -f {place}/Modelfile && ollama run {name}",
        ]

    def _type(self, tensor: Tensor) -> Type:
        if len(tensor.shape) == 1 or ALWAYS_FLOAT32.search(tensor.name):
            return Type.F32
        if self.dtype.startswith("q") and tensor.shape[-1] % QUANTIZATION_BLOCK:
            return Type.F16
        return Type.Q8_0 if self.dtype == "q4_0" and tensor.name in EMBEDDINGS else Type[self.dtype.upper()]


def _declare_tensor(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], tensor_type: Type) -> None:
    writer.add_tensor_info(name, shape, np.dtype("f4"), math.prod(_stored_shape(shape, tensor_type)), tensor_type)


def _stored_shape(shape: tuple[int, ...], tensor_type: Type) -> tuple[int, ...]:
    """The last axis counts bytes."""
    return tuple(gguf.quant_shape_to_byte_shape(shape, tensor_type))


def _padded(stored_shape: tuple[int, ...]) -> int:
    return gguf.GGUFWriter.ggml_pad(math.prod(stored_shape), gguf.GGUF_DEFAULT_ALIGNMENT)


def _quantize(values: np.ndarray, tensor_type: Type) -> np.ndarray:
    """A block at a time, which takes no other copy of the tensor than the result."""
    if tensor_type == Type.F32:
        return values
    stored = np.empty(_stored_shape(values.shape, tensor_type), np.uint8)
    for block in row_blocks(values.shape):
        stored[block] = gguf.quantize(values[block], tensor_type).view(np.uint8)
    return stored
