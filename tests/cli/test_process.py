"""The compile cache. check_wheel.sh runs this file too, so it needs nothing else from the clone."""

import os
import subprocess
import sys
import zlib
from pathlib import Path


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGES = [
    lambda data: b"",
    lambda data: data[: len(data) // 2],
    lambda data: data[:-1],
    lambda data: bytes(len(data)),
    lambda data: flip(data, 0),
    lambda data: flip(data, len(data) // 2),
    lambda data: zlib.compress(b"whole, but no program"),
]
PROGRAMS = len(DAMAGES) + 1


def damage_and_mend(folder):
    from osic_jax.cli.process import prepare_for_jax

    prepare_for_jax()
    import jax
    import numpy as np

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))

    def hits():
        jax.clear_caches()  # Those in memory.
        events.clear()
        for i in range(PROGRAMS):
            assert jax.jit(lambda x, i=i: (x + i).sum())(np.ones(3)).item() == 3 * (1 + i)
        return events.count("/jax/compilation_cache/cache_hits")

    assert hits() == 0
    _, *entries = Path(folder).rglob("*-cache")
    for entry, damage in zip(entries, DAMAGES, strict=True):
        entry.write_bytes(damage(entry.read_bytes()))
    assert hits() <= 1
    hits()  # The start that met the damage may have lost programs that it had loaded by then.
    assert hits() == PROGRAMS


def test_damaged_entries_cost_only_time(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"JAX_PLATFORMS": "cpu", "OSIC_CACHE_DIR": str(tmp_path)}
    # In a process of its own, since the settings are for a whole process.
    code = f"import runpy, sys; runpy.run_path({__file__!r})['damage_and_mend'](sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "compilation cache" not in done.stderr, done.stderr
