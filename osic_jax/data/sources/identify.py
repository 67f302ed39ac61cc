"""Gives each image one id that no other has, and joins the entries that are one image."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from osic_jax.data.records import ImageFile, size_of
from osic_jax.data.sources.listing import MOST_CAPTIONS, Entry
from osic_jax.data.sources.locate import expected_path

_SAMPLE = 100


def identify(entries: list[Entry], root: Path) -> list[Entry]:
    _share_repeated_pictures([entry for entry in entries if entry.image and not isinstance(entry.image, ImageFile)])
    # An image is its file; `a.jpg`, `./a.jpg` and `A.JPG` may be the same one.
    files = [entry.image.name if entry.image else expected_path(entry, None) for entry in entries]
    first: dict[str, Entry] = {}
    for file, entry in zip(files, entries, strict=True):
        first.setdefault(file, entry)
    own = {entry.id for entry in first.values()}
    if None in own or len(own) < len(first):
        uses = Counter(entry.name for entry in first.values())
        for file, entry in first.items():
            is_unique = entry.name and uses[entry.name] == 1
            entry.id = entry.name if is_unique else Path(os.path.relpath(file, root)).as_posix()
    if len(first) == len(entries):
        return entries
    joined: dict[tuple[str, str], Entry] = {}
    for file, entry in zip(files, entries, strict=True):
        entry.id = first[file].id
        keeper = joined.setdefault((file, entry.split), entry)
        if keeper is not entry:
            keeper.captions = keeper.captions + [text for text in entry.captions if text not in keeper.captions]
    return list(joined.values())


def _share_repeated_pictures(embedded: list[Entry]) -> None:
    """Gives one image to the rows of a shard that repeat a picture, so that they can't land in different splits."""
    for namesakes in _duplicates(embedded, lambda entry: (entry.split, entry.name)):
        # Rows without names can only be compared by reading them all, so first see whether the first ones repeat.
        if namesakes[0].name or any(_duplicates(namesakes[:_SAMPLE], _digest)):
            for same_size in _duplicates(namesakes, lambda entry: size_of(entry.image) if entry.image else None):
                for copies in _duplicates(same_size, _digest):
                    for entry in copies if len(copies) <= MOST_CAPTIONS else ():  # More are a placeholder.
                        entry.image = copies[0].image


def _duplicates(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> Iterator[list[Entry]]:
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return (group for group in groups.values() if len(group) > 1)


def _digest(entry: Entry) -> Hashable:
    try:
        return hashlib.sha256(entry.image.read()).digest() if entry.image else id(entry)
    except Exception:  # The check of the images names it.
        return id(entry)
