"""Splits that are given beside the captions, in files that list the images by name or by id."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault
from osic_jax.data.sources.folders import list_folder
from osic_jax.data.sources.listing import Entry
from osic_jax.data.sources.names import as_id, meaning, names_an_image, split_in, split_named
from osic_jax.data.sources.readers.jsonfile import JsonFile
from osic_jax.data.sources.readers.textfile import peek, read_text

_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json")
_FLAT_LIST = re.compile(r'\s*\[\s*["\d]')
_SEPARATOR = re.compile(r"[,;\t|]")

_Index = dict[str, list[Entry]]


class _Listed(NamedTuple):
    image: int | str
    split: str
    where: str


def split_by_lists(
    entries: list[Entry], folders: Sequence[Path], options: DataOptions, problems: list[DataFault]
) -> list[Path]:
    """Takes splits from files such as `Flickr_8k.devImages.txt` and `val_split.json`, and returns the files used."""
    captions_files = {entry.file for entry in entries}
    files = [file for file in _files(folders) if file not in captions_files]
    if not files:
        return []
    by_name = _index(entries, _names)
    by_id = _index(entries, lambda entry: {entry.id})
    by_row_id = _index(entries, lambda entry: {entry.row_id})
    used = []
    for file in files:
        is_json = file.suffix.lower() == ".json"
        listed = list(_in_json(file, options) if is_json else _in_lines(peek(file, options.encoding)[0], file))
        # One kind of key for the whole file, since one image's number may be another's id.
        has_numbers = any(isinstance(item.image, int) for item in listed)
        indexes = [by_id, by_name, by_row_id] if has_numbers else [by_name, by_id, by_row_id]
        hits = [sum(bool(_meant(item, index)) for item in listed) for index in indexes]
        if not any(hits):
            if listed and (is_json or "split" in file.name.lower()):
                problems.append(DataFault(str(file), "it lists no image that has captions, so it gives no split"))
            continue
        used.append(file)
        if not is_json:
            listed = list(_in_lines(read_text(file, options.encoding), file))
        _assign(listed, indexes[hits.index(max(hits))], entries, problems)
    return used


def _files(folders: Sequence[Path]) -> list[Path]:
    below = [folder / name for folder in folders for name in list_folder(folder, quiet=True)[1]]
    return [
        folder / name
        for folder in dict.fromkeys([*folders, *(folder for folder in below if "split" in folder.name.lower())])
        for name in list_folder(folder, quiet=True)[0]
        if name.lower().endswith(_SUFFIXES)
        and (split_in(name) or "split" in name.lower())
        and os.access(folder / name, os.R_OK)
    ]


def _in_lines(text: str, file: Path) -> Iterator[_Listed]:
    """An image on each line, with its split in another cell unless the file's name gives that."""
    file_split = split_in(file.name)
    is_table = file.suffix.lower() in (".csv", ".tsv")
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        cells = _SEPARATOR.split(line) if _SEPARATOR.search(line) else line.rsplit(maxsplit=1)
        cells = [cell.strip('" ') for cell in cells]
        others = [cell for cell in cells if cell and not split_named(cell)]
        own_split = next(filter(None, map(split_named, cells)), "")
        is_header = number == 1 and meaning("image", cells) and not any(map(names_an_image, cells))
        if not others or is_header or not (own_split or file_split):
            continue
        image = line
        if own_split or (is_table and _SEPARATOR.search(line)):
            image = next(filter(names_an_image, others), others[0])
        yield _Listed(image, own_split or file_split, f"{file}:{number}")


def _in_json(file: Path, options: DataOptions) -> Iterator[_Listed]:
    """[1, 2] in a file that is named for its split, {"train": [1, 2]}, or {"1": "train"}."""
    is_list = _FLAT_LIST.match(peek(file, options.encoding)[0])
    if not is_list and "split" not in file.name.lower():  # Such as COCO's boxes, which would take long to parse.
        return
    value = JsonFile(read_text(file, options.encoding), file).document()
    parts = value if isinstance(value, dict) else {file.name: value}
    for key, part in parts.items():
        if isinstance(part, str) and split_named(part):
            yield _Listed(key, split_named(part), f"{file}, {key!r}")
        elif isinstance(part, list) and split_in(key):
            images = (image for image in map(as_id, part) if image is not None)
            yield from (_Listed(image, split_in(key), f"{file}, [{place}]") for place, image in enumerate(images))


def _names(entry: Entry) -> set[Any]:
    base = posixpath.basename(entry.name)
    return {entry.name, base, posixpath.splitext(base)[0]}


def _index(entries: Sequence[Entry], keys: Callable[[Entry], set[Any]]) -> _Index:
    index: _Index = {}
    for entry in entries:
        for key in keys(entry) - {None}:
            index.setdefault(str(key), []).append(entry)
    return index


def _meant(item: _Listed, index: _Index) -> list[Entry]:
    name = str(item.image).strip('"').replace("\\", "/")
    return index.get(name) or index.get(posixpath.basename(name), [])


def _assign(listed: Sequence[_Listed], index: _Index, entries: list[Entry], problems: list[DataFault]) -> None:
    for item in listed:
        meant = _meant(item, index)
        if not meant:
            problems.append(DataFault(item.where, f"{item.image} is listed but has no captions"))
        for entry in meant:
            if entry.split not in ("", item.split):
                entries.append(dataclasses.replace(entry, split=item.split, where=item.where))
            else:
                entry.split = item.split
