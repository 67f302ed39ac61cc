"""The registry of backbones. They load from the Hugging Face hub or a folder, without PyTorch."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from osic_jax.backbones.clip.weights import CLIP
from osic_jax.backbones.dinov2.weights import DINOV2
from osic_jax.backbones.family import BackboneFamily, config_from
from osic_jax.backbones.idefics3.weights import IDEFICS3
from osic_jax.backbones.locate import PretrainedFiles, locate_pretrained, locate_settings
from osic_jax.backbones.pretrained import Weights, read_config, read_weights
from osic_jax.backbones.siglip.weights import SIGLIP
from osic_jax.backbones.swin.weights import SWIN
from osic_jax.backbones.user_backbone import UserBackboneConfig, starting_user_backbone, stored_user_backbone
from osic_jax.backbones.vit.tower import with_grid
from osic_jax.backbones.vit.weights import VIT
from osic_jax.config import BackboneOptions, is_code
from osic_jax.errors import OsicError
from osic_jax.model.backbone import BackboneConfig

__all__ = [
    "BackboneFamily", "architecture_named", "backbone_from_json", "backbone_to_json", "convert_pretrained",
    "describe_pretrained", "load_pretrained", "locate_pretrained", "starting_backbone",
]  # fmt: skip

# Runs store the first name that has their config's class, so names and their order must stay.
FAMILIES = {"swin": SWIN, "dinov2": DINOV2, "vit": VIT, "siglip": SIGLIP, "clip": CLIP, "idefics3": IDEFICS3}
_USERS_FAMILY = "component"
_OFFER = (
    "These load: Swin (version 1) as timm or transformers saves it, and DINOv2 (without registers or SwiGLU), SigLIP, "
    "CLIP, ViT and Idefics3's tower as transformers does. For another, write a family and name it as "
    "model.backbone.name=module:object."
)


def starting_backbone(options: BackboneOptions) -> tuple[BackboneConfig, Weights]:
    """The architecture that a new run trains, and its pretrained weights if it has any."""
    if is_code(options.name):
        if options.grid:
            raise OsicError("model.backbone.grid is for the built-in ViTs. Your own takes model.backbone.options.")
        return starting_user_backbone(options)
    if options.pretrained:
        return load_pretrained(options.name, options.image_size, options.grid)
    return with_grid(architecture_named(options.name, options.image_size), options.grid), {}


def architecture_named(name: str, image_size: int = 0) -> BackboneConfig:
    """The backbone that `name` describes, for training from random weights. Needs no network."""
    for family in FAMILIES.values():
        if (fields := family.preset(name.partition("@")[0])) is not None:
            return family.at_size(family.config(**fields), image_size)
    raise OsicError(
        f"model.backbone.name={name} names no architecture that can start from random weights. Use "
        "swin_{tiny,small,base,large}_patch4_{window7_224,window12_384}, dinov2-{small,base,large}, "
        "{vit,siglip}-{base,large}-patch16-{224,384}, clip-vit-{base,large}-patch{14,16,32} or swin_demo."
    )


def describe_pretrained(name: str, grid: int = 0) -> BackboneConfig:
    """Downloads no weights."""
    return with_grid(read_config(name, locate_settings(name), FAMILIES.values(), _OFFER, 0, {})[1], grid)


def load_pretrained(name: str, image_size: int = 0, grid: int = 0) -> tuple[BackboneConfig, Weights]:
    family, config, _ = read_config(name, locate_settings(name), FAMILIES.values(), _OFFER, image_size, {})
    config = with_grid(config, grid)
    return read_weights(name, locate_pretrained(name).weights, family, config)


def convert_pretrained(name: str, files: PretrainedFiles, image_size: int = 0) -> tuple[BackboneConfig, Weights]:
    """From the files that `locate_pretrained` gave."""
    family, config, _ = read_config(name, files.settings, FAMILIES.values(), _OFFER, image_size, {})
    return read_weights(name, files.weights, family, config)


def backbone_to_json(config: Any) -> dict[str, Any]:
    if isinstance(config, UserBackboneConfig):
        return {"family": _USERS_FAMILY, "fields": json.loads(config.fields), "resize_filter": config.resize_filter}
    name = next(name for name, family in FAMILIES.items() if isinstance(config, family.config))
    return {"family": name, **dataclasses.asdict(config)}


def backbone_from_json(stored: Mapping[str, Any], options: BackboneOptions) -> BackboneConfig:
    """Only `options` can name code to import. Whoever calls this must have the user's consent to that."""
    fields = dict(stored)
    name = str(fields.pop("family"))
    if name == _USERS_FAMILY and is_code(options.name):
        return stored_user_backbone(fields["fields"], options, fields.get("resize_filter", "bicubic"))
    if name not in FAMILIES:
        raise OsicError(f"The stored backbone is of an unknown family, {name!r:.80}. It may need a newer osic-jax.")
    return config_from(FAMILIES[name].config, fields)
