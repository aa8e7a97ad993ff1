"""One tree of an Orbax checkpoint that another program wrote or will read, as arrays that are used a part at a time.

Orbax itself reads and writes an array whole, or in the shards of a mesh that has the array's own axes.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from sft.storage import remote
from sft.storage.checkpoints import brief, explain_failed_read, store_url

TREE_METADATA, STEP_METADATA = "_METADATA", "_CHECKPOINT_METADATA"
TREE_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
STORES_ZEROS = "store_array_data_equal_to_fill_value"
DICT_KEY = 2
INDEX_CACHE_BYTES = 10**8
CHUNK_VALUES = 2**22


class OrbaxTree:
    """`folder` is a path of pathlib or of etils. An array's name is its keys, joined by dots."""

    def __init__(self, folder: Any) -> None:
        self.folder = folder
        with explain_failed_read(folder):
            self._metadata = json.loads(remote.request((folder / TREE_METADATA).read_bytes))
            leaves = self._metadata["tree_metadata"].values()
            self.names = [
                ".".join(part["key"] for part in leaf["key_metadata"])
                for leaf in leaves
                if not leaf["value_metadata"].get("skip_deserialize")
            ]
            self._store: dict[str, Any] | str = f"{store_url(folder)}/"
            if remote.request((folder / "manifest.ocdbt").exists):
                self._store = {"driver": "ocdbt", "base": self._store, "cache_pool": "cache_pool#index"}
        self._context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": INDEX_CACHE_BYTES}})

    def step_metadata(self) -> dict[str, Any]:
        """What the writer noted in the step's folder. Empty if this tree was copied out of it."""
        path = self.folder.parent / STEP_METADATA
        with explain_failed_read(path):
            content = json.loads(remote.request(path.read_bytes)) if remote.request(path.exists) else {}
        return content.get("custom_metadata") or {}

    def open(self, names: Iterable[str]) -> dict[str, tensorstore.TensorStore]:
        # Where the writer stored even chunks of zeros, a missing one is damage.
        spec = {"fill_missing_data_reads": not self._metadata.get(STORES_ZEROS)}
        spec |= {"driver": "zarr3" if self._metadata.get("use_zarr3") else "zarr", "recheck_cached_data": False}
        with explain_failed_read(self.folder):
            store = tensorstore.KvStore.open(self._store, context=self._context).result()
            opening = {name: tensorstore.open(spec, kvstore=store / f"{name}/", read=True) for name in names}
            return {name: future.result() for name, future in opening.items()}

    def read(self, parts: Sequence[tensorstore.TensorStore]) -> Iterator[np.ndarray]:
        """The values of some parts of arrays. Only the chunks that they overlap are fetched, each once."""
        with explain_failed_read(self.folder):
            with tensorstore.Batch() as batch:
                reading = [part.read(batch=batch) for part in reversed(parts)]
            while reading:
                yield reading.pop().result()


def create_tree(folder: Path, names: Iterable[str], step_metadata: Mapping[str, Any]) -> None:
    """Writes the metadata of a step with the one tree `folder`, whose arrays `create_array` then makes.

    They are plain Zarr 2, without OCDBT: the one form that MaxText reads under Pathways too.
    """
    leaves = {}
    for keys in (tuple(name.split(".")) for name in names):
        leaves[str(keys)] = {
            "key_metadata": [{"key": key, "key_type": DICT_KEY} for key in keys],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
    tree = {"tree_metadata": leaves, "use_ocdbt": False, "use_zarr3": False, STORES_ZEROS: True}
    step = {"item_handlers": {folder.name: TREE_HANDLER}, "custom_metadata": step_metadata}
    folder.mkdir(parents=True)
    for path, content in [(folder / TREE_METADATA, tree), (folder.parent / STEP_METADATA, step)]:
        path.write_text(json.dumps(content))
        path.with_name("commit_success.txt").touch()  # In an object store, Orbax takes a folder without it for partial.


def create_array(
    folder: Path, name: str, shape: Sequence[int], dtype: Any, apart: Sequence[int]
) -> tensorstore.TensorStore:
    """An empty array, in which no chunk spans two indices of the axes `apart`."""
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{folder / name}/"}}
    spec |= {"metadata": {"compressor": {"id": "zstd", "level": 1}}, "store_data_equal_to_fill_value": True}
    chunk = [1 if axis in apart else 0 for axis in range(len(shape))]  # TensorStore chooses for a 0.
    layout = tensorstore.ChunkLayout(chunk_shape=chunk, chunk_elements=CHUNK_VALUES)
    return tensorstore.open(
        spec, shape=shape, dtype=np.dtype(dtype), chunk_layout=layout, create=True, delete_existing=True
    ).result()


def write(part: tensorstore.TensorStore, values: np.ndarray) -> None:
    try:
        part.write(values).result()
    except ValueError as error:  # TensorStore raises this for a full disk too.
        raise OSError(brief(error)) from error
