"""Settings that reach the whole process. The command line makes them; as a library we leave them alone."""

import contextlib
import ctypes
import importlib.util
import os
import platform

from osic_jax.files import cache_dir

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_GPU_FLAGS = {"xla_gpu_enable_triton_gemm": "false", "xla_gpu_autotune_level": "0"}


def _has_gpu_build() -> bool:
    return importlib.util.find_spec("jax_plugins") is not None


def _reuse_freed_memory() -> None:
    """On a CPU, XLA allocates a step's scratch memory anew each time, and glibc would map fresh pages for it."""
    if platform.libc_ver()[0] == "glibc" and not _has_gpu_build():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Only the main arena can keep large blocks.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # Never: a step through Swin frees gigabytes.


def _skip_kernel_trials() -> None:
    """On a GPU, XLA would compile and time many kernels for each product, which takes minutes."""
    if _has_gpu_build():
        given = os.environ.get("XLA_FLAGS", "")
        if not given or given.lstrip().startswith("-"):  # Otherwise it names a file of flags.
            ours = [f"--{name}={value}" for name, value in _GPU_FLAGS.items() if name not in given]
            os.environ["XLA_FLAGS"] = " ".join([*ours, given]).strip()


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already."""
    import jax

    folder = cache_dir() / "compiled"
    with contextlib.suppress(OSError):  # Without a cache, starting is only slower.
        folder.mkdir(parents=True, exist_ok=True)
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ and os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def tune_for_speed() -> None:
    """Must come before JAX starts its threads."""
    _reuse_freed_memory()
    _skip_kernel_trials()


def prepare_for_jax() -> None:
    tune_for_speed()
    _keep_compiled_programs()
