"""Merges exact copies of a picture into one record, with the captions of them all."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from osic_jax.data.records import ImageFile, Record
from osic_jax.data.sources.listing import MOST_CAPTIONS

MOST_WORDS_AN_IMAGE = 4096


def merge_copies(records: Sequence[Record], may_merge: Callable[[Record], bool] = lambda record: True) -> list[Record]:
    """Merges exact copies, at the place of the first. A record whose image was not decoded stays as it is."""
    pictures: dict[str | int, list[Record]] = {}
    for place, record in enumerate(records):
        key = record.digest if record.digest and may_merge(record) else place
        pictures.setdefault(key, []).append(record)
    return [merged for copies in pictures.values() for merged in _merged(copies)]


def _merged(copies: list[Record]) -> list[Record]:
    if len(copies) == 1:
        return copies
    # Not the first, since the order of the rows must not change a drawn split. This keeps `a.jpg` for `a (1).jpg`.
    original = min(copies, key=lambda record: (len(str(record.id)), str(record.id)))
    others = dict.fromkeys(text for record in copies for text in record.captions if text not in original.captions)
    captions = (*original.captions, *others)
    words = sum(len(text.split()) + 1 for text in captions)
    if len(captions) > MOST_CAPTIONS or words > MOST_WORDS_AN_IMAGE:  # A placeholder, such as "photo unavailable".
        return copies
    return [replace(original, captions=captions, copies=tuple(as_named(copies)))]


def is_only_a_row(record: Record) -> bool:
    """Returns whether the picture is in a shard, without a number of its own. There a copy is a further caption.

    In a val or test split that the data names, any other copy counts, as it does in published scores.
    """
    return not isinstance(record.image, ImageFile) and not isinstance(record.id, int)


def as_named(records: Iterable[Record]) -> list[Record]:
    """Returns the records as they were before any were merged."""
    return [copy for record in records for copy in record.copies or (record,)]


def copies_note(records: Iterable[Record]) -> list[str]:
    merged = [record for record in records if record.copies]
    if not merged:
        return []
    count = sum(len(record.copies) - 1 for record in merged)
    first, second = merged[0].copies[:2]
    return [
        f"Copies of a picture count as one, with all their captions. Copies merged: {count:,}, "
        f"such as {first.image.name} and {second.image.name}."
    ]
