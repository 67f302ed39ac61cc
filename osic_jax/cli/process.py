"""Settings that reach the whole process. The command line makes them; as a library we leave them alone."""

import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Iterator
from typing import Any

from osic_jax.files import cache_dir
from osic_jax.heap import reuse_freed_memory

# What imports and tracing make lasts until exit, and by default the collector would visit it again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def free_each_step_before_the_next() -> None:
    """A CPU step that runs in the background frees its scratch memory too late for the next one to reuse it.

    A run would then hold it two to five times. Must come before JAX looks for devices.
    """
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already."""
    import jax

    folder = cache_dir() / "compiled"
    with contextlib.suppress(OSError):  # Without a cache, starting is only slower.
        folder.mkdir(parents=True, exist_ok=True)
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ and os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
            _expect_damaged_programs()
            # XLA's own files there would not be mended as JAX's are.
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


@functools.cache
def _expect_damaged_programs() -> None:
    """A kill or a full disk can spoil an entry of JAX's cache. JAX then compiles anew, and warns at every start.

    It never overwrites the entry, nor says which one it was, so that warning empties our own cache instead.
    """
    show = warnings.showwarning

    def show_or_clear(message: Warning | str, *details: Any) -> None:
        if not str(message).startswith("Error reading persistent compilation cache entry"):
            show(message, *details)
            return
        for entry in (cache_dir() / "compiled").glob("*-cache"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = show_or_clear  # type: ignore[assignment]


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """Around a command whose start matters."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.freeze()  # Which spares the collections at exit too.
        gc.set_threshold(*thresholds)


def prepare_for_jax() -> None:
    reuse_freed_memory()
    _keep_compiled_programs()
