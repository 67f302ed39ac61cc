"""SigLIP (Zhai et al., 2023) as transformers stores it: a ViT without a class token, and a text tower."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.layers import Compute, FeedForward, attend, linear, split_heads
from osic_jax.pretrained.family import DualEncoderFamily, Fields
from osic_jax.pretrained.settings import Settings, count, section
from osic_jax.pretrained.tensors import Tensors
from osic_jax.pretrained.vit import dual_encoder, tower
from osic_jax.pretrained.vit.dual_encoder import TextConfig
from osic_jax.pretrained.vit.model import ACTIVATIONS, ViTConfig

_USUAL: dict[str, Any] = {"epsilon": 1e-6, "activation": "gelu_pytorch_tanh"}
_ALWAYS = {"class_token": False}
_USUAL_TEXT = {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
_USUAL_TEXT |= {"vocab_size": 32_000, "max_position_embeddings": 64}


def preset(name: str) -> Fields | None:
    size = tower.preset("siglip", name)
    return size | _USUAL | _ALWAYS if size else None


def describe(settings: Settings) -> Fields:
    return tower.describe(section(settings, "vision_config") or settings, **_USUAL) | _ALWAYS


def convert(config: ViTConfig, tensors: Tensors) -> None:
    tensors.discard(r"^text_model\.|^logit_(scale|bias)$|^(vision_model\.)?head\.")
    tower.convert(config, tensors)


class AttentionPooling(nnx.Module):
    """One learnt query attends to all of a picture's tokens."""

    def __init__(self, config: ViTConfig, text: TextConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        self.heads = config.heads
        self.probe = nnx.Param(jnp.zeros(config.width))
        self.query = linear(config.width, config.width, compute, rngs)
        self.keys_and_values = linear(config.width, 2 * config.width, compute, rngs)
        self.out = linear(config.width, config.width, compute, rngs)
        self.norm = LayerNorm(config.width, config.epsilon)
        self.mlp = FeedForward(config.width, config.hidden, ACTIVATIONS[config.activation], compute, rngs)

    def __call__(self, tokens: Float[Array, "B T c"]) -> Float[Array, "B c"]:
        query = split_heads(self.query(jnp.broadcast_to(self.probe[...], tokens[:, :1].shape)), self.heads)
        keys, values = (split_heads(x, self.heads) for x in jnp.split(self.keys_and_values(tokens), 2, axis=-1))
        x = self.out(attend(query, keys.mT, values))[:, 0]
        return x + self.mlp(self.norm(x))


def describe_text(settings: Settings) -> TextConfig:
    text = _USUAL_TEXT | {name: value for name, value in section(settings, "text_config").items() if value is not None}
    outputs = count(text, "projection_size", count(text, "hidden_size", 768))
    return dual_encoder.describe_text(text, outputs, is_causal=False)


def convert_rest(text: TextConfig, tensors: Tensors) -> None:
    dual_encoder.convert_text(text, tensors)
    tensors.linear("text.out", "text_model.head")
    converted, head = tensors.converted, "vision_model.head"
    converted["pooling.probe"] = tensors.take(f"{head}.probe").ravel()
    for ours, theirs in (("kernel", "weight"), ("bias", "bias")):
        joined = tensors.take(f"{head}.attention.in_proj_{theirs}").T
        query, rest = np.split(joined, [joined.shape[-1] // 3], axis=-1)
        converted |= {f"pooling.query.{ours}": query, f"pooling.keys_and_values.{ours}": rest}
    tensors.linear("pooling.out", f"{head}.attention.out_proj")
    tensors.norm("pooling.norm", f"{head}.layernorm")
    tensors.linear("pooling.mlp.up", f"{head}.mlp.fc1")
    tensors.linear("pooling.mlp.down", f"{head}.mlp.fc2")
    converted |= {"log_scale": tensors.take("logit_scale").squeeze(), "bias": tensors.take("logit_bias").squeeze()}


SIGLIP = DualEncoderFamily(
    ViTConfig,
    preset=preset,
    recognises=lambda settings: settings.get("model_type") in ("siglip", "siglip_vision_model"),
    describe=describe,
    convert=convert,
    resize=tower.resize,
    resize_as_stated=tower.at_any_size,
    describe_text=describe_text,
    pooling=AttentionPooling,
    convert_rest=convert_rest,
)
