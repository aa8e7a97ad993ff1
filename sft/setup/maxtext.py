"""`load_parameters_path`: a MaxText checkpoint, read as if it held the model's Hugging Face tensors."""

import functools
import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sft.config.schema import ModelKeys
from sft.config.urls import bucket_url
from sft.errors import UserError
from sft.hf.hub import holds_model
from sft.hf.tensors import DTYPE_NAMES, Region, RegionReader, StoredTensor, TensorFiles, check_names
from sft.models.families import TOWERS, read_architecture
from sft.models.families.maxtext import MaxTextFormat, attention
from sft.models.maxtext_format import MaxTextLayout, Place, apparent_rope_type, maxtext_format, places_by_name
from sft.models.spec import Llama3Scaling, ModelSpec
from sft.setup.run_spec import BaseModel
from sft.storage import remote
from sft.storage.orbax_tree import TREE_METADATA, OrbaxTree
from sft.storage.run_folder import CONFIG_FILE

log = logging.getLogger(__name__)

# The tree of a step that holds the weights: the converter's and pre-training's, then the SFT trainer's.
TREES = ("items", "model_params")
EXPORTED_TREE = "0/items"
EMBEDDING, HEAD, TOWER = "token_embedder.embedding", "decoder.logits_dense.kernel", "vision_encoder."
# What precedes the weights' names, in Linen's layout and in those of NNX. The latter may also end them in `.value`.
PREFIXES = ("params.params.", "base.", "model.", "")
NOT_WEIGHTS = re.compile(r"^(step|opt_state|optimizer|mtp_block)\b|\brngs\b")
# MaxText pads Gemma 2's table by this much.
MOST_PADDING_ROWS = 128
SAMPLED_SIDE = 8


def checkpoint_path(keys: ModelKeys) -> str | None:
    """`load_parameters_path`, or the checkpoint of a model that is an export with `format=maxtext`."""
    folder = Path(keys.model).expanduser()
    is_export = (folder / EXPORTED_TREE / TREE_METADATA).is_file() and not any(folder.glob("*.safetensors"))
    return keys.load_parameters_path or (str(folder / EXPORTED_TREE) if is_export else None)


def default_rope_type(model: str, spec: ModelSpec) -> str:
    """MaxText goes by the model's name, and gives Llama 3.1's RoPE to no other model, not even to Llama 3.3."""
    is_scaled_as_llama3 = isinstance(attention(spec).rope.scaling, Llama3Scaling)
    return "llama3.1" if is_scaled_as_llama3 and not re.search(r"llama-?3\.3", Path(model).name.lower()) else "default"


class MaxTextTensors(TensorFiles):
    """Opening reads only metadata and small samples, and refuses a checkpoint that does not fit the model."""

    def __init__(self, path: str, keys: ModelKeys, base: BaseModel, published_size: int) -> None:
        """`published_size` is that of the vocabulary before any tokens were added to `base`."""
        super().__init__([], f"load_parameters_path={path}")
        self._model = f"model={keys.model}"
        format = maxtext_format(base.family, base.spec, f"load_parameters_path with {self._model}")
        self._tree = OrbaxTree(_find_tree(path, self.where))
        read_tower = format.multimodal_key and TOWERS.get(base.published_config.get("model_type", ""))
        names = {x: name for x, name in self._weight_names().items() if read_tower or not x.startswith(TOWER)}
        self._arrays = dict(zip(names, self._tree.open(names.values()).values(), strict=True))
        rows = self._arrays[EMBEDDING].shape[0]
        spec = replace(base.spec, vocab_size=rows if rows == base.spec.vocab_size else published_size)
        spec = replace(spec, tied_embeddings=spec.tied_embeddings and HEAD not in names, tower=None)
        family = base.family
        if read_tower and any(name.startswith(TOWER) for name in names):
            tower = read_tower(base.published_config, spec.hidden_size, self._model)
            family, spec = family.with_tower(tower.weights()), replace(spec, tower=tower)
        known_rope_type = keys.rope_type or self._tree.step_metadata().get("rope_type")  # Only our exports record it.
        self.layout = self._find_layout(format, spec, rows, known_rope_type or default_rope_type(keys.model, spec))
        self._places = places_by_name(family, self.layout, spec)
        self._check_arrays()
        self._check_vocabulary(format, spec.vocab_size, rows)
        if format.has_both_rope_types and not known_rope_type:
            self._check_rope_type(format)
        for name, place in self._places.items():
            key = format.multimodal_key(name) if spec.tower and format.multimodal_key else name
            among = self.others if place.array.startswith(TOWER) else self.tensors
            among[name] = self._on_disk[name] = self._tensor(name, key, spec.vocab_size)
        self._read_ahead: dict[str, np.ndarray] = {}

    def describe(self) -> None:
        layers = "scanned" if self.layout.scanned_layers else "unscanned"
        log.info(
            "The weights are MaxText's %s: %s, with rope_type=%s.", self._tree.folder, layers, self.layout.rope_type
        )

    @property
    def is_read_by_stack(self) -> bool:
        return any(map(self._shares_chunks, self._places.values()))

    def region_reader(self, names: Sequence[str]) -> RegionReader | None:
        is_unchanged = all(self.tensors[name] is self._on_disk.get(name) for name in names)
        return self._read_regions if is_unchanged else None

    def fingerprint(self) -> str:
        return self._sample_digest

    def digest(self) -> str:
        """Only of a sample too, since no host reads every byte."""
        return self._sample_digest

    @functools.cached_property
    def _sample_digest(self) -> str:
        """Of every vector, and of a corner of every matrix but those of later experts. That is a chunk an array."""
        sampled, digest = [], hashlib.sha256()
        for name, place in sorted(self._places.items()):
            if not (place.expert and place.expert[0]):
                sizes = place.shape if len(place.shape) == 1 else [min(size, SAMPLED_SIDE) for size in place.shape]
                sampled.append((name, _whole(sizes)))
        for (name, _), values in zip(sampled, self._read_regions(sampled), strict=True):
            digest.update(name.encode() + values.astype(np.float32).tobytes())
        return digest.hexdigest()[:16]

    def _read_regions(self, regions: Sequence[tuple[str, Region]]) -> Iterator[np.ndarray]:
        asked = [(self._places[name], region) for name, region in regions]
        parts = [self._arrays[place.array][place.index(region)] for place, region in asked]
        for (place, region), values in zip(asked, self._tree.read(parts), strict=True):
            yield place.decode(values, region)

    def _read_whole(self, name: str) -> np.ndarray:
        """Where a chunk spans many layers or experts, the array's other tensors are kept until they are read."""
        place, whole = self._places[name], _whole(self._on_disk[name].shape)
        if name not in self._read_ahead:
            self._read_ahead = {}  # Before the next array is read.
            names = [name]
            if self._shares_chunks(place):
                names = [other for other, each in self._places.items() if each.array == place.array]
            indices = [self._places[each].index(whole) for each in names]
            parts = [self._arrays[place.array][index] for index in indices]
            self._read_ahead = dict(zip(names, self._tree.read(parts), strict=True))
        return place.decode(self._read_ahead.pop(name), whole)

    def _shares_chunks(self, place: Place) -> bool:
        chunk = self._arrays[place.array].chunk_layout.read_chunk.shape
        return chunk is not None and any(chunk[axis] != 1 for axis in place.stacked_axes)

    def _tensor(self, name: str, key: str, vocab_size: int) -> StoredTensor:
        place = self._places[name]
        shape = (vocab_size, *place.shape[1:]) if place.array in (EMBEDDING, HEAD) else place.shape
        dtype = "F32" if place.changes_values else DTYPE_NAMES[self._arrays[place.array].dtype.numpy_dtype]
        return StoredTensor(Path(), key, shape, dtype, 0, 0, compute=functools.partial(self._read_whole, name))

    def _weight_names(self) -> dict[str, str]:
        """The name of each of the model's arrays in the tree, by its name within the model."""
        if any("_lora_" in name for name in self._tree.names):
            raise UserError(
                f"{self.where} holds LoRA adapters, which are not read in MaxText's format. Its to_huggingface turns "
                "them into a PEFT adapter for lora.lora_restore_path, or merges them into a model."
            )
        bare = {name.removesuffix(".value"): name for name in self._tree.names}
        prefix = next((prefix for prefix in PREFIXES if prefix + EMBEDDING in bare), None)
        if prefix is None:
            raise UserError(f"{self.where} has no {EMBEDDING}, so it does not hold the weights of a MaxText model.")
        within = {key.removeprefix(prefix): name for key, name in bare.items() if key.startswith(prefix)}
        # NNX has also numbered unscanned layers as a list's items.
        return {
            re.sub(r"\blayers\.(\d)", r"layers_\1", x): name for x, name in within.items() if not NOT_WEIGHTS.search(x)
        }

    def _find_layout(self, format: MaxTextFormat, spec: ModelSpec, rows: int, rope_type: str) -> MaxTextLayout:
        scanned_layers = len(format.suffixes)
        if any(name.startswith("decoder.layers_0.") for name in self._arrays):
            scanned_layers = 0
        elif any(re.match(r"decoder\.layers(_remainder)?\.layers_0\.", name) for name in self._arrays):
            scanned_layers = len(format.slides)
        # The converters for Google's Flax checkpoints leave no optimizer either, but they do not pad with zeros.
        converted = self._is_untrained() and self._is_padded_with_zeros(spec.vocab_size)
        return MaxTextLayout(scanned_layers, rows, rope_type == "llama3.1", converted)

    def _is_untrained(self) -> bool:
        if "step" not in self._tree.names or any(name.startswith("opt_state.") for name in self._tree.names):
            return False
        return not next(self._tree.read([self._tree.open(["step"])["step"]])).any()

    def _is_padded_with_zeros(self, vocab_size: int) -> bool:
        table = self._arrays[EMBEDDING]
        rows = table.shape[0]
        return rows <= vocab_size or not next(self._tree.read([table[vocab_size : min(rows, vocab_size + 8)]])).any()

    def _check_arrays(self) -> None:
        wanted = {place.array: place.array_shape for place in self._places.values()}
        advice = f"Check that {self._model} is its model. Fused, quantized and pipelined weights are not read."
        stored = [name for name, array in self._arrays.items() if name in wanted or array.size]
        check_names(self.where, "arrays", wanted, stored, advice)
        for name, shape in wanted.items():
            array = self._arrays[name]
            if array.shape != shape:
                raise UserError(f"{self.where}: {name} has shape {array.shape}, and not {shape}. {advice}")
            if array.dtype.name not in ("bfloat16", "float16", "float32"):
                raise UserError(f"{self.where}: {name} is stored as {array.dtype.name}. Use unquantized weights.")

    def _check_rope_type(self, format: MaxTextFormat) -> None:
        """No file says which order a checkpoint has, but a sixteenth of its trained queries shows it."""
        queries = [
            place for place in self._places.values() if place.stored is format.weights["self_attn.q_proj.kernel"]
        ]
        rows, inputs = queries[0].shape
        corner = _whole([rows, max(inputs // 16, min(inputs, 32))])
        parts = [self._arrays[place.array][place.index(corner)] for place in queries]
        norms = np.concatenate([np.linalg.norm(x.astype(np.float32), axis=0) for x in self._tree.read(parts)])
        if (apparent := apparent_rope_type(norms)) not in (None, self.layout.rope_type):
            raise UserError(
                f"{self.where} looks as if it was written with rope_type={apparent}, but {self._model} implies "
                f"rope_type={self.layout.rope_type}. Set it as in MaxText: llama3.1 if model_name began so there."
            )

    def _check_vocabulary(self, format: MaxTextFormat, vocab_size: int, rows: int) -> None:
        """Models that differ only in their tokenizers have arrays of the same shapes, but for the tables."""
        extra = rows - vocab_size
        if 0 <= extra <= MOST_PADDING_ROWS or rows == format.vocab_sizes.get(vocab_size):
            return
        if extra < 0 or not self._is_padded_with_zeros(vocab_size):
            raise UserError(
                f"{self.where} has {rows:,} tokens, and {self._model} has {vocab_size:,}. Set model= to the Hub id or "
                "folder of the very model that the checkpoint was made from."
            )


def open_checkpoint(keys: ModelKeys, base: BaseModel, published_config: dict[str, Any]) -> MaxTextTensors | None:
    """None if the keys name no MaxText checkpoint."""
    path = checkpoint_path(keys) if keys.weights == "pretrained" else None
    return MaxTextTensors(path, keys, base, read_architecture(published_config, "")[1].vocab_size) if path else None


def _find_tree(path: str, where: str) -> Any:
    """`path` may also name the step's folder, or a folder that holds only one step."""
    url = bucket_url("load_parameters_path", path)

    def trees(folder: Any) -> list[Any]:
        return [each for each in (folder, *(folder / name for name in TREES)) if (each / TREE_METADATA).exists()]

    def find() -> list[Any]:
        folder = remote.open_url(url) if url else Path(path).expanduser()
        steps = [each for each in folder.iterdir() if each.name.isdigit()] if folder.is_dir() else []
        return trees(folder)[:1] or [x for step in sorted(steps, key=lambda x: int(x.name)) for x in trees(step)[:1]]

    local = Path(path).expanduser()
    runs = [each for each in (local, *local.parents[:3]) if (each / CONFIG_FILE).is_file()]
    if runs and (runs[0] / "metrics.jsonl").is_file():
        raise UserError(f"{where} is in a run of this tool. Leave it out, and start from that with model={runs[0]}.")
    try:
        found = remote.request(find)
    except remote.StoreError as error:
        raise UserError(f"{where} cannot be read: {error}. Check the path and your access to it.") from error
    if len(found) > 1:
        raise UserError(f"{where} holds {len(found)} steps. Name one, such as the last: {found[-1]}")
    if not found and holds_model(local):
        raise UserError(f"{where} is a Hugging Face model. Leave it out, and give that folder as model=.")
    if not found:
        raise UserError(
            f"{where}: there is no Orbax checkpoint there. Give a folder such as checkpoints/0/items or "
            "checkpoints/1000/model_params. If a run's base has moved, say where it is now with this key."
        )
    return found[0]


def _whole(shape: Sequence[int]) -> Region:
    return tuple(slice(0, size) for size in shape)
