"""The arrays that tell a model about the images among some tokens. `models.tower.ImageInputs` describes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sft.rendering.images import FIRST_TILE_ID, Tile, Tiles, tiles_in

ImageShapes = tuple[tuple[str, int, Any], ...]
"""Each array's name, its values for one token, and their dtype."""


class TileInput(NamedTuple):
    """What the model takes for each token of a tile: its `features`, or its `pixels` if the tower trains."""

    name: str
    width: int
    dtype: Any
    read: Callable[[Tile], np.ndarray]

    @property
    def shapes(self) -> ImageShapes:
        return ("grid", 4, np.int32), ("rope_offsets", 3, np.int32), (self.name, self.width, self.dtype)


@dataclass(frozen=True)
class TileValues:
    """An array of each token's `TileInput`, with zeros for text. A host reads only the part that its devices take."""

    ids: np.ndarray
    grid: np.ndarray
    tiles: Tiles
    input: TileInput

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.ids.shape, self.input.width)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        ids, grid = self.ids[index[: self.ids.ndim]], self.grid[index[: self.ids.ndim]]
        values = np.zeros((*ids.shape, self.input.width), self.input.dtype)
        for token in np.unique(ids[ids >= FIRST_TILE_ID]).tolist():
            rows, columns, _, width = grid[ids == token].T
            values[ids == token] = self.input.read(self.tiles[token])[rows * width + columns]
        return values


def tile_grid(tile: Tile) -> np.ndarray:
    """For each of its tokens: the token's row and column, and the tile's rows and columns."""
    rows, columns = np.divmod(np.arange(tile.tokens), tile.columns)
    return np.stack(np.broadcast_arrays(rows, columns, tile.rows, tile.columns), axis=1).astype(np.int32)


def grid_and_offsets(ids: Any, tiles: Tiles) -> tuple[np.ndarray, np.ndarray]:
    """`grid` and `rope_offsets` for one sequence."""
    grid, offsets, behind = np.zeros((len(ids), 4), np.int32), np.zeros((len(ids), 3), np.int32), 0
    for start, tile in tiles_in(ids, tiles):
        end = start + tile.tokens
        grid[start:end] = tile_grid(tile)
        # In time, all of a tile is where its first token is. The text goes on from its largest position.
        offsets[start:end] = -behind - np.arange(tile.tokens)[:, None]
        offsets[start:end, 1:] += grid[start:end, :2]
        behind += tile.tokens - max(tile.rows, tile.columns)
        offsets[end:] = -behind
    return grid, offsets


def image_arrays(ids: np.ndarray, paths: Sequence[np.ndarray], tiles: Tiles, input: TileInput) -> dict[str, Any]:
    """For a batch. Each of `paths` has the indices of one sequence's tokens in the flattened `ids`."""
    grid, offsets = np.zeros((ids.size, 4), np.int32), np.zeros((ids.size, 3), np.int32)
    for path in paths:
        grid[path], offsets[path] = grid_and_offsets(ids.ravel()[path], tiles)
    grid, offsets = grid.reshape(*ids.shape, -1), offsets.reshape(*ids.shape, -1)
    return {"grid": grid, "rope_offsets": offsets, input.name: TileValues(ids, grid, tiles, input)}


def without_tiles(ids: np.ndarray) -> np.ndarray:
    return np.where(ids >= FIRST_TILE_ID, 0, ids)
