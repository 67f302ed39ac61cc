"""Patch dropout: in training an image is cut down to a few of its patch tokens, drawn anew at each step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

Patches = Int[Array, "B K"] | None  # The tokens that are kept. None is all.

_STREAM = 2**30  # Apart from all that sampling takes from the same keys.


class PatchDropout(NamedTuple):
    keys: Key[Array, "B"]
    keep: int  # Tokens an image. 0 is all.

    def draw(self, tokens: int) -> Patches:
        if not 0 < self.keep < tokens:
            return None
        shuffled = jax.vmap(lambda key: jax.random.permutation(jax.random.fold_in(key, _STREAM), tokens))(self.keys)
        return shuffled[:, : self.keep]


def patch_tokens(grid: Float[Array, "B ... c"], patches: Patches = None) -> Float[Array, "B T c"]:
    tokens = grid.reshape(grid.shape[0], -1, grid.shape[-1])
    return tokens if patches is None else jnp.take_along_axis(tokens, patches[..., None], axis=1)
