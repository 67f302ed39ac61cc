"""From any mode of picture to 8-bit RGB in which its content can be seen."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageFilter

if TYPE_CHECKING:  # An ONNX export takes this module along, and has no jaxtyping.
    from jaxtyping import Real, UInt8

# What was done to a picture beyond converting it, as `check-data` tells it.
BRIGHTENED = "are 16-bit files that use 14 bits or fewer, and are brightened to match"
DARK_GROUND = "are light on a transparent ground, and are laid on a dark one"

_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1)  # Of the sensors whose values are saved in 16 bits.
_FULL_WHITE = 2**16 - 1
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's names for the layouts of which it keeps 8 bits.
_LEAST_CONTRAST = 48
_MOST_HIDDEN = 0.25  # Of an outline.


def to_rgb(picture: Image.Image) -> tuple[Image.Image, str]:
    """Returns the picture in RGB, and a remark if that took more than a conversion."""
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        values = np.asarray(picture)
        if picture.mode == "F":
            values = np.nan_to_num(values, posinf=0, neginf=0)
        is_brightened = picture.mode.startswith("I;16") and _white(values) < _FULL_WHITE
        return Image.fromarray(to_bytes(values)).convert("RGB"), BRIGHTENED if is_brightened else ""
    if picture.has_transparency_data:
        drawing = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        level = _ground_for(drawing)
        ground = Image.new("RGB", picture.size, (level, level, level))
        ground.paste(drawing, mask=drawing)
        return ground, "" if level == 255 else DARK_GROUND
    return picture if picture.mode == "RGB" else picture.convert("RGB"), ""


def _ground_for(drawing: Image.Image) -> int:
    """Returns the first of white, black and grey that doesn't hide much of the drawing's outline."""
    if drawing.getchannel("A").getextrema() == (255, 255):
        return 255
    small = drawing.resize((64, 64), Image.Resampling.BOX)
    opacity = small.getchannel("A")
    beside_clear = 255.0 - np.asarray(opacity.filter(ImageFilter.MinFilter(3)))
    outline = np.asarray(opacity) * beside_clear
    colours = np.asarray(small, int)[..., :3]
    for level in (255, 0):
        hidden = np.abs(colours - level).max(axis=-1) < _LEAST_CONTRAST
        if outline[hidden].sum() <= _MOST_HIDDEN * outline.sum():
            return level
    return 128


def _white(values: "Real[np.ndarray, '...']") -> float:
    """Returns the top of the smallest usual range that holds the values."""
    top = float(values.max())
    if values.dtype.kind in "bf" and top <= 1:
        return 1
    if top <= _WHITES[-1] and not (values % np.uint16(257)).any():  # A dark 8-bit picture, widened to 16.
        return _FULL_WHITE
    return next((white for white in _WHITES if top <= white), max(top, _FULL_WHITE))


def to_bytes(values: "Real[np.ndarray, '*shape']") -> "UInt8[np.ndarray, '*shape']":
    if values.dtype == np.uint8:
        return values
    levels = np.multiply(values, 255 / _white(values), dtype=np.float32)
    return levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8)


def is_deep_colour(unloaded: Image.Image) -> bool:
    return any(_DEEP_COLOUR.search(str(tile.args)) for tile in getattr(unloaded, "tile", ()))


def brightened(high_bytes: Image.Image, unloaded: Any) -> Image.Image | None:
    """Scales a 16-bit colour picture to the depth that it uses, or returns None. `unloaded` is the same file."""
    if np.asarray(high_bytes)[..., :3].max() > _WHITES[-1] >> 8:
        return None
    values = np.asarray(high_bytes)[..., :3].astype(np.uint16) << 8
    if low := low_bytes(unloaded):
        values |= np.asarray(low)[..., :3]
    if _white(values) == _FULL_WHITE:
        return None
    picture = Image.fromarray(to_bytes(values))
    if high_bytes.mode == "RGBA":
        picture.putalpha(high_bytes.getchannel("A"))
    return picture


def low_bytes(unloaded: Any) -> Image.Image | None:
    """Pillow keeps a 16-bit colour's high byte. Told that the bytes are in the other order, it gives the low one."""
    if "LA;" in str(unloaded.tile[0].args):  # It has grey with alpha in one order only.
        return None
    unloaded.tile = [tile._replace(args=_other_order(tile.args)) for tile in unloaded.tile]
    return unloaded


def _other_order(arguments: str | tuple | None) -> str | tuple:
    if isinstance(arguments, tuple):
        return (_other_order(arguments[0]), *arguments[1:])
    return _DEEP_COLOUR.sub(lambda found: f"{found[1]};16{'L' if found[2] == 'B' else 'B'}", str(arguments))
