"""Parses JSON and JSON Lines. A key that an object gives twice keeps both values."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from osic_jax.data.sources.listing import Counted
from osic_jax.errors import OsicError

_START = re.compile(r'\s*+(?:(?://|```).*+\n\s*+)*+(?:\{\s*+["\'}]|\[\s*+[\[\]{"])')
_BETWEEN = re.compile(r"\s*,?\s*")


class Repeated(list):
    """The values of a key that was given more than once."""


def is_json(head: str) -> bool:
    return bool(_START.match(head))


class JsonFile:
    def __init__(self, text: str, path: Path, shrink: Callable[[dict[str, Any]], Any] | None = None) -> None:
        """`shrink` may replace each object as it is parsed."""
        self._text = text
        self._path = path
        self._shrink = shrink
        self._repeated: list[str] = []

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yields each value with its line: one for a JSON document, and many for JSON Lines."""
        self._repeated = []
        # Not strict, to take a raw tab or line break inside a caption.
        text = self._text
        decoder = json.JSONDecoder(object_pairs_hook=self._object, strict=False)
        start = end = 0
        line = 1
        while (found := _BETWEEN.match(text, end)) and found.end() < len(text):
            line += text.count("\n", start, found.end())
            start = found.end()
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise self._invalid(error) from None
            except RecursionError:
                raise OsicError(f"{self._path}:{line}: the JSON is nested too deeply to be captions.") from None
            except ValueError as error:
                raise OsicError(f"{self._path}:{line}: cannot read its JSON: {error}.") from None
            yield line, value

    def document(self) -> Any:
        values = self.values()
        first, second = next(values, (1, None)), next(values, None)
        if second:
            raise OsicError(f"{self._path}:{second[0]}: a second JSON value follows the first. Give each its own file.")
        return first[1]

    def repeated_keys(self) -> Iterator[Counted]:
        for key in self._repeated:
            yield Counted(f"{self._path}, {key[:80]!r}", "keys given twice in one object, with both values kept")

    def _object(self, pairs: list[tuple[str, Any]]) -> Any:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            fields = {}
            for key, value in pairs:
                if key not in fields:
                    fields[key] = value
                elif (held := fields[key]) != value:
                    if not isinstance(held, Repeated):
                        held = fields[key] = Repeated(held if isinstance(held, list) else [held])
                    held += value if isinstance(value, list) else [value]
                    self._repeated.append(key)
        return self._shrink(fields) if self._shrink else fields

    def _invalid(self, error: json.JSONDecodeError) -> OsicError:
        where = f"{self._path}:{error.lineno}"
        if error.msg.startswith("Unterminated") or not self._text[error.pos :].strip():
            return OsicError(f"{where}: the JSON stops short. Download or export it again.")
        near = self._text[max(0, error.pos - 25) : error.pos + 25]
        return OsicError(
            f"{where}: not valid JSON at column {error.colno}, near {near!r}: {error.msg}. "
            "JSON takes double quotes, no comments and no comma after the last item."
        )
