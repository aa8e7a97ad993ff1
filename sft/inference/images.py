"""What a step of generation tells the model about the images in its sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sft.data.batching.images import TileInput, TileValues
from sft.inference.sequence import TokenSequence
from sft.models.mixers.attention import AttentionMixer
from sft.models.spec import ModelSpec
from sft.models.tower import ImageInputs
from sft.rendering.images import FIRST_TILE_ID


def image_inputs(
    spec: ModelSpec,
    sequences: Sequence[TokenSequence | None],
    ids: np.ndarray,
    starts: np.ndarray,
    features: TileInput | None,
) -> ImageInputs | None:
    """For `ids`, which are each sequence's tokens from its place in `starts` on. None if text's program will do."""
    seeing = {row: sequence for row, sequence in enumerate(sequences) if sequence and sequence.tiles}
    has_tiles = bool(seeing) and ids.max() >= FIRST_TILE_ID
    if not (has_tiles or (seeing and _has_mrope(spec))):
        return None
    grid: Any = np.zeros((*ids.shape, 4), np.int32)
    offsets: Any = np.zeros((*ids.shape, 3), np.int32)
    for row, sequence in seeing.items():
        count = sequence.cached - starts[row]
        grid[row, :count], offsets[row, :count] = sequence.image_arrays(starts[row], sequence.cached)
    if not has_tiles:
        return ImageInputs(offsets)
    assert features, "An engine that takes images is made by `Engine.for_run`."
    values: Any = np.zeros((*ids.shape, features.width), features.dtype)
    for row, sequence in seeing.items():
        values[row] = TileValues(ids[row], grid[row], sequence.request.tiles, features)[:,]
    return ImageInputs(offsets, grid, values)


def _has_mrope(spec: ModelSpec) -> bool:
    return any(isinstance(layer.mixer, AttentionMixer) and layer.mixer.rope.sections for layer in spec.layers)
