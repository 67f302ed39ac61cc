"""Excel's and LibreOffice's workbooks. A sheet is read as any other table is."""

import dataclasses
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from osic_jax.config import DataOptions
from osic_jax.data.records import Example
from osic_jax.data.sources.listing import Item, Note
from osic_jax.data.sources.names import quoted, split_of_folder
from osic_jax.data.sources.readers.table import Dialect, Line, find_dialect, no_table, read_lines
from osic_jax.data.sources.readers.textfile import Fit
from osic_jax.errors import OsicError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

_Merge = tuple[tuple[int, int], tuple[int, int]]  # The row and column of its first and last cell.


def fit(path: Path, options: DataOptions) -> Fit:
    try:
        dialects = _dialects(_sheets(path), options)
    except OsicError:
        return Fit.NO
    return max((dialect.fit for dialect in dialects.values()), default=Fit.NO)


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    sheets = _sheets(path)
    dialects = _dialects(sheets, options)
    if not dialects:
        raise no_table(path, describe(path))
    if len(dialects) > 1 and not all(map(split_of_folder, dialects)):
        raise OsicError(
            f"{path}: any of the sheets {quoted(list(dialects))} could hold the captions. Hide or delete the others, "
            "or if they are splits, call them train, val and test."
        )
    if others := [name for name in sheets if name not in dialects]:
        yield Note(f"Sheets of {path.name} that were not read: {quoted(others)}.")
    for name, dialect in dialects.items():
        several = len(dialects) > 1
        for item in read_lines(sheets[name], dialect, Path(f"{path}[{name}]") if several else path, options):
            if several and isinstance(item, Example):
                item.split = item.split or split_of_folder(name)
            yield item


def describe(path: Path) -> str:
    rows = [f"the sheet {name!r} begins with {quoted(lines[0].cells)}" for name, lines in _sheets(path).items()]
    return "; ".join(rows[:5]) or "it is empty"


def _dialects(sheets: dict[str, list[Line]], options: DataOptions) -> dict[str, Dialect]:
    """Returns the dialects of the sheets that look most like captions."""
    dialects = {}
    for name, lines in sheets.items():
        if dialect := find_dialect({"\t": lines}, options):
            # A cell to the right of the header is in a column of its own, and never the rest of a caption.
            unnamed = [str(number + 1) for number in range(len(dialect.names), len(lines[0].cells))]
            dialects[name] = dataclasses.replace(dialect, names=dialect.names + unnamed)
    best = max((dialect.fit for dialect in dialects.values()), default=Fit.NO)
    return {name: dialect for name, dialect in dialects.items() if dialect.fit == best}


def _sheets(path: Path) -> dict[str, list[Line]]:
    """Returns the rows of each visible sheet that has any."""
    import python_calamine as calamine

    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            names = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.typ == calamine.SheetTypeEnum.WorkSheet and sheet.visible == calamine.SheetVisibleEnum.Visible
            ]
            try:
                loaded = [book.get_sheet_by_name(name, load_merged_cells=True) for name in names]
                merges = [sheet.merged_cell_ranges for sheet in loaded]
            except calamine.MergedCellsNotSupported:
                loaded = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
                merges = [list(_ods_merges(path, name)) for name in names]
            sheets = {sheet.name: _lines(sheet, merged) for sheet, merged in zip(loaded, merges, strict=True)}
    except (calamine.CalamineError, OSError, ValueError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise OsicError(f"Cannot read {path} as a workbook: {error}. Save it again, with no password.") from None
    return {name: lines for name, lines in sheets.items() if lines}


def _ods_merges(path: Path, name: str) -> Iterator[_Merge]:
    """Yields the cells of an .ods sheet that are merged over rows, which calamine does not report."""
    with zipfile.ZipFile(path) as archive:
        tables = ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS}table")
    top = 0
    for row in (row for table in tables if table.get(f"{_ODS}name") == name for row in table.iter(f"{_ODS}table-row")):
        left = 0
        for cell in row:
            if span := cell.get(f"{_ODS}number-rows-spanned"):
                yield (top, left), (top + int(span) - 1, left)
            left += int(cell.get(f"{_ODS}number-columns-repeated", 1))
        top += int(row.get(f"{_ODS}number-rows-repeated", 1))


def _lines(sheet: Any, merges: list[_Merge]) -> list[Line]:
    rows = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A name that is merged down the rows of its captions is stored in the first alone.
    for (top, left), (bottom, _) in merges:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return [Line(number, cells, "") for number, cells in enumerate(rows, 1) if any(map(str.strip, cells))]


def _as_text(value: object) -> str:
    """Workbooks store every number as a float, ids too."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
