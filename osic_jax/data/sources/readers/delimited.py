"""The rows of a CSV file, by the standard library. A line that breaks its rules is taken as it stands."""

import contextlib
import csv
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from osic_jax.data.sources.listing import LONGEST_CAPTION
from osic_jax.data.sources.names import IMAGE_ENDING

csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_CAPTION))


class Line(NamedTuple):
    number: int
    cells: list[str]
    text: str  # As written.


class Delimited:
    def __init__(self, text: str, separator: str) -> None:
        self._lines = text.split("\n")
        self._separator = separator
        self._another_row = re.compile(rf"\n[^\n]*{IMAGE_ENDING} *{re.escape(separator)}")

    def __iter__(self) -> Iterator[Line]:
        """Each row that is not empty."""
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
        """Its cells, and the lines that it takes."""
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
        """Files with tabs are seldom quoted, so one must also show that it is."""
        try:
            is_quoted = self._separator != "\t" or any('""' in line for line in self._lines)
            return is_quoted and all(row is not None for row in self._reader(0))
        except csv.Error:
            return False
