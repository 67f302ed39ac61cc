"""A ViT and a text tower that embed pictures and captions in one space, as SigLIP and CLIP do.

Further axes: K a text's tokens with their padding, E the width of that space.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from osic_jax.errors import OsicError
from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.layers import MASKED, Compute, linear, run_block
from osic_jax.pretrained.settings import Settings, count
from osic_jax.pretrained.tensors import Tensors
from osic_jax.pretrained.vit import tower
from osic_jax.pretrained.vit.model import ViT, ViTBlock, ViTConfig


@dataclass(frozen=True)
class TextConfig:
    blocks: ViTConfig
    vocabulary_size: int
    length: int
    outputs: int
    is_causal: bool  # Then a text is read at its end token, and otherwise at the last position of its padding.


def describe_text(settings: Settings, outputs: int, is_causal: bool) -> TextConfig:
    """`settings` is the text's section of config.json, with its family's defaults filled in."""
    blocks = ViTConfig(**tower.describe(settings, settings["layer_norm_eps"], settings["hidden_act"]))
    if type(tokens := settings["vocab_size"]) is not int or not 0 < tokens <= 2**20:
        raise OsicError(f"Its vocab_size must be a whole number up to {2**20:,}.")
    return TextConfig(blocks, tokens, count(settings, "max_position_embeddings", 0), outputs, is_causal)


def convert_text(config: TextConfig, tensors: Tensors) -> None:
    """Moves all of the text tower but its last linear map, which each family names in its own way."""
    tensors.converted["text.words"] = tensors.take_as_stored("text_model.embeddings.token_embedding.weight")
    tensors.converted["text.positions"] = tensors.take("text_model.embeddings.position_embedding.weight")
    tower.convert_blocks(config.blocks, tensors, "text.blocks", "text_model.encoder.layers")
    tensors.norm("text.norm", "text_model.final_layer_norm")


def _unit(x: Float[Array, "B E"]) -> Float[Array, "B E"]:
    x = x.astype(jnp.float32)
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


class TextTower(nnx.Module):
    def __init__(self, config: TextConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        self.config = config
        self.compute = compute
        width = config.blocks.width
        self.words = nnx.Param(jnp.zeros((config.vocabulary_size, width)), widened_in_use=True)
        self.positions = nnx.Param(jnp.zeros((config.length, width)))
        self.blocks = nnx.List([ViTBlock(config.blocks, compute, rngs) for _ in range(config.blocks.depth)])
        self.norm = LayerNorm(width, config.blocks.epsilon)
        self.out = linear(width, config.outputs, compute, rngs, pretrained=True)

    def __call__(self, ids: Int[Array, "B K"], read_at: Int[Array, "B"]) -> Float[Array, "B E"]:
        x = jnp.take(self.words[...], ids, axis=0).astype(jnp.float32) + self.positions[...]
        causal = jnp.where(jnp.tri(ids.shape[1], dtype=bool), 0.0, MASKED)[None] if self.config.is_causal else None
        for block in self.blocks:
            x = run_block(block, self.compute, x, causal)
        return _unit(self.out(self.norm(jax.vmap(lambda row, place: row[place])(x, read_at))))


class DualEncoder(nnx.Module):
    """`pooling` takes the ViT's last tokens to one vector."""

    def __init__(
        self, vision: ViTConfig, pooling: nnx.Module, text: TextConfig, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        self.vision = ViT(vision, compute, rngs=rngs)
        self.pooling = pooling
        self.text = TextTower(text, compute, rngs)
        self.log_scale = nnx.Param(jnp.zeros(()))
        self.bias = nnx.Param(jnp.zeros(()))

    def pictures(self, images: UInt8[Array, "B S S 3"]) -> Float[Array, "B E"]:
        config = self.vision.config
        pixels = (images / 255 - jnp.array(config.mean)) / jnp.array(config.std)
        return _unit(self.pooling(self.vision.norm(self.vision.states(pixels)[-1])))  # type: ignore[operator]

    def logits(self, cosines: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return cosines * jnp.exp(self.log_scale[...]) + self.bias[...]
