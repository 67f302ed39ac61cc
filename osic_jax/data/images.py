"""The one path from any picture to the array that the model sees, in training and in captioning alike."""

from __future__ import annotations

import contextlib
import io
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from osic_jax.console import warn
from osic_jax.data.colours import BRIGHTENED, brightened, is_deep_colour, to_bytes, to_rgb
from osic_jax.data.jpeg import check_jpeg
from osic_jax.data.records import MOST_IMAGE_BYTES, ImageBytes, ImageFile, ImageSource, check_file_size
from osic_jax.data.sources.folders import JPEG_START, has_image_suffix, is_image, walk
from osic_jax.errors import OsicError

if TYPE_CHECKING:  # An ONNX export takes this module along, and has no jaxtyping.
    from jaxtyping import UInt8

# Raise it whenever `load_image` gives other pixels for the same file, or refuses it. Caches are keyed on it.
PREPROCESSING_VERSION = 3

MAX_PIXELS = 89_000_000  # Just under the size at which Pillow suspects a decompression bomb.
MAX_JPEG_PIXELS = 250_000_000  # A JPEG is decoded at as little as 1/64 of this, and phones write 200 million.
_DRAFT_FOR_TILES = 3072  # The least that a JPEG's longer side is decoded at.
_LARGE_PIXELS = 16_000_000
_MOST_PIXELS_A_BYTE = 1024  # A JPEG spends at least one bit on each block of 64.
_MOST_FRAMES = 1000  # Of an animation, that are looked at. Together they have at most MAX_PIXELS too.
_CLEAR_ENOUGH = 0.9  # Of the greatest contrast in an animation.
MORE_PAGES = "have several pages, of which only the first is read"

# Not all that Pillow knows: for some formats it would run another program on the file.
_FORMATS = ("PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "JPEG2000")
_ANIMATIONS = ("PNG", "WEBP", "AVIF")  # And GIF.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A file has one position, and a PIL image reads its file late, so threads that are given the same one take turns.
_LOCKS = [threading.Lock() for _ in range(61)]
_LARGE_PICTURES = ThreadPoolExecutor(1)

Result = TypeVar("Result")


class UnreadableImage(OsicError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)  # Both, so that it survives the trip from a loader worker.
        self.name = name
        self.cause = cause

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.cause}."


Picture = ImageSource | str | os.PathLike | bytes | BinaryIO | Image.Image | np.ndarray


class Resizing(NamedTuple):
    size: int
    filter: str = "bicubic"
    tiles: int = 1  # Above 1, the longer side becomes so many squares of `size`, and the other as many as it takes.

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.filter.partition(" ")[0].upper()]

    @property
    def longer_side(self) -> int:
        """After a first resizing that keeps the shape. It is 0 if there is none."""
        return self.tiles * self.size if self.tiles > 1 else int(self.filter.partition(" via ")[2] or 0)

    def scaled(self, width: int, height: int) -> tuple[int, int]:
        """Returns the size after that first resizing. It rounds as transformers does, to an even shorter side."""
        aspect, longer = width / height, self.longer_side
        shorter = int(longer / aspect if width >= height else longer * aspect)
        shorter = max(1, shorter + shorter % 2)
        return (longer, shorter) if width >= height else (shorter, longer)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the rows and the columns of tiles that cover a picture."""
        width, height = self.scaled(width, height)
        aspect = width / height
        width, height = (width, int(width / aspect)) if width >= height else (int(height * aspect), height)
        return max(1, math.ceil(height / self.size)), max(1, math.ceil(width / self.size))


def load_image(image: Picture, size: int, resize_filter: str = "bicubic") -> "UInt8[np.ndarray, 'size size 3']":
    """Returns the whole picture in RGB, upright, squashed to a square with Pillow's filter of that name.

    A name such as "lanczos via 2048" first scales the picture until its longer side is that long.
    One such as "bicubic crop" keeps only the central square.
    """
    return load_resized(image, Resizing(size, resize_filter))


def load_resized(image: Picture, resizing: Resizing) -> "UInt8[np.ndarray, 'height width 3']":
    return _load(image, [resizing])[0][0]


def load_to_caption(image: Picture, sizes: Sequence[Resizing]) -> "list[UInt8[np.ndarray, 'height width 3']]":
    """Loads the picture at each size, with a warning if the file has pages that go unseen."""
    pixels, remark = _load(image, sizes)
    if remark == MORE_PAGES:
        warn(f"Only the first of the pages in {_named(image)[1]} is captioned.")
    return pixels


def _load(image: Picture, sizes: Sequence[Resizing]) -> "tuple[list[UInt8[np.ndarray, 'height width 3']], str]":
    """Returns the pixels at each size, and a remark. The picture is read once, since a stream can't be read again."""
    source, name = _named(image)
    lock = _LOCKS[id(source) % len(_LOCKS)]
    try:
        if isinstance(source, Image.Image):
            with lock:
                file = getattr(source, "fp", None)  # Until it is loaded.
                data = _rest_of(file) if file and source.format in ("JPEG", "MPO") else None
                picture, remark = _visible(source, data)
                return [_resized(picture, each) for each in sizes], remark
        if hasattr(source, "__array__"):
            picture, remark = _visible(_from_array(np.asarray(source)))
            return [_resized(picture, each) for each in sizes], remark
        if hasattr(source, "stamp"):
            data = source.read()
        else:
            with lock:
                data = _rest_of(source)
        decoded = {each: _decoded(data, each) for each in set(sizes)}
        return [decoded[each][0] for each in sizes], decoded[sizes[0]][1]
    except Exception as error:  # Decoders raise nearly every type on a damaged file.
        raise UnreadableImage(name, describe_failure(error)) from error


def try_decoding(data: bytes) -> str:
    """Raises where `load_image` would, for less work. Returns a remark for `check-data`, or ""."""
    picture = open_encoded(data)
    return decode_in_turn(picture, _draft(picture, 1), lambda: _visible(picture, data)[1])


def tile_grid(data: bytes, resizing: Resizing) -> tuple[int, int]:
    """Returns the rows and the columns that `load_resized` would give. A JPEG is not decoded for that."""
    picture = open_encoded(data)
    pixels = _draft_for(picture, resizing)

    def upright_size() -> tuple[int, int]:
        if not data.startswith(JPEG_START):  # Some formats turn themselves as they load.
            picture.load()
        is_sideways = _turn_upright(picture) in [_UPRIGHT[tag] for tag in (5, 6, 7, 8)]
        return (picture.height, picture.width) if is_sideways else picture.size

    return resizing.grid(*decode_in_turn(picture, pixels, upright_size))


def _decoded(data: bytes, resizing: Resizing) -> "tuple[UInt8[np.ndarray, 'height width 3'], str]":
    picture = open_encoded(data)

    def decode() -> tuple[np.ndarray, str]:
        visible, remark = _visible(picture, data)
        return _resized(visible, resizing), remark

    return decode_in_turn(picture, _draft_for(picture, resizing), decode)


def _draft_for(picture: Image.Image, resizing: Resizing) -> int:
    # Twice the target leaves the filter enough to hide a JPEG's cruder scaling. Tiles get more, for small print.
    return _draft(picture, 2 * resizing.size, _DRAFT_FOR_TILES if resizing.tiles > 1 else resizing.longer_side)


def decode_in_turn(picture: Image.Image, pixels: int, decode: Callable[[], Result]) -> Result:
    """Returns `decode()`, and closes the picture. Large ones all go to one thread, so that memory is that of one.

    A lock would not do: glibc keeps what a thread frees for that thread.
    """

    def decode_and_close() -> Result:
        with contextlib.closing(picture):
            return decode()

    return _LARGE_PICTURES.submit(decode_and_close).result() if pixels > _LARGE_PIXELS else decode_and_close()


def _draft(picture: Image.Image, least_side: int, least_longer_side: int = 0) -> int:
    """Sets a JPEG to decode at a reduced size. Returns the number of pixels that decoding will hold."""
    full_size = picture.size
    width, height = (max(least_side, least_longer_side * side // max(full_size)) for side in full_size)
    picture.draft(None, (width, height))
    return math.prod(full_size if picture.info.get("progressive") else picture.size)


def pixels_held(data: bytes, size: int = 512) -> int:
    """Returns how many pixels loading this file at `size` or less would hold. It reads only the header."""
    return _draft(open_encoded(data), 2 * size, _DRAFT_FOR_TILES)


def _visible(picture: Image.Image, data: bytes | None = None) -> tuple[Image.Image, str]:
    """Returns the picture upright and in RGB, and a remark or "". `data` is its file, if it is not loaded yet."""
    has_more_pages = picture.format == "TIFF" and getattr(picture, "is_animated", False) and picture.tell() == 0
    picture = clearest_frame(picture)
    is_deep = is_deep_colour(picture)
    picture.load()
    turn = _turn_upright(picture)
    if data and data.startswith(JPEG_START):
        check_jpeg(data, bool(picture.info.get("progressive")), picture.mode == "CMYK")
    brighter = brightened(picture, open_encoded(data)) if data and is_deep else None
    picture, remark = to_rgb(brighter or picture)
    if turn is not None:
        picture = picture.transpose(turn)
    if has_more_pages:
        return picture, MORE_PAGES
    return picture, BRIGHTENED if brighter else remark


def clearest_frame(picture: Image.Image) -> Image.Image:
    """Returns an early frame with nearly full contrast, since an animation may fade in. Else the picture itself."""
    # Asking a GIF whether it is animated would raise if its second frame is damaged.
    is_animated = picture.format == "GIF" or (picture.format in _ANIMATIONS and getattr(picture, "is_animated", False))
    if not is_animated or picture.tell():
        return picture
    clearest, best = picture.copy(), _contrast(picture)
    pixels = 0
    with contextlib.suppress(Exception):  # The frames end, or a later one is damaged.
        while picture.tell() < _MOST_FRAMES and (pixels := pixels + math.prod(picture.size)) < MAX_PIXELS:
            picture.seek(picture.tell() + 1)
            if (contrast := _contrast(picture)) * _CLEAR_ENOUGH > best:
                clearest, best = picture.copy(), contrast
    picture.seek(0)  # It may be the caller's.
    return clearest


def _contrast(frame: Image.Image) -> float:
    small = to_rgb(frame.resize((64, 64), Image.Resampling.NEAREST))[0]
    return float(np.asarray(small).std(axis=(0, 1)).mean())


def _resized(picture: Image.Image, resizing: Resizing) -> "UInt8[np.ndarray, 'height width 3']":
    size = resizing.size
    rows, columns = resizing.grid(*picture.size) if resizing.tiles > 1 else (1, 1)
    if resizing.longer_side:
        picture = picture.resize(resizing.scaled(*picture.size), resizing.resampling)
    box = _central_square(picture.size, size) if resizing.filter.endswith(" crop") else None
    return np.array(picture.resize((columns * size, rows * size), resizing.resampling, box))


def _central_square(sides: tuple[int, int], size: int) -> tuple[float, float, float, float]:
    """Returns the box that torchvision keeps when it scales the shorter side to `size` and crops the centre."""
    scaled = [int(size * side / min(sides)) for side in sides]
    left, top = (round((length - size) / 2) for length in scaled)
    (width, height), (across, down) = sides, scaled
    return left * width / across, top * height / down, (left + size) * width / across, (top + size) * height / down


def _named(image: Any) -> tuple[Any, str]:
    if isinstance(image, str | os.PathLike):
        image = ImageFile(os.fsdecode(image))
    elif isinstance(image, bytes | bytearray | memoryview):
        image = ImageBytes("the bytes", bytes(image))
    if isinstance(image, Image.Image):
        return image, getattr(image, "filename", "") or "the image"
    if hasattr(image, "__array__"):
        return image, "the array"
    if hasattr(image, "read"):
        name = getattr(image, "name", None)
        return image, name if isinstance(name, str) else "the file"
    raise OsicError(f"Expected a path, bytes, a binary file, a PIL image or an array, not {type(image).__name__}.")


def _rest_of(file: BinaryIO) -> bytes:
    """Reads the file from its start if it can seek, as Pillow does, so a buffer needs no rewinding."""
    if isinstance(file, io.TextIOBase):
        raise ValueError('it was opened as text; open it with "rb"')
    if getattr(file, "seekable", bool)():
        file.seek(0)
    data = bytearray()
    while len(data) <= MOST_IMAGE_BYTES and (more := file.read(1 << 22)):
        data += more
    check_file_size(len(data))
    return bytes(data)


def open_encoded(data: bytes) -> Image.Image:
    """Reads the header alone, and refuses a picture too large to decode."""
    picture: Image.Image
    limit = MAX_PIXELS
    if data.startswith(JPEG_START):
        picture = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        # A progressive one is held whole, however small it is decoded.
        limit = MAX_PIXELS if picture.info.get("progressive") else MAX_JPEG_PIXELS
        if max(_MOST_PIXELS_A_BYTE * len(data), 1 << 22) < picture.width * picture.height <= limit:
            raise ValueError(f"the file is damaged ({len(data):,} bytes cannot hold {picture.width}x{picture.height})")
    elif data[4:8] == b"ftyp" and b"avif" not in data[8:40]:
        from pillow_heif import HeifImageFile

        picture = HeifImageFile(io.BytesIO(data))
    else:
        Image.init()
        try:
            picture = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            raise ValueError(_what_it_is(data)) from None
    if picture.width * picture.height > limit:
        raise ValueError(f"{picture.width}x{picture.height} is {_too_large(limit)}")
    return picture


def find_images(paths: Iterable[str | os.PathLike]) -> Iterator[Path]:
    """Yields files as given, and the images anywhere under each folder, in sorted order."""
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
            continue
        for folder, names in walk(path):
            for name in names:
                if has_image_suffix(name) or is_image(folder / name):
                    yield folder / name


def _too_large(limit: int) -> str:
    return f"over the limit of {limit // 1_000_000} million pixels; scale it down"


def _what_it_is(data: bytes) -> str:
    if not data:
        return "the file is empty"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if data.lstrip()[:1] == b"<":
        return "it is HTML or XML, not a picture; a download may have failed"
    return "it is damaged, or not a JPEG, PNG, HEIC, WebP, TIFF, GIF, BMP, PPM, AVIF or JPEG 2000 image"


def describe_failure(error: Exception) -> str:
    if isinstance(error, UnreadableImage):  # From the picture that a tile is cut from.
        return error.cause
    if isinstance(error, FileNotFoundError):
        return "no such file"
    if isinstance(error, Image.DecompressionBombError):
        return f"it is {_too_large(MAX_PIXELS)}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if isinstance(error, ValueError):
        return str(error).strip().rstrip(".")
    return f"the file is damaged ({str(error).strip().rstrip('.') or type(error).__name__})"


def _turn_upright(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken metadata is no reason to refuse sound pixels.
        return None


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"its shape is {array.shape}; pass height x width, with 1, 3 or 4 channels last")
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all() or array.min() < 0:
        raise ValueError("its values are not pixels; pass integers from 0 to 255, or floats from 0 to 1")
    return Image.fromarray(to_bytes(array))
