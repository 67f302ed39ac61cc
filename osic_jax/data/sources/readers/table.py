"""CSV, TSV and their relatives, among them Flickr's token files, Kaggle's `captions.txt` and R's tables."""

import contextlib
import csv
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault
from osic_jax.data.sources.listing import LONGEST_CAPTION, Encoding, Item
from osic_jax.data.sources.names import CAPTION_NUMBER, IMAGE_ENDING, meaning, names_an_image, require_one_language
from osic_jax.data.sources.readers.columns import SAMPLE_ROWS, Columns, Row, Unclear, choose_columns, is_header
from osic_jax.data.sources.readers.nested import conversation_columns, read_rows
from osic_jax.data.sources.readers.textfile import Fit, read_decoded

_MOST_SHOWN = 1500  # Characters.
_RULE = re.compile(r"```\w*|[-=: ]{3,}")  # From a table that was copied out of Markdown.
_NUMBER_THEN_CAPTION = re.compile(r"^\s*\d+\s+(\S.*)")
_SPACED = re.compile(r'\s*"[^"\n]*"( "[^"\n]*")+ *\n')  # The header that R's write.table gives by default.
# Flickr's keys: `name.jpg#0`, `name.jpg#en#0`, `name#0` or `name`. Some copies have spaces in place of the tab.
_NAME = rf"[^\s,;|#]+(?:{IMAGE_ENDING}|{CAPTION_NUMBER})"
_SPACED_NAME = rf"[^\t\n,;|#]+(?<=\w){CAPTION_NUMBER}(?=\t)"
_KEY = re.compile(rf"^({_NAME}|{_SPACED_NAME})(?:(?<=\d)\t|[ \xa0]+(?![\s,;|]))", re.MULTILINE)
_BARE_KEY = re.compile(r'^((?=[^\s\d]*+\d)[^\s,;|#"]++)[ \t]++(?=[^\t\n]*+$)(?=.*?[^\W\d])', re.MULTILINE)
_LANGUAGE = re.compile(r"^[^\t\n#]+#([A-Za-z][\w-]*)#\d+\t.*", re.MULTILINE)

csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_CAPTION))


class Line(NamedTuple):
    number: int
    cells: list[str]
    text: str  # As written.


class Delimited:
    """The rows of a CSV file, as the csv module reads them. A line that breaks its rules is taken as it stands."""

    def __init__(self, text: str, separator: str) -> None:
        self._lines = text.split("\n")
        self._separator = separator
        self._another_row = re.compile(rf"\n[^\n]*{IMAGE_ENDING} *{re.escape(separator)}")

    def __iter__(self) -> Iterator[Line]:
        at = 0
        while at < len(self._lines):
            text = self._lines[at]
            cells, count = self._quoted_row(at) if '"' in text else (text.split(self._separator), 1)
            if any(map(str.strip, cells)):
                yield Line(at + 1, cells, text if count == 1 else "\n".join(self._lines[at : at + count]))
            at += count

    def may_hide_rows(self, text: str) -> bool:
        return bool(self._another_row.search(text))

    def _reader(self, at: int, escape: str | None = None) -> "csv._reader":  # type: ignore[name-defined]
        lines = (self._lines[number] + "\n" for number in range(at, len(self._lines)))
        return csv.reader(lines, delimiter=self._separator, escapechar=escape, skipinitialspace=True, strict=True)

    def _quoted_row(self, at: int) -> tuple[list[str], int]:
        """Returns the row's cells, and the number of lines that it takes."""
        for escape in (None, "\\"):  # R writes \" for a quotation mark.
            with contextlib.suppress(csv.Error):
                reader = self._reader(at, escape)
                cells = next(reader)
                count = reader.line_num
                # In a file that quotes nothing, a caption that opens with " would swallow the rows below.
                if count == 1 or not self.may_hide_rows("\n".join(self._lines[at : at + count])) or self._is_valid:
                    return cells, count
        # Spaces after a closing quotation mark are no fault.
        line = re.sub(rf'" +(?={re.escape(self._separator)}|$)', '"', self._lines[at])
        with contextlib.suppress(csv.Error):
            return next(csv.reader([line], delimiter=self._separator, skipinitialspace=True, strict=True)), 1
        return [re.sub(r'^ *"([^"]*)" *$', r"\1", cell) for cell in self._lines[at].split(self._separator)], 1

    @functools.cached_property
    def _is_valid(self) -> bool:
        """Whether the whole file is valid CSV. Files with tabs are seldom quoted, so they must hold a doubled quote."""
        try:
            is_quoted = self._separator != "\t" or any('""' in line for line in self._lines)
            return is_quoted and all(row is not None for row in self._reader(0))
        except csv.Error:
            return False


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: list[str]  # "1", "2", ... where the table has no header.
    first_line: int  # Of the data.
    fit: Fit


def detect(head: str, tail: str, options: DataOptions) -> Fit:
    dialect = _text_dialect(head, options)
    return Fit.NO if dialect is None else dialect.fit


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    text, encoding = read_decoded(path, options.encoding)
    yield Encoding(encoding)
    yield from _read_text(text, path, options)


def detect_flickr(head: str, tail: str, options: DataOptions) -> Fit:
    return Fit.SURE if _opens_most_lines(_KEY, head) else Fit.FAINT if _opens_most_lines(_BARE_KEY, head) else Fit.NO


def read_flickr(path: Path, options: DataOptions) -> Iterator[Item]:
    text, encoding = read_decoded(path, options.encoding)
    yield Encoding(encoding)
    text = _KEY.sub("\\1\t", text) if _opens_most_lines(_KEY, text) else _BARE_KEY.sub("\\1#0\t", text)
    languages = list(dict.fromkeys(_LANGUAGE.findall(text)))
    wanted = options.caption_column
    if wanted in languages:
        text = _LANGUAGE.sub(lambda line: line[0] if line[1] == wanted else "", text)
        options = replace(options, caption_column="")
    else:
        require_one_language(languages, path)
    yield from _read_text(text, path, options)


def _opens_most_lines(key: re.Pattern[str], text: str) -> bool:
    lines = [line for line in text.split("\n", 500)[:500] if line.strip()]
    return 2 * sum(bool(key.match(line)) for line in lines) > len(lines)


def _read_text(text: str, path: Path, options: DataOptions) -> Iterator[Item]:
    dialect = _text_dialect(text[: 1 << 22], options)
    if dialect is None:
        raise no_table(path, first_line(text))
    return read_lines(Delimited(text, dialect.separator), dialect, path, options)


def first_line(text: str) -> str:
    line = text.lstrip().partition("\n")[0]
    return f"its first line is {line[:_MOST_SHOWN]!r}" + ("..." if len(line) > _MOST_SHOWN else "")


def no_table(path: Path, seen: str) -> Unclear:
    return Unclear(
        f"{path} is not a table with a known column of images and one of captions: {seen}.",
        "Give it a header such as `image,caption`, or name both columns with --config.data.image_column=NAME and "
        "--config.data.caption_column=NAME.",
    )


def read_lines(table: Iterable[Line], dialect: Dialect, path: Path, options: DataOptions) -> Iterator[Item]:
    """Reads the rows of a text file or a sheet. It iterates over `table` more than once."""
    names = dialect.names

    def body() -> Iterator[Line]:
        for line in table:
            repeated = names[0] in line.cells[0] and _is_repeated_header(line.cells, names)
            if line.number >= dialect.first_line and not repeated and not _RULE.fullmatch("".join(line.cells)):
                yield line

    def as_row(line: Line) -> Row:
        return dict(zip(names, line.cells, strict=False))

    file = str(path)
    sample = list(itertools.islice(body(), SAMPLE_ROWS))
    if conversation_columns(list(map(as_row, sample)), options):
        yield from read_rows(lambda: ((f"{file}:{line.number}", as_row(line)) for line in body()), path, options)
        return
    columns = choose_columns(lambda: map(as_row, body()), path, options, names)
    yield from columns.notes
    parser = _RowParser(dialect, columns, sample)
    for line in body():
        where = f"{file}:{line.number}"
        if "\n" in line.text and isinstance(table, Delimited) and table.may_hide_rows(line.text):
            yield DataFault(where, "a quoted caption runs over lines that look like rows; is its quotation mark stray?")
        if (row := parser.row(line)) is not None:
            yield from columns.examples(row, where)
        else:
            what = f"{len(line.cells)} fields for {len(names)} columns, so the row is skipped"
            yield DataFault(where, f"{what}; put quotes around text that holds {dialect.separator!r}")


class _RowParser:
    """Maps a line's cells to the columns, and gives None where a stray separator leaves a doubt."""

    def __init__(self, dialect: Dialect, columns: Columns, sample: list[Line]) -> None:
        self._names = dialect.names
        self._separator = dialect.separator
        self._columns = columns
        self._whole = [line for line in sample if len(_trimmed(line.cells)) <= len(dialect.names)]
        widths = [len(line.cells) for line in sample]
        self._usual_width = max(sorted(set(widths)), key=widths.count, default=0)

    def row(self, line: Line) -> Row | None:
        names = self._names
        captions = self._columns.captions
        cells = _trimmed(line.cells)
        is_last = captions[-1] == names[-1]
        if len(cells) > len(names):
            cells = self._rejoined(line, cells) if len(captions) == 1 else []
        elif len(cells) == len(names) < len(line.cells) > self._usual_width and not is_last:
            cells = cells if not cells[-1].startswith(" ") else []  # A stray separator, and an empty last column.
        elif len(cells) == len(names) - 1 and is_last and "num" in names[-2].lower():
            # One row of Flickr30k lacks the separator after its caption's number.
            cells = cells + _NUMBER_THEN_CAPTION.findall(cells[-1])
        if not cells:
            return None
        row = dict(zip(names, cells, strict=False))
        for name in captions:
            if (cell := row.get(name, "")).startswith(("'=", "'+", "'-", "'@")):
                row[name] = cell[1:]  # The mark that keeps a spreadsheet from taking text for a formula.
        return row

    def _rejoined(self, line: Line, cells: list[str]) -> list[str]:
        """Joins an unquoted caption that was split. Returns [] if the separators may belong to another cell."""
        names = self._names
        separator = self._separator
        at = names.index(self._columns.captions[0])
        extra = len(cells) - len(names)
        if at != len(names) - 1 and len(names) > 2:
            return []
        written = _trimmed(line.text.split(separator))
        parts = (written if len(written) == len(cells) and '"' not in written[at][:2] else cells)[at : at + extra + 1]
        joined = [*cells[:at], separator.join(parts).lstrip(separator), *cells[at + extra + 1 :]]
        for column, cell in enumerate(joined):
            known = [row.cells[column] for row in self._whole if column < len(row.cells)]
            if column == at or not known or cell in known:
                continue
            if names[column] == self._columns.image:
                if any(map(names_an_image, known)) and not names_an_image(cell):
                    return []
            elif not any(map(str.isdigit, cell)) or parts[0].strip().isdigit():
                return []  # "Smith" of "Smith, John", or "1" of "1,234".
        if at > 1 and parts[0].startswith(" "):
            # As written, since the csv module drops the space after a separator.
            rows = (row.text.split(separator) for row in self._whole)
            if any(row[at][:1].strip() for row in rows if at < len(row)):
                return []
        return joined


def _text_dialect(head: str, options: DataOptions) -> Dialect | None:
    separators = " " if _SPACED.match(head) else "\t,;|"
    return find_dialect({separator: Delimited(head, separator) for separator in separators}, options)


def find_dialect(tables: Mapping[str, Iterable[Line]], options: DataOptions) -> Dialect | None:
    """Finds the separator and the header. `tables` has the rows as each possible separator splits them."""
    best: tuple[int, Dialect] | None = None
    for separator, table in tables.items():
        lines = itertools.islice(table, SAMPLE_ROWS)
        rows = [(line.number, _trimmed(line.cells)) for line in lines]
        named = [(line, cells) for line, cells in rows if _has_image(cells)]
        data = {line: cells for line, cells in named if len(cells) > 1}
        # A title may mention an image too, so a header a few rows further down still counts.
        limit = list(data)[:3][-1] if data else math.inf
        headers = [
            (below in data, len(cells), -line, cells)
            for (line, cells), (below, _) in itertools.zip_longest(rows, rows[1:], fillvalue=(0, [""]))
            if line <= limit and is_header(cells, options) and not _has_image(cells)
        ]
        if headers:
            *_, minus_line, cells = max(headers)  # Right above data, then the widest, then the first.
            start = 1 - minus_line
            below = [cells for line, cells in rows if line >= start]
            return Dialect(separator, _names(["", *cells] if _has_row_names(cells, below) else cells), start, Fit.SURE)
        if data and (best is None or len(data) > best[0]):
            widths = list(map(len, data.values()))
            start = named[0][0]
            above = [(line, cells) for line, cells in rows if line < start]
            while above and _is_data_row(above[-1][1], next(iter(data.values()))):
                start, _ = above.pop()
            if above and _has_row_names(above[-1][1], list(data.values())):
                names = _names(["", *above[-1][1]])
            elif above and len(above[-1][1]) >= min(widths):
                names = _names(above[-1][1])
            else:
                # Tabs and bars are rare in a caption, so after them a longer row has more columns.
                width = max(sorted(set(widths)), key=widths.count) if separator in "\t|" else min(widths)
                names = [str(number + 1) for number in range(width)]
            # Prose may mention an image here and there.
            fit = Fit.MAYBE if 3 * len(data) >= len(rows) else Fit.FAINT
            best = len(data), Dialect(separator, names, start, Fit.SURE if is_header(names, options) else fit)
    return best[1] if best else None


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """R's write.table numbers the rows in a first column that has no header."""
    if len(header) < 2 or not rows or 2 * sum(len(cells) == len(header) + 1 for cells in rows) <= len(rows):
        return False
    numbered = all(cells[0].strip().isdecimal() for cells in rows)
    if places := {next(i for i, cell in enumerate(cells) if _is_image(cell)) for cells in rows if _has_image(cells)}:
        named = meaning("image", header)
        return min(places) > 0 and ({header.index(name) + 1 for name in named} >= places if named else numbered)
    return numbered and all(len(cells) > 1 and " " not in cells[1] for cells in rows)


def _is_image(cell: str) -> bool:
    return names_an_image(cell) or names_an_image(cell.strip("[]'\""))


def _has_image(cells: list[str]) -> bool:
    return any(map(_is_image, cells))


def _is_data_row(cells: list[str], data: list[str]) -> bool:
    """A row is data, and no header or title, if it has a sentence, and one word where `data` names its image."""
    at = next(i for i, cell in enumerate(data) if _is_image(cell))
    words = [len(cell.split()) for cell in cells]
    return at < len(words) and words[at] == 1 and max(words) >= 3


def _is_repeated_header(cells: list[str], names: list[str]) -> bool:
    """Joined files repeat their header."""
    named = _names(cells)
    unnamed = names[len(named) :]
    return len(named) > 1 and named == names[: len(named)] and all(map(str.isdecimal, unnamed))


def _names(cells: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(_trimmed(cells), 1):
        name = cell.strip() or str(number)
        names[f"{name} {number}" if name in names else name] = None
    return list(names)


def _trimmed(cells: list[str]) -> list[str]:
    """Drops the empty cells at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
