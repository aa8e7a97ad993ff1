"""Writing Hugging Face folders."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from huggingface_hub import constants, split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from sft.hf.tensors import DTYPE_NAMES, row_blocks
from sft.rendering.tokenizer import adds_bos
from sft.storage.run_folder import save_tokenizer

SHARD_BYTES = 2 * 2**30


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_tokenizer(folder: Path, tokenizer: Any, template: Any) -> None:
    """Saves the tokenizer with the keys that transformers 4, Ollama and llama.cpp's converter read."""
    original_template = tokenizer.chat_template
    tokenizer.chat_template = template
    try:
        save_tokenizer(tokenizer, folder)
    finally:
        tokenizer.chat_template = original_template
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    # Under any other name, transformers 5 rebuilds the pre-tokenizer instead of reading tokenizer.json.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    else:
        config["chat_template"] = template
    config["add_bos_token"] = adds_bos(tokenizer)
    config["added_tokens_decoder"] = {
        str(token_id): token.__getstate__() for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    write_json(path, config)


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors writes an array's memory as it lies, so a transposed view would be scrambled.
    save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, path, metadata={"format": "pt"})


def write_sharded(folder: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Writes safetensors files of up to `SHARD_BYTES`, holding one tensor at a time."""
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=constants.SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        _write_shard(folder / file, {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / constants.SAFETENSORS_INDEX_FILE, index)


def _write_shard(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Writes the safetensors format by hand, as the library would need all of a file's tensors in memory at once."""
    # With the widest dtype first, every tensor starts at a multiple of its item size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in ordered:
        end = start + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            _write_values(file, np.atleast_1d(tensor.read()), tensor.dtype)


def _write_values(file: IO[bytes], values: np.ndarray, dtype: np.dtype) -> None:
    """Converts a block at a time, which takes no second copy of the tensor."""
    for block in row_blocks(values.shape):
        file.write(values[block].astype(dtype, copy=False).tobytes())
