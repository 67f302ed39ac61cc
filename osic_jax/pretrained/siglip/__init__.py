"""SigLIP (Zhai et al., 2023) as transformers stores it: a ViT without a class token."""

from typing import Any

from osic_jax.pretrained.family import BackboneFamily, Fields
from osic_jax.pretrained.settings import Settings, section
from osic_jax.pretrained.tensors import Tensors
from osic_jax.pretrained.vit import tower
from osic_jax.pretrained.vit.model import ViTConfig

_USUAL: dict[str, Any] = {"epsilon": 1e-6, "activation": "gelu_pytorch_tanh"}
_ALWAYS = {"class_token": False}


def preset(name: str) -> Fields | None:
    size = tower.preset("siglip", name)
    return size | _USUAL | _ALWAYS if size else None


def describe(settings: Settings) -> Fields:
    return tower.describe(section(settings, "vision_config") or settings, **_USUAL) | _ALWAYS


def convert(config: ViTConfig, tensors: Tensors) -> None:
    tensors.discard(r"^text_model\.|^logit_(scale|bias)$|^(vision_model\.)?head\.")
    tower.convert(config, tensors)


SIGLIP = BackboneFamily(
    ViTConfig,
    preset=preset,
    recognises=lambda settings: settings.get("model_type") in ("siglip", "siglip_vision_model"),
    describe=describe,
    convert=convert,
    resize=tower.resize,
)
