"""Reads a pretrained model's files."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from osic_jax.errors import OsicError
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.pretrained.family import BackboneFamily, Fields
from osic_jax.pretrained.settings import (
    input_size,
    pixel_statistics,
    read_preprocessor,
    read_settings,
    require,
    resize_filter,
)
from osic_jax.pretrained.tensors import Tensors

Weights = dict[str, np.ndarray]
LowRank = dict[str, Any]  # By a tensor's name, two matrices whose product is to be added to its transpose.


def read_config(
    name: str, files: Sequence[Path], families: Iterable[BackboneFamily], offer: str, image_size: int, options: Fields
) -> tuple[BackboneFamily, Any, str]:
    """Returns the family, its config, and the filter that the weights name, for which a user's config needs no field.

    `files` are the settings and any preprocessor's. `offer` tells the user what would load instead.
    """
    settings = read_settings(files[0])
    preprocessor = read_preprocessor(files[1:])
    try:
        family = next((each for each in families if each.recognises(settings)), None)
        if family is None:
            kind = settings.get("model_type") or settings.get("architecture")
            raise OsicError(f"It is of type {kind!r:.80}." if kind else "Its config.json names no type of model.")
        require(settings, quantization_config=None)
        fields = {**family.describe(settings), **pixel_statistics(settings, preprocessor)}
        named_filter = resize_filter(settings, preprocessor)
        if hasattr(family.config, "resize_filter"):
            fields["resize_filter"] = named_filter
        config = family.config(**{**fields, **options})
        stated = 0 if "image_size" in options else input_size(settings, preprocessor)
    except OsicError as error:
        raise OsicError(f"The backbone {name} can't be loaded. {error}\n{offer}") from error
    if stated and image_size in (0, stated):
        with contextlib.suppress(OsicError):  # PyTorch pads what doesn't fit a Swin. The architecture's size does fit.
            config = (family.resize_as_stated or family.at_size)(config, stated)
    return family, family.at_size(config, image_size), named_filter


@contextlib.contextmanager
def opened_tensors(name: str, files: Sequence[Path], to_merge: LowRank | None = None) -> Iterator[Tensors]:
    """A tensor that is in `to_merge` gains its term as it is read, and its entry is removed."""

    def read(tensor: str) -> np.ndarray:
        value = holders[tensor].get_tensor(tensor)
        if not to_merge or tensor not in to_merge:
            return value
        down, up = to_merge[tensor]
        if value.shape != (up.shape[1], len(down)):
            return value
        del to_merge[tensor]
        return value.astype(np.float32) + (down @ up).T

    with contextlib.ExitStack() as stack:
        holders: dict[str, Any] = {}  # Each tensor's open file.
        for file in files:
            try:
                # A mapped file would count twice in memory.
                opened = stack.enter_context(safetensors.safe_open(file, "numpy", backend="pread"))
            except (OSError, safetensors.SafetensorError) as error:
                raise OsicError(f"{file} is damaged or unreadable ({error}). Download it again.") from error
            if repeated := holders.keys() & opened.keys():
                raise OsicError(f"{file} holds {min(repeated)}, and so does another shard. Download them again.")
            holders |= dict.fromkeys(opened.keys(), opened)
        try:
            yield Tensors(name, holders, read)
        except safetensors.SafetensorError as error:
            raise OsicError(f"The weights in {name} are unreadable ({error}). Download them again.") from error


def read_weights(
    name: str, files: Sequence[Path], family: BackboneFamily, config: Any, to_merge: LowRank | None = None
) -> tuple[Any, Weights]:
    """A missing, surplus or misshapen tensor is an error."""
    with opened_tensors(name, files, to_merge) as tensors:
        config = family.convert(config, tensors) or config
    shapes = Blueprint(lambda rngs: config.build(Compute(), rngs)).shapes
    return config, tensors.finish({path: like.shape for path, like in shapes.items()})
