"""Dual-dimensional refining: equations 3 to 5.

The printed equations have no softmax; we apply one, since the text calls them self-attention.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.model.kernels.normalise import LayerNorm, softmax
from osic_jax.model.kernels.products import batched_product
from osic_jax.model.layers import Compute, DropoutKey, FeedForward, SelfAttention, dropout, linear, split

# Untrained attention is nearly uniform, and the norm after it blows what little varies up to unit
# size. A small first gain keeps that noise from drowning the input. It would blow up 16-bit rounding too.
_FIRST_GAIN = 0.1
_FLOAT32 = Compute()


class SpatialRefiner(nnx.Module):
    """Equation 3 over tokens: multi-head attention, normalised along the token axis."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention = SelfAttention(width, heads, _FLOAT32, rngs)
        self.norm = LayerNorm(width, axis=-2, first_scale=_FIRST_GAIN)

    def __call__(self, x: Float[Array, "B T D"], rate: float, key: DropoutKey) -> Float[Array, "B T D"]:
        return x + dropout(self.norm(self.attention(x)), rate, key)


class ChannelRefiner(nnx.Module):
    """Equation 3 over channels: each one is a vector of T values that attends to the others."""

    def __init__(self, width: int, scale: str, rngs: nnx.Rngs) -> None:
        self.scale = scale
        self.qkv = linear(width, 3 * width, _FLOAT32, rngs)
        self.norm = LayerNorm(width, first_scale=_FIRST_GAIN)

    def __call__(
        self, x: Float[Array, "B T D"], rate: float, key: DropoutKey, kept: float = 1.0
    ) -> Float[Array, "B T D"]:
        """A score sums over the tokens. Where only a share of them is `kept`, it is scaled up to stand for all."""
        query, keys, values = jnp.split(self.qkv(x), 3, axis=-1)
        _, tokens, width = x.shape
        length = tokens / kept if self.scale == "tokens" else width
        scores = batched_product(query.mT * (length**-0.5 / kept), keys)
        mixed = batched_product(softmax(scores), values.mT).mT
        return x + dropout(self.norm(mixed), rate, key)


class DDR(nnx.Module):
    """One refining layer in `mode` (spatial, channel, parallel or cascade), with its feed-forward block."""

    def __init__(
        self,
        mode: str,
        width: int,
        heads: int,
        hidden: int,
        dropout: float = 0.0,
        compute: Compute = Compute(),
        *,
        rngs: nnx.Rngs,
        channel_scale: str = "tokens",
    ) -> None:
        self.mode = mode
        self.rate = dropout
        if mode != "channel":
            self.spatial = SpatialRefiner(width, heads, rngs)
        if mode != "spatial":
            self.channel = ChannelRefiner(width, channel_scale, rngs)
        self.mlp_norm = LayerNorm(width)
        self.mlp = FeedForward(width, hidden, jax.nn.relu, compute, rngs)

    def __call__(self, x: Float[Array, "B T D"], key: DropoutKey = None, kept: float = 1.0) -> Float[Array, "B T D"]:
        """`kept` is the share of the image's tokens that patch dropout has left in `x`."""
        first, second, third = split(key, 3)
        match self.mode:
            case "spatial":
                x = self.spatial(x, self.rate, first)
            case "channel":
                x = self.channel(x, self.rate, second, kept)
            case "parallel":  # Equation 4.
                x = self.spatial(x, self.rate, first) + self.channel(x, self.rate, second, kept)
            case "cascade":  # Equation 5.
                x = self.channel(self.spatial(x, self.rate, first), self.rate, second, kept)
            case _:
                raise ValueError(f"unknown DDR mode {self.mode!r}")
        return x + dropout(self.mlp(self.mlp_norm(x)), self.rate, third)
