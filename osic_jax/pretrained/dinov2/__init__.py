"""DINOv2 as transformers stores it."""

import re

from osic_jax.pretrained.dinov2.model import Dinov2Config, as_vit
from osic_jax.pretrained.family import BackboneFamily, Fields
from osic_jax.pretrained.settings import Settings, count, require
from osic_jax.pretrained.vit import tower


def preset(name: str) -> Fields | None:
    match = re.search(r"dinov2[_-](small|base|large)$", name)
    return tower.SIZES[match[1]] if match else None


def describe(settings: Settings) -> Fields:
    require(settings, use_swiglu_ffn=False, hidden_act="gelu", mlp_ratio=4, num_register_tokens=0)
    size = 16 * count(settings, "patch_size", 14)  # Its positions are stored for 518 px, and it is used at 224.
    found = tower.describe({**settings, "image_size": size}, epsilon=1e-6, activation="gelu", patch=14)
    return {name: value for name, value in found.items() if name not in ("hidden", "activation")}


DINOV2 = BackboneFamily(
    Dinov2Config,
    preset=preset,
    recognises=lambda settings: settings.get("model_type") == "dinov2",
    describe=describe,
    convert=lambda config, tensors: tower.convert(as_vit(config), tensors),
    resize=tower.resize,
    resize_as_stated=tower.at_any_size,
)
