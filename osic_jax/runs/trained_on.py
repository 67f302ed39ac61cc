"""The record of which pictures a model and its ancestors were trained on: 29 bytes a picture."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Self

from osic_jax.data.identity import DIGEST_BYTES, HASH_BYTES, Pictures, pictures_of
from osic_jax.data.records import Record
from osic_jax.data.sources.image_checks import with_checks


@dataclass(frozen=True)
class TrainedOn:
    pictures: Pictures = field(default_factory=dict, repr=False, hash=False)
    complete: bool = False  # Whether the model and all its ancestors kept a record.
    # For a model card: the names of its ancestors, and of their data sets.
    models: frozenset[str] = field(default=frozenset(), compare=False)
    datasets: frozenset[str] = field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, records: Iterable[Record]) -> Self:
        """Returns the record of a model that was trained on these alone."""
        decoded = with_checks(list(records), "Checking train images", "trained on")
        return cls(pictures_of(decoded), complete=True)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        pictures = {**self.pictures, **other.pictures}
        return TrainedOn(
            {digest: hashed or self.pictures.get(digest, "") for digest, hashed in pictures.items()},
            self.complete and other.complete,
            self.models | other.models,
            self.datasets | other.datasets,
        )

    def to_json(self) -> dict[str, Any]:
        """Packs the digests that have a hash first, in the order of their hashes."""
        order = sorted(self.pictures, key=lambda digest: (not self.pictures[digest], digest))
        digests = bytes.fromhex("".join(order))
        hashes = bytes.fromhex("".join(self.pictures[digest] for digest in order))
        return {
            "complete": self.complete,
            "models": sorted(self.models),
            "datasets": sorted(self.datasets),
            "pictures": len(self.pictures),
            "checksum": zlib.crc32(digests + hashes),
            "digests": base64.b64encode(digests).decode(),
            "hashes": base64.b64encode(hashes).decode(),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        digests, hashes = base64.b64decode(stored["digests"]), base64.b64decode(stored["hashes"])
        if zlib.crc32(digests + hashes) != stored["checksum"]:
            raise ValueError("its checksum is wrong")
        pairs = zip_longest(digests.hex(" ", DIGEST_BYTES).split(), hashes.hex(" ", HASH_BYTES).split(), fillvalue="")
        models, datasets = (frozenset(map(str, stored.get(key, ()))) for key in ("models", "datasets"))
        return cls(dict(pairs), bool(stored["complete"]), models, datasets)
