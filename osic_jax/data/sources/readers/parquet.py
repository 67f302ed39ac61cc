"""Parquet, as Hugging Face's `datasets` writes it: pictures in a column of {bytes, path}, or their names."""

import contextlib
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.sources.folders import starts_as_image
from osic_jax.data.sources.listing import Encoding, Item
from osic_jax.data.sources.names import meaning, names_an_image, plain
from osic_jax.data.sources.readers.columns import Embedded, asked_for, unclear
from osic_jax.data.sources.readers.nested import read_rows
from osic_jax.data.sources.readers.parquet_cache import ParquetImage, cached
from osic_jax.data.sources.readers.textfile import Fit
from osic_jax.errors import OsicError

_NUMBERS = ("INT32", "INT64", "FLOAT", "DOUBLE", "FIXED_LEN_BYTE_ARRAY")
_BATCH_ROWS = 32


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
    """Without pictures, nor lists of numbers, which are embeddings and boxes and may be far larger than the text."""
    return [
        leaf.path
        for leaf in file.schema
        if not _is_binary(leaf) and not (leaf.max_repetition_level and leaf.physical_type in _NUMBERS)
    ]


def _binary_sizes(file: Any) -> dict[str, int]:
    """The columns that hold bytes other than text, and how many."""
    groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
    return {
        leaf.path.partition(".")[0]: sum(group.column(number).total_uncompressed_size for group in groups)
        for number, leaf in enumerate(file.schema)
        if _is_binary(leaf)
    }


def _first_rows(file: Any, columns: list[str] | None) -> list[dict[str, Any]]:
    batch = next(file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False), None)
    return batch.to_pylist() if batch else []


def _picture_columns(file: Any) -> list[str]:
    """Bytes may also be a hash or an embedding."""

    def holds_pictures(column: str) -> bool:
        values = (data for row in _first_rows(file, [column]) for data in _bytes_of(row[column]))
        return any(data and starts_as_image(data) for data in values)

    return [column for column in _binary_sizes(file) if plain(column) in ("image", "images") or holds_pictures(column)]


def _picture_column(file: Any, path: Path, options: DataOptions) -> str:
    """Empty if the rows only name their pictures."""
    if options.image_column:
        return asked_for(options.image_column, "image", file.schema_arrow.names, path)
    columns = _picture_columns(file)
    found = meaning("image", columns) or columns
    if len(found) > 1:
        raise unclear("image", found, found, path)
    return found[0] if found else ""


def _bytes_of(cell: Any) -> list[bytes | None]:
    """For each picture of a cell."""
    if isinstance(cell, list):
        return [data for item in cell for data in _bytes_of(item)]
    values = cell.values() if isinstance(cell, dict) else [cell]
    return [next((value for value in values if isinstance(value, bytes)), None)]


def _pictures(path: Path, column: str) -> Iterator[list[bytes | None]]:
    with _opened(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
            yield from map(_bytes_of, batch[column].to_pylist())


def _file_name(row: dict[str, Any]) -> str:
    texts = (cell for cell in row.values() if isinstance(cell, str))
    return next((text for text in texts if names_an_image(text) and "://" not in text), "")


def _embed(rows: list[dict[str, Any]], path: Path, column: str, size: int) -> None:
    """Puts each row's pictures into its cell. A cell with a path and no bytes names a file."""
    copy, spans = cached(path, column, _pictures(path, column), len(rows), size)
    for at, (row, row_spans) in enumerate(zip(rows, spans, strict=True)):
        cells = row.get(column)
        called = _file_name(row) if len(row_spans) == 1 and not isinstance(cells, list) else ""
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
