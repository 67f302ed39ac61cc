"""Light augmentation that keeps a caption true: no flips (left, right, writing) and no change of hue."""

import numpy as np
from jaxtyping import UInt8

from osic_jax.data.images import load_image
from osic_jax.data.records import ImageSource

_MAX_ZOOM = 1.12
_MAX_BRIGHTNESS_CHANGE = 0.1


def load_augmented(
    image: ImageSource, size: int, rng: np.random.Generator, resize_filter: str
) -> UInt8[np.ndarray, "size size 3"]:
    """A crop that keeps at least 89% of each side, a little lighter or darker."""
    side = int(rng.integers(size, int(size * _MAX_ZOOM), endpoint=True))
    top, left = rng.integers(0, side - size, 2, endpoint=True)
    gain = 1 + rng.uniform(-_MAX_BRIGHTNESS_CHANGE, _MAX_BRIGHTNESS_CHANGE)
    levels = (np.arange(256) * gain).round().clip(0, 255).astype(np.uint8)
    return levels.take(load_image(image, side, resize_filter)[top : top + size, left : left + size])
