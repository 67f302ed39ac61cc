"""Captions in the forms that a spreadsheet, and our own readers, take: CSV rows and a text file beside a picture."""

import csv
import errno
import functools
import io
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from osic_jax.console import warn
from osic_jax.data.sources.folders import has_image_suffix, list_folder
from osic_jax.data.sources.readers.sidecar import BLANK, caption_files, pairs
from osic_jax.errors import OsicError
from osic_jax.escapes import printable
from osic_jax.files import write_text

CSV_HEADER = "image,caption,confidence,cut\r\n".encode("utf-8-sig")  # Without the mark, Excel misreads UTF-8.
_FORMULA = ("=", "+", "-", "@")


def csv_row(image: str, caption: str, confidence: float, cut: bool = False) -> bytes:
    def as_text(cell: str, guard: str) -> str:
        return guard * cell.lstrip().startswith(_FORMULA) + printable(cell)

    # With "./" the name still leads to the file.
    cells = [as_text(image, "./"), as_text(caption, "'"), round(confidence, 3), str(cut).lower()]
    csv.writer(row := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return row.getvalue().encode()


def _is_free(file: Path) -> bool:
    return not os.path.lexists(file) or (file.is_file() and not file.read_bytes().strip(BLANK))


def missing_sidecars(pictures: Sequence[str]) -> dict[str, Path]:
    """Returns each picture that has no caption beside it yet, with the file to write. A blank file is no caption."""

    @functools.cache
    def survey(folder: Path) -> tuple[set[str], dict[str, str], Counter[str]]:
        names = list_folder(folder, quiet=True)[0]  # As training sees the folder, so without masks.
        uncaptioned = set(names) - caption_files(folder, names).keys()
        return uncaptioned, pairs(names, ".txt"), Counter(Path(n).stem.lower() for n in names if has_image_suffix(n))

    missing = {}
    for picture, path in zip(pictures, map(Path, pictures), strict=True):
        uncaptioned, texts, stems = survey(path.parent)
        # `dog.txt` would be read as the caption of both dog.jpg and dog.png.
        name = f"{path.name}.txt" if stems[path.stem.lower()] > 1 else texts.get(path.name, f"{path.stem}.txt")
        if not path.exists() or (path.name in uncaptioned and _is_free(path.with_name(name))):
            missing[picture] = path.with_name(name)
    for folder in sorted({file.parent for file in missing.values()}):
        if folder.is_dir() and not os.access(folder, os.W_OK):
            raise OsicError(f"Can't write text files to {folder}. Use --csv, or caption a copy.")
    return missing


def write_sidecar(file: Path, captions: Sequence[str]) -> bool:
    """Writes one caption a line. Warns and returns False if the name is too long for the file system."""
    try:
        if _is_free(file):  # Someone may have written one since the start.
            write_text(file, "".join(" ".join(caption.split()) + "\n" for caption in captions))
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        warn(f"Can't write {file}: its name is too long. Give the picture a shorter one.")
        return False
    return True
