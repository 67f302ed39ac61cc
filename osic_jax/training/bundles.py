"""Keeps a model's biases, gains and other small arrays end to end in two vectors while it trains.

They are two thirds of its arrays, and each would cost a GPU kernels of its own. Only the optimiser knows of this.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from osic_jax.model.paths import BACKBONE, HEAD, MATRICES, as_backbone


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _split(whole: Array, sizes: tuple[int, ...]) -> list[Array]:
    """The offsets are hidden from XLA. Compiled in, they would make each block's kernels differ from the next one's."""
    starts = (jax.lax.optimization_barrier(jnp.uint32(start)) for start in np.cumsum((0, *sizes[:-1])))
    return [jax.lax.dynamic_slice_in_dim(whole, start, size) for start, size in zip(starts, sizes, strict=True)]


_split.defvjp(lambda whole, sizes: (_split(whole, sizes), None), lambda _, __, pieces: (jnp.concatenate(pieces),))


class Bundles:
    def __init__(self, shapes: Mapping[str, Any]) -> None:
        """`shapes` are those of the arrays that train."""
        small = {path: like.shape for path, like in shapes.items() if path not in MATRICES}
        self._members = as_backbone({"vectors": BACKBONE.select(small)}) | {"vectors": HEAD.select(small)}

    def pack(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """On the host. `arrays` has all of a bundle's members, or none."""
        packed = dict(arrays)
        for bundle, members in self._members.items():
            if pieces := [np.ravel(packed.pop(path)) for path in members if path in packed]:
                packed[bundle] = np.concatenate(pieces)
        return packed

    def unpack(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Within a program, or else on the host."""
        unpacked = dict(arrays)
        for bundle, members in self._members.items():
            if bundle in unpacked:
                whole = unpacked.pop(bundle)
                sizes = tuple(math.prod(shape) for shape in members.values())
                is_traced = isinstance(whole, jax.core.Tracer)
                pieces: Any = _split(whole, sizes) if is_traced else np.split(np.array(whole), np.cumsum(sizes)[:-1])
                unpacked |= {path: x.reshape(shape) for (path, shape), x in zip(members.items(), pieces, strict=True)}
        return unpacked
