"""Writes weights as safetensors, whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from osic_jax.files import fresh_partial_beside


def write_tensors(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Straight from the arrays: `safetensors.numpy.save` would first make two copies of them in memory."""
    folder = fresh_partial_beside(file)  # The library has a temporary file of its own, which a kill leaves behind.
    folder.mkdir(parents=True)
    partial = folder / file.name
    try:
        safetensors.numpy.save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, partial)
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            partial.chmod(folder.stat().st_mode & 0o666)  # The library ignores the umask, and lets no colleague read.
        partial.replace(file)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {file.name}. {error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
