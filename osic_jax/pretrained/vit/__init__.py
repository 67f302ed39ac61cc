"""The original ViT as transformers stores it."""

from functools import partial

from osic_jax.pretrained.family import BackboneFamily
from osic_jax.pretrained.tensors import Tensors
from osic_jax.pretrained.vit import tower
from osic_jax.pretrained.vit.model import ViTConfig


def convert(config: ViTConfig, tensors: Tensors) -> None:
    tensors.discard(r"^(vit\.)?pooler\.")
    tower.convert(config, tensors)


VIT = BackboneFamily(
    ViTConfig,
    preset=partial(tower.preset, "vit"),
    recognises=lambda settings: settings.get("model_type") == "vit",
    describe=partial(tower.describe, epsilon=1e-12, activation="gelu"),
    convert=convert,
    resize=tower.resize,
    resize_as_stated=tower.at_any_size,
)
