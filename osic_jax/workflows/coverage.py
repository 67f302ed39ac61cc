"""Which images a results file covers: the image that each id means, and the splits that they make up."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.console import warn
from osic_jax.data.records import Dataset, Record, captions_of
from osic_jax.data.sources.copies import as_named
from osic_jax.data.sources.readers.coco import id_in_name
from osic_jax.errors import OsicError
from osic_jax.metrics.results_file import Result

_Id = int | str
_MOST_NAMED = 10


class Coverage(NamedTuple):
    records: list[Record]  # In the data set's order.
    splits: list[str]
    label: str
    training: list[str] | None  # The captions of the train split, unless it is among those covered.
    missing: int = 0

    @property
    def summary(self) -> dict[str, Any]:
        return {"split": self.label, "missing_images": self.missing}


def whole_split(dataset: Dataset, split: str | None, source: str, ids: Collection[_Id] = ()) -> Coverage:
    """Returns all of `split`, which is a split's name or "all". None means the splits that hold `ids`."""
    names = _choose_splits(dataset, set(ids), split, source)
    label = "all" if len(names) == len(dataset.splits) and split in (None, "all") else "+".join(names)
    train = [] if "train" in names else dataset.splits.get("train", [])
    return Coverage(_records(dataset, names), names, label, captions_of(train) or None)


def cover(
    captions: Collection[_Id], path: Path, dataset: Dataset, source: str, split: str | None, subset: bool
) -> Coverage:
    """Returns the images to score, of those that the file at `path` has `captions` for."""
    whole = whole_split(dataset, split, source, captions)
    expected = whole.records
    label = whole.label
    scope = source if label == "all" else f"the {label} split of {source}"
    scored = [record for record in expected if record.id in captions]
    if not scored:
        raise OsicError(f"{path} has no caption for any image of {scope}. Check --split.")
    if missing := [record.id for record in expected if record.id not in captions]:
        share = f"{len(missing):,} of the {len(expected):,} images of {scope}"
        gap = f"{path} is missing {share}: {_some(missing)}."
        if not subset:
            choose = " choose one split with --split," if len(whole.splits) > 1 and split is None else ""
            raise OsicError(f"{gap}\nCaption them,{choose} or pass --subset to score only the rest.")
        warn(f"{gap} These scores are for the other {len(scored):,} only.")
    if len(scored) < len(captions):
        warn(f"Left out {len(captions) - len(scored):,} results for images outside {scope}.")
    warn_of_doubts(dataset, label, source)
    return whole._replace(records=scored, missing=len(missing))


def warn_of_doubts(dataset: Dataset, label: str, source: str) -> None:
    if dataset.split_is_ours and label != "all":
        warn(f"{source} has no validation split, so the splits that it lacks are drawn as in training.")
    for note in dataset.notes:
        warn(note)
    if dataset.problems:
        first = dataset.problems[0]
        warn(
            f"The references have problems ({len(dataset.problems):,}), which `osic check-data {source}` "
            f"lists. The first is at {first.where}: {first.what}."
        )


def require_same_images(ids: Mapping[str, set[_Id]]) -> None:
    """Raises unless all results files cover the same images. `ids` has each file's, by its name."""
    for first, other in itertools.pairwise(ids):
        sides = ((first, ids[first] - ids[other]), (other, ids[other] - ids[first]))
        if extra := [f"\nOnly {name} has {_some(sorted(own, key=str))}." for name, own in sides if own]:
            raise OsicError(f"{first} and {other} cover different images, so they can't be compared.{''.join(extra)}")


def _records(dataset: Dataset, splits: Iterable[str]) -> list[Record]:
    """Returns each image once, even if it is in both val and test."""
    return list({record.id: record for split in splits for record in dataset.splits[split]}.values())


def _choose_splits(dataset: Dataset, ids: set[_Id], split: str | None, source: str) -> list[str]:
    if split == "all":
        return list(dataset.splits)
    if split is not None:
        if split not in dataset.splits:
            raise OsicError(f"{source} has no {split} split. Pass --split {', '.join(dataset.splits)} or all.")
        return [split]
    members = {name: {record.id for record in records} for name, records in dataset.splits.items()}
    holding = [name for name in members if ids <= members[name]]
    # Where we drew the split, results that happen to be our train images simply lack the others.
    if holding and not (dataset.split_is_ours and holding == ["train"]):
        return [min(holding, key=lambda name: len(members[name]))]
    return [name for name in members if dataset.split_is_ours or ids & members[name]]


def match_results(
    files: Mapping[str, Sequence[Result]], dataset: Dataset, source: str
) -> tuple[Dataset, dict[str, dict[_Id, str]]]:
    """Returns the data to score against, and each file's captions under the ids of its records.

    Copies are one picture if the files have one caption for each picture of some splits, as `eval` writes them.
    Any other file follows the data's own names, so each copy is scored against its own references.
    """
    grouped = dataset.by_prompt()
    by_prompt_alone = {record.id for record in grouped.records} - {record.id for record in dataset.records}
    if any(result.image_id in by_prompt_alone for results in files.values() for result in results):
        dataset = grouped  # As `eval` names a picture that has several prompts.
    named = replace(dataset, splits={split: as_named(records) for split, records in dataset.splits.items()})
    by_name = {name: _match(results, Path(name), named, source) for name, results in files.items()}
    picture_of = {copy.id: record.id for record in _records(dataset, dataset.splits) for copy in as_named([record])}
    by_picture = {name: {picture_of[key]: text for key, text in found.items()} for name, found in by_name.items()}
    for name, captions in by_picture.items():
        touched = [split for split in dataset.splits.values() if any(record.id in captions for record in split)]
        if len(captions) < len(by_name[name]) or any(r.id not in captions for split in touched for r in split):
            return named, by_name
    return dataset, by_picture


def _match(results: Sequence[Result], path: Path, dataset: Dataset, source: str) -> dict[_Id, str]:
    """Returns each result's caption under the id of its record."""
    names = [result.image_id for result in results]
    records = _records(dataset, dataset.splits)
    captioned = {record.id for record in records}
    # Official results files cover every image, even one whose references were all flagged.
    records += {record.id: record for record in dataset.uncaptioned if record.id not in captioned}.values()
    matches = _by_id_or_name(names, records)
    # For the whole file or not at all, since one image's number may be another's id.
    if not all(matches) and all(by_stem := _by_stem(names, records)):
        matches = by_stem
    if not all(matches) and all(by_row_id := _by_row_id(names, records)):
        matches = by_row_id
    found = list(zip(names, matches, strict=True))
    faults = []
    if unknown := [name for name, ids in found if not ids]:
        faults.append(
            f"{path} has unknown ids, for which {source} has no captions: {_some(unknown)}. "
            f"Use the data set's file names or its ids, such as {records[0].id}."
        )
    if unclear := {name: ids for name, ids in found if len(ids) > 1}:
        faults.append(
            f"{path} has file names that fit several images: {_some(unclear)}. "
            f"Use the data set's ids: the first is one of {_some(next(iter(unclear.values())))}."
        )
    counts = Counter(ids[0] for ids in matches if len(ids) == 1)
    if repeated := [image_id for image_id, count in counts.items() if count > 1]:
        faults.append(f"{path} has duplicate ids: {_some(repeated)}. Keep one caption an image.")
    if faults:
        raise OsicError("\n".join(faults))
    captions = {ids[0]: result.caption for ids, result in zip(matches, results, strict=True)}
    if unscored := [key for key in captions if key not in captioned]:
        warn(f"Left out {len(unscored):,} results for images that have no usable reference: {_some(unscored)}.")
    return {key: caption for key, caption in captions.items() if key in captioned}


def _by_id_or_name(names: Sequence[str], records: Sequence[Record]) -> list[list[_Id]]:
    by_id = _index(records, lambda record: _plain(str(record.id)))
    by_name = _index(records, _file_name)

    def find(name: str) -> list[_Id]:
        parts = name.split("/")
        # An id may be a path inside the data set, and the result a longer path to the same file.
        keys = ["/".join(parts[start:]) for start in range(len(parts))]
        if name.isdecimal():
            keys.append(name.lstrip("0") or "0")
        return next((by_id[key] for key in keys if key in by_id), by_name.get(parts[-1], []))

    return [find(_plain(name)) for name in names]


def _by_stem(names: Sequence[str], records: Sequence[Record]) -> list[list[_Id]]:
    """Matches file names less their suffix, or the COCO id in a name, as other toolkits write them."""
    by_stem = _index(records, lambda record: _file_name(record).rpartition(".")[0])
    by_number = _index(records, lambda record: id_in_name(_file_name(record)))
    by_stem |= {str(number): ids for number, ids in by_number.items() if number is not None}
    return [by_stem.get(_plain(name), []) for name in names]


def _by_row_id(names: Sequence[str], records: Sequence[Record]) -> list[list[_Id]]:
    index = _index([record for record in records if record.row_id is not None], lambda record: str(record.row_id))
    return [index.get(name, []) for name in names]


def _index(records: Sequence[Record], key: Callable[[Record], Any]) -> dict[Any, list[_Id]]:
    index: dict[Any, list[_Id]] = {}
    for record in records:
        index.setdefault(key(record), []).append(record.id)
    return index


def _plain(name: str) -> str:
    """Returns a name that is the same on Windows, which has backslashes, and on macOS, which decomposes accents."""
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/"))


def _file_name(record: Record) -> str:
    return _plain(record.image.name).rpartition("/")[2]


def _some(ids: Iterable[_Id]) -> str:
    names = [name or '""' for name in dict.fromkeys(map(str, ids))]
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
