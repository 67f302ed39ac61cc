"""Settings that reach the whole process. The command line makes them; as a library we leave them alone."""

import contextlib
import ctypes
import importlib.util
import os
import platform

from osic_jax.files import cache_dir

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def reuse_freed_memory() -> None:
    """On a CPU, XLA allocates a step's scratch memory anew each time, and glibc would map fresh pages for it.

    Must come before JAX starts its threads. A GPU build is left alone.
    """
    if platform.libc_ver()[0] == "glibc" and importlib.util.find_spec("jax_plugins") is None:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Only the main arena can keep large blocks.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # Never: a step through Swin frees gigabytes.


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already."""
    import jax

    folder = cache_dir() / "compiled"
    with contextlib.suppress(OSError):  # Without a cache, starting is only slower.
        folder.mkdir(parents=True, exist_ok=True)
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ and os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def prepare_for_jax() -> None:
    reuse_freed_memory()
    _keep_compiled_programs()
