"""Dynamic multi-sight embedding: equations 1 and 2."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.layers import Compute, DropoutKey, average_pool, fold, linear
from osic_jax.model.patches import Patches, patch_tokens

_REDUCTION = 16
# At equal gains the last sight, which holds most of the meaning, would start as a quarter of the signal.
_EARLY_SIGHTS_FIRST_GAIN = 0.1


class DMSE(nnx.Module):
    """Weighs the channels of all the sights by their salience for this image.

    `sights` gives each one's side and channels. `merge` brings them to the last one's grid: "patch"
    moves each patch into the channel axis, as Swin does, and "pool" averages it.
    """

    def __init__(
        self,
        sights: Sequence[tuple[int, int]],
        width: int,
        merge: str = "patch",
        compute: Compute = Compute(),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.merge = merge
        self.grid = sights[-1][0]
        inputs = [c * (side // self.grid) ** 2 if merge == "patch" else c for side, c in sights]
        joined = len(sights) * width
        self.embeds = nnx.List([linear(channels, width, compute, rngs) for channels in inputs])
        gains = [_EARLY_SIGHTS_FIRST_GAIN] * (len(sights) - 1) + [1]
        self.embed_norms = nnx.List([LayerNorm(width, first_scale=gain) for gain in gains])
        self.squeeze = linear(joined, max(1, joined // _REDUCTION), compute, rngs)
        self.excite = linear(max(1, joined // _REDUCTION), joined, compute, rngs)
        self.norm = LayerNorm(joined)
        self.out = linear(joined, width, compute, rngs)

    def join(self, sights: Sequence[Float[Array, "B h h c"]], patches: Patches = None) -> Float[Array, "B T 4*D"]:
        """Returns the paper's M."""
        embedded = []
        for x, embed, norm in zip(sights, self.embeds, self.embed_norms, strict=True):
            side = x.shape[1]
            if side > self.grid:
                x = fold(x, side // self.grid) if self.merge == "patch" else average_pool(x, self.grid)
            embedded.append(norm(embed(patch_tokens(x, patches))))
        return jnp.concatenate(embedded, axis=-1)

    def salience(self, m: Float[Array, "B T 4*D"]) -> Float[Array, "B 1 4*D"]:
        """Equation 1."""
        return jax.nn.sigmoid(self.excite(jax.nn.relu(self.squeeze(m.mean(1, keepdims=True)))))

    def __call__(
        self, sights: Sequence[Float[Array, "B h h c"]], key: DropoutKey = None, patches: Patches = None
    ) -> Float[Array, "B T D"]:
        """Equation 2, then a projection to the model's width. It has no dropout, and so no use for `key`."""
        m = self.join(sights, patches)
        return self.out(self.norm(m * self.salience(m)) + m).astype(jnp.float32)
