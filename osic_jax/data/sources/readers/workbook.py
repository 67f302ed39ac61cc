"""Excel's and LibreOffice's workbooks. A sheet is read as any other table is."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.records import Example
from osic_jax.data.sources.listing import Item, Note
from osic_jax.data.sources.names import quoted, split_of_folder
from osic_jax.data.sources.readers.delimited import Line
from osic_jax.data.sources.readers.table import Shape, find_shape, no_table, read_lines
from osic_jax.data.sources.readers.textfile import Fit
from osic_jax.errors import OsicError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def fit(path: Path, options: DataOptions) -> Fit:
    try:
        shapes = _shapes(_sheets(path), options)
    except OsicError:
        return Fit.NO
    return max((shape.fit for shape in shapes.values()), default=Fit.NO)


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    sheets = _sheets(path)
    shapes = _shapes(sheets, options)
    if not shapes:
        raise no_table(path, _first_rows(sheets))
    if len(shapes) > 1 and not all(map(split_of_folder, shapes)):
        raise OsicError(
            f"{path}: any of the sheets {quoted(list(shapes))} could hold the captions. Hide or delete the others, "
            "or if they are splits, call them train, val and test."
        )
    if others := [name for name in sheets if name not in shapes]:
        yield Note(f"Sheets of {path.name} that were not read: {quoted(others)}.")
    for name, shape in shapes.items():
        several = len(shapes) > 1
        for item in read_lines(sheets[name], shape, Path(f"{path}[{name}]") if several else path, options):
            if several and isinstance(item, Example):
                item.split = item.split or split_of_folder(name)
            yield item


def describe(path: Path) -> str:
    return _first_rows(_sheets(path))


def _first_rows(sheets: dict[str, list[Line]]) -> str:
    rows = [f"the sheet {name!r} begins with {quoted(lines[0].cells)}" for name, lines in sheets.items()]
    return "; ".join(rows[:5]) or "it is empty"


def _shapes(sheets: dict[str, list[Line]], options: DataOptions) -> dict[str, Shape]:
    """Of the sheets that look most like captions."""
    shapes = {}
    for name, lines in sheets.items():
        if shape := find_shape({"\t": lines}, options):
            # A cell to the right of the header is in a column of its own, and never the rest of a caption.
            unnamed = [str(number + 1) for number in range(len(shape.names), len(lines[0].cells))]
            shapes[name] = dataclasses.replace(shape, names=shape.names + unnamed)
    best = max((shape.fit for shape in shapes.values()), default=Fit.NO)
    return {name: shape for name, shape in shapes.items() if shape.fit == best}


def _sheets(path: Path) -> dict[str, list[Line]]:
    """The rows of each visible sheet that has any."""
    import python_calamine as calamine

    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            names = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.typ == calamine.SheetTypeEnum.WorkSheet and sheet.visible == calamine.SheetVisibleEnum.Visible
            ]
            sheets = {name: _lines(book.get_sheet_by_name(name)) for name in names}
    except (calamine.CalamineError, OSError) as error:
        raise OsicError(f"Cannot read {path} as a workbook: {error}. Save it again, with no password.") from None
    return {name: lines for name, lines in sheets.items() if lines}


def _lines(sheet: Any) -> list[Line]:
    rows = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A name that is merged down the rows of its captions is stored in the first alone.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return [Line(number, cells, "") for number, cells in enumerate(rows, 1) if any(map(str.strip, cells))]


def _as_text(value: object) -> str:
    """Workbooks store every number as a float, ids too."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
