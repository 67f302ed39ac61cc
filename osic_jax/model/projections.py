"""Plain embeddings in DMSE's place. Each reads the last sight alone."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.errors import OsicError
from osic_jax.model.layers import Compute, DropoutKey, fold, linear, lora
from osic_jax.model.patches import Patches, patch_tokens


class LastSight(nnx.Module):
    """The paper's baseline: a linear map of each patch token."""

    def __init__(self, channels: int, width: int, compute: Compute, *, rngs: nnx.Rngs) -> None:
        self.out = linear(channels, width, compute, rngs)

    def __call__(
        self, sights: Sequence[Float[Array, "B h h c"]], key: DropoutKey = None, patches: Patches = None
    ) -> Float[Array, "B T D"]:
        return self.out(patch_tokens(sights[-1], patches)).astype(jnp.float32)


class PixelShuffle(nnx.Module):
    """Joins each square of `factor` x `factor` patch tokens into one, with a linear map that has no bias."""

    def __init__(
        self,
        sight: tuple[int, int],
        width: int,
        compute: Compute,
        *,
        rngs: nnx.Rngs,
        factor: int = 2,
        lora_rank: int = 0,
    ) -> None:
        side, channels = sight
        if type(factor) is not int or factor < 1 or side % factor:
            raise OsicError(
                f"model.embedding.options.factor ({factor}) must divide the side of the backbone's grid ({side})."
            )
        self.factor = factor
        self.out = linear(channels * factor**2, width, compute, rngs, bias=False)
        self.lora = lora(channels * factor**2, width, lora_rank, compute, rngs)

    def __call__(
        self, sights: Sequence[Float[Array, "B h h c"]], key: DropoutKey = None, patches: Patches = None
    ) -> Float[Array, "B T D"]:
        tokens = patch_tokens(fold(sights[-1], self.factor), patches)
        x = self.out(tokens).astype(jnp.float32)
        return x if self.lora is None else x + self.lora(tokens)
