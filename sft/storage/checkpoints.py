"""Saving and restoring with Orbax: in the background, atomically, and on any mesh."""

import contextlib
import json
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from flax import nnx

from sft.errors import RunFailed, UserError
from sft.hf.tensors import row_blocks
from sft.sharding.hosts import is_leader, on_leader, wait_for_all
from sft.sharding.offload import HOST_MEMORY
from sft.storage import remote
from sft.storage.manifest import FORMAT_VERSION
from sft.storage.run_folder import RunFolder, saved_steps

log = logging.getLogger(__name__)


def what_is_kept(folder: RunFolder) -> str:
    """A sentence for the end of a run that did not finish."""
    steps = saved_steps(folder.checkpoints)
    saved = f"the checkpoint of step {steps[-1]}, which the same command resumes" if steps else "no checkpoint"
    return f"{folder.location} has the metrics so far, and {saved}."


def check_room(directory: Path, items: Mapping[str, nnx.State], at_once: int) -> None:
    """Refuses to train with no room for a checkpoint, and warns if `at_once` of them would not fit."""
    if not (isinstance(directory, Path) and at_once):
        return
    size, free = sum(x.nbytes for x in jax.tree.leaves(items)), shutil.disk_usage(directory.parent).free
    sizes = f"A checkpoint takes {size / 2**20:,.1f} MiB, and the disk of {directory} has {free / 2**20:,.1f} MiB free."
    if free < size:
        raise RunFailed(f"{sizes} Make room, or change base_output_directory.")
    if free < size * (at_once - len(saved_steps(directory))):
        log.warning("%s Up to %d exist at once, so make room or lower max_num_checkpoints_to_keep.", sizes, at_once)


@dataclass
class _KeepBest:
    """An Orbax preservation policy."""

    best_among: Callable[[list[int]], int | None]

    def should_preserve(self, checkpoints: Any, *, context: Any) -> list[bool]:
        best = self.best_among([checkpoint.step for checkpoint in checkpoints])
        return [checkpoint.step == best for checkpoint in checkpoints]


class Checkpoints:
    """Writes checkpoints, each with the items `model` (the trained variables only) and `optimizer`."""

    def __init__(self, directory: Path, keep: int, best_among: Callable[[list[int]], int | None]) -> None:
        """Keeps the `keep` newest checkpoints, and the one that `best_among` picks from the steps that have one."""
        policies = ocp.checkpoint_managers
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), _KeepBest(best_among)]),
            best_fn=lambda metrics: metrics.get("eval_loss", math.inf),  # Makes Orbax store the metrics.
            best_mode="min",
            cleanup_tmp_directories=True,
        )
        self._directory = directory
        on_leader(lambda: _set_unreadable_aside(directory))
        with self._explain_failure():
            self._manager = ocp.CheckpointManager(directory, options=options, item_handlers=_handlers())

    def save(
        self, step: int, items: Mapping[str, nnx.State], eval_loss: float | None, source_state: Any = None
    ) -> bool:
        """Returns once the arrays are copied; or False, having saved nothing, if some are not finite."""
        arrays = {name: _arrays(state) for name, state in items.items()}
        finite, checksums = _inspect(arrays)
        if not finite:
            return False
        metadata = {"format_version": FORMAT_VERSION, "checksums": checksums}
        if source_state is not None:
            metadata["source_state"] = source_state
        arguments = ocp.args.Composite(**{name: ocp.args.PyTreeSave(tree) for name, tree in arrays.items()})
        metrics = {} if eval_loss is None else {"eval_loss": eval_loss, "step": step}
        with self._explain_failure():
            self._manager.save(step, args=arguments, metrics=metrics, custom_metadata=metadata, force=True)
        return True

    def wait(self) -> None:
        """Until the last save is written."""
        with self._explain_failure():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for the last save."""
        with self._explain_failure():
            self._manager.close()

    @contextlib.contextmanager
    def _explain_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on whatever TensorStore, gcsfs or its own threads raise.
            if not isinstance(self._directory, Path):
                raise RunFailed(
                    f"Cannot write a checkpoint in {self._directory}: {brief(error)}. Earlier ones are intact. "
                    "Check your access to the bucket, and run the same command again."
                ) from error
            steps = saved_steps(self._directory)
            state = f"The one of step {steps[-1]} is intact" if steps else "There is no earlier one"
            raise RunFailed(
                f"Cannot write a checkpoint in {self._directory}; is the disk full? {state}. "
                f"Make room and run the same command again. ({brief(error)})"
            ) from error


def resume(directory: Path, items: Mapping[str, nnx.State]) -> int:
    """Restores the newest checkpoint that is whole, and sets the damaged ones after it aside. 0 if there is none."""
    steps = saved_steps(directory)
    for step in reversed(steps):
        try:
            restore(directory, step, items)
        except UserError as error:
            if step == steps[0]:
                raise UserError(f"{error} No earlier checkpoint is whole. Change run_name to start again.") from error
            log.warning("%s Going back to the one before it.", error)
            continue
        log.info("Resuming from step %d.", step)
        wait_for_all("restored")
        for damaged in steps[steps.index(step) + 1 :] if is_leader() else []:
            _set_aside(directory, damaged)
        return step
    return 0


def source_state(directory: Path, step: int) -> Any:
    """The state of the batch source after `step`. None at step 0, or if the source has none."""
    return _metadata(directory / str(step), "source_state") if step else None


def restore(directory: Path, step: int, items: Mapping[str, nnx.State]) -> None:
    """Replaces the values of the variables in `items`, each in the layout that it has now."""
    targets = {
        name: {path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for path, x in _arrays(state).items()}
        for name, state in items.items()
    }
    # The old arrays go first, so that there are never two copies.
    _assign(items, targets)
    arguments = {
        name: ocp.args.PyTreeRestore(target, restore_args=ocp.checkpoint_utils.construct_restore_args(target))
        for name, target in targets.items()
    }
    path = directory / str(step)
    with explain_failed_read(path):
        # `metrics` is the eval loss that Orbax's manager stores. It warns of an item that has no handler.
        handler = ocp.CompositeCheckpointHandler(**_handlers(), metrics=ocp.JsonCheckpointHandler("metrics"))
        with ocp.Checkpointer(handler) as checkpointer:
            restored = checkpointer.restore(path, args=ocp.args.Composite(**arguments))
    arrays = {name: restored[name] for name in items}
    _compare_checksums(path, _inspect(arrays)[1])
    _assign(items, arrays)


def read_model(directory: Path, step: int, state: nnx.State) -> Iterator[tuple[nnx.Variable, Iterator[np.ndarray]]]:
    """Each variable of `state`, with its saved values in consecutive blocks. Uses no device.

    Orbax would hold two copies of an array as it reads it, and this holds one. The checksum is compared at the end.
    """
    path, checksum = directory / str(step), 0
    url = store_url(path)

    def blocks(key: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        nonlocal checksum
        with explain_failed_read(path):
            store = {"driver": "ocdbt", "base": f"{url}/model/", "path": key}
            # A stored chunk may be the whole array, so it is cached while its blocks are read.
            cache = tensorstore.Context({"cache_pool": {"total_bytes_limit": 2**40}})
            spec = {"driver": "zarr", "kvstore": store, "recheck_cached_data": False}
            array = tensorstore.open(spec, shape=shape, context=cache).result()
            for index in np.ndindex(shape[:-2]):
                for rows in row_blocks(shape[-2:]):
                    block = array[*index, rows].read().result()
                    checksum += int(block.view(f"uint{8 * block.itemsize}").sum(dtype=np.uint32))
                    yield block

    for key, variable in _variables(state).items():
        yield variable, blocks(key, variable.shape)
    _compare_checksums(path, {"model": checksum % 2**32})


def store_url(path: Path) -> str:
    """What TensorStore calls a folder, on a disk or in an object store."""
    return str(path) if "://" in str(path) else Path(str(path)).absolute().as_uri()


def _compare_checksums(path: Path, found: Mapping[str, Any]) -> None:
    expected = _metadata(path, "checksums") or {}
    if any(int(checksum) != expected.get(name) for name, checksum in found.items()):
        raise UserError(f"The checkpoint {path} is damaged (its checksum does not match).")


def _metadata(path: Path, key: str) -> Any:
    with explain_failed_read(path):
        return json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"].get(key)


@contextlib.contextmanager
def explain_failed_read(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps a failed read in a bare Exception.
        if remote.is_outage(error):
            raise RunFailed(f"Cannot read the checkpoint {path}: {brief(error)}. Run the command again.") from error
        raise UserError(f"The checkpoint {path} is damaged ({brief(error)}).") from error


def _set_aside(directory: Path, step: int) -> None:
    (directory / str(step)).rename(directory / f"damaged-{step}-{int(time.time())}")


def _set_unreadable_aside(directory: Path) -> None:
    """Orbax's manager reads the small JSON files of every checkpoint as it starts, and fails on a damaged one."""
    for step in saved_steps(directory):
        metadata, metrics = (directory / str(step) / name for name in ("_CHECKPOINT_METADATA", "metrics/metrics"))
        if not _is_json(metadata):
            log.warning("%s is damaged, so that checkpoint is set aside.", metadata)
            _set_aside(directory, step)
        elif not _is_json(metrics):
            log.warning("%s is damaged, and is emptied. The checkpoint's weights stay usable.", metrics)
            metrics.parent.mkdir(exist_ok=True)
            metrics.write_text("{}")


def _is_json(path: Path) -> bool:
    try:
        return remote.request(path.exists) and json.loads(remote.request(path.read_bytes)) is not None
    except ValueError:
        return False


def _handlers() -> dict[str, Any]:
    # Floats hardly compress, and the attempt would take CPU time from training.
    return {name: ocp.PyTreeCheckpointHandler(use_compression=False) for name in ("model", "optimizer")}


def _variables(state: nnx.State) -> dict[str, nnx.Variable]:
    """Without the placeholders that optax leaves for parameters which another part of the optimizer updates."""
    return {".".join(map(str, path)): x for path, x in nnx.to_flat_state(state) if jax.tree.leaves(x)}


def _arrays(state: nnx.State) -> dict[str, Any]:
    return {path: variable.get_raw_value() for path, variable in _variables(state).items()}


def _assign(items: Mapping[str, nnx.State], values: Mapping[str, Mapping[str, Any]]) -> None:
    for name, state in items.items():
        for path, variable in _variables(state).items():
            variable.set_raw_value(values[name][path])


def _inspect(items: dict[str, Any]) -> tuple[bool, dict[str, int]]:
    """Whether all values are finite, and each item's sum of bit patterns, which is the same on every mesh."""
    is_finite, checksums = True, {}
    for name, tree in items.items():
        offloaded = [x for x in tree.values() if x.sharding.memory_kind == HOST_MEMORY]
        parts = [_inspect_arrays([x for x in tree.values() if x.sharding.memory_kind != HOST_MEMORY])]
        for x in offloaded:  # One at a time, since the device has no room for them all.
            on_device = jax.device_put(x, x.sharding.with_memory_kind("device"))
            parts.append(jax.block_until_ready(_inspect_arrays([on_device])))
        is_finite &= all(bool(finite) for finite, _ in parts)
        checksums[name] = sum(int(bits) for _, bits in parts) % 2**32
    return is_finite, checksums


@jax.jit
def _inspect_arrays(arrays: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    bits = [jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").sum(dtype=jnp.uint32) for x in arrays]
    return jnp.stack([jnp.isfinite(x).all() for x in arrays]).all(), jnp.stack(bits).sum()


def brief(error: BaseException) -> str:
    text = " ".join(str(error.__cause__ or error).split())
    return text.partition(" [source locations")[0][:300]
