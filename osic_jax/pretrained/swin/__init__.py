"""Swin as timm and transformers store it."""

import dataclasses
import math
import re
from typing import Any

import numpy as np
from jaxtyping import Float

from osic_jax.errors import OsicError
from osic_jax.pretrained.family import BackboneFamily, Fields, check_image_size
from osic_jax.pretrained.settings import Settings, count, counts, input_size, require, section
from osic_jax.pretrained.swin.model import SwinConfig
from osic_jax.pretrained.tensors import Tensors, resample

_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"width": 96, "depths": (2, 2, 6, 2), "heads": (3, 6, 12, 24)},
    "small": {"width": 96, "depths": (2, 2, 18, 2), "heads": (3, 6, 12, 24)},
    "base": {"width": 128, "depths": (2, 2, 18, 2), "heads": (4, 8, 16, 32)},
    "large": {"width": 192, "depths": (2, 2, 18, 2), "heads": (6, 12, 24, 48)},
}
_DEMO = {"width": 16, "depths": (2, 2, 2, 2), "heads": (1, 2, 4, 8), "window": 4, "image_size": 64, "drop_path": 0.0}
_WIDEST_WINDOW = 24  # Attention grows with its fourth power.

# From transformers' names to those of the original release, which timm keeps.
_FROM_TRANSFORMERS = (
    (r"^(swin\.)?(encoder\.)?", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.self", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
)


def preset(name: str) -> Fields | None:
    """Returns the architecture that a name such as `timm/swin_tiny_patch4_window7_224.ms_in1k` spells out."""
    if name == "swin_demo":
        return _DEMO
    match = re.search(r"swin[_-](tiny|small|base|large)[_-]patch4[_-]window(7[_-]224|12[_-]384)", name)
    if not match:
        return None
    window, image_size = map(int, re.split("[_-]", match[2]))
    return _SIZES[match[1]] | {"window": window, "image_size": image_size}


def recognises(settings: Settings) -> bool:
    return settings.get("model_type") == "swin" or preset(str(settings.get("architecture"))) is not None


def describe(settings: Settings) -> Fields:
    """timm gives a name, and the arguments that depart from it. They are mostly transformers' too."""
    usual = SwinConfig(**preset(str(settings.get("architecture"))) or {})
    stated = {**settings, **section(settings, "model_args")}
    require(stated, hidden_act="gelu", use_absolute_embeddings=False, layer_norm_eps=1e-5, mlp_ratio=4, qkv_bias=True)
    require(stated, num_channels=3, in_chans=3, head_dim=None, always_partition=False)
    size = count(stated, "image_size", count(stated, "img_size", input_size(settings, {}) or usual.image_size))
    config = SwinConfig(
        width=count(stated, "embed_dim", usual.width),
        depths=counts(stated, "depths", usual.depths, 4),
        heads=counts(stated, "num_heads", usual.heads, 4),
        window=count(stated, "window_size", usual.window),
        image_size=size,
        patch=count(stated, "patch_size", usual.patch),
    )
    if config.window > _WIDEST_WINDOW:
        raise OsicError(f"Its windows of {config.window} are wider than {_WIDEST_WINDOW}.")
    if size % (8 * config.patch) or any(side > config.window and side % config.window for side, _ in config.sights):
        raise OsicError(f"Its windows of {config.window} don't tile {size} px.")
    return dataclasses.asdict(config)


def resize(config: SwinConfig, image_size: int) -> SwinConfig:
    """The window keeps its share of the image, as in timm's `set_input_size`."""
    step = math.lcm(8 * config.patch, config.image_size // math.gcd(config.image_size, config.window))
    check_image_size(image_size, step, config.image_size * _WIDEST_WINDOW // config.window)
    return dataclasses.replace(config, image_size=image_size, window=config.window * image_size // config.image_size)


def _stretch(old: int, new: int) -> Float[np.ndarray, "2*new-1 2*old-1"]:
    """timm's resizing of a window's offsets, as a matrix.

    Near offsets matter most, so they stay almost where they are: the gaps between the old ones grow by a ratio
    that takes the farthest to the new window's edge. Between them it is linear.
    """
    low, high = 1.01, 1.5
    for _ in range(19):
        ratio = (low + high) / 2
        places = np.cumsum(ratio ** np.arange(old - 1))
        low, high = (low, ratio) if places.max(initial=0) > new - 1 else (ratio, high)
    places = np.concatenate([-places[::-1], [0], places])
    return np.stack([np.interp(np.arange(1 - new, new), places, column) for column in np.eye(len(places))], axis=1)


def _bias_tables(tensors: Tensors, stage: int, depth: int, window: int) -> list[Float[np.ndarray, "offsets H"]]:
    tables = [tensors.take(f"layers.{stage}.blocks.{i}.attn.relative_position_bias_table", 2) for i in range(depth)]
    old = (math.isqrt(len(tables[0])) + 1) // 2
    if {len(table) for table in tables} != {(2 * old - 1) ** 2}:
        raise tensors.error(f"the relative_position_bias_table of stage {stage} has no one square window")
    return tables if old == window else [resample(table, _stretch(old, window)) for table in tables]


def convert(config: SwinConfig, tensors: Tensors) -> SwinConfig:
    for pattern, replacement in _FROM_TRANSFORMERS:
        tensors.rename(pattern, replacement)
    # The classifier, and buffers that follow from the window's size.
    tensors.discard(r"^(head|classifier)\.|relative_position_index$|attn_mask$")
    # Newer timm files put a merge at the start of the next stage, not at the end of its own.
    merge_offset = 0 if "layers.0.downsample.reduction.weight" in tensors.left else 1
    parts = ["qkv"] if any(".attn.qkv." in name for name in tensors.left) else ["query", "key", "value"]

    tensors.patch_embedding("embed", "patch_embed.proj")
    tensors.norm("embed_norm", "patch_embed.norm")
    tensors.norm("norm", "norm")
    for stage, (depth, (side, _)) in enumerate(zip(config.depths, config.sights, strict=True)):
        for block, table in enumerate(_bias_tables(tensors, stage, depth, min(side, config.window))):
            ours, theirs = f"stages.{stage}.{block}", f"layers.{stage}.blocks.{block}"
            tensors.norm(f"{ours}.attention_norm", f"{theirs}.norm1")
            tensors.linear(f"{ours}.attention.qkv", *(f"{theirs}.attn.{part}" for part in parts))
            tensors.linear(f"{ours}.attention.out", f"{theirs}.attn.proj")
            tensors.converted[f"{ours}.position_bias"] = table
            tensors.norm(f"{ours}.mlp_norm", f"{theirs}.norm2")
            tensors.linear(f"{ours}.mlp.up", f"{theirs}.mlp.fc1")
            tensors.linear(f"{ours}.mlp.down", f"{theirs}.mlp.fc2")
    for stage in range(3):
        theirs = f"layers.{stage + merge_offset}.downsample"
        tensors.norm(f"merges.{stage}.norm", f"{theirs}.norm")
        tensors.linear(f"merges.{stage}.reduce", f"{theirs}.reduction", bias=False)
    # timm's config.json need not record these.
    width = tensors.converted["embed.kernel"].shape[1]
    heads = tuple(tensors.converted[f"stages.{stage}.0.position_bias"].shape[1] for stage in range(4))
    if any((width << stage) % each for stage, each in enumerate(heads)):
        raise tensors.error(f"{heads} heads don't divide a width of {width}")
    return dataclasses.replace(config, width=width, heads=heads)


SWIN = BackboneFamily(SwinConfig, preset, recognises, describe, convert, resize)
