"""Pretrained tensors on their way to our parameters, with every one accounted for."""

import re
from collections.abc import Callable, Iterable, Mapping

import ml_dtypes
import numpy as np
from jaxtyping import Float

from osic_jax.errors import OsicError


class Tensors:
    """Moves tensors from a file's names and layouts to `converted`, which has ours. It reads only those taken."""

    def __init__(self, source: str, names: Iterable[str], read: Callable[[str], np.ndarray]) -> None:
        self._source = source
        self._read = read
        self.left = {name: name for name in names}  # From each one's name by now to its name in the file.
        self.converted: dict[str, np.ndarray] = {}

    def error(self, what: str) -> OsicError:
        return OsicError(f"The weights in {self._source} don't fit the architecture: {what}.")

    def rename(self, pattern: str, replacement: str | Callable[[re.Match[str]], str]) -> None:
        renamed: dict[str, str] = {}
        for name, stored in self.left.items():
            if (other := renamed.setdefault(re.sub(pattern, replacement, name), stored)) != stored:
                raise self.error(f"{stored} and {other} are for the same place")
        self.left = renamed

    def discard(self, pattern: str) -> None:
        self.left = {name: stored for name, stored in self.left.items() if not re.search(pattern, name)}

    def take_as_stored(self, name: str, axes: int | None = None) -> np.ndarray:
        if name not in self.left:
            raise self.error(f"{name} is missing")
        value = self._read(self.left.pop(name))
        if axes is not None and (value.ndim != axes or not value.size):
            raise self.error(f"{name} has shape {value.shape}")
        return _as_float(value)

    def take(self, name: str, axes: int | None = None) -> np.ndarray:
        """Returns the tensor in float32, to compute with."""
        return self.take_as_stored(name, axes).astype(np.float32, copy=False)

    def norm(self, ours: str, theirs: str) -> None:
        self.converted[f"{ours}.scale"] = self.take(f"{theirs}.weight")
        self.converted[f"{ours}.bias"] = self.take(f"{theirs}.bias")

    def kernel(self, *theirs: str, equal_outputs: bool = True) -> Float[np.ndarray, "inputs outputs"]:
        """Joins linear layers side by side, as queries, keys and values are. They keep their stored type."""
        weights = [self.take_as_stored(f"{name}.weight", 2) for name in theirs]
        if len({weight.shape if equal_outputs else weight.shape[1] for weight in weights}) > 1:
            raise self.error(f"{', '.join(theirs)} differ in shape")
        is_mixed = len({weight.dtype for weight in weights}) > 1  # As where an adapter was merged into one.
        joined = np.concatenate([weight.astype(np.float32) for weight in weights] if is_mixed else weights)
        # As integers, which NumPy moves much faster than bfloat16.
        return np.ascontiguousarray(joined.view(f"u{joined.itemsize}").T).view(joined.dtype)

    def linear(self, ours: str, *theirs: str, bias: bool = True) -> None:
        self.converted[f"{ours}.kernel"] = self.kernel(*theirs)
        if bias:
            self.converted[f"{ours}.bias"] = np.concatenate([self.take(f"{name}.bias", 1) for name in theirs])

    def patch_embedding(self, ours: str, theirs: str, bias: bool = True) -> None:
        """A convolution whose stride is its size is a linear map of folded patches."""
        weight = self.take(f"{theirs}.weight", 4)
        self.converted[f"{ours}.kernel"] = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
        if bias:
            self.converted[f"{ours}.bias"] = self.take(f"{theirs}.bias")

    def finish(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        if names := sorted([*self.left, *self.converted.keys() - shapes]):
            raise self.error(f"{len(names)} tensors have no place in it ({', '.join(names[:3])})")
        for name, shape in shapes.items():
            if name not in self.converted:
                raise self.error(f"{name} is missing")
            if self.converted[name].shape != shape:
                raise self.error(f"{name} has shape {self.converted[name].shape}, not {shape}")
        return {name: _as_float(np.asarray(self.converted[name], order="C")) for name in shapes}


def _as_float(value: np.ndarray) -> np.ndarray:
    return value if value.dtype in (np.float16, ml_dtypes.bfloat16) else value.astype(np.float32, copy=False)


def resample(table: Float[np.ndarray, "old*old c"], matrix: Float[np.ndarray, "new old"]) -> Float[np.ndarray, "T c"]:
    """Applies an interpolation matrix along both axes of a square grid that is stored row by row."""
    new, old = matrix.shape
    grid = np.einsum("ih,jw,hwc->ijc", matrix, matrix, table.reshape(old, old, -1), optimize=True)
    return grid.reshape(new * new, -1).astype(np.float32)
