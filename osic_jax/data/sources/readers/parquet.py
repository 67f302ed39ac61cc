"""Parquet, as Hugging Face's `datasets` writes it: pictures in a column of {bytes, path}, or their names.

pyarrow can seek only to a row group, and shuffled loading needs one picture at a time. So they are copied to the cache.
"""

import contextlib
import hashlib
import json
import os
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.console import progress
from osic_jax.data.records import ImageFile, check_file_size
from osic_jax.data.sources.folders import starts_as_image
from osic_jax.data.sources.listing import Encoding, Item
from osic_jax.data.sources.names import meaning, names_an_image, plain
from osic_jax.data.sources.readers.columns import Embedded, require_column, unclear
from osic_jax.data.sources.readers.nested import read_rows
from osic_jax.data.sources.readers.textfile import Fit
from osic_jax.errors import OsicError
from osic_jax.files import cache_dir, write_text
from osic_jax.locks import locked

_NUMBERS = ("INT32", "INT64", "FLOAT", "DOUBLE", "FIXED_LEN_BYTE_ARRAY")
_BATCH_ROWS = 32
_CACHE_VERSION = 1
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
        check_file_size(self.length)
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


def fit(path: Path, options: DataOptions) -> Fit:
    """A table of URLs or scores, as lies beside a WebDataset shard, fits only faintly."""
    with contextlib.suppress(OsicError), _opened(path) as file:
        if not _picture_columns(file):
            cells = [cell for row in _first_rows(file, None)[:1] for cell in row.values()]
            if not any(names_an_image(cell) and "://" not in cell for cell in cells):
                return Fit.FAINT
    return Fit.SURE  # A damaged shard too, which must not be passed over.


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    with _opened(path) as file:
        image = _picture_column(file, path, options)
        rows = file.read(_small_leaves(file), use_threads=False).to_pylist()
        size = _binary_sizes(file).get(image)
    if size is not None:
        _embed(rows, path, image, size)
    yield Encoding("utf-8")
    if rows:
        yield from read_rows(lambda: ((f"{path}, row {at}", row) for at, row in enumerate(rows)), path, options, image)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, pyarrow holds a page at a time and not a whole row group.
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, LookupError) as error:
        raise OsicError(f"Cannot read {path} as Parquet: {error}\nDownload it again.") from None


def _is_binary(leaf: Any) -> bool:
    return leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"


def _small_leaves(file: Any) -> list[str]:
    """Returns the fields other than bytes and lists of numbers, which may be far larger than the text."""
    return [
        leaf.path
        for leaf in file.schema
        if not _is_binary(leaf) and not (leaf.max_repetition_level and leaf.physical_type in _NUMBERS)
    ]


def _binary_sizes(file: Any) -> dict[str, int]:
    """Returns the size of each column that holds bytes other than text."""
    groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
    return {
        file.reader.column_paths[number][0]: sum(group.column(number).total_uncompressed_size for group in groups)
        for number, leaf in enumerate(file.schema)
        if _is_binary(leaf)
    }


def _first_rows(file: Any, columns: list[str] | None) -> list[dict[str, Any]]:
    batch = next(file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False), None)
    return batch.to_pylist() if batch else []


def _picture_columns(file: Any) -> list[str]:
    """Returns the binary columns that hold pictures, and not hashes or embeddings."""

    def holds_pictures(column: str) -> bool:
        values = (data for row in _first_rows(file, [column]) for data in _bytes_of(row[column]))
        return any(data and starts_as_image(data) for data in values)

    return [column for column in _binary_sizes(file) if plain(column) in ("image", "images") or holds_pictures(column)]


def _picture_column(file: Any, path: Path, options: DataOptions) -> str:
    """Returns the column of pictures, or "" if the rows only name them."""
    if options.image_column:
        return require_column(options.image_column, "image", file.schema_arrow.names, path)
    columns = _picture_columns(file)
    found = meaning("image", columns) or columns
    if len(found) > 1:
        raise unclear("image", found, found, path)
    return found[0] if found else ""


def _bytes_of(cell: Any) -> list[bytes | None]:
    """Returns the bytes of each picture in a cell."""
    if isinstance(cell, list):
        return [data for item in cell for data in _bytes_of(item)]
    values = cell.values() if isinstance(cell, dict) else [cell]
    return [next((value for value in values if isinstance(value, bytes)), None)]


def _embed(rows: list[dict[str, Any]], path: Path, column: str, size: int) -> None:
    """Puts each row's pictures into its cell. A cell with a path and no bytes names a file."""
    copy, spans = _cached_copy(path, column, len(rows), size)
    for at, (row, row_spans) in enumerate(zip(rows, spans, strict=True)):
        cells = row.get(column)
        names = (cell for cell in row.values() if isinstance(cell, str) and names_an_image(cell) and "://" not in cell)
        called = next(names, "") if len(row_spans) == 1 and not isinstance(cells, list) else ""
        if not isinstance(cells, list):
            cells = [cells] * len(row_spans)
        row[column] = []
        for place, (cell, span) in enumerate(zip(cells, row_spans, strict=False)):
            file_name = (cell.get("path") if isinstance(cell, dict) else None) or called
            if span is None:
                row[column].append(file_name)
                continue
            name = posixpath.basename(str(file_name).replace("\\", "/"))
            label = f"{path}/{at}.{place}" if len(cells) > 1 else f"{path}/{at}"
            image = ParquetImage(f"{label}/{name}" if name else label, str(path), str(copy), *span)
            row[column].append(Embedded(image, name))


def _cached_copy(path: Path, column: str, count: int, size: int) -> tuple[Path, Spans]:
    """Returns the cached copy of a column that has `count` rows and about `size` bytes. Writes it if there is none."""
    folder = cache_dir() / "parquet" / _digest(os.fsencode(f"{path.resolve()}:{column}"))
    copy = folder / _digest(os.fsencode(f"{_CACHE_VERSION}:{ImageFile(str(path.resolve())).stamp()}"))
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
            spans = _write(path, column, copy, count)
            write_text(index, json.dumps([copy.stat().st_size, spans]))  # Last, so it marks a complete copy.
        except OSError as error:
            raise OsicError(f"Cannot copy the pictures of {path} to {folder.parent}: {error}. {_MEND}") from None
        finally:
            if not index.exists():
                shutil.rmtree(folder, ignore_errors=True)
    return copy, spans


def _pictures(path: Path, column: str) -> Iterator[list[bytes | None]]:
    with _opened(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
            yield from map(_bytes_of, batch[column].to_pylist())


def _write(path: Path, column: str, copy: Path, count: int) -> Spans:
    spans: Spans = []
    stored: dict[str, Span] = {}  # A picture that several rows hold is written once.
    with copy.open("wb") as file, progress(f"Caching {path.name}", count) as advance:

        def store(data: bytes) -> Span:
            digest = _digest(data)
            if digest not in stored:
                stored[digest] = file.tell(), len(data), digest
                file.write(data)
            return stored[digest]

        for pictures in _pictures(path, column):
            spans.append([store(data) if data else None for data in pictures])
            advance()
        file.flush()
        os.fsync(file.fileno())
    return spans


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
