"""A frozen backbone's features on disk, so that each image goes through it once.

A cache folder belongs to one set of weights and one preprocessing. It holds two files that only grow:
`rows.f16`, the features, and `index`, whose entries each lead from a digest to a row. A row is found by
the digest of its image's bytes, or, to save reading them, by the digest of the file's stamp. Rows reach
the disk before their entries, so a killed process leaves nothing half done in use.
"""

import hashlib
import math
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np
from jaxtyping import Float16, Int, UInt8

from osic_jax.console import progress, say, warn
from osic_jax.data.images import PREPROCESSING_VERSION, load_image
from osic_jax.data.records import ImageSource
from osic_jax.files import cache_dir

FORMAT_VERSION = 1
_ENTRY = struct.Struct("<16sQ")
_SPARE_BYTES = 2**30  # Left free for checkpoints.

Shapes = Sequence[tuple[int, int, int]]
Features = list[Float16[np.ndarray, "B h h c"]]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def weights_digest(weights: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class CachedFeatures:
    """The features of a list of images. Picklable, for loader workers."""

    path: Path
    shapes: Shapes
    rows: Int[np.ndarray, "images"]

    def load(self, indices: Sequence[int], seeds: object = None) -> Features:
        """`seeds` is there for the loaders' common signature; features are never augmented."""
        sizes = [math.prod(shape) for shape in self.shapes]
        # Mapped anew each time, so that pages once read don't stay in this process's memory.
        table = np.memmap(self.path, np.float16, "r", shape=(int(self.rows.max()) + 1, sum(sizes)))
        rows, ends = self.rows[np.asarray(indices)], np.cumsum(sizes)
        return [
            np.asarray(table[rows, end - size : end]).reshape(-1, *shape)
            for size, end, shape in zip(sizes, ends, self.shapes, strict=True)
        ]


class FeatureCache:
    def __init__(self, backbone: str, shapes: Shapes, image_size: int) -> None:
        """`backbone` tells apart everything that computes differently: weights, architecture, precision."""
        self._shapes, self._image_size = shapes, image_size
        self._row_bytes = 2 * sum(math.prod(shape) for shape in shapes)
        key = repr((backbone, list(shapes), image_size, PREPROCESSING_VERSION))
        self.folder = cache_dir() / f"features-v{FORMAT_VERSION}" / _digest(key.encode()).hex()
        self._rows_path, self._index_path = self.folder / "rows.f16", self.folder / "index"

    def fill(
        self,
        images: Sequence[ImageSource],
        extract: Callable[[UInt8[np.ndarray, "B S S 3"]], Features],
        batch_size: int,
    ) -> CachedFeatures | None:
        """Extracts what is missing. Returns None, after a warning, if the disk can't take it."""
        stamps = [_digest(b"stamp" + os.fsencode(image.stamp())) for image in images]
        try:
            index = self._read_index()
            if not all(stamp in index for stamp in stamps):
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._lock():
                    index = self._extend(dict(zip(stamps, images, strict=True)), extract, batch_size)
        except OSError as error:
            warn(
                f"Features won't be cached in {self.folder}: {error}. The backbone will run at every step, "
                "which is slower. Set OSIC_CACHE_DIR to a folder with more room."
            )
            return None
        return CachedFeatures(self._rows_path, self._shapes, np.array([index[stamp] for stamp in stamps]))

    def _lock(self) -> filelock.AcquireReturnProxy:
        lock = filelock.FileLock(self.folder / "lock")
        try:
            return lock.acquire(blocking=False)
        except filelock.Timeout:
            say("Waiting for another process that is filling the feature cache.")
            return lock.acquire()

    def _read_index(self) -> dict[bytes, int]:
        if not (self._index_path.exists() and self._rows_path.exists()):
            return {}
        data = self._index_path.read_bytes()
        stored = self._rows_path.stat().st_size // self._row_bytes
        entries = _ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size])
        return {digest: row for digest, row in entries if row < stored}

    def _append_to_index(self, entries: Mapping[bytes, int]) -> None:
        with self._index_path.open("ab") as file:
            file.write(b"".join(_ENTRY.pack(*entry) for entry in entries.items()))

    def _extend(
        self, images: Mapping[bytes, ImageSource], extract: Callable[[np.ndarray], Features], batch_size: int
    ) -> dict[bytes, int]:
        index = self._read_index()
        # Drop torn entries, and those whose rows are gone, before new rows take their numbers.
        fresh = self._index_path.with_suffix(".new")
        fresh.write_bytes(b"".join(_ENTRY.pack(*entry) for entry in index.items()))
        fresh.replace(self._index_path)

        unknown = {stamp: image for stamp, image in images.items() if stamp not in index}
        if not index:  # Nothing can be recognised, so don't read every image before refusing.
            self._require_room(len(unknown))
        contents = dict(zip(unknown, _content_digests(list(unknown.values())), strict=True))
        missing = {contents[stamp]: image for stamp, image in unknown.items() if contents[stamp] not in index}
        if missing:
            self._require_room(len(missing))
            size = len(missing) * self._row_bytes / 1e9
            say(f"Caching the features of {len(missing):,} images: {size:.2f} GB in {self.folder}")
            self._extract(missing, extract, batch_size, index)
        by_stamp = {stamp: index[content] for stamp, content in contents.items()}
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
        index: dict[bytes, int],
    ) -> None:
        digests = list(missing)
        with self._rows_path.open("ab") as file, progress("Extracting features", len(digests)) as advance:
            first_row = file.truncate(file.tell() - file.tell() % self._row_bytes) // self._row_bytes
            batches = _decoded(list(missing.values()), self._image_size, batch_size)
            for start, pixels in zip(range(0, len(digests), batch_size), batches, strict=True):
                done = digests[start : start + batch_size]
                sights = [np.asarray(sight).reshape(batch_size, -1) for sight in extract(pixels)]
                file.write(np.concatenate(sights, axis=1)[: len(done)].tobytes())
                file.flush()
                os.fsync(file.fileno())
                entries = {digest: first_row + start + i for i, digest in enumerate(done)}
                self._append_to_index(entries)
                index.update(entries)
                advance(len(done))


def _content_digests(images: Sequence[ImageSource]) -> Iterator[bytes]:
    with progress("Reading images", len(images)) as advance:
        for image in images:
            yield _digest(image.read())
            advance()


def _decoded(images: Sequence[ImageSource], size: int, batch_size: int) -> Iterable[UInt8[np.ndarray, "B S S 3"]]:
    """Full batches, the last one padded, each decoded while the one before it is in the backbone."""
    with ThreadPoolExecutor() as pool:

        def submit(start: int) -> Iterator[np.ndarray]:
            return pool.map(lambda image: load_image(image, size), images[start : start + batch_size])

        upcoming = submit(0)
        for start in range(0, len(images), batch_size):
            pixels, upcoming = np.stack(list(upcoming)), submit(start + batch_size)
            yield np.pad(pixels, [(0, batch_size - len(pixels)), (0, 0), (0, 0), (0, 0)])
