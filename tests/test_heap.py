import importlib.util
import platform
import subprocess
import sys

import pytest

SCRIPT = """
from osic_jax.heap import release_stranded_memory, reuse_freed_memory

def megabytes_after_freeing(size):
    block = b"x" * size
    del block
    release_stranded_memory()
    return next(int(line.split()[1]) // 1000 for line in open("/proc/self/status") if line.startswith("VmRSS"))

reuse_freed_memory()
print(megabytes_after_freeing(300_000_000), megabytes_after_freeing(300_000_000))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or importlib.util.find_spec("jax_plugins"), reason="Left alone.")
def test_freed_memory_is_kept_unless_the_heap_has_grown():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    after_growth, otherwise = map(int, done.stdout.split())
    assert after_growth < 150
    assert otherwise > 300
