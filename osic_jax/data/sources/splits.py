"""Which split each image is in, where the data says."""

import posixpath
from collections.abc import Sequence

from osic_jax.data.records import DataFault
from osic_jax.data.sources.listing import Entry
from osic_jax.data.sources.names import split_of_folder


def split_by_folders(entries: Sequence[Entry]) -> None:
    """Takes splits from names such as `train/a.jpg`, if every image has one and there is a train folder."""
    of = {folder: split_of_folder(folder) for folder in {posixpath.dirname(entry.name) for entry in entries}}
    if all(of.values()) and "train" in of.values() and len(set(of.values())) > 1:
        for entry in entries:
            entry.split = of[posixpath.dirname(entry.name)]


def drop_overlap(entries: Sequence[Entry], problems: list[DataFault]) -> list[Entry]:
    """An image that is held out is not trained on as well."""
    held_out: dict[int | str | None, str] = {}
    for entry in entries:
        if entry.split in ("val", "test") and held_out.setdefault(entry.id, entry.split) != entry.split:
            problems.append(DataFault(entry.where, f"{entry.name} is in both val and test"))
    kept = []
    for entry in entries:
        if entry.split in ("", "train") and entry.id in held_out:
            what = f"{entry.name} is in both train and {held_out[entry.id]}, so it is left out of train"
            problems.append(DataFault(entry.where, what))
        else:
            kept.append(entry)
    return kept
