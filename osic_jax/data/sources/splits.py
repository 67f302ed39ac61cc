"""Which split each image is in, where the data says."""

import dataclasses
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.records import Problem
from osic_jax.data.sources.folders import list_folder
from osic_jax.data.sources.listing import Entry
from osic_jax.data.sources.names import split_in, split_of_folder
from osic_jax.data.sources.readers.textfile import peek, read_text


def split_by_folders(entries: Sequence[Entry]) -> None:
    """Takes splits from names such as `train/a.jpg`, if every image has one and there is a train folder."""
    of = {folder: split_of_folder(folder) for folder in {posixpath.dirname(entry.name) for entry in entries}}
    if all(of.values()) and "train" in of.values() and len(set(of.values())) > 1:
        for entry in entries:
            entry.split = of[posixpath.dirname(entry.name)]


def split_by_lists(
    entries: list[Entry], folders: Sequence[Path], options: DataOptions, problems: list[Problem]
) -> list[Path]:
    """Takes splits from lists of names such as `Flickr_8k.devImages.txt`, and returns the lists used."""
    files = [
        folder / name
        for folder in dict.fromkeys(folders)
        for name in list_folder(folder, quiet=True)[0]
        if name.lower().endswith(".txt") and split_in(name) and os.access(folder / name, os.R_OK)
    ]
    if not files:
        return []
    by_name: dict[str, list[Entry]] = {}
    for entry in entries:
        base = posixpath.basename(entry.name)
        for key in {entry.name, base, posixpath.splitext(base)[0]}:
            by_name.setdefault(key, []).append(entry)

    def meant_by(line: str) -> list[Entry]:
        name = line.strip().strip('"').replace("\\", "/")
        return by_name.get(name) or by_name.get(posixpath.basename(name), [])

    used = []
    for file in files:
        lines = [line for line in peek(file, options.encoding)[0].split("\n") if line.strip()]
        if not any(map(meant_by, lines)):
            continue
        used.append(file)
        split = split_in(file.name)
        for number, line in enumerate(read_text(file, options.encoding).split("\n"), 1):
            if line.strip() and not meant_by(line):
                problems.append(Problem(f"{file}:{number}", f"{line.strip()} is listed but has no captions"))
            for entry in meant_by(line):
                if entry.split not in ("", split):
                    entries.append(dataclasses.replace(entry, split=split, where=f"{file}:{number}"))
                else:
                    entry.split = split
    return used


def drop_overlap(entries: Sequence[Entry], problems: list[Problem]) -> list[Entry]:
    """An image that is held out is not trained on as well."""
    held_out: dict[int | str | None, str] = {}
    for entry in entries:
        if entry.split in ("val", "test") and held_out.setdefault(entry.id, entry.split) != entry.split:
            problems.append(Problem(entry.where, f"{entry.name} is in both val and test"))
    kept = []
    for entry in entries:
        if entry.split in ("", "train") and entry.id in held_out:
            what = f"{entry.name} is in both train and {held_out[entry.id]}, so it is left out of train"
            problems.append(Problem(entry.where, what))
        else:
            kept.append(entry)
    return kept
