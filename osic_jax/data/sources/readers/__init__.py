"""The registry of formats. A reader is `read(path, options)`, which yields `Example`s. Enter a new one in `READERS`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.sources.listing import Item
from osic_jax.data.sources.readers import coco, json_rows, lines, parquet, sidecar, table, tfds, webdataset, workbook
from osic_jax.data.sources.readers.textfile import Fit


@dataclass(frozen=True)
class Reader:
    read: Callable[[Path, DataOptions], Iterable[Item]]
    detect: Callable[[str, str, DataOptions], Fit] | None = None  # From the start and the end of a text file.
    suffixes: tuple[str, ...] = ()  # Of a binary file. With neither of the two, it reads a folder.
    fit: Callable[[Path, DataOptions], Fit] | None = None  # Of such a file, if its suffix is not enough.
    sharded: bool = False
    benchmark: bool = False  # In a folder with several kinds of captions file, these come first, in order.


READERS = {
    "karpathy": Reader(coco.read_karpathy, coco.detect_karpathy, benchmark=True),
    "coco": Reader(coco.read, coco.detect, benchmark=True),
    "flickr": Reader(table.read_flickr, table.detect_flickr, benchmark=True),
    "json": Reader(json_rows.read, json_rows.detect),
    "table": Reader(table.read, table.detect),
    "webdataset": Reader(webdataset.read, suffixes=(".tar",), sharded=True),
    "parquet": Reader(parquet.read, suffixes=(".parquet",), fit=parquet.fit, sharded=True),
    "workbook": Reader(workbook.read, suffixes=workbook.SUFFIXES, fit=workbook.fit),
    "sidecar": Reader(sidecar.read),
    "lines": Reader(lines.read),
    "tfds": Reader(tfds.read),
}
