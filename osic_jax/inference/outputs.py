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
from osic_jax.data.sources.readers.sidecar import SUFFIXES, pairs
from osic_jax.errors import OsicError
from osic_jax.escapes import printable
from osic_jax.files import write_text

CSV_HEADER = "image,caption,confidence\r\n".encode("utf-8-sig")  # Without the mark, Excel misreads UTF-8.
_FORMULA = ("=", "+", "-", "@")


def csv_row(image: str, caption: str, confidence: float) -> bytes:
    def as_text(cell: str, guard: str) -> str:
        return guard * cell.lstrip().startswith(_FORMULA) + printable(cell)

    # With "./" the name still leads to the file.
    cells = [as_text(image, "./"), as_text(caption, "'"), round(confidence, 3)]
    csv.writer(row := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return row.getvalue().encode()


def missing_sidecars(pictures: Sequence[str]) -> dict[str, Path]:
    """Each picture that has no .txt or .caption file yet, and the file to write."""

    @functools.cache
    def survey(folder: Path) -> tuple[set[str], Counter[str]]:
        names = list_folder(folder, quiet=True)[0]
        # A new .txt would be read in place of a person's .caption.
        done = {picture for suffix in SUFFIXES for picture in pairs(names, suffix)}
        return done, Counter(Path(name).stem.lower() for name in names if has_image_suffix(name))

    missing = {}
    for picture, path in zip(pictures, map(Path, pictures), strict=True):
        done, stems = survey(path.parent)
        # `dog.txt` would be read as the caption of both dog.jpg and dog.png.
        file = path.with_name(f"{path.name if stems[path.stem.lower()] > 1 else path.stem}.txt")
        if not path.exists() or not (path.name in done or os.path.lexists(file)):
            missing[picture] = file
    for folder in sorted({file.parent for file in missing.values()}):
        if folder.is_dir() and not os.access(folder, os.W_OK):
            raise OsicError(f"Can't write text files to {folder}. Use --csv, or caption a copy.")
    return missing


def write_sidecar(file: Path, captions: Sequence[str]) -> bool:
    """False, after a warning, if the file system has no room for the name. The other pictures can still have theirs."""
    try:
        if not os.path.lexists(file):  # Someone may have written one since the start.
            write_text(file, "".join(" ".join(caption.split()) + "\n" for caption in captions))
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        warn(f"Can't write {file}: its name is too long. Give the picture a shorter one.")
        return False
    return True
