"""Images' features: what the vision tower makes of a tile. A frozen tower's are computed once, and kept on disk."""

import functools
import itertools
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh

from sft.config import LoraConfig
from sft.config.units import GIB
from sft.data.batching.images import TileInput, tile_grid
from sft.errors import UserError
from sft.models.tower import Tower
from sft.process import compiler_options
from sft.progress import progress
from sft.rendering.images import Tile
from sft.setup.load import lazy_model, with_tower
from sft.setup.run_spec import RunSpec
from sft.sharding import Layout
from sft.version import __version__

log = logging.getLogger(__name__)

FOLDER = "image-features"
CHECKSUM_BYTES = 8
# A device takes tiles with about this many patches at once.
PATCHES_PER_ACCELERATOR, PATCHES_PER_CPU = 16384, 4096
KEPT_IN_MEMORY = 64
DECODING = grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)


class TowerRunner:
    """Runs a tower that is on the devices of `layout`. If those are of several hosts, all must make the same calls."""

    def __init__(self, tower: Tower, layout: Layout, dtype: str) -> None:
        self._tower, self._layout, self._dtype = tower, layout, jnp.dtype(dtype)

    def __call__(self, tile: Tile) -> np.ndarray:
        return self.run(*self.inputs([tile], 1))[0, : tile.tokens]

    def padded_length(self, tile: Tile) -> int:
        """A power of two or one and a half times one, so that few shapes are compiled."""
        if not self._tower.spec.takes_any_size:
            return tile.tokens
        step = 2 ** max(0, (tile.tokens - 1).bit_length() - 2)
        return step * math.ceil(tile.tokens / step)

    def batch_size(self, length: int) -> int:
        patches = PATCHES_PER_CPU if self._layout.platform == "cpu" else PATCHES_PER_ACCELERATOR
        return self._layout.mesh.size * max(1, patches // (length * self._tower.spec.merge**2))

    def inputs(self, tiles: Sequence[Tile], rows: int) -> tuple[np.ndarray, np.ndarray]:
        """A row for each of some tiles of one padded length, and then empty ones."""
        length = self.padded_length(tiles[0])
        pixels = np.zeros((rows, length, self._tower.spec.pixels_per_token), self._dtype)
        grid = np.zeros((rows, length, 4), np.int32)
        for row, tile in enumerate(tiles):
            pixels[row, : tile.tokens], grid[row, : tile.tokens] = tile.pixels(), tile_grid(tile)
        return pixels, grid

    def run(self, pixels: np.ndarray, grid: np.ndarray) -> np.ndarray:
        sharding = self._layout.sharding(("activation_batch",), pixels.shape[:1])
        with self._layout.active(), jax.default_matmul_precision("highest" if self._dtype == "float32" else "default"):
            placed = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in (pixels, grid)]
            return np.asarray(_program(self._layout)(self._tower, *placed))


@functools.lru_cache(maxsize=4)
def _program(layout: Layout) -> Any:
    def tower_features(tower: Tower, pixels: jax.Array, grid: jax.Array) -> jax.Array:
        return tower(pixels, grid)

    return jax.jit(tower_features, out_shardings=layout.sharding(), compiler_options=compiler_options(layout.platform))


class FrozenFeatures:
    """The tower is loaded only for a tile that is not on disk. Each host works by itself, on its own devices."""

    def __init__(self, spec: RunSpec) -> None:
        """`spec` has its weights' files."""
        self._spec, self._dtype = spec, jnp.dtype(spec.options.dtype)
        self._width = spec.base.spec.hidden_size

    def read(self, tile: Tile) -> np.ndarray:
        stored = self._stored(tile)
        return self._runner(tile) if stored is None else stored

    def store(self, tiles: Collection[Tile]) -> None:
        """Computes those that are not on disk yet."""
        started, missing = time.perf_counter(), [tile for tile in tiles if self._stored(tile) is None]
        if not missing:
            log.info("Using the images' features in %s", self._folders[0])
            return
        folder, runner, batches = self._folder_for(missing), self._runner, []
        for length, group in itertools.groupby(sorted(missing, key=runner.padded_length), runner.padded_length):
            alike, size = list(group), runner.batch_size(length)
            batches += [(alike[start : start + size], size) for start in range(0, len(alike), size)]
        decoded = grain.MapDataset.range(len(batches)).map(lambda number: runner.inputs(*batches[number]))
        with progress("Computing the images' features", len(missing)) as bar:
            for (batch, _), inputs in zip(batches, decoded.to_iter_dataset(DECODING), strict=True):
                for tile, features in zip(batch, runner.run(*inputs), strict=False):
                    content = features[: tile.tokens].tobytes()
                    _write(folder / tile.key, content + xxhash.xxh3_64_digest(content))
                bar.update(len(batch))
        seconds = time.perf_counter() - started
        log.info(
            "The vision tower took %.1f s for %d tiles, whose features are kept in %s", seconds, len(missing), folder
        )

    def _stored(self, tile: Tile) -> np.ndarray | None:
        """None also for a file that is damaged."""
        for path in (folder / tile.key for folder in self._folders):
            content = path.read_bytes() if path.is_file() else b""
            values, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_64_digest(values):
                return np.frombuffer(values, self._dtype).reshape(tile.tokens, self._width)
        return None

    def _folder_for(self, tiles: Sequence[Tile]) -> Path:
        folder = self._folders[0]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            log.warning("Cannot keep the images' features in %s (%s), so they last for this job only.", folder, error)
            folder = self._folders[-1]
            folder.mkdir(exist_ok=True)
        needed, free = sum(x.tokens for x in tiles) * self._width * self._dtype.itemsize, shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"The images' features take {needed / GIB:.1f} GiB, and {folder} has {free / GIB:.1f} free. Set "
                "data_cache_dir to a folder with more room, or lower max_image_size."
            )
        return folder

    @functools.cached_property
    def _lazy_tower(self) -> Tower:
        spec = self._spec
        plain = {"lora": LoraConfig(), "projections": (), "token_rows": ()}
        options = replace(spec.options, weight_dtype=spec.options.dtype, **plain)
        tower = lazy_model(with_tower(spec.base, spec.config), options).tower
        assert tower is not None
        return tower

    @functools.cached_property
    def _folders(self) -> list[Path]:
        """Named for all that decides the features, besides the tile. The last is this process's own."""
        tower = self._lazy_tower
        digest = xxhash.xxh3_128(repr((tower.spec, self._dtype, __version__)).encode())
        for values in jax.tree.leaves(tower):
            for _, tensor in values.tensors():
                digest.update(np.ascontiguousarray(tensor).view(np.uint8).data)
        kept = [Path(folder).expanduser() / FOLDER] if (folder := self._spec.config.data_cache_dir) else []
        return [parent / digest.hexdigest() for parent in (*kept, Path(_temporary_folder().name))]

    @functools.cached_property
    def _runner(self) -> TowerRunner:
        mesh = Mesh(np.array(self._spec.train_layout.mesh.local_devices), ("data",))
        layout = Layout(mesh, (("activation_batch", ("data",)),))
        with layout.active():
            tower = jax.tree.map(lambda values: jax.device_put(values[()], layout.sharding()), self._lazy_tower)
        return TowerRunner(tower, layout, self._spec.options.dtype)


def features_input(spec: RunSpec, tower: Tower | None = None, layout: Layout | None = None) -> TileInput:
    """The features of a decoder's own `tower`, whose weights are on `layout`, or else those of the frozen one."""
    read = TowerRunner(tower, layout, spec.options.dtype) if tower and layout else FrozenFeatures(spec).read
    kept = functools.lru_cache(KEPT_IN_MEMORY)(read)
    return TileInput("features", spec.base.spec.hidden_size, jnp.dtype(spec.options.dtype), kept)


def _write(path: Path, content: bytes) -> None:
    """Another job may be writing or reading the same file."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(content)
    Path(file.name).replace(path)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sft-features-")
