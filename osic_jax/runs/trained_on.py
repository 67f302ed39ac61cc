"""The record of which pictures a model and its ancestors were trained on: 8 bytes a picture."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from osic_jax.data.digest import DIGEST_BYTES
from osic_jax.data.records import Record
from osic_jax.data.sources.image_checks import with_checks


@dataclass(frozen=True)
class TrainedOn:
    digests: frozenset[str] = field(default=frozenset(), repr=False)
    complete: bool = False  # Whether the model and all its ancestors kept a record.
    # For a model card: the names of its ancestors, and of their data sets.
    models: frozenset[str] = field(default=frozenset(), compare=False)
    datasets: frozenset[str] = field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, records: Iterable[Record]) -> Self:
        """The record of a model that was trained on these alone."""
        decoded = with_checks(list(records), "Checking train images", "trained on")
        return cls(frozenset(record.digest for record in decoded if record.digest), complete=True)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn(
            self.digests | other.digests,
            self.complete and other.complete,
            self.models | other.models,
            self.datasets | other.datasets,
        )

    def to_json(self) -> dict[str, Any]:
        packed = bytes.fromhex("".join(sorted(self.digests)))
        return {
            "complete": self.complete,
            "models": sorted(self.models),
            "datasets": sorted(self.datasets),
            "pictures": len(self.digests),
            "checksum": zlib.crc32(packed),
            "digests": base64.b64encode(packed).decode(),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        packed = base64.b64decode(stored["digests"])
        if zlib.crc32(packed) != stored["checksum"]:
            raise ValueError("its checksum is wrong")
        starts = range(0, len(packed), DIGEST_BYTES)
        digests = frozenset(packed[start : start + DIGEST_BYTES].hex() for start in starts)
        models, datasets = (frozenset(map(str, stored.get(key, ()))) for key in ("models", "datasets"))
        return cls(digests, bool(stored["complete"]), models, datasets)
