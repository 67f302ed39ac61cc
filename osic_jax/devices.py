"""The devices and hosts that a job runs on, and how arrays are laid out over them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from osic_jax.errors import OsicError

_SMALLEST_SHARDED = 256  # Gathering a smaller array costs more than keeping it whole.
# On an H200 these two halved the time to compile, and slowed no step. Other platforms ignore them.
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_SHARE_OF_HOST_MEMORY = 0.5

# A step calls the reward through a CPU device, which JAX_PLATFORMS=cuda would hide. JAX reads this at its first use.
_ASKED_PLATFORMS = jax.config.jax_platforms  # type: ignore[attr-defined]
if _ASKED_PLATFORMS and "cpu" not in _ASKED_PLATFORMS.split(","):
    jax.config.update("jax_platforms", f"{_ASKED_PLATFORMS},cpu")


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a whole program. Its float32 products are exact, where a card would round them to TF32."""

    @functools.wraps(function)
    def exact(*args: Any) -> Any:
        asked = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        with jax.default_matmul_precision(asked or "highest"):
            return function(*args)

    return jax.jit(exact, compiler_options=_COMPILER_OPTIONS, **options)


def join_cluster(coordinator: str, processes: int, process_id: int) -> None:
    """Joins the other processes of this job, if it has any. Must come before the first use of a device."""
    if jax.distributed.is_initialized():
        return
    # That service would swallow a SIGTERM that comes before the loop listens for it.
    jax.config.update("jax_enable_preemption_service", False)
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


def all_devices() -> list[Any]:
    """Returns the devices to compute on. The CPU that was added for the host's work never stands in for them."""
    try:
        return jax.devices(None if "cpu" in (_ASKED_PLATFORMS or "cpu") else _ASKED_PLATFORMS.split(",")[0])
    except RuntimeError as error:
        raise OsicError(f"JAX_PLATFORMS={_ASKED_PLATFORMS} names a device that JAX can't use: {error}") from error


def describe_devices() -> str:
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {all_devices()[0].device_kind}{hosts}"


def _generation(device: Any) -> int | None:
    """Returns an NVIDIA card's major compute capability."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else None


def choose_precision(asked: str, device: Any) -> str:
    """On a card `auto` is float16: as fast as bfloat16, and on a pretrained Swin several times as exact."""
    if asked != "auto":
        return asked
    if device.platform == "cpu":
        return "float32"
    generation = _generation(device)
    return "bfloat16" if generation is None else "float16" if generation >= 7 else "float32"


@contextlib.contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise
        raise OsicError(f"The device ran out of memory ({str(error).splitlines()[0][:200]}).\n{advice}") from error


def host_memory(root: Path = Path("/")) -> int:
    """Returns the machine's bytes, or fewer if a container or SLURM allows fewer."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits(root)]
    # A cluster may enforce these by polling, with no cgroup. 0 asks for the whole node.
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20)
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"]) * 2**20)
    return min(limit for limit in limits if limit > 0)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yields the memory limits of our group and of each above it, in either version of cgroups."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        folder = Path(group.lstrip("/"))
        for level in (folder, *folder.parents):
            with contextlib.suppress(OSError, ValueError):  # A level may be hidden from us, or say "max".
                yield int((root / "sys/fs/cgroup" / controllers / level / name).read_text())


class DeviceMesh:
    """Data parallelism over all devices. With `shard_parameters`, each also holds only a slice of the weights."""

    def __init__(self, shard_parameters: bool = False, devices: Sequence[Any] | None = None) -> None:
        # In order of host, so that a host's share of a batch is one run of rows.
        ordered = sorted(devices or all_devices(), key=lambda device: (device.process_index, device.id))
        self.device = ordered[0]
        self.devices = len(ordered)
        self.host, self.hosts = jax.process_index(), jax.process_count()
        self._jax_mesh = jax.sharding.Mesh(np.array(ordered), ("data",), axis_types=(AxisType.Auto,))
        self._shard_parameters = shard_parameters
        self.whole = NamedSharding(self._jax_mesh, PartitionSpec())

    def along(self, axis: int) -> NamedSharding:
        return NamedSharding(self._jax_mesh, PartitionSpec(*[None] * axis, "data"))

    def for_state(self, tree: Any) -> Any:
        """Returns the sharding of each weight or optimiser array in `tree`."""

        def sharding(array: Any) -> NamedSharding:
            axes = [axis for axis, size in enumerate(array.shape) if size % self.devices == 0]
            sharded = self._shard_parameters and axes and len(array.shape) > 1 and array.size >= _SMALLEST_SHARDED
            return self.along(axes[0]) if sharded else self.whole

        return jax.tree.map(sharding, tree)

    def put_state(self, tree: Any) -> Any:
        """Moves arrays that every host has in full to the devices."""

        def put(array: Any, sharding: NamedSharding) -> jax.Array:
            if getattr(array, "sharding", None) == sharding:
                return array
            # A copy, since a CPU device would share the memory, and steps overwrite their state.
            array = np.asarray(array)
            return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))

        return jax.tree.map(put, tree, self.for_state(tree))

    def put_share(self, tree: Any, axis: int = 0) -> Any:
        """Joins each host's own rows along `axis` into arrays on the devices."""
        if self.hosts == 1:
            return jax.device_put(tree, self.along(axis))
        return jax.tree.map(lambda array: jax.make_array_from_process_local_data(self.along(axis), array), tree)

    def on_each_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Within a compiled program, calls `function` on each device's own rows of its arguments."""
        rows = PartitionSpec("data")
        return jax.shard_map(function, mesh=self._jax_mesh, in_specs=rows, out_specs=rows, check_vma=False)

    def memory(self) -> float:
        """Returns the bytes that a job may use on the smallest device. Every host must call this together."""
        host = _SHARE_OF_HOST_MEMORY * host_memory()
        local = jax.local_devices()
        least = min((device.memory_stats() or {}).get("bytes_limit", host / len(local)) for device in local)
        return least if self.hosts == 1 else float(multihost_utils.process_allgather(np.float32(least)).min())

    def on_any_host(self, flag: bool) -> bool:
        """Every host must call this at the same point."""
        return flag if self.hosts == 1 else bool(multihost_utils.process_allgather(np.array(flag)).any())
