"""The Vision Transformer (Dosovitskiy et al., 2021), with the small changes that DINOv2, SigLIP and CLIP make.

Its sights are four evenly spaced blocks, each through the final norm and pooled.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.layers import (
    Compute,
    DropoutKey,
    FeedForward,
    SelfAttention,
    average_pool,
    exact_gelu,
    fold,
    linear,
    run_block,
)
from osic_jax.model.protocols import RGB


@jax.checkpoint  # Computing it again is cheaper than keeping its parts.
def _tanh_gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return jax.nn.gelu(x.astype(jnp.float32), approximate=True).astype(x.dtype)  # Its cube overflows float16.


@jax.checkpoint
def _quick_gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return x * jax.nn.sigmoid(1.702 * x)


# By their names in transformers.
ACTIVATIONS = {"gelu": exact_gelu, "gelu_pytorch_tanh": _tanh_gelu, "gelu_new": _tanh_gelu, "quick_gelu": _quick_gelu}


@dataclass(frozen=True)
class ViTConfig:
    width: int = 768
    depth: int = 12
    heads: int = 12
    hidden: int = 3072
    image_size: int = 224
    patch: int = 16
    grid: int = 7  # The side of the sights, after pooling.
    epsilon: float = 1e-12
    activation: str = "gelu"
    class_token: bool = True
    gains: bool = False  # DINOv2's LayerScale.
    embed_norm: bool = False  # CLIP has a norm before the first block, and no bias in the patch embedding.
    mean: RGB = (0.5, 0.5, 0.5)
    std: RGB = (0.5, 0.5, 0.5)
    resize_filter: str = "bicubic"

    def build(self, compute: Compute, rngs: nnx.Rngs) -> "ViT":
        return ViT(self, compute, rngs=rngs)

    @property
    def sights(self) -> list[tuple[int, int]]:
        """Each sight's side and channels."""
        return [(self.grid, self.width)] * 4


class ViTBlock(nnx.Module):
    def __init__(self, config: ViTConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        self.attention_norm = LayerNorm(config.width, config.epsilon)
        self.attention = SelfAttention(config.width, config.heads, compute, rngs)
        self.attention_gain = nnx.Param(jnp.ones(config.width)) if config.gains else None
        self.mlp_norm = LayerNorm(config.width, config.epsilon)
        self.mlp = FeedForward(config.width, config.hidden, ACTIVATIONS[config.activation], compute, rngs)
        self.mlp_gain = nnx.Param(jnp.ones(config.width)) if config.gains else None

    def __call__(self, x: Float[Array, "B T c"], bias: Float[Array, "1 T T"] | None = None) -> Float[Array, "B T c"]:
        branch = self.attention(self.attention_norm(x), bias)
        x += branch if self.attention_gain is None else self.attention_gain[...] * branch
        branch = self.mlp(self.mlp_norm(x))
        return x + (branch if self.mlp_gain is None else self.mlp_gain[...] * branch)


class ViT(nnx.Module):
    def __init__(self, config: ViTConfig, compute: Compute = Compute(), *, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        tokens = config.class_token + (config.image_size // config.patch) ** 2
        self.embed = linear(3 * config.patch**2, config.width, compute.without_int8(), rngs, bias=not config.embed_norm)
        self.embed_norm = LayerNorm(config.width, config.epsilon) if config.embed_norm else None
        self.class_token = nnx.Param(0.02 * rngs.normal((config.width,))) if config.class_token else None
        self.positions = nnx.Param(0.02 * rngs.normal((tokens, config.width)))
        self.blocks = nnx.List([ViTBlock(config, compute, rngs) for _ in range(config.depth)])
        self.norm = LayerNorm(config.width, config.epsilon)
        for _, layer in nnx.iter_modules(self):
            if isinstance(layer, nnx.Linear):
                layer.kernel.set_metadata(widened_in_use=True)  # So that a tower in 16 bits is never whole in 32.

    def states(self, pixels: Float[Array, "B S S 3"]) -> list[Float[Array, "B T c"]]:
        """Returns the tokens before the first block and after each one. Any class token comes first."""
        used = self.config.image_size - self.config.image_size % self.config.patch  # As in a strided convolution.
        patches = self.embed(fold(pixels[:, :used, :used], self.config.patch))
        batch, _, _, width = patches.shape
        x = patches.reshape(batch, -1, width)
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], (batch, 1, width)), x], axis=1)
        x += self.positions[...]
        if self.embed_norm is not None:
            x = self.embed_norm(x)
        return [x, *(x := run_block(block, self.compute, x) for block in self.blocks)]

    def __call__(self, pixels: Float[Array, "B S S 3"], key: DropoutKey = None) -> list[Float[Array, "B h h c"]]:
        """`key` is there for the backbones' common signature; these have no dropout."""
        states = self.states(pixels)
        side = self.config.image_size // self.config.patch
        tapped = (states[self.config.depth * quarter // 4][:, -side * side :] for quarter in (1, 2, 3, 4))
        grids = (self.norm(state).reshape(pixels.shape[0], side, side, self.config.width) for state in tapped)
        return [average_pool(grid, self.config.grid) for grid in grids]
