"""What the four families on the ViT share in reading their settings and weights."""

import dataclasses
import math
import re
from typing import Any

import numpy as np
from jaxtyping import Float

from osic_jax.errors import OsicError
from osic_jax.pretrained.family import check_image_size
from osic_jax.pretrained.settings import Settings, choice, count, positive, require
from osic_jax.pretrained.tensors import Tensors, resample
from osic_jax.pretrained.vit.model import ACTIVATIONS, ViTConfig

SIZES = {
    "small": {"width": 384, "depth": 12, "heads": 6},
    "base": {"width": 768, "depth": 12, "heads": 12},
    "large": {"width": 1024, "depth": 24, "heads": 16},
}
_MOST_PATCHES = 64  # Along a side. Attention grows with its fourth power.

# From the names in ViT's and DINOv2's files to those in CLIP's and SigLIP's.
_ALIKE = (
    (r"^(vit|dinov2|vision_model)\.", ""),
    (r"^encoder\.layer\.", "encoder.layers."),
    (r"patch_embeddings\.projection", "patch_embedding"),
    (r"cls_token$", "class_embedding"),
    (r"position_embeddings$", "position_embedding.weight"),
    (r"^layernorm\.", "post_layernorm."),
    (r"\.(norm1|layernorm_before)\.", ".layer_norm1."),
    (r"\.(norm2|layernorm_after)\.", ".layer_norm2."),
    (r"attention\.attention\.([qkv])[a-z]+", r"self_attn.\1_proj"),
    (r"attention\.output\.dense", "self_attn.out_proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
)


def geometry(image_size: int, patch: int) -> dict[str, Any]:
    """Sights are pooled by 2, or else by 3, where that leaves 7x7 patch tokens or more."""
    side = image_size // patch
    if not 0 < side <= _MOST_PATCHES:
        raise OsicError(f"A side of {image_size} px must hold 1 to {_MOST_PATCHES} patches of {patch}.")
    grid = next((side // pool for pool in (2, 3) if side % pool == 0 and side >= 7 * pool), side)
    return {"image_size": image_size, "patch": patch, "grid": grid}


def at_any_size(config: Any, image_size: int) -> Any:
    """Returns the config for a size that may leave pixels over, as 384 does with patches of 14. Those are dropped."""
    return dataclasses.replace(config, **geometry(image_size, config.patch))


def resize(config: Any, image_size: int) -> Any:
    check_image_size(image_size, config.patch, _MOST_PATCHES * config.patch)
    return at_any_size(config, image_size)


def with_grid(config: Any, grid: int) -> Any:
    if not grid:
        return config
    if not hasattr(config, "grid"):
        raise OsicError("model.backbone.grid is for the ViTs. A Swin's grids follow from model.backbone.image_size.")
    side = config.image_size // config.patch
    if side % grid:
        fitting = ", ".join(str(each) for each in range(1, side + 1) if side % each == 0)
        raise OsicError(
            f"model.backbone.grid={grid} doesn't divide this backbone's {side} patches. Use one of {fitting}."
        )
    return dataclasses.replace(config, grid=grid)


def preset(family: str, name: str) -> dict[str, Any] | None:
    """Returns the sizes in a name such as `google/vit-base-patch16-224`."""
    pattern = rf"(?:^|/){family}[_-](small|base|large)[_-]patch(8|14|16|32)(?:[_-](224|256|336|384|512))?(?:$|\D)"
    if not (match := re.search(pattern, name)):
        return None
    size = SIZES[match[1]]
    return size | {"hidden": 4 * size["width"]} | geometry(int(match[3] or 224), int(match[2]))


def describe(settings: Settings, epsilon: float, activation: str, patch: int = 16) -> dict[str, Any]:
    """transformers leaves out what equals its defaults, and three of those differ by family."""
    require(settings, num_channels=3, qkv_bias=True)
    width = count(settings, "hidden_size", 768)
    heads = count(settings, "num_attention_heads", 12)
    if width % heads:
        raise OsicError(f"Its {heads} heads don't divide its width of {width}.")
    return geometry(count(settings, "image_size", 224), count(settings, "patch_size", patch)) | {
        "width": width,
        "depth": count(settings, "num_hidden_layers", 12),
        "heads": heads,
        "hidden": count(settings, "intermediate_size", 3072),
        "epsilon": positive(settings, "layer_norm_eps", epsilon),
        "activation": choice(settings, "hidden_act", activation, *ACTIVATIONS),
    }


def _bicubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """PyTorch's bicubic resize as a matrix. Its kernel has a = -0.75, where JAX and Pillow have -0.5."""
    a = -0.75
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(taps - centres[:, None])
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix


def _positions(config: ViTConfig, tensors: Tensors) -> Float[np.ndarray, "T c"]:
    stored = np.atleast_2d(tensors.take("embeddings.position_embedding.weight"))
    first = int(config.class_token)
    old = math.isqrt(max(0, stored.shape[-2] - first))
    if not old or stored.size != (first + old * old) * config.width:
        raise tensors.error(f"the position embeddings have shape {stored.shape}, which is no square grid of its width")
    stored = stored.reshape(-1, config.width)
    return np.concatenate([stored[:first], resample(stored[first:], _bicubic(old, config.image_size // config.patch))])


def convert(config: ViTConfig, tensors: Tensors) -> None:
    for pattern, replacement in _ALIKE:
        tensors.rename(pattern, replacement)
    tensors.discard(r"^classifier\.|mask_token$|position_ids$")  # The mask token serves pretraining alone.
    tensors.patch_embedding("embed", "embeddings.patch_embedding", bias=not config.embed_norm)
    if config.embed_norm:
        tensors.norm("embed_norm", "pre_layrnorm")  # Spelt so in CLIP's files.
    if config.class_token:
        tensors.converted["class_token"] = tensors.take("embeddings.class_embedding").ravel()
    tensors.converted["positions"] = _positions(config, tensors)
    tensors.norm("norm", "post_layernorm")
    convert_blocks(config, tensors, "blocks", "encoder.layers")


def convert_blocks(config: ViTConfig, tensors: Tensors, our_prefix: str, their_prefix: str) -> None:
    for block in range(config.depth):
        ours, theirs = f"{our_prefix}.{block}", f"{their_prefix}.{block}"
        tensors.norm(f"{ours}.attention_norm", f"{theirs}.layer_norm1")
        tensors.linear(f"{ours}.attention.qkv", *(f"{theirs}.self_attn.{part}_proj" for part in "qkv"))
        tensors.linear(f"{ours}.attention.out", f"{theirs}.self_attn.out_proj")
        tensors.norm(f"{ours}.mlp_norm", f"{theirs}.layer_norm2")
        tensors.linear(f"{ours}.mlp.up", f"{theirs}.mlp.fc1")
        tensors.linear(f"{ours}.mlp.down", f"{theirs}.mlp.fc2")
        if config.gains:
            tensors.converted[f"{ours}.attention_gain"] = tensors.take(f"{theirs}.layer_scale1.lambda1")
            tensors.converted[f"{ours}.mlp_gain"] = tensors.take(f"{theirs}.layer_scale2.lambda1")
