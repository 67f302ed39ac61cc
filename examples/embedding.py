"""An embedding in DMSE's place: a few learnt queries gather what they need from the last sight.

The decoder then attends to `tokens` tokens, however large the backbone's grid is.

    osic --config cpu_xe --config.data.path=FOLDER \\
        --config.model.embedding.name=examples.embedding:Resampler --config.model.embedding.options.tokens=16
"""

from collections.abc import Sequence

import jax
from flax import nnx
from jaxtyping import Array, Float


class Resampler(nnx.Module):
    def __init__(self, sights: Sequence[tuple[int, int]], width: int, *, rngs: nnx.Rngs, tokens: int = 16) -> None:
        """`sights` lists each one's side and channels, from the shallowest to the deepest."""
        side, channels = sights[-1]
        self.project = nnx.Linear(channels, width, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((side * side, width)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.queries = nnx.Param(rngs.normal((tokens, width)))

    def __call__(self, grids: Sequence[Float[Array, "B h h c"]], key: Array | None) -> Float[Array, "B T D"]:
        """`key` is None outside cross-entropy training."""
        batch, _, _, channels = grids[-1].shape
        patches = self.norm(self.project(grids[-1].reshape(batch, -1, channels)) + self.positions[...])
        scores = self.queries[...] @ patches.mT * patches.shape[-1] ** -0.5
        return jax.nn.softmax(scores) @ patches
