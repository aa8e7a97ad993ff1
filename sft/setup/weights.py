"""Putting a job's models on the devices: the base, a run's checkpoint over it, and the teacher."""

import functools
import logging
import math
from collections.abc import Iterable
from io import BufferedRandom

import numpy as np
from flax import nnx

from sft.config.schema import ModelKeys
from sft.errors import UserError
from sft.models.decoder import Decoder
from sft.models.families import TRAINING_NOISE_KEYS
from sft.models.lazy import Index, LazyArray
from sft.setup import identity, resume
from sft.setup.describe import describe
from sft.setup.load import lazy_model, load_model
from sft.setup.reuse import frozen_weights_key
from sft.setup.run_spec import BaseModel, ModelOptions, RunSpec
from sft.setup.stages import Checkpoint
from sft.storage import checkpoints

log = logging.getLogger(__name__)


def load_base(spec: RunSpec) -> Decoder:
    """The model as it is before training. `spec` comes from `resolve.with_weights`.

    A training job's models share their frozen weights, so a second one needs room only for those that train.
    """
    return _load(spec, "base", spec.config, spec.base, spec.options)


def _load(spec: RunSpec, role: str, keys: ModelKeys, base: BaseModel, options: ModelOptions) -> Decoder:
    """The weights that train are read anew each time: a step overwrites them, and there is no room for a copy."""
    key = frozen_weights_key(keys), options.weight_dtype, options.projections, spec.train_layout
    return load_model(base, options, spec.train_layout, spec.reuse.get(role, key, dict))


def open_model(spec: RunSpec, checkpoint: Checkpoint | None = None) -> Decoder:
    """Loads and describes the base model, and restores the checkpoint, if any."""
    if checkpoint:
        check_base(spec, checkpoint)
    model = load_base(spec)
    describe(spec, model)
    noise = [f"{key}={value}" for key in TRAINING_NOISE_KEYS if (value := spec.base.hf_config.get(key))]
    if noise and spec.job.trains:
        log.warning("config.json has %s. Unlike transformers, this run trains without it.", ", ".join(noise))
    if checkpoint:
        trained = {"model": nnx.state(model, model.trainable)}
        checkpoints.restore(checkpoint.run.folder.checkpoints, checkpoint.step, trained)
    return model


def open_lazily(spec: RunSpec, checkpoint: Checkpoint | None, scratch: BufferedRandom) -> Decoder:
    """As `open_model`, but with a `LazyArray` for each value.

    A checkpoint can only be read a whole stack of layers at a time. So its weights are copied to the file `scratch`,
    from which any one layer can be. So are those of a base that MaxText wrote.
    """
    if checkpoint:
        check_base(spec, checkpoint)
    model = lazy_model(spec.base, spec.options)
    if spec.base.files and spec.base.files.is_read_by_stack:
        for _, _, variable in model.parameters(nnx.Not(model.trainable) if checkpoint else ...):
            _copy_to_scratch(variable, (tensor for _, tensor in variable.get_raw_value().tensors()), scratch)
    if checkpoint:
        directory, trained = checkpoint.run.folder.checkpoints, nnx.state(model, model.trainable)
        for variable, blocks in checkpoints.read_model(directory, checkpoint.step, trained):
            _copy_to_scratch(variable, blocks, scratch)
    return model


def _copy_to_scratch(variable: nnx.Variable, blocks: Iterable[np.ndarray], scratch: BufferedRandom) -> None:
    """Appends the variable's values, given in consecutive `blocks`, and makes it read them from there."""
    shape, dtype, start = variable.shape, np.dtype(variable.dtype), scratch.tell()
    scratch.writelines(block.astype(dtype).tobytes() for block in blocks)
    read = functools.partial(_read_scratch, scratch, start, shape, dtype)
    variable.set_raw_value(LazyArray(shape, dtype, max(0, len(shape) - 2), read))


def _read_scratch(
    scratch: BufferedRandom, start: int, shape: tuple[int, ...], dtype: np.dtype, index: Index
) -> np.ndarray:
    values = np.empty(shape[len(index) :], dtype)
    before = sum(number * math.prod(shape[axis + 1 :]) for axis, number in enumerate(index))
    scratch.seek(start + before * dtype.itemsize)
    scratch.readinto(values.reshape(-1).view(np.uint8).data)
    return values


def open_teacher(spec: RunSpec) -> Decoder | None:
    if spec.teacher and spec.config.teacher:
        log.info("Loading the teacher, %s.", spec.config.teacher_model)
        return _load(spec, "teacher", spec.config.teacher, *spec.teacher)


def check_base(spec: RunSpec, checkpoint: Checkpoint) -> None:
    run = checkpoint.run
    resume.warn_if_unchecked(run)
    if different := identity.model_differences(run.manifest.model, identity.model_record(spec.base, spec.options)):
        problem = f"model={spec.config.model} is not the base that {run.folder.location} was trained on:"
        raise UserError("\n  ".join([problem, *different]))
