"""Weights as safetensors files. A run stores its frozen ones so, once, and its checkpoints name them by digest."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from osic_jax.data.feature_cache import weights_digest
from osic_jax.errors import OsicError
from osic_jax.files import fresh_partial_beside


def write_tensors(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes the file whole or not at all. `safetensors.numpy.save` would make two copies of the arrays in memory."""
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


def digest_of(weights: Mapping[str, np.ndarray]) -> str:
    return weights_digest(weights)[:16]


def frozen_file(folder: Path, digest: str) -> Path:
    if not re.fullmatch("[0-9a-f]+", digest):
        raise ValueError(f"{digest!r:.40} is no digest")
    return folder / f"frozen-{digest}.safetensors"


def read_frozen(file: Path) -> dict[str, np.ndarray]:
    try:
        weights = safetensors.numpy.load_file(file, backend="pread")  # A mapped file would be a second copy.
    except (OSError, safetensors.SafetensorError):
        weights = {}
    if file != frozen_file(file.parent, digest_of(weights)):
        raise OsicError(
            f"{file} is missing or damaged, and the run's checkpoints need it: it holds the weights that don't train.\n"
            "To make it again, start the same training in another --workdir with --config.train.max_steps=1, and copy "
            "the file of that name."
        )
    return weights


def remove_frozen(folder: Path, keep: Collection[str | None]) -> None:
    for file in folder.glob("frozen-*.safetensors"):
        if file.stem.removeprefix("frozen-") not in keep:
            file.unlink()
