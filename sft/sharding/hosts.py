"""Several processes that run one job."""

import importlib.util
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sft.config import Config
from sft.errors import UserError

THREADS_PER_SIMULATED_DEVICE = 8
GOOGLE = "0x1ae0"
"""The PCI vendor id of TPUs."""


def join_hosts(config: Config) -> None:
    """Joins the other processes of a job. A plain run on one machine contacts nothing."""
    _give_simulated_devices_threads()
    _keep_libtpu_idle()
    if jax.distributed.is_initialized():
        return
    keys = {key: getattr(config, key) for key in ("coordinator_address", "num_processes", "process_id")}
    missing = [key for key, value in keys.items() if value is None]
    if not missing:
        if keys["process_id"] >= keys["num_processes"]:
            raise UserError(f"process_id={config.process_id} must be below num_processes={config.num_processes}.")
        jax.distributed.initialize(**keys, cluster_detection_method="deactivate")
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        jax.distributed.initialize(**keys, cluster_detection_method="slurm")
    elif _may_be_a_tpu_pod():
        jax.distributed.initialize(**keys)
    elif len(missing) < len(keys):
        raise UserError(f"Several processes need {', '.join(keys)} together. Set {' and '.join(missing)} too.")


def _may_be_a_tpu_pod() -> bool:
    if hosts := os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in hosts
    # A Cloud TPU machine learns of its peers only from the metadata server, which its TPU library asks in any case.
    is_wanted = os.environ.get("JAX_PLATFORMS") != "cpu" and not os.environ.get("TPU_SKIP_MDS_QUERY")
    return _has_tpu_chips() and is_wanted and importlib.util.find_spec("libtpu") is not None


def _has_tpu_chips() -> bool:
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))


def _keep_libtpu_idle() -> None:
    """With no TPU, libtpu is here for `sft.plan`. Started by JAX, it would complain and ask a cloud for metadata."""
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    if not importlib.util.find_spec("libtpu") or _has_tpu_chips() or any(GOOGLE in v.read_text() for v in vendors):
        return
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if not (jax.config.values["jax_platforms"] or importlib.util.find_spec("jax_plugins")):
        jax.config.update("jax_platforms", "cpu")


def _give_simulated_devices_threads() -> None:
    """A CPU device blocks a pool thread in each collective. With a thread a device, two at once can deadlock."""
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


class Vote:
    """Lets any process stop all of them at the same step. Counted one call late, so the devices never wait for it."""

    def __init__(self, mesh: Mesh) -> None:
        self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._count = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._previous: jax.Array | int = 0

    def __call__(self, value: int) -> int:
        """The largest value that any process has given."""
        if jax.process_count() == 1:
            return value
        shape = (self._sharding.mesh.size,)
        votes = jax.make_array_from_callback(shape, self._sharding, lambda _: np.array([value], np.int32))
        result, self._previous = int(self._previous), self._count(votes)
        return result
