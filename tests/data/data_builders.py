"""Small data sets on disk."""

import io
import json
import tarfile
import zipfile
import zlib

import numpy as np
from PIL import Image

from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.splits import History, StoredSplit


def picture(seed, format="JPEG"):
    """Encoded noise, different for each seed."""
    pixels = np.random.default_rng(zlib.crc32(str(seed).encode())).integers(0, 256, (24, 32, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return buffer.getvalue()


def damaged_in_the_middle(seed):
    """A JPEG with both its ends, and a stray marker among its pixels."""
    data = picture(seed)
    return data[:-200] + b"\xff\xc4\0\3\xff" + data[-195:]


def tar(members):
    """From a dict, or from pairs if a name comes twice."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content if isinstance(content, bytes) else content.encode()
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def parquet(columns, **options):
    import pyarrow
    import pyarrow.parquet

    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, **options)
    return buffer.getvalue()


def workbook(sheets, merged=()):
    """`sheets` maps names to rows. `merged` has (first row, last row, text) in the first column."""
    import xlsxwriter

    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            for first, last, text in merged:
                sheet.merge_range(first, 0, last, 0, text)
    return buffer.getvalue()


def ods(rows):
    """A workbook with one sheet, as LibreOffice saves it. A cell is its text, or its XML."""

    def cell(text):
        body = f"<text:p>{text}</text:p>"
        return text if text[0] == "<" else f'<table:table-cell office:value-type="string">{body}</table:table-cell>'

    spaces = (f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    table = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
            f'<table:table table:name="Sheet1">{table}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return buffer.getvalue()


def write(root, files, images=()):
    """`files` maps paths to bytes, text or JSON values; `images` are paths to put a picture at."""
    for name, content in {**{name: picture(name) for name in images}, **files}.items():
        if not isinstance(content, bytes | str):
            content = json.dumps(content)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def opened(path, stored=None, **options):
    return open_dataset(DataOptions(str(path), **options), History(stored and StoredSplit(stored)))


def captions(path, **options):
    splits = open_dataset(DataOptions(str(path), **options)).splits
    return {record.id: list(record.captions) for records in splits.values() for record in records}


def ids(dataset):
    return {split: [record.id for record in records] for split, records in dataset.splits.items()}


def files_of(dataset, root):
    """Each record's image, relative to `root`, by id."""
    records = [record for records in dataset.splits.values() for record in records]
    return {record.id: record.image.name.removeprefix(f"{root}/") for record in records}


def coco_json(names):
    return {
        "info": {"description": "A sample"},
        "images": [{"id": number, "file_name": name} for number, name in names.items()],
        "annotations": [{"id": 900 + n, "image_id": n, "caption": f"Picture {n}."} for n in names],
    }
