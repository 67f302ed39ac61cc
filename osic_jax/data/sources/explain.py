"""Builds the errors for a folder whose layout is unknown or ambiguous. They list its files, and the keys to set."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.sources.folders import CAPTIONS_DEPTH, has_image_suffix, walk
from osic_jax.data.sources.listing import Entry
from osic_jax.data.sources.names import names_an_image, quoted
from osic_jax.data.sources.readers import json_rows, table, workbook
from osic_jax.data.sources.readers.jsonfile import is_json
from osic_jax.data.sources.readers.textfile import peek, read_bytes, unsupported_type
from osic_jax.errors import OsicError

_MOST_FILES = 12
_MOST_OF_A_SUFFIX = 8
_ANOTHER_LAYOUT = (
    "If the captions are spread over several files, join them in one table, or name a reader of your own with "
    "--config.data.format=MODULE:OBJECT."
)


def nothing_found(root: Path, images: int, options: DataOptions) -> OsicError:
    kind = "" if options.format == "auto" else f" in the format {options.format} (--config.data.format)"
    only = f", only {images:,} images" if images else ""
    return OsicError(
        f"Found no captions{kind} in {root}{only}.{_files_seen(root, options)}\n"
        "Expected a Karpathy or COCO JSON file, a Flickr token file, a table with an image and a caption column (CSV, "
        "JSON, Excel or Parquet), WebDataset shards, or a .txt file beside each image.\n"
        "For a table with other names, give both --config.data.image_column=NAME and "
        f"--config.data.caption_column=NAME. {_ANOTHER_LAYOUT}"
    )


def rivals_found(cause: str, folder: Path, options: DataOptions) -> OsicError:
    return OsicError(
        f"{cause}{_files_seen(folder, options)}\nPass the one file or folder that you mean as --config.data.path, or "
        f"move the others away. {_ANOTHER_LAYOUT}"
    )


def require_file_names(entries: Sequence[Entry], options: DataOptions) -> None:
    """Raises if the image column holds descriptions and not names. Call it when no image was found."""
    names = [entry.name for entry in entries[:200]]
    sentences = [name for name in names if len(name.split()) > 2 and not names_an_image(name)]
    if 2 * len(sentences) > len(names) and not options.image_column:
        raise OsicError(
            f"{entries[0].file} has text such as {sentences[0][:60]!r} where the images' names should be, and no "
            f"image has such a name.{_files_seen(entries[0].folder, options)}\n"
            f"Choose the column with --config.data.image_column=NAME. {_ANOTHER_LAYOUT}"
        )


def _files_seen(root: Path, options: DataOptions) -> str:
    """Returns a line for each of the first files that are not images."""
    folders = sorted(walk(root, CAPTIONS_DEPTH, quiet=True), key=lambda item: len(item[0].parts))
    files = [folder / name for folder, names in folders for name in names if not has_image_suffix(name)]
    shown: list[str] = []
    suffixes: Counter[str] = Counter()
    for file in files:
        suffixes[file.suffix] += 1  # A label file for each image must not crowd out the one table.
        if suffixes[file.suffix] <= _MOST_OF_A_SUFFIX and len(shown) < _MOST_FILES:
            shown.append(f"\n  {os.path.relpath(file, root)}: {_describe(file, options)}")
    if len(files) > len(shown):
        shown.append(f"\n  and {len(files) - len(shown):,} more")
    return f" The files in {root}:{''.join(shown)}" if shown else ""


def _describe(file: Path, options: DataOptions) -> str:
    try:
        if file.name.lower().endswith(workbook.SUFFIXES):
            return workbook.describe(file)
        if what := unsupported_type(read_bytes(file, count=32)):
            return f"it is {what}"
        head = peek(file, options.encoding)[0]
    except OsicError as error:
        return str(error)
    if not head.strip():
        return "it is empty"
    if "\0" in head:
        return "it is not text"
    if is_json(head) and (keys := json_rows.keys_in(head)):
        return f"its keys are {quoted(keys)}"
    return table.first_line(head)
