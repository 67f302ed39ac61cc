"""A backbone's config and weights, from a name, from files or from what a run stored."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from osic_jax.config import BackboneOptions, is_code
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.model.protocols import BackboneConfig
from osic_jax.pretrained.family import config_from
from osic_jax.pretrained.locate import PretrainedFiles, locate_pretrained, locate_settings, refuse_adapter
from osic_jax.pretrained.reading import LowRank, Weights, read_config, read_weights
from osic_jax.pretrained.registry import BACKBONES
from osic_jax.pretrained.user_backbone import UserBackboneConfig, starting_user_backbone, stored_user_backbone
from osic_jax.pretrained.vit.tower import with_grid

_USERS_FAMILY = "component"
_OFFER = (
    "These load: Swin (version 1) as timm or transformers saves it, and DINOv2 (without registers or SwiGLU), SigLIP, "
    "CLIP, ViT and SmolVLM's tower as transformers does. For another, write a family and name it as "
    "model.backbone.name=module:object."
)


def starting_backbone(options: BackboneOptions) -> tuple[BackboneConfig, Weights]:
    """Returns the architecture that a new run trains, and its pretrained weights if it has any."""
    if is_code(options.name):
        if options.grid:
            raise OsicError("model.backbone.grid is for the built-in ViTs. Your own takes model.backbone.options.")
        return starting_user_backbone(options)
    if options.pretrained:
        refuse_adapter(expand_home(options.name))
        return load_pretrained(options.name, options.image_size, options.grid)
    return with_grid(architecture_named(options.name, options.image_size), options.grid), {}


def architecture_named(name: str, image_size: int = 0) -> BackboneConfig:
    """Returns the backbone that `name` describes, to train from random weights. It needs no network."""
    for family in BACKBONES.values():
        if (fields := family.preset(name.partition("@")[0])) is not None:
            return family.at_size(family.config(**fields), image_size)
    raise OsicError(
        f"model.backbone.name={name} names no architecture that can start from random weights. Use "
        "swin_{tiny,small,base,large}_patch4_{window7_224,window12_384}, dinov2-{small,base,large}, "
        "{vit,siglip}-{base,large}-patch16-{224,384}, clip-vit-{base,large}-patch{14,16,32} or swin_demo."
    )


def describe_pretrained(name: str, grid: int = 0) -> BackboneConfig:
    """Returns the config alone, and downloads no weights."""
    return with_grid(read_config(name, locate_settings(name), BACKBONES.values(), _OFFER, 0, {})[1], grid)


def load_pretrained(
    name: str, image_size: int = 0, grid: int = 0, to_merge: LowRank | None = None
) -> tuple[BackboneConfig, Weights]:
    family, config, _ = read_config(name, locate_settings(name), BACKBONES.values(), _OFFER, image_size, {})
    config = with_grid(config, grid)
    return read_weights(name, locate_pretrained(name).weights, family, config, to_merge)


def convert_pretrained(name: str, files: PretrainedFiles, image_size: int = 0) -> tuple[BackboneConfig, Weights]:
    """Reads the files that `locate_pretrained` gave."""
    family, config, _ = read_config(name, files.settings, BACKBONES.values(), _OFFER, image_size, {})
    return read_weights(name, files.weights, family, config)


def backbone_to_json(config: Any) -> dict[str, Any]:
    if isinstance(config, UserBackboneConfig):
        return {"family": _USERS_FAMILY, "fields": json.loads(config.fields), "resize_filter": config.resize_filter}
    name = next(name for name, family in BACKBONES.items() if isinstance(config, family.config))
    return {"family": name, **dataclasses.asdict(config)}


def backbone_from_json(stored: Mapping[str, Any], options: BackboneOptions) -> BackboneConfig:
    """Only `options` can name code to import. Whoever calls this must have the user's consent to that."""
    fields = dict(stored)
    name = str(fields.pop("family"))
    if name == _USERS_FAMILY and is_code(options.name):
        return stored_user_backbone(fields["fields"], options, fields.get("resize_filter", "bicubic"))
    if name not in BACKBONES:
        raise OsicError(f"The stored backbone is of an unknown family, {name!r:.80}. It may need a newer osic-jax.")
    return config_from(BACKBONES[name].config, fields)
