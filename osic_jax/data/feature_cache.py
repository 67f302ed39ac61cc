"""A frozen backbone's features on disk, so that each image goes through it once.

A cache folder belongs to one set of weights, one preprocessing and one view. It holds two files that only grow:
`rows.f16`, the features, and `index`, whose entries each lead from a digest to a row. A row is found by
the digest of its image's bytes, or, to save reading them, by the digest of the file's stamp. Rows reach
the disk before their entries, so a killed process leaves nothing half done in use. An entry also holds its
row's checksum. A row that fails it is never used, and is extracted again at the end of the file.

No key covers all the code that a backbone runs. So a folder also holds `probe.f16`, the features of one generated
picture, and is used only by a backbone that gives the same.
"""

import functools
import hashlib
import itertools
import math
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax
import numpy as np
from jaxtyping import Float16, Int, UInt8

from osic_jax.console import progress, say, warn
from osic_jax.data.augment import load_view
from osic_jax.data.images import PREPROCESSING_VERSION, UnreadableImage, describe_failure
from osic_jax.data.records import ImageSource
from osic_jax.errors import OsicError
from osic_jax.files import cache_dir
from osic_jax.locks import locked

FORMAT_VERSION = 2
_ENTRY = struct.Struct("<16sQI")
_SPARE_BYTES = 2**30  # Left free for checkpoints.
_PROBE_TOLERANCE = 1e-3  # Of a sight's norm. Machines that share a cache round differently.
_LOCK_MESSAGE = "Waiting for another process that is filling the feature cache."

Shapes = Sequence[tuple[int, int, int]]
Features = list[Float16[np.ndarray, "B h h c"]]


class _Row(NamedTuple):
    number: int
    checksum: int


def _read_row(file: BinaryIO, row: _Row, into: np.ndarray) -> bool:
    """Returns False if the row is damaged."""
    file.seek(row.number * into.nbytes)
    return file.readinto(into.data) == into.nbytes and zlib.crc32(into.data) == row.checksum  # type: ignore[attr-defined]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def extraction_batch_size(image_size: int) -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    if jax.default_backend() != "cpu":
        return 32
    return 4 if image_size < 512 else 1


def weights_digest(weights: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(weights[name]).view(np.uint8).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class CachedFeatures:
    """The features of a list of images. Picklable, for loader workers."""

    path: Path
    shapes: Shapes
    rows: Int[np.ndarray, "images"]  # -1 for the first of `faults`, -2 for the second, and so on.
    checksums: Mapping[int, int]  # By row.
    faults: Sequence[UnreadableImage] = ()

    def load(self, indices: Sequence[int]) -> Features:
        sizes = [math.prod(shape) for shape in self.shapes]
        table = np.empty((len(indices), sum(sizes)), np.float16)
        again = "Run the same command again, which rebuilds that part."
        try:
            with self.path.open("rb", buffering=0) as file:
                for number, into in zip(self.rows[np.asarray(indices)].tolist(), table, strict=True):
                    if number < 0:
                        raise UnreadableImage(*self.faults[-1 - number].args)
                    if not _read_row(file, _Row(number, self.checksums[number]), into):
                        raise OsicError(f"The feature cache {self.path} was damaged while in use. {again}")
        except OSError as error:
            raise OsicError(f"Cannot read the feature cache {self.path}: {error.strerror}. {again}") from None
        parts = np.split(table, np.cumsum(sizes)[:-1], axis=1)
        return [np.ascontiguousarray(part).reshape(-1, *shape) for part, shape in zip(parts, self.shapes, strict=True)]


class FeatureCache:
    def __init__(
        self, backbone: str, shapes: Shapes, image_size: int, resize_filter: str = "bicubic", view: int = 0
    ) -> None:
        """`backbone` tells apart everything that computes differently: weights, architecture, precision."""
        self._shapes = shapes
        self._image_size = image_size
        self._load = functools.partial(load_view, size=image_size, resize_filter=resize_filter, view=view)
        self._row_bytes = 2 * sum(math.prod(shape) for shape in shapes)
        key = repr((backbone, list(shapes), image_size, resize_filter, PREPROCESSING_VERSION))
        key += f" view {view}" if view else ""
        self.folder = cache_dir() / f"features-v{FORMAT_VERSION}" / _digest(key.encode()).hex()

    @property
    def _rows_path(self) -> Path:
        return self.folder / "rows.f16"

    @property
    def _index_path(self) -> Path:
        return self.folder / "index"

    def fill(
        self,
        images: Sequence[ImageSource],
        extract: Callable[[UInt8[np.ndarray, "B S S 3"]], Features],
        batch_size: int,
    ) -> CachedFeatures | None:
        """Extracts what is missing or damaged. Returns None, after a warning, if the disk can't take it.

        An image that cannot be read raises only when its features are loaded, as its pixels would.
        """
        stamps = list(map(_stamp, images))
        faults: dict[bytes, UnreadableImage] = {}
        try:
            self._choose_folder(extract(np.stack([_probe_picture(self._image_size)] * batch_size)))
            index = self._read_index()
            damaged = self._damaged({index[stamp] for stamp in stamps if stamp in index})
            if damaged or not all(stamp in index for stamp in stamps):
                with locked(self.folder / "lock", _LOCK_MESSAGE):
                    index = self._extend(dict(zip(stamps, images, strict=True)), damaged, extract, batch_size, faults)
        except OSError as error:
            warn(
                f"Features won't be cached in {self.folder}: {error}. The backbone will run at every step, "
                "which is slower. Set OSIC_CACHE_DIR to a folder with more room."
            )
            return None
        lost = {stamp: -1 - number for number, stamp in enumerate(faults)}
        rows = np.array([lost[stamp] if stamp in lost else index[stamp].number for stamp in stamps], np.int64)
        checksums = dict(index[stamp] for stamp in stamps if stamp not in lost)
        return CachedFeatures(self._rows_path, self._shapes, rows, checksums, list(faults.values()))

    def _choose_folder(self, probe: Features) -> None:
        """Picks the first folder whose probe agrees, or a new one. The others stay, since a run may read them."""
        ours = [np.asarray(sight[0], np.float16).ravel() for sight in probe]
        for number in itertools.count():
            self.folder = self.folder.with_suffix(f".{number}" if number else "")
            file = self.folder / "probe.f16"
            if not file.exists():
                with locked(self.folder / "lock", _LOCK_MESSAGE):
                    if not (file.exists() or self._index_path.exists()):
                        file.with_suffix(".new").write_bytes(np.concatenate(ours).tobytes())
                        file.with_suffix(".new").replace(file)
                        if number:
                            say("The backbone computes other features than those that are cached.")
            if file.exists() and _agree(ours, np.fromfile(file, np.float16)):
                return

    def _read_index(self) -> dict[bytes, _Row]:
        if not (self._index_path.exists() and self._rows_path.exists()):
            return {}
        data = self._index_path.read_bytes()
        stored = self._rows_path.stat().st_size // self._row_bytes
        entries = _ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size])
        return {digest: _Row(number, checksum) for digest, number, checksum in entries if number < stored}

    def _damaged(self, rows: set[_Row]) -> set[_Row]:
        if not rows:
            return set()
        buffer = np.empty(self._row_bytes, np.uint8)
        damaged = set()
        with (
            self._rows_path.open("rb", buffering=0) as file,
            progress("Checking cached features", len(rows)) as advance,
        ):
            for row in sorted(rows):
                if not _read_row(file, row, buffer):
                    damaged.add(row)
                advance()
        if damaged:
            warn(f"The cached features of {len(damaged):,} images are damaged, and will be extracted again.")
        return damaged

    def _append_to_index(self, entries: Mapping[bytes, _Row]) -> None:
        with self._index_path.open("ab") as file:
            file.write(b"".join(_ENTRY.pack(digest, *row) for digest, row in entries.items()))

    def _extend(
        self,
        images: Mapping[bytes, ImageSource],
        damaged: set[_Row],
        extract: Callable[[np.ndarray], Features],
        batch_size: int,
        faults: dict[bytes, UnreadableImage],
    ) -> dict[bytes, _Row]:
        index = {digest: row for digest, row in self._read_index().items() if row not in damaged}
        unknown = {stamp: image for stamp, image in images.items() if stamp not in index}
        if not index:  # Nothing can be recognised, so don't read every image before refusing.
            self._require_room(len(unknown))
        contents = dict(_content_digests(unknown, faults))
        damaged = self._damaged({index[content] for content in contents.values() if content in index})
        index = {digest: row for digest, row in index.items() if row not in damaged}
        # Drop torn entries, and those whose rows are gone, before new rows take their numbers.
        fresh = self._index_path.with_suffix(".new")
        fresh.write_bytes(b"".join(_ENTRY.pack(digest, *row) for digest, row in index.items()))
        fresh.replace(self._index_path)

        missing = {content: unknown[stamp] for stamp, content in contents.items() if content not in index}
        if missing:
            self._require_room(len(missing))
            size = len(missing) * self._row_bytes / 1e9
            say(f"Caching the features of {len(missing):,} images: {size:.2f} GB in {self.folder}")
            failed = self._extract(missing, extract, batch_size, index)
            faults |= {stamp: failed[content] for stamp, content in contents.items() if content in failed}
        by_stamp = {stamp: index[content] for stamp, content in contents.items() if stamp not in faults}
        self._append_to_index(by_stamp)
        return index | by_stamp

    def _require_room(self, rows: int) -> None:
        needed, free = rows * self._row_bytes, shutil.disk_usage(self.folder).free
        if rows and needed + _SPARE_BYTES > free:
            raise OSError(f"they take {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free")

    def _extract(
        self,
        missing: Mapping[bytes, ImageSource],
        extract: Callable[[np.ndarray], Features],
        batch_size: int,
        index: dict[bytes, _Row],
    ) -> dict[bytes, UnreadableImage]:
        """Returns the images that failed to decode."""
        digests = list(missing)
        failed = {}
        with self._rows_path.open("ab") as file, progress("Extracting features", len(digests)) as advance:
            number = file.truncate(file.tell() - file.tell() % self._row_bytes) // self._row_bytes
            batches = _decoded(list(missing.values()), self._load, self._image_size, batch_size)
            for start, (pixels, errors) in zip(range(0, len(digests), batch_size), batches, strict=True):
                sights = [np.asarray(sight).reshape(batch_size, -1) for sight in extract(pixels)]
                entries = {}
                in_batch = digests[start : start + batch_size]
                for digest, row, error in zip(in_batch, np.hstack(sights), errors, strict=False):
                    if error:
                        failed[digest] = error
                        continue
                    data = row.tobytes()
                    file.write(data)
                    entries[digest] = _Row(number, zlib.crc32(data))
                    number += 1
                file.flush()
                os.fsync(file.fileno())
                self._append_to_index(entries)
                index.update(entries)
                advance(len(errors))
        return failed


def _probe_picture(size: int) -> UInt8[np.ndarray, "S S 3"]:
    """Draws waves of every colour, from coarse to fine."""
    y, x, channel = np.indices((size, size, 3))
    return ((3 * x * x + x * y + 5 * y * (channel + 1)) * 16 // size + 85 * channel).astype(np.uint8)


def _agree(sights: Sequence[Float16[np.ndarray, "n"]], stored: Float16[np.ndarray, "row"]) -> bool:
    ends = np.cumsum([len(sight) for sight in sights])
    if len(stored) != ends[-1]:
        return False
    for pair in zip(sights, np.split(stored, ends[:-1]), strict=True):
        ours, theirs = np.nan_to_num(pair).astype(np.float64)
        if np.linalg.norm(ours - theirs) > _PROBE_TOLERANCE * np.linalg.norm(ours):
            return False
    return True


def _stamp(image: ImageSource) -> bytes:
    try:
        return _digest(b"stamp" + os.fsencode(image.stamp()))
    except OSError:  # Reading it will say why.
        return _digest(b"gone" + os.fsencode(image.name))


def _content_digests(
    images: Mapping[bytes, ImageSource], faults: dict[bytes, UnreadableImage]
) -> Iterator[tuple[bytes, bytes]]:
    with progress("Reading images", len(images)) as advance:
        for stamp, image in images.items():
            try:
                yield stamp, _digest(image.read())
            except Exception as error:  # A user's own source may raise anything.
                faults[stamp] = UnreadableImage(image.name, describe_failure(error))
            advance()


def _decoded(
    images: Sequence[ImageSource], load: Callable[[ImageSource], np.ndarray], size: int, batch_size: int
) -> Iterable[tuple[UInt8[np.ndarray, "B S S 3"], Sequence[UnreadableImage | None]]]:
    """Yields full batches, the last one padded, each decoded while the one before it is in the backbone."""

    def decode(image: ImageSource) -> tuple[np.ndarray, UnreadableImage | None]:
        try:
            return load(image), None
        except UnreadableImage as error:
            return np.zeros((size, size, 3), np.uint8), error

    with ThreadPoolExecutor() as pool:
        upcoming = pool.map(decode, images[:batch_size])
        for end in range(batch_size, len(images) + batch_size, batch_size):
            pixels, errors = zip(*upcoming, strict=True)
            upcoming = pool.map(decode, images[end : end + batch_size])
            yield np.pad(np.stack(pixels), [(0, batch_size - len(pixels)), (0, 0), (0, 0), (0, 0)]), errors
