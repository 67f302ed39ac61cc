"""Augmentation: drawn at each step for a backbone that trains, and a few fixed views for a frozen one."""

import numpy as np
from jaxtyping import UInt8

from osic_jax.data.images import load_image
from osic_jax.data.records import ImageSource

_MAX_ZOOM = 1.12
_MAX_BRIGHTNESS_CHANGE = 0.1
_VIEW_ZOOM = 1.2
_VIEW_PLACES = ((0.5, 0.5), (0, 0), (1, 1), (0, 1), (1, 0))  # The centre, then the corners.


def load_augmented(
    image: ImageSource, size: int, rng: np.random.Generator, resize_filter: str
) -> UInt8[np.ndarray, "size size 3"]:
    """Returns a crop that keeps at least 89% of each side, a little lighter or darker. Its caption stays true."""
    side = int(rng.integers(size, int(size * _MAX_ZOOM), endpoint=True))
    top, left = rng.integers(0, side - size, 2, endpoint=True)
    gain = 1 + rng.uniform(-_MAX_BRIGHTNESS_CHANGE, _MAX_BRIGHTNESS_CHANGE)
    levels = (np.arange(256) * gain).round().clip(0, 255).astype(np.uint8)
    return levels.take(load_image(image, side, resize_filter)[top : top + size, left : left + size])


def load_view(image: ImageSource, size: int, resize_filter: str, view: int) -> UInt8[np.ndarray, "size size 3"]:
    """View 0 is the whole picture. The others keep 83% of each side, and the odd ones are mirrored."""
    if view == 0:
        return load_image(image, size, resize_filter)
    side = round(size * _VIEW_ZOOM)
    top, left = (round(share * (side - size)) for share in _VIEW_PLACES[(view - 1) % len(_VIEW_PLACES)])
    crop = load_image(image, side, resize_filter)[top : top + size, left : left + size]
    return crop[:, ::-1] if view % 2 else crop
