"""Reading what timm and transformers write beside the weights: config.json and the preprocessor's settings."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from osic_jax.errors import OsicError

Settings = Mapping[str, Any]

_PROCESSOR = "processor_config.json"
PREPROCESSOR_FILES = (_PROCESSOR, "preprocessor_config.json")  # In the order that transformers reads them.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By Pillow's numbers.


def read_settings(file: Path) -> Settings:
    try:
        settings = json.loads(file.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise OsicError(f"{file} is damaged or unreadable ({error}). Download it again.") from error
    if not isinstance(settings, dict):
        raise OsicError(f"{file} is damaged: it holds no JSON object. Download it again.")
    return settings


def read_preprocessor(files: Sequence[Path]) -> Settings:
    """Reads the first of the files that has settings for pictures."""
    for file in files:
        settings = read_settings(file)
        if file.name != _PROCESSOR:
            return settings
        if "image_processor" in settings:
            return section(settings, "image_processor")
    return {}


def _refusal(name: str, value: Any, needed: str) -> OsicError:
    return OsicError(f"It has {name}={reprlib.repr(value)}, and must have {needed}.")


def section(settings: Settings, name: str) -> Settings:
    if not isinstance(value := settings.get(name) or {}, dict):
        raise _refusal(name, value, "a JSON object there")
    return value


def choice(settings: Settings, name: str, *allowed: Any) -> Any:
    """Returns the setting, which must be one of `allowed`. The first is the default."""
    if (value := settings.get(name, allowed[0])) not in allowed:
        raise _refusal(name, value, " or ".join(map(repr, dict.fromkeys(allowed))))
    return value


def require(settings: Settings, **only: Any) -> None:
    """Refuses the variants that we don't build. Loading one could go unnoticed, as its tensors may well fit."""
    for name, value in only.items():
        choice(settings, name, value)


def counts(settings: Settings, name: str, default: Any, length: int) -> tuple[int, ...]:
    """One number stands for `length` equal ones."""
    value = settings.get(name, default)
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * length
    if len(values) != length or not all(type(each) is int and 0 < each <= 2**16 for each in values):
        raise _refusal(name, value, f"{length if length > 2 else 'only'} whole numbers from 1 to {2**16} there")
    return values


def count(settings: Settings, name: str, default: int) -> int:
    """A size may be written as a height and a width."""
    height, width = counts(settings, name, default, 2)
    if height != width:
        raise _refusal(name, settings[name], "a square")
    return height


def positive(settings: Settings, name: str, default: float) -> float:
    value = settings.get(name, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _refusal(name, value, "a positive number")
    return float(value)


def colours(name: str, value: Any) -> tuple[float, ...]:
    """Returns a mean or a standard deviation for each of red, green and blue."""
    values = value if isinstance(value, list | tuple) else [value] * 3
    least = 0 if name.endswith("std") else -math.inf
    if len(values) != 3 or not all(isinstance(each, int | float) and least < each < math.inf for each in values):
        raise _refusal(name, value, "three positive numbers" if least == 0 else "three numbers")
    return tuple(map(float, values))


def pixel_statistics(settings: Settings, preprocessor: Settings) -> dict[str, tuple[float, ...]]:
    """Returns the `mean` and `std` of pixels from 0 to 1, if the files state them."""
    if timm := section(settings, "pretrained_cfg"):
        return {name: colours(name, timm[name]) for name in ("mean", "std") if name in timm}
    stated = {name: preprocessor[key] for name in ("mean", "std") if (key := f"image_{name}") in preprocessor}
    if preprocessor.get("do_normalize") is False:
        stated = {"mean": 0, "std": 1}
    rescaled = preprocessor.get("do_rescale") is not False
    white = round(255 * positive(preprocessor, "rescale_factor", 1 / 255), 6) if rescaled else 255
    return {name: tuple(x / white for x in colours(f"image_{name}", value)) for name, value in stated.items()}


def input_size(settings: Settings, preprocessor: Settings) -> int:
    """Returns the side of the squares that the weights were fed, or 0 if the files state none."""
    if timm := section(settings, "pretrained_cfg"):
        size = section(settings, "model_args").get("img_size", timm.get("input_size"))
    elif "max_image_size" in preprocessor:  # One tile. Its `size` is that of the picture that is cut into tiles.
        size = preprocessor["max_image_size"]
    else:
        size = preprocessor.get("crop_size" if preprocessor.get("do_center_crop") else "size")
    sides = list(size.values()) if isinstance(size, dict) else size[-2:] if isinstance(size, list) else [size]
    sides = [side for side in sides if type(side) is int and side > 0]
    return sides[0] if len(set(sides)) == 1 else 0


def resize_filter(settings: Settings, preprocessor: Settings) -> str:
    """Returns how the weights' pictures were resized, in the terms of `load_image`. The default is bicubic."""
    name = _filter_name(settings, preprocessor)
    if "max_image_size" in preprocessor:  # Idefics3 scales a picture for cutting into tiles, and squashes that.
        (longer_side,) = counts(section(preprocessor, "size"), "longest_edge", 1456, 1)
        return f"{name} via {min(longer_side, 4096)}"
    return name


def _filter_name(settings: Settings, preprocessor: Settings) -> str:
    if timm := section(settings, "pretrained_cfg"):
        return choice(timm, "interpolation", "bicubic", *FILTERS)
    if preprocessor.get("resample") is not None:
        return FILTERS[int(choice(preprocessor, "resample", *range(len(FILTERS))))]
    # Of transformers' preprocessors for these families, only ViT's is bilinear by default. Swin uses it too.
    kind = preprocessor.get("image_processor_type") or preprocessor.get("feature_extractor_type")
    is_vits = str(kind or settings.get("model_type")).lower().startswith(("vit", "swin"))
    return "bilinear" if preprocessor and is_vits else "bicubic"
