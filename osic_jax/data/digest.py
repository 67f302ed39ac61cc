"""What a picture is known by: a digest of its decoded pixels.

Runs and exports store these digests, so nothing here may change what it gives for a file, however the model's
preprocessing changes. Metadata plays no part, the orientation tag included.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

from osic_jax.data.colours import is_deep_colour, low_bytes
from osic_jax.data.images import decode_in_turn, open_encoded

DIGEST_BYTES = 8  # Of 37 million data sets of a million pictures, one has two that share a digest by chance.
_MOST_PIXELS = 64_000_000  # A larger JPEG is decoded at an eighth of its width.
_ROWS = 256  # Converted at once, so that a picture is not held twice.


def pixel_digest(data: bytes) -> str:
    """The same for every file that decodes to these pixels, in any format."""
    picture = open_encoded(data)
    pixels = picture.width * picture.height
    if pixels > _MOST_PIXELS:
        picture.draft(None, (1, 1))
    # A dark 16-bit picture may have all its content in the low bytes.
    low = low_bytes(open_encoded(data)) if is_deep_colour(picture) else None
    return decode_in_turn(picture, pixels, lambda: _digest(picture, low))


def _digest(*layers: Image.Image | None) -> str:
    digest = hashlib.sha256()
    for layer in filter(None, layers):
        for part in _parts(layer):
            digest.update(part)
        layer.close()
    return digest.digest()[:DIGEST_BYTES].hex()


def _parts(picture: Image.Image) -> Iterator[bytes]:
    picture.load()
    width, height = picture.size
    yield f"{width}x{height}:".encode()
    for top in range(0, height, _ROWS):
        strip = picture.crop((0, top, width, min(top + _ROWS, height)))
        if picture.mode.startswith(("I", "F")):  # More than 8 bits, which RGBA would clip.
            yield np.asarray(strip).astype("<f4").tobytes()
        else:
            yield strip.convert("RGBA").tobytes()
