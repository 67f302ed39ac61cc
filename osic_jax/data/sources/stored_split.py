"""The split that was drawn for a run, and how its pictures are found again under other names."""

import posixpath
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from osic_jax.data.records import SPLITS, Dataset, Record, size_of


@dataclass(frozen=True)
class StoredSplit:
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
        """By the id that a record has today, the id that its picture is stored under."""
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
        """Ways to tell a picture without its pixels, the surest first: each for a stored id, and for a record."""
        yield str, lambda record: str(record.id)
        yield posixpath.basename, lambda record: posixpath.basename(str(record.id))
        if not self.digests:
            yield self.marks.get, _mark

    def _may_be(self, key: str, record: Record) -> bool:
        """Other data may have the same ids by chance."""
        if key not in self.marks:
            return True
        halves = zip(self.marks[key].split(":"), _mark(record).split(":"), strict=False)
        return any(old == new != "" for old, new in halves)


def _mark(record: Record) -> str:
    """The file's size, which outlasts new captions, and a checksum of the captions, which outlasts new compression."""
    named = next((copy for copy in record.copies if copy.id == record.id), record)
    return f"{size_of(named.image) or ''}:{zlib.crc32(chr(0).join(named.captions).encode(errors='replace')):x}"
