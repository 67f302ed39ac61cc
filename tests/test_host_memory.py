from types import SimpleNamespace

import pytest

from osic_jax import devices

MIB = 2**20


@pytest.mark.parametrize(
    ("cgroup", "files", "slurm", "expected"),
    [
        (None, {}, {}, 100),
        ("0::/", {"memory.max": "max"}, {}, 100),
        ("0::/", {"memory.max": 8 * MIB}, {}, 8),
        ("0::/job/step", {"job/memory.max": 6 * MIB, "job/step/memory.max": "max"}, {}, 6),
        ("3:cpu:/a\n2:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 4 * MIB}, {}, 4),
        ("2:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, 100),
        (None, {}, {"MEM_PER_NODE": 16}, 16),
        (None, {}, {"MEM_PER_NODE": 0}, 100),
        (None, {}, {"MEM_PER_CPU": 4, "CPUS_ON_NODE": 3}, 12),
    ],
)
def test_the_smallest_limit_counts(cgroup, files, slurm, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * MIB))
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.setenv(f"SLURM_{name}", str(slurm.get(name, "")))
    contents = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    if cgroup:
        contents["proc/self/cgroup"] = cgroup
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert devices.host_memory(tmp_path) == expected * MIB


def test_a_cpu_plans_for_half_of_it(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "64")
    mesh = devices.DeviceMesh()
    assert mesh.memory() * mesh.devices == 32 * MIB
