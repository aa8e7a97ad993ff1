"""Several processes that run one job: joining them, and keeping them in step."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sft.config.schema import ShardingKeys
from sft.config.units import GIB
from sft.errors import Interrupted, RunFailed, UserError
from sft.process import StopSignal, host_memory
from sft.sharding import cluster
from sft.sharding.tpu_flags import set_tpu_flags

log = logging.getLogger(__name__)

THREADS_PER_SIMULATED_DEVICE = 8

_stop_signal: ContextVar[StopSignal | None] = ContextVar("stop_signal", default=None)


@contextlib.contextmanager
def joined_hosts(config: ShardingKeys) -> Iterator[None]:
    """Joins the job's other processes. In the block, a signal to any of them stops all at their next `gather`."""
    join_hosts(config)
    if not jax.distributed.is_initialized():
        yield
        return
    with StopSignal("Stopping once the other hosts are at the same point.") as signal:
        token = _stop_signal.set(signal)
        try:
            yield
        finally:
            _stop_signal.reset(token)


def join_hosts(config: ShardingKeys) -> None:
    """Joins the other processes of a job. A single host never calls `jax.distributed.initialize`."""
    _configure_backends()
    if jax.distributed.is_initialized() or (arguments := _initialize_arguments(config)) is None:
        return
    # That service would catch SIGTERM, and only note it for a caller that asks.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**arguments)
    except RuntimeError as error:
        if not cluster.has_backend_started():
            raise RunFailed(f"Cannot join the job's other hosts: {error}") from error
        given = ", ".join(f"{key}={value!r}" for key, value in arguments.items() if value is not None)
        raise UserError(
            "This job has several hosts, but JAX started before they were joined. Restart Python on every host, and "
            f"run jax.distributed.initialize({given}) first, before jax.devices() or any other JAX call."
        ) from error
    except ValueError as error:
        raise UserError(
            f"Cannot find the job's other hosts: {error} Set coordinator_address, num_processes and process_id."
        ) from error


def work_alone() -> None:
    """Sets JAX up for a job of one process. One host cannot start a pod's chips by itself, so it takes its CPU."""
    _configure_backends()
    if not (jax.distributed.is_initialized() or cluster.has_backend_started()) and cluster.tpu_host_count() > 1:
        log.info("This host is part of a TPU pod, and this command runs on one host, so it uses the CPU.")
        jax.config.update("jax_platforms", "cpu")


def _initialize_arguments(config: ShardingKeys) -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`, or None if this process is the whole job."""
    keys = {key: getattr(config, key) for key in ("coordinator_address", "num_processes", "process_id")}
    missing = [key for key, value in keys.items() if value is None]
    if not missing:
        if keys["process_id"] >= keys["num_processes"]:
            raise UserError(f"process_id={config.process_id} must be below num_processes={config.num_processes}.")
        return keys | {"cluster_detection_method": "deactivate"} if keys["num_processes"] > 1 else None
    if config.num_processes == 1:
        return None
    if cluster.slurm_task_count() > 1:
        return keys | {"cluster_detection_method": "slurm", "local_device_ids": cluster.slurm_gpus()}
    if cluster.tpu_host_count() > 1:
        return keys
    if len(missing) < len(keys):
        raise UserError(f"Several processes need {', '.join(keys)} together. Set {' and '.join(missing)} too.")
    return None


def _configure_backends() -> None:
    _give_simulated_devices_threads()
    # By itself XLA lets a GPU offload only 64 GiB.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_memory() // GIB))
    if generation := cluster.tpu_generation():
        set_tpu_flags(generation)
    # libtpu and the CUDA plugin may be installed only for `sft.plan`. JAX would try to start them, and log the failure.
    if not jax.config.values["jax_platforms"] and cluster.has_only_cpus():
        jax.config.update("jax_platforms", "cpu")


def _give_simulated_devices_threads() -> None:
    """Enlarges the thread pool: each collective blocks a thread on each CPU device, so two at once can deadlock."""
    flag = re.search(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    devices = int(flag[1]) if flag else jax.config.values["jax_num_cpu_devices"]
    if devices > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, THREADS_PER_SIMULATED_DEVICE * devices)))


def is_leader() -> bool:
    """Whether this process is the one that writes logs."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def gather(value: Any) -> list[Any]:
    """Every process's `value`, by process index. It must be JSON data, and every process must make the call."""
    if jax.process_count() == 1:
        return [value]
    signal = _stop_signal.get()
    text = json.dumps([signal.number if signal else 0, value]).encode()
    with jax.set_mesh(None):
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        padded = text.ljust(2 ** longest.bit_length())  # Each new length is compiled anew.
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    numbers, values = zip(*(json.loads(row.tobytes()) for row in rows), strict=True)
    if number := max(numbers):
        raise Interrupted(f"Stopped by a signal to host {numbers.index(number)}.", number)
    return list(values)


def stop_if_signalled() -> bool:
    """For a long loop that has no other `gather`: raises on all hosts once any has got a signal, and else is False."""
    return any(gather(False))


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """An error in the block on any host is raised on all of them. The others would otherwise wait for it for ever."""
    try:
        yield
    except Exception as error:
        gather([isinstance(error, UserError), str(error) or repr(error)])
        raise
    for host, failure in enumerate(gather(None)):
        if failure:
            raise (UserError if failure[0] else RunFailed)(f"On host {host}: {failure[1]}")


def on_leader(action: Callable[[], Any]) -> Any:
    """Runs `action` on process 0 alone. Every process gets its result, which must be JSON data, or its error."""
    with fail_together():
        result = action() if is_leader() else None
    return gather(result)[0]


class MaxOverHosts:
    """Lets any process make all of them act at the same step. A value arrives one call late, so no device waits."""

    def __init__(self, mesh: Mesh) -> None:
        self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._maximum = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._previous: jax.Array | int = 0

    def __call__(self, value: int) -> int:
        """The largest value that any process has given."""
        if jax.process_count() == 1:
            return value
        shape = (self._sharding.mesh.size,)
        values = jax.make_array_from_callback(shape, self._sharding, lambda _: np.array([value], np.int32))
        result, self._previous = int(self._previous), self._maximum(values)
        return result
