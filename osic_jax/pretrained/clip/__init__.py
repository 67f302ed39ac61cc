"""CLIP (Radford et al., 2021) as transformers stores it: a ViT with a norm before its first block, and a text tower."""

from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.model.layers import Compute, linear
from osic_jax.pretrained.family import DualEncoderFamily, Fields
from osic_jax.pretrained.settings import Settings, count, section
from osic_jax.pretrained.tensors import Tensors
from osic_jax.pretrained.vit import dual_encoder, tower
from osic_jax.pretrained.vit.dual_encoder import TextConfig
from osic_jax.pretrained.vit.model import ViTConfig

_USUAL: dict[str, Any] = {"epsilon": 1e-5, "activation": "quick_gelu"}
_ALWAYS = {"embed_norm": True, "mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
_USUAL_TEXT = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "hidden_act": "quick_gelu"}
_USUAL_TEXT |= {"layer_norm_eps": 1e-5, "vocab_size": 49_408, "max_position_embeddings": 77}


def preset(name: str) -> Fields | None:
    size = tower.preset("clip[_-]vit", name)
    return size | _USUAL | _ALWAYS if size else None


def describe(settings: Settings) -> Fields:
    # Older files have both sections, and transformers then obeys the first.
    vision = section(settings, "vision_config_dict") or section(settings, "vision_config") or settings
    return tower.describe(vision, patch=32, **_USUAL) | _ALWAYS


def convert(config: ViTConfig, tensors: Tensors) -> None:
    tensors.discard(r"^text_model\.|^logit_scale$|^(text|visual)_projection\.")
    tower.convert(config, tensors)


class ClassTokenPooling(nnx.Module):
    def __init__(self, config: ViTConfig, text: TextConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        self.out = linear(config.width, text.outputs, compute, rngs, bias=False)

    def __call__(self, tokens: Float[Array, "B T c"]) -> Float[Array, "B E"]:
        return self.out(tokens[:, 0])


def describe_text(settings: Settings) -> TextConfig:
    text = _USUAL_TEXT | dict(section(settings, "text_config_dict") or section(settings, "text_config"))
    return dual_encoder.describe_text(text, count(settings, "projection_dim", 512), is_causal=True)


def convert_rest(text: TextConfig, tensors: Tensors) -> None:
    dual_encoder.convert_text(text, tensors)
    tensors.linear("text.out", "text_projection", bias=False)
    tensors.linear("pooling.out", "visual_projection", bias=False)
    tensors.converted["log_scale"] = tensors.take("logit_scale").squeeze()
    tensors.converted |= {"text.out.bias": np.zeros(text.outputs), "bias": np.zeros(())}  # SigLIP has these two.


CLIP = DualEncoderFamily(
    ViTConfig,
    preset=preset,
    recognises=lambda settings: settings.get("model_type") in ("clip", "clip_vision_model"),
    describe=describe,
    convert=convert,
    resize=tower.resize,
    resize_as_stated=tower.at_any_size,
    describe_text=describe_text,
    pooling=ClassTokenPooling,
    convert_rest=convert_rest,
    gives_clipscore=True,
)
