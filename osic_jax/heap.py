"""Tunes glibc's heap for XLA on a CPU, which allocates a program's scratch memory anew at every call."""

import ctypes
import importlib.util
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_NOTABLE_GROWTH = 100_000_000  # Bytes. Less is not worth the fresh pages that a release costs.

_glibc: ctypes.CDLL | None = None  # Set once the heap keeps what is freed.
_highest_end = 0


def reuse_freed_memory() -> None:
    """Spares each call fresh pages. Must come before JAX starts its threads. A GPU build is left alone."""
    global _glibc
    if platform.libc_ver()[0] == "glibc" and importlib.util.find_spec("jax_plugins") is None:
        _glibc = ctypes.CDLL(None)
        _glibc.sbrk.restype = ctypes.c_size_t
        _glibc.mallopt(_M_ARENA_MAX, 1)  # Only the main arena can keep large blocks.
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never: a step through Swin frees gigabytes.


def release_stranded_memory() -> None:
    """Call it between programs. If the heap has grown, its free blocks did not fit, so their pages go back.

    A freed block is often too small for its own successor, since glibc asks for some bytes more to align one.
    """
    global _highest_end
    if _glibc and (end := _glibc.sbrk(ctypes.c_ssize_t(0))) > _highest_end + _NOTABLE_GROWTH:
        _glibc.malloc_trim(ctypes.c_size_t(0))
        _highest_end = end  # From before the trim, or growing back would count as growth at every step.
