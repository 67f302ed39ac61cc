"""Which split each image is in: as the data names it, as a run stored it, or by a draw from a seed."""

import hashlib
import os
import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from osic_jax.config import DataOptions
from osic_jax.data.identity import Pictures, connected_groups, near_copies, pictures_of, with_near_copies
from osic_jax.data.records import SPLITS, DataFault, Dataset, Record, size_of
from osic_jax.data.sources.copies import as_named
from osic_jax.data.sources.folders import list_folder
from osic_jax.data.sources.listing import Entry
from osic_jax.data.sources.names import as_id, meaning, names_an_image, split_in, split_named, split_of_folder
from osic_jax.data.sources.readers.jsonfile import JsonFile
from osic_jax.data.sources.readers.textfile import peek, read_text
from osic_jax.errors import OsicError

MOST_DRAWN = 5000  # For val, and again for test.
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
    """Reads an image from each line. Its split is in another cell, unless the file's name gives it."""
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
    """Reads [1, 2] in a file that is named for its split, {"train": [1, 2]}, or {"1": "train"}."""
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
                entries.append(replace(entry, split=item.split, where=item.where))
            else:
                entry.split = item.split


def split_by_folders(entries: Sequence[Entry]) -> None:
    """Takes splits from names such as `train/a.jpg`, if every image has one and there is a train folder."""
    of = {folder: split_of_folder(folder) for folder in {posixpath.dirname(entry.name) for entry in entries}}
    if all(of.values()) and "train" in of.values() and len(set(of.values())) > 1:
        for entry in entries:
            entry.split = of[posixpath.dirname(entry.name)]


def drop_overlap(entries: Sequence[Entry], problems: list[DataFault]) -> list[Entry]:
    """Returns the entries without the training images that are also in val or test."""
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


@dataclass(frozen=True)
class StoredSplit:
    """The split that was drawn for a run. It finds its pictures again under other names."""

    splits: Mapping[str, Sequence[int | str]]  # Their ids.
    marks: Mapping[str, str] = field(default_factory=dict)  # By id. Format 1 has none.
    digests: Mapping[str, str] = field(default_factory=dict)  # By id. Formats 1 and 2 have none.

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        records = dataset.records
        return cls(
            {split: [record.id for record in records] for split, records in dataset.splits.items()},
            {str(record.id): _mark(record) for record in records},
            {str(record.id): record.digest for record in records if record.digest},
        )

    def split_by_id(self) -> dict[str, str]:
        return {str(key): split for split in SPLITS for key in self.splits.get(split, ())}

    def former_ids(self, records: Sequence[Record]) -> dict[int | str, str]:
        """Maps each record's id to the id under which its picture is stored."""
        stored = self.split_by_id()
        found: dict[int | str, str] = {}
        # Train comes first in `stored`, and so wins if a run had a picture in two splits.
        by_digest = {self.digests[key]: key for key in reversed(stored) if key in self.digests}
        for record in records:
            if record.digest and self.digests.get(str(record.id)) == record.digest:
                found[record.id] = str(record.id)
            elif record.digest in by_digest:
                found[record.id] = by_digest[record.digest]
        # The rest are missing, damaged or compressed anew, or the run is too old to have digests.
        for stored_sign, sign in self._signs():
            taken = set(found.values())
            signs = {key: stored_sign(key) for key in stored if key not in taken}
            uses = Counter(signs.values())
            by_sign = {value: key for key, value in signs.items() if value and uses[value] == 1}
            for record in (record for record in records if by_sign and record.id not in found):
                key = by_sign.get(sign(record))
                if key is not None and self._may_be(key, record):
                    found[record.id] = key
        return found

    def _signs(self) -> Iterator[tuple[Callable[[str], Hashable], Callable[[Record], Hashable]]]:
        """Yields ways to recognise a picture without its pixels, the surest first: for a stored id, and a record."""
        yield str, lambda record: str(record.id)
        yield posixpath.basename, lambda record: posixpath.basename(str(record.id))
        if not self.digests:
            yield self.marks.get, _mark

    def _may_be(self, key: str, record: Record) -> bool:
        """Returns whether the file's size or captions agree, since other data may have the same ids by chance."""
        if key not in self.marks:
            return True
        halves = zip(self.marks[key].split(":"), _mark(record).split(":"), strict=False)
        return any(old == new != "" for old, new in halves)


def _mark(record: Record) -> str:
    """Returns the file's size and a checksum of its captions. Either may change, and the other still identifies it."""
    named = next((copy for copy in record.copies if copy.id == record.id), record)
    return f"{size_of(named.image) or ''}:{zlib.crc32(chr(0).join(named.captions).encode(errors='replace')):x}"


@dataclass(frozen=True)
class History:
    """What a model has to do with the data that is opened for it."""

    stored: StoredSplit | None = None  # Its pictures keep their split.
    inherited: bool = False  # `stored` is another run's, so new pictures are drawn too.
    trained_on: Pictures = field(default_factory=dict)  # They and their near copies must not be drawn.
    merges_copies: bool = True  # Older runs took each copy for a picture, and their data is read as they read it.


def settle(dataset: Dataset, options: DataOptions, history: History, shares: Mapping[str, float]) -> None:
    """Moves records from train, where they all are at first, into val and test."""
    pool = dataset.splits.pop("train")
    was = history.stored.split_by_id() if history.stored else {}
    former = history.stored.former_ids(as_named([*pool, *dataset.splits.get("test", [])])) if history.stored else {}
    placed: dict[int | str, str] = {}
    for record in pool:
        if record.digest in history.trained_on:
            placed[record.id] = "train"
        elif known := [was[former[copy.id]] for copy in as_named([record]) if copy.id in former]:
            placed[record.id] = min(known, key=SPLITS.index)

    present = set(former.values())
    dataset.split_is_stored = bool(present) and not history.inherited and 2 * len(present) >= len(was)
    if dataset.split_is_stored:
        # The run's own data, perhaps grown. Its scores stay comparable only if new images go to train.
        for key, split in was.items():
            if split != "train" and key not in present:
                dataset.problems.append(DataFault(key, f"was in the run's {split} split and is no longer in the data"))
        split_of = placed
    else:
        # A picture that is still there several times is a placeholder, which would make a poor score.
        uses = Counter(record.digest for record in pool if record.digest and history.merges_copies)
        drawable = [record for record in pool if uses[record.digest] < 2]
        near = near_copies({**history.trained_on, **pictures_of(pool)}) if history.merges_copies else {}
        together = _with_near_copies_placed(pool, placed, near, history.trained_on)
        split_of = _draw(drawable, together, near, len(pool), shares, options.split_seed)
        if near and "val" not in split_of.values():  # They may only look alike, which must not stop a run.
            split_of = _draw(drawable, placed, {}, len(pool), shares, options.split_seed)
            dataset.notes.append("Val could be drawn only from near copies of training pictures, so it may flatter.")
        else:
            placed = together
    trained = sum(split == "train" for split in placed.values())
    if trained and not dataset.split_is_stored and not len(was) == len(present) == len(pool):
        dataset.notes.append(f"Pictures kept out of val and test, since they were trained on: {trained:,}.")

    for record in pool:
        dataset.splits.setdefault(split_of.get(record.id, "train"), []).append(record)
    if trained and "val" not in dataset.splits and (history.inherited or "test" not in dataset.splits):
        raise OsicError(
            f"The model was trained on {trained:,} of the {len(pool):,} pictures of {options.path}, which leaves none "
            "to score it on. Add pictures that it has not seen, or use a model that was not trained on these."
        )


def _with_near_copies_placed(
    pool: Sequence[Record], placed: Mapping[int | str, str], near: Mapping[str, int], trained_on: Pictures
) -> dict[int | str, str]:
    """Gives near copies the split of the picture that has one already. Train comes last, and so wins."""
    split_of = dict(placed)
    for split in reversed(SPLITS):
        members = [record.digest for record in pool if record.digest and placed.get(record.id) == split]
        digests = with_near_copies([*members, *trained_on] if split == "train" else members, near)
        split_of |= {record.id: split for record in pool if record.digest in near and record.digest in digests}
    return split_of


def _draw(
    drawable: Sequence[Record],
    placed: Mapping[int | str, str],
    near: Mapping[str, int],
    total: int,
    shares: Mapping[str, float],
    seed: int,
) -> dict[int | str, str]:
    """Returns `placed` with further records, which fill each split up to its share of `total`."""
    free = [record for record in drawable if record.id not in placed]
    sizes = Counter(placed.values())

    def lot(record: Record) -> bytes:
        # Of the id alone, so that the order of the rows doesn't matter, and captions without their images draw alike.
        return hashlib.sha256(f"{seed}:{record.group or record.id}".encode(errors="backslashreplace")).digest()

    # By one member's lot, since the least of all their lots would put the larger groups first.
    order = sorted(_inseparable(free, near), key=lambda group: lot(min(group, key=lambda record: str(record.id))))
    # A missing or damaged training image is skipped, whereas such an evaluation image would stop the run.
    order = [group for group in order if all(record.digest for record in group)] or order
    if len(free) + sizes["val"] + sizes["test"] == total:
        order = order[:-1]  # Something must be left to train on.
    targets = {split: min(max(round(total * share), split == "val"), MOST_DRAWN) for split, share in shares.items()}
    lacking = {split: target - sizes[split] for split, target in targets.items()}
    split_of = dict(placed)
    for group in order:
        split = next((split for split, count in lacking.items() if count > 0), None)
        if split is None:
            break
        lacking[split] -= len(group)
        split_of |= {record.id: split for record in group}
    return split_of


def _inseparable(records: Sequence[Record], near: Mapping[str, int]) -> list[list[Record]]:
    """Returns the records in groups that are drawn whole: the data's own groups, joined by near copies."""
    first_with: dict[Hashable, int] = {}
    pairs = []
    for place, record in enumerate(records):
        pairs.append((place, first_with.setdefault(record.group or record.id, place)))
        if record.digest in near:
            pairs.append((place, first_with.setdefault(("near", near[record.digest]), place)))
    groups: dict[int, list[Record]] = {}
    for record, group in zip(records, connected_groups(len(records), np.array(pairs, int).reshape(-1, 2)), strict=True):
        groups.setdefault(group, []).append(record)
    return list(groups.values())
