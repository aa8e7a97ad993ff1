"""A job whose data has images: what it refuses, what its batches take for them, and their features ahead of it."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sft.data.batching.batches import Batch, eval_batches
from sft.data.batching.images import TileInput
from sft.data.batching.split import Split
from sft.data.prepare import Data
from sft.errors import UserError
from sft.rendering.images import Tile
from sft.setup.features import FrozenFeatures, features_input
from sft.setup.run_spec import RunSpec
from sft.sharding.hosts import fail_together

log = logging.getLogger(__name__)


def with_image_size(spec: RunSpec, data: Data) -> RunSpec:
    """Records the size that the data was read with, and refuses what cannot go with images, or without them."""
    config = spec.config
    if spec.job.trains and not config.freeze_vision_encoder_params and not (data.train and data.train.examples.tiles):
        raise UserError("freeze_vision_encoder_params=false trains the vision tower, but train_file has no images.")
    if not data.has_images:
        if config.max_image_size and spec.job.trains:
            log.warning("max_image_size has no effect, since the data has no images.")
        return spec
    if config.teacher_model:
        raise UserError("teacher_model cannot be shown images. Leave it out, or train on the teacher's own answers.")
    if config.max_image_size:
        return spec
    return replace(spec, settings=spec.settings.decide({"max_image_size": data.max_image_size}))


def with_tile_inputs(spec: RunSpec, data: Data) -> tuple[RunSpec, Data]:
    """The job and its data, with batches that have their images' values. `spec` comes from `resolve.with_weights`."""
    if not data.has_images:
        return spec, data
    if tower := spec.base.spec.tower:
        tile_input = TileInput("pixels", tower.pixels_per_token, jnp.dtype(spec.options.dtype), Tile.pixels)
    else:
        tile_input = features_input(spec)
    train, eval = (
        replace(split, tile_input=tile_input) if split and split.examples.tiles else split
        for split in (data.train, data.eval)
    )
    train_shape, eval_shape = (
        shape and shape._replace(images=split.image_shapes if split else ())
        for shape, split in [(spec.train_shape, train), (spec.eval_shape, eval)]
    )
    return replace(spec, train_shape=train_shape, eval_shape=eval_shape), replace(data, train=train, eval=eval)


def store_features(spec: RunSpec, data: Data, train_batches: Iterable[Batch] = ()) -> None:
    """Runs a frozen tower on the images that the job will use. It leaves the devices before the decoder comes."""
    if not data.has_images or spec.base.spec.tower:
        return
    tiles = _tiles_used(data.train, train_batches) if data.train else []
    if data.eval and spec.eval_shape:
        limit = -1 if spec.config.eval_metrics else spec.config.eval_steps  # Scores take every eval prompt.
        tiles += _tiles_used(data.eval, eval_batches(data.eval, spec.eval_shape.rows, limit))
    with fail_together():
        FrozenFeatures(spec).store(dict.fromkeys(tiles))


def _tiles_used(split: Split, batches: Iterable[Batch]) -> list[Tile]:
    examples, is_used = split.examples, np.zeros(len(split.examples), bool)
    for batch in batches if examples.tiles else ():
        is_used[batch.examples] = True
        if is_used.all():
            break
    return examples.select(is_used).used_tiles()
