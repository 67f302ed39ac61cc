"""The devices and hosts that a job runs on, and how arrays are laid out over them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from osic_jax.config import Values
from osic_jax.errors import OsicError
from osic_jax.model.layers import Compute

_SMALLEST_SHARDED = 256  # Gathering a smaller array costs more than keeping it whole.


def join_cluster(coordinator: str, processes: int, process_id: int) -> None:
    """Joins the other processes of this job, if it has any. Must come before the first use of a device."""
    if jax.distributed.is_initialized():
        return
    if coordinator and processes > 1:
        loopback = coordinator.startswith(("127.", "localhost:", "[::1]"))
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if loopback else None,
        )
    # The step's count, not the job's: a batch script that runs us without srun is one process.
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        jax.distributed.initialize(coordinator or None, cluster_detection_method="slurm")


def describe_devices() -> str:
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def _generation(device: Any) -> int | None:
    """An NVIDIA card's major compute capability."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else None


def choose_precision(asked: str, device: Any) -> str:
    """Turns `auto` into the fastest precision that `device` has."""
    if asked != "auto":
        return asked
    if device.platform == "cpu":
        return "float32"
    generation = _generation(device)
    return "bfloat16" if generation is None or generation >= 8 else "float16" if generation == 7 else "float32"


def choose_compute(values: Values, devices: Sequence[Any]) -> Compute:
    dtype = choose_precision(values["train.precision"], devices[0])
    # cuDNN's attention is first tried on one device, which says nothing of how it would be partitioned.
    fused = dtype != "float32" and len(devices) == 1 and (_generation(devices[0]) or 0) >= 8
    return Compute(dtype, values["train.remat"], "cudnn" if fused and values["train.attention"] == "auto" else None)


@contextlib.contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise
        raise OsicError(f"The device ran out of memory ({str(error).splitlines()[0][:200]}).\n{advice}") from error


class Layout:
    """Data parallelism over all devices. With `shard_parameters`, each also holds only a slice of the weights."""

    def __init__(self, shard_parameters: bool = False) -> None:
        self.devices, self.host, self.hosts = jax.device_count(), jax.process_index(), jax.process_count()
        # In order of host, so that a host's share of a batch is one run of rows.
        ordered = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        self._mesh = jax.sharding.Mesh(np.array(ordered), ("data",), axis_types=(AxisType.Auto,))
        self._shard_parameters = shard_parameters
        self.whole = NamedSharding(self._mesh, PartitionSpec())

    def along(self, axis: int) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "data"))

    def for_state(self, tree: Any) -> Any:
        """The sharding of each weight or optimiser array in `tree`."""

        def sharding(array: Any) -> NamedSharding:
            axes = [axis for axis, size in enumerate(array.shape) if size % self.devices == 0]
            sharded = self._shard_parameters and axes and array.size >= _SMALLEST_SHARDED
            return self.along(axes[0]) if sharded else self.whole

        return jax.tree.map(sharding, tree)

    def put_state(self, tree: Any) -> Any:
        """From arrays that every host has in full."""

        def put(array: Any, sharding: NamedSharding) -> jax.Array:
            if getattr(array, "sharding", None) == sharding:
                return array
            # A copy, since a CPU device would share the memory, and steps overwrite their state.
            array = np.asarray(array)
            return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))

        return jax.tree.map(put, tree, self.for_state(tree))

    def put_share(self, tree: Any, axis: int = 0) -> Any:
        """From each host's own rows along `axis`."""
        if self.hosts == 1:
            return jax.device_put(tree, self.along(axis))
        return jax.tree.map(lambda array: jax.make_array_from_process_local_data(self.along(axis), array), tree)

    def own_share(self, array: jax.Array) -> np.ndarray:
        """This host's rows of an array that is sharded along its first axis."""
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])

    def on_any_host(self, flag: bool) -> bool:
        """Every host must call this at the same point."""
        return flag if self.hosts == 1 else bool(multihost_utils.process_allgather(np.array(flag)).any())
