"""CLIP (Radford et al., 2021) as transformers stores it: a ViT with a norm before its first block."""

from typing import Any

from osic_jax.pretrained.family import BackboneFamily, Fields
from osic_jax.pretrained.settings import Settings, section
from osic_jax.pretrained.tensors import Tensors
from osic_jax.pretrained.vit import tower
from osic_jax.pretrained.vit.model import ViTConfig

_USUAL: dict[str, Any] = {"epsilon": 1e-5, "activation": "quick_gelu"}
_ALWAYS = {"embed_norm": True, "mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}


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


CLIP = BackboneFamily(
    ViTConfig,
    preset=preset,
    recognises=lambda settings: settings.get("model_type") in ("clip", "clip_vision_model"),
    describe=describe,
    convert=convert,
    resize=tower.resize,
)
