"""The Swin Transformer (Liu et al., 2021), without its classifier. A sight is a stage's output."""

import itertools
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.kernels.reorder import reorder
from osic_jax.model.layers import (
    Compute,
    DropoutKey,
    FeedForward,
    PartKey,
    SelfAttention,
    exact_gelu,
    fold,
    kept,
    linear,
    run_block,
)
from osic_jax.model.protocols import IMAGENET_MEAN, IMAGENET_STD, RGB

# The reference code's value. It is small enough that trained weights can see through it a little,
# so parity needs exactly this.
_ACROSS_THE_SEAM = -100.0


@dataclass(frozen=True)
class SwinConfig:
    width: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: int = 7
    image_size: int = 224
    patch: int = 4
    drop_path: float = field(default=0.1, repr=False)  # The repr keys cached features, which drop no path.
    mean: RGB = IMAGENET_MEAN
    std: RGB = IMAGENET_STD
    resize_filter: str = "bicubic"

    def build(self, compute: Compute, rngs: nnx.Rngs) -> "Swin":
        return Swin(self, compute, rngs=rngs)

    @property
    def sights(self) -> list[tuple[int, int]]:
        """Each sight's side and channels."""
        return [(self.image_size // self.patch >> i, self.width << i) for i in range(len(self.depths))]


def _relative_positions(window: int) -> Int[np.ndarray, "T T"]:
    """Returns the row in the bias table of each pair of tokens in a window."""
    rows, columns = np.divmod(np.arange(window * window), window)
    down, right = rows[:, None] - rows, columns[:, None] - columns
    return (down + window - 1) * (2 * window - 1) + right + window - 1


def _seams(side: int, window: int, shift: int) -> Bool[np.ndarray, "W T T"]:
    """The pairs in each shifted window that are neighbours only because the grid wrapped around."""
    wrapped = np.arange(side) >= side - shift
    region = (2 * wrapped[:, None] + wrapped).reshape(side // window, window, -1, window)
    by_window = region.swapaxes(1, 2).reshape(-1, window * window)
    return by_window[:, :, None] != by_window[:, None, :]


def _window_order(side: int, window: int, shift: int) -> Int[np.ndarray, "h*h"]:
    """Returns the grid's tokens, window by window."""
    grid = np.roll(np.arange(side * side).reshape(side, side), -shift, (0, 1))
    return grid.reshape(side // window, window, -1, window).swapaxes(1, 2).ravel()


class SwinBlock(nnx.Module):
    """It takes and gives its tokens in `_window_order`, so they are moved once between blocks and never within one."""

    def __init__(self, width: int, heads: int, window: int, shift: int, compute: Compute, rngs: nnx.Rngs) -> None:
        self.window, self.shift, self.dtype = window, shift, compute.dtype
        self.attention_norm = LayerNorm(width)
        self.attention = SelfAttention(width, heads, compute, rngs)
        self.position_bias = nnx.Param(0.02 * rngs.normal(((2 * window - 1) ** 2, heads)))
        self.mlp_norm = LayerNorm(width)
        self.mlp = FeedForward(width, 4 * width, exact_gelu, compute, rngs)

    def __call__(self, x: Float[Array, "B h*h c"], gains: Float[Array, "2 B 1 1"] | None) -> Float[Array, "B h*h c"]:
        """`gains` are stochastic depth's, which drops a whole branch for an image."""
        batch, tokens, channels = x.shape
        bias = jax.lax.optimization_barrier(self.position_bias[...].T[:, _relative_positions(self.window)])
        seams = _ACROSS_THE_SEAM * _seams(math.isqrt(tokens), self.window, self.shift).astype(np.float32)
        windows = self.attention_norm(x, self.dtype).reshape(batch, -1, self.window**2, channels)
        branch = self.attention(windows, bias, seams if self.shift else None).reshape(x.shape)
        x = (x + (branch if gains is None else gains[0] * branch)).astype(x.dtype)
        branch = self.mlp(self.mlp_norm(x, self.dtype))
        return (x + (branch if gains is None else gains[1] * branch)).astype(x.dtype)


class PatchMerging(nnx.Module):
    def __init__(self, width: int, compute: Compute, rngs: nnx.Rngs) -> None:
        self.norm, self.dtype = LayerNorm(4 * width), compute.dtype
        self.reduce = linear(4 * width, 2 * width, compute, rngs, bias=False)

    def __call__(self, x: Float[Array, "B h h c"]) -> Float[Array, "B h/2 h/2 2*c"]:
        # Pretrained weights expect each 2x2 patch column by column.
        patches = fold(x.swapaxes(1, 2), 2).swapaxes(1, 2)
        return self.reduce(self.norm(patches, self.dtype)).astype(x.dtype)


class Swin(nnx.Module):
    def __init__(self, config: SwinConfig, compute: Compute = Compute(), *, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        self.embed = linear(3 * config.patch**2, config.width, compute.without_int8(), rngs)
        self.embed_norm = LayerNorm(config.width)
        stages = []
        for (side, width), depth, heads in zip(config.sights, config.depths, config.heads, strict=True):
            window = min(side, config.window)
            shift = window // 2 if side > window else 0
            blocks = [SwinBlock(width, heads, window, shift * (i % 2), compute, rngs) for i in range(depth)]
            stages.append(nnx.List(blocks))
        self.stages = nnx.List(stages)
        self.merges = nnx.List([PatchMerging(width, compute, rngs) for _, width in config.sights[:-1]])
        self.norm = LayerNorm(config.sights[-1][1])

    def _gains(self, batch: int, key: DropoutKey) -> Float[Array, "blocks 2 B 1 1"] | None:
        """Drawn for all blocks at once, since each draw is a kernel."""
        if key is None or not self.config.drop_path:
            return None
        key, part = key if isinstance(key, PartKey) else (key, 0)
        rates = jnp.linspace(0, self.config.drop_path, sum(self.config.depths))

        def block(rate: Array, key: Array) -> Array:
            return jax.vmap(lambda key: kept((batch, 1, 1), rate, PartKey(key, part)))(jax.random.split(key))

        return jax.vmap(block)(rates, jax.random.split(key, len(rates))) / (1 - rates.reshape(-1, 1, 1, 1, 1))

    def __call__(self, pixels: Float[Array, "B S S 3"], key: DropoutKey = None) -> list[Float[Array, "B h h c"]]:
        drawn = self._gains(pixels.shape[0], key)
        gains = itertools.repeat(None) if drawn is None else map(jax.lax.optimization_barrier, drawn)
        # The stream that the blocks add to loses nothing in float16 (benchmarks/precision.py).
        stream = "float16" if self.compute.dtype == "float16" else "float32"
        x = self.embed_norm(self.embed(fold(pixels, self.config.patch)), stream)
        sights = []
        for i, stage in enumerate(self.stages):
            if i:
                x = self.merges[i - 1](x)
            batch, side, _, channels = x.shape
            x, order = x.reshape(batch, -1, channels), np.arange(side * side)
            for block in stage:  # Tokens stay in window order, so a block needs one gather and no roll.
                wanted = _window_order(side, block.window, block.shift)
                x, order = run_block(block, self.compute, reorder(x, order, wanted), next(gains)), wanted
            x = reorder(x, order, np.arange(side * side)).reshape(batch, side, side, channels)
            sights.append(x)
        return [*(sight.astype(jnp.float32) for sight in sights[:-1]), self.norm(x)]
