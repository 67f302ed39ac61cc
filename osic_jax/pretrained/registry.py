"""Every family that we load. A new one is a folder beside this file, and a line of `FAMILIES`."""

from osic_jax.pretrained import clip, dinov2, idefics3, llama, siglip, smolvlm, swin, vit
from osic_jax.pretrained.family import BackboneFamily, DualEncoderFamily, LanguageModelFamily, VisionLanguageFamily

# By transformers' `model_type`. Runs store the first name that has their config's class, so the order must stay.
FAMILIES = {
    "swin": swin.SWIN,
    "dinov2": dinov2.DINOV2,
    "vit": vit.VIT,
    "siglip": siglip.SIGLIP,
    "clip": clip.CLIP,
    "llama": llama.LLAMA,
    "idefics3": idefics3.IDEFICS3,
    "smolvlm": smolvlm.SMOLVLM,
}

VISION_LANGUAGE = {name: each for name, each in FAMILIES.items() if isinstance(each, VisionLanguageFamily)}
TEXT_ONLY = {name: each for name, each in FAMILIES.items() if isinstance(each, LanguageModelFamily)}
LANGUAGE_MODELS = TEXT_ONLY | {name: each.language_model for name, each in VISION_LANGUAGE.items()}
BACKBONES = {name: each for name, each in FAMILIES.items() if isinstance(each, BackboneFamily)}
BACKBONES |= {name: each.tower for name, each in VISION_LANGUAGE.items()}
DUAL_ENCODERS = {name: each for name, each in FAMILIES.items() if isinstance(each, DualEncoderFamily)}
