"""Lists folders in sorted order, without masks and the files that archivers and desktops leave behind."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from osic_jax.console import warn

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp",
    ".ppm", ".pgm", ".avif", ".jp2", ".heic", ".heif", ".hif",
)  # fmt: skip
CAPTIONS_DEPTH = 3  # How many folders down a captions file is looked for.
JPEG_START = b"\xff\xd8\xff"
_SIGNATURES = (JPEG_START, b"\x89PNG\r\n", b"GIF87a", b"GIF89a")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_LITTER = ("__MACOSX", "@eaDir", "Thumbs.db")
_MASKS = ("-masklabel.png", "-condlabel.png")  # OneTrainer keeps these beside the picture that they belong to.


def walk(root: Path, depth: float = math.inf, quiet: bool = False) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder from `root` down, with the names of its files. Follows links, to each folder once."""
    seen: set[str] = set()
    pending = [(root, 0)]
    while pending:
        folder, level = pending.pop()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        files, folders = list_folder(folder, quiet)
        yield folder, files
        if level < depth:
            pending.extend((folder / name, level + 1) for name in reversed(folders))


def list_folder(folder: Path, quiet: bool = False) -> tuple[list[str], list[str]]:
    """Returns the names of the files and of the folders in `folder`."""
    files: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith((".", "~$")) or entry.name in _LITTER or entry.name.lower().endswith(_MASKS):
                    continue
                if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry)):
                    files.append(entry.name)
                elif entry.is_dir():
                    folders.append(entry.name)
    except OSError as error:
        if not quiet:
            warn(f"Cannot list {folder}: {error.strerror}.")
    return sorted(files), sorted(folders)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_image(path: Path) -> bool:
    """Recognises an image by its first bytes, for a file whose name does not say."""
    try:
        with path.open("rb") as file:
            head = file.read(12)
    except OSError:
        return False
    if head.startswith(_TIFF_SIGNATURES) and path.suffix:  # Cameras' raw files begin the same way.
        return False
    return starts_as_image(head)


def starts_as_image(data: bytes) -> bool:
    if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypavif"):
        return True
    return data.startswith(_SIGNATURES + _TIFF_SIGNATURES) or (data[:4], data[8:12]) == (b"RIFF", b"WEBP")
