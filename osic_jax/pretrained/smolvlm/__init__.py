"""SmolVLM2 (Marafioti et al., 2025). For still pictures it is Idefics3 under another name."""

from dataclasses import replace

from osic_jax.pretrained.idefics3 import IDEFICS3

_TOWER = replace(IDEFICS3.tower, recognises=lambda settings: settings.get("model_type") == "smolvlm")
SMOLVLM = replace(IDEFICS3, tower=_TOWER)
