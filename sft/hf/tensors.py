"""Reading a model's safetensors files, one tensor at a time."""

import hashlib
import json
import logging
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from sft.errors import UserError
from sft.hf import quantized

log = logging.getLogger(__name__)

HASH_CACHE = "~/.cache/sft-jax/tensor-hashes"
CHUNK_BYTES = 2**22
BLOCK_VALUES = 2**19
# File times advance in ticks, so a file that changed this recently may change again and keep its times.
SETTLE_SECONDS = 2

# safetensors gives NumPy no 8-bit floats, so tensors are mapped from their files.
DTYPES = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
DTYPES |= {"BOOL": "?", "I8": "i1", "U8": "u1"}
DTYPES |= {f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "FIU" for size in (2, 4, 8)}
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}

Region = tuple[slice, ...]
"""A part of a tensor: a start and a stop on every axis."""
RegionReader = Callable[[Sequence[tuple[str, Region]]], Iterator[np.ndarray]]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    offset: int
    stored_bytes: int
    codes: "tuple[StoredTensor, StoredTensor] | None" = None
    """For a quantized tensor: its codes and their scales. The other fields then describe the decoded values."""
    compute: Callable[[], np.ndarray] | None = None
    """For a tensor that is changed as it is read, such as a grown table: gives its values."""

    def mapped(self) -> np.ndarray:
        """Mapped anew each time, so that pages already read do not stay in memory."""
        return np.memmap(self.file, DTYPES[self.dtype], "r", self.offset, self.shape or 1).reshape(self.shape)


class TensorFiles:
    def __init__(self, files: Sequence[Path], where: str, others: str = "(?!)", fp8_block: Any = None) -> None:
        """Tensors whose names match the pattern `others` are not the text model's, and are only passed on."""
        self.where, self._fp8_block = where, fp8_block
        stored = _with_scales({tensor.key: tensor for file in files for tensor in _list_tensors(file)})
        named = {text_model_name(key): tensor for key, tensor in stored.items()}
        self.tensors = {name: tensor for name, tensor in named.items() if not re.search(others, name)}
        self.others = {name: tensor for name, tensor in named.items() if name not in self.tensors}
        self._on_disk = dict(self.tensors)

    @property
    def is_bfloat16(self) -> bool:
        return all(tensor.dtype == "BF16" for tensor in self.tensors.values() if len(tensor.shape) > 1)

    @property
    def is_read_by_stack(self) -> bool:
        """Whether reading one layer's tensor costs as much as reading that of every layer."""
        return False

    def read(self, name: str) -> np.ndarray:
        return self.values(self.tensors[name])

    def region_reader(self, names: Sequence[str]) -> RegionReader | None:
        """What reads regions of these tensors in one pass, if that saves reading. A mapped file needs none."""
        return None

    def are_equal(self, first: str, second: str) -> bool:
        one, other = self.tensors[first], self.tensors[second]
        return one.shape == other.shape and all(map(np.array_equal, self._blocks(one), self._blocks(other)))

    def resized(self, tensor: StoredTensor, rows: int) -> StoredTensor:
        """A table cut to `rows`, or grown to them with rows that are each the mean of the others."""
        if rows == tensor.shape[0]:
            return tensor
        return replace(tensor, shape=(rows, *tensor.shape[1:]), compute=lambda: self.copy(tensor, rows=rows))

    def copy(self, tensor: StoredTensor, dtype: Any = None, rows: int | None = None) -> np.ndarray:
        """The values in a new array, which is all the memory that this takes. `rows` is as in `resized`."""
        if tensor.compute and rows is None:
            return tensor.compute().astype(dtype or DTYPES[tensor.dtype], copy=False)
        stored_rows = tensor.shape[0]
        values = np.empty((max(stored_rows, rows or 0), *tensor.shape[1:]), dtype or DTYPES[tensor.dtype])
        for block, part in zip(row_blocks(tensor.shape), self._blocks(tensor), strict=True):
            values[block] = part
        if len(values) > stored_rows:
            values[stored_rows:] = values[:stored_rows].mean(axis=0, dtype=np.float64)
        return values[:rows]

    def _blocks(self, tensor: StoredTensor) -> Iterator[np.ndarray]:
        whole = self.values(tensor) if tensor.compute or tensor.codes else None
        for block in row_blocks(tensor.shape):
            yield (tensor.mapped() if whole is None else whole)[block]

    def read_rows(self, name: str, rows: Iterable[int]) -> np.ndarray:
        """Some rows of a large table, in float32."""
        return self.read(name)[list(rows)].astype(np.float32)

    def fingerprint(self) -> str:
        """A digest of the weights, the same however they are split into files. Large tensors are sampled."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._on_disk.items()):
            digest.update(name.encode())
            for values in (part.mapped() for part in tensor.codes or [tensor]):
                for part in [values[:4], values[len(values) - 4 :]] if values.size > 2**18 else [values]:
                    digest.update(part.tobytes())
        return digest.hexdigest()[:16]

    def digest(self) -> str:
        """A digest of every byte of the text model's tensors, the same however they are ordered or split into files."""
        parts = {name: tensor.codes or (tensor,) for name, tensor in self._on_disk.items()}
        files = {part.file for stored in parts.values() for part in stored}
        hashes = {file: _tensor_hashes(file) for file in sorted(files)}
        by_name = {name: [hashes[part.file][part.key] for part in stored] for name, stored in parts.items()}
        return _hash_json(by_name)

    def values(self, tensor: StoredTensor) -> np.ndarray:
        if tensor.compute:
            return tensor.compute()
        if tensor.codes is None:
            return np.asarray(tensor.mapped())
        codes, scales = (np.asarray(part.mapped()) for part in tensor.codes)
        if codes.dtype == np.uint8:
            return quantized.decode_mxfp4(codes, scales)
        return quantized.decode_fp8(codes, scales, self._fp8_block)

    def check(self, wanted: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses files that do not hold exactly `wanted`."""
        check_names(self.where, "tensors", wanted, self.tensors, "Check its config.json.")
        for name, shape in wanted.items():
            stored = self.tensors[name]
            if stored.shape != shape:
                raise UserError(f"{self.where}: {name} has shape {stored.shape}, but config.json implies {shape}.")
            if stored.dtype not in ("BF16", "F16", "F32", "F64"):
                raise UserError(f"{self.where}: {name} is stored as {stored.dtype}. Use the unquantized model.")


def check_names(where: str, kind: str, wanted: Collection[str], stored: Collection[str], advice: str) -> None:
    """Refuses a checkpoint that lacks some of `wanted`, or has others. `kind` is its word for them."""
    missing = [name for name in wanted if name not in stored]
    unused = [name for name in stored if name not in wanted]
    for problem, names in [("lacks", missing), ("has unused", unused)]:
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise UserError(f"{where} {problem} {kind}: {', '.join(names[:3])}{more}. {advice}")


def row_blocks(shape: Sequence[int]) -> list[slice]:
    """Slices of the first axis, each small enough that copies of it take no memory to speak of."""
    step = max(1, BLOCK_VALUES // max(1, math.prod(shape[1:])))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def text_model_name(key: str) -> str:
    """Takes out the `language_model.` or `text_model.` that a multimodal checkpoint has early in a name."""
    return key.replace("language_model.", "", 1).replace("model.text_model.", "model.", 1)


def _list_tensors(file: Path) -> Iterator[StoredTensor]:
    try:
        with safe_open(file, framework="numpy") as checked:
            keys = checked.keys()
    except SafetensorError as error:
        raise UserError(f"{file} is damaged or incomplete ({error}). Download it again.") from error
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        for key in keys:
            entry = header[key]
            start, end = entry["data_offsets"]
            yield StoredTensor(file, key, tuple(entry["shape"]), entry["dtype"], opened.tell() + start, end - start)


def _with_scales(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Joins each quantized tensor with its scales, under the name that its values have."""
    for key, codes in list(stored.items()):
        if codes.dtype == "F8_E4M3" and f"{key}_scale_inv" in stored:
            scales = stored.pop(f"{key}_scale_inv")
            stored[key] = replace(codes, dtype="F32", codes=(codes, scales))
            stored.pop(key.removesuffix("weight") + "activation_scale", None)  # Activations are not quantized here.
        elif key.endswith("_blocks") and key.removesuffix("_blocks") + "_scales" in stored:
            name = key.removesuffix("_blocks")
            scales = stored.pop(f"{name}_scales")
            experts, outputs, blocks, _ = stored.pop(key).shape
            shape = experts, 32 * blocks, outputs
            stored[name] = replace(codes, key=name, shape=shape, dtype="BF16", codes=(codes, scales))
    return stored


def _tensor_hashes(file: Path) -> dict[str, str]:
    """The hash of each tensor in the file, by its key. The hashes are cached until the file changes."""
    file = file.resolve()
    status = file.stat()
    version = [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    is_settled = time.time() - status.st_ctime >= SETTLE_SECONDS
    try:
        cached = json.loads(_cache_entry(file).read_bytes())
        # The checksum fails both for another version of the file and for a damaged entry.
        if cached["checksum"] == _hash_json([version, cached["hashes"]]):
            return cached["hashes"]
    except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
        log.debug("No cached hashes for %s: %s", file, error)
    hashes = {tensor.key: _hash_tensor(tensor) for tensor in _list_tensors(file)}
    if is_settled:
        try:
            entry = _cache_entry(file)
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(json.dumps({"hashes": hashes, "checksum": _hash_json([version, hashes])}))
        except (OSError, RuntimeError) as error:
            log.info("The hashes of %s cannot be cached, so the next command reads it again: %s", file, error)
    return hashes


def _cache_entry(file: Path) -> Path:
    """Raises RuntimeError for a user who has no home folder."""
    return Path(HASH_CACHE).expanduser() / f"{_hash_json(str(file))}.json"


def _hash_tensor(tensor: StoredTensor) -> str:
    digest = xxhash.xxh3_128(json.dumps([tensor.dtype, tensor.shape]).encode())
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, tensor.stored_bytes, CHUNK_BYTES):
            digest.update(file.read(min(CHUNK_BYTES, tensor.stored_bytes - start)))
    return digest.hexdigest()


def _hash_json(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
