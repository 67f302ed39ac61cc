"""Idefics3's tower (Laurençon et al., 2024) as transformers stores it: a SigLIP in one file with a language model."""

from osic_jax.backbones.family import BackboneFamily, Fields
from osic_jax.backbones.settings import Settings, section
from osic_jax.backbones.siglip.weights import SIGLIP
from osic_jax.backbones.tensors import Tensors
from osic_jax.backbones.vit import tower
from osic_jax.backbones.vit.model import ViTConfig

_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}  # Where they are not SigLIP's.


def describe(settings: Settings) -> Fields:
    return SIGLIP.describe(_DEFAULTS | dict(section(settings, "vision_config")))


def convert(config: ViTConfig, tensors: Tensors) -> None:
    tensors.discard(r"^lm_head\.|^model\.(connector|text_model)\.")
    tensors.rename(r"^model\.", "")
    tower.convert(config, tensors)


IDEFICS3 = BackboneFamily(
    ViTConfig,
    preset=lambda name: None,
    recognises=lambda settings: settings.get("model_type") == "idefics3",
    describe=describe,
    convert=convert,
    resize=tower.resize,
)
