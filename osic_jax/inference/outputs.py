"""Captions in the forms that a spreadsheet, and our own readers, take: CSV rows and a text file beside a picture."""

import contextlib
import csv
import errno
import functools
import io
import itertools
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


def sidecars_to_write(pictures: Sequence[str], overwrite: bool = False) -> dict[str, Path]:
    """Returns each picture that has no caption beside it yet, with the file to write. A blank file is no caption.

    With `overwrite`, the others come too, each with the file that holds its caption.
    """

    @functools.cache
    def survey(folder: Path) -> tuple[set[str], dict[str, Path], dict[str, str], Counter[str]]:
        names = list_folder(folder, quiet=True)[0]  # As training sees the folder, so without masks.
        stems = Counter(Path(name).stem.lower() for name in names if has_image_suffix(name))
        return set(names), caption_files(folder, names), pairs(names, ".txt"), stems

    files = {}
    for picture, path in zip(pictures, map(Path, pictures), strict=True):
        listed, captioned, texts, stems = survey(path.parent)
        if stems[path.stem.lower()] > 1:  # `dog.txt` would be read as the caption of both dog.jpg and dog.png.
            file = path.with_name(f"{path.name}.txt")
        else:
            file = captioned.get(path.name) or path.with_name(texts.get(path.name, f"{path.stem}.txt"))
        is_missing = path.name not in captioned and _is_free(file)
        if not path.exists() or (path.name in listed and (is_missing or (overwrite and path.name in captioned))):
            files[picture] = file
    for folder in sorted({file.parent for file in files.values()}):
        if folder.is_dir() and not os.access(folder, os.W_OK):
            raise OsicError(f"Can't write text files to {folder}. Use --csv, or caption a copy.")
    return files


def _back_up(file: Path) -> None:
    """Copies the file to `NAME.bak`, or else to the first free one of `NAME.2.bak`, `NAME.3.bak` and so on."""
    content = file.read_bytes()
    for number in itertools.count(1):
        backup = file.with_name(f"{file.name}.bak" if number == 1 else f"{file.name}.{number}.bak")
        with contextlib.suppress(FileExistsError), backup.open("xb") as copy:
            copy.write(content)
            copy.flush()
            os.fsync(copy.fileno())
            return


def write_sidecar(file: Path, captions: Sequence[str], overwrite: bool = False) -> bool:
    """Writes one caption a line. Warns and returns False if the name is too long for the file system."""
    text = "".join(" ".join(caption.split()) + "\n" for caption in captions)
    try:
        if _is_free(file):  # Someone may have written one since the start.
            write_text(file, text)
        elif overwrite and file.read_bytes() != text.encode(errors="backslashreplace"):
            _back_up(file)
            write_text(file, text)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        warn(f"Can't write {file}: its name is too long. Give the picture a shorter one.")
        return False
    return True
