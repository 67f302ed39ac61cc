"""The pictures of a Parquet file, copied once into the cache directory, where each can be read alone.

pyarrow can seek only to a row group, which holds hundreds of pictures, and shuffled loading needs one at a time.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from osic_jax.console import progress
from osic_jax.data.records import ImageFile, check_size
from osic_jax.errors import OsicError
from osic_jax.files import cache_dir, write_text
from osic_jax.locks import locked

_VERSION = 1
_MEND = "Make room, or set OSIC_CACHE_DIR to a folder on another disk."

Span = tuple[int, int, str]  # A picture's offset in the copy, its length and its digest.
Spans = list[list[Span | None]]  # For each row and each of its pictures. None where a cell has no bytes.


@dataclass(frozen=True, slots=True)
class ParquetImage:
    name: str
    shard: str
    copy: str
    offset: int
    length: int
    digest: str

    def read(self) -> bytes:
        check_size(self.length)
        with open(self.copy, "rb") as file:
            file.seek(self.offset)
            data = file.read(self.length)
        if _digest(data) != self.digest:
            raise ValueError(f"its copy in the cache is damaged; delete {self.copy}")
        return data

    def stamp(self) -> str:
        return self.digest

    def size(self) -> int:
        return self.length


def cached(path: Path, column: str, rows: Iterable[list[bytes | None]], count: int, size: int) -> tuple[Path, Spans]:
    """The copy of a column that has `count` rows and about `size` bytes. `rows` is read only if there is none yet."""
    folder = cache_dir() / "parquet" / _digest(os.fsencode(f"{path.resolve()}:{column}"))
    copy = folder / _digest(os.fsencode(f"{_VERSION}:{ImageFile(str(path.resolve())).stamp()}"))
    index = copy.with_suffix(".json")
    with locked(folder.with_suffix(".lock"), f"Waiting for another process that is reading {path}."):
        with contextlib.suppress(OSError, ValueError):
            written, spans = json.loads(index.read_bytes())
            if copy.stat().st_size == written:
                return copy, spans
        shutil.rmtree(folder, ignore_errors=True)  # An unfinished copy, or one of the file as it was.
        folder.mkdir(exist_ok=True)
        if (free := shutil.disk_usage(folder).free) < size:
            raise OsicError(
                f"The pictures of {path} need {size / 1e6:,.0f} MB in {folder.parent}, which has "
                f"{free / 1e6:,.0f} MB free. {_MEND}"
            )
        try:
            spans = _write(rows, copy, f"Caching {path.name}", count)
            write_text(index, json.dumps([copy.stat().st_size, spans]))  # Last, so it marks a complete copy.
        except OSError as error:
            raise OsicError(f"Cannot copy the pictures of {path} to {folder.parent}: {error}. {_MEND}") from None
        finally:
            if not index.exists():
                shutil.rmtree(folder, ignore_errors=True)
    return copy, spans


def _write(rows: Iterable[list[bytes | None]], copy: Path, title: str, count: int) -> Spans:
    spans: Spans = []
    stored: dict[str, Span] = {}  # A picture that several rows hold is written once.
    with copy.open("wb") as file, progress(title, count) as advance:

        def store(data: bytes) -> Span:
            digest = _digest(data)
            if digest not in stored:
                stored[digest] = file.tell(), len(data), digest
                file.write(data)
            return stored[digest]

        for pictures in rows:
            spans.append([store(data) if data else None for data in pictures])
            advance()
        file.flush()
        os.fsync(file.fileno())
    return spans


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
