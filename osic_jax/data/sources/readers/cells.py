"""What one cell holds: a text, or lists and objects that may be written out as text and be in several languages."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from osic_jax.data.sources.names import caption_key, meaning, quoted
from osic_jax.errors import OsicError

_PACKED = re.compile(r"""\s*[\[({][\s\[{]*["']|\s*\[\]\s*$""")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ARRAY = re.compile(rf"\[(?:\s*{_STRING})++\s*\]")  # NumPy prints no comma between the items.
_DEEPEST = 8


def unpacked(cell: Any) -> Any:
    """The list or object that a cell spells out, in JSON or as Python prints it. Any other cell is left as it is."""
    if not isinstance(cell, str) or not _PACKED.match(cell):
        return cell
    text = cell.strip()
    literal = re.sub(_STRING, r"\g<0>,", text) if _ARRAY.fullmatch(text) else text
    with warnings.catch_warnings(action="ignore"):
        for parse, source in ((json.loads, text), (ast.literal_eval, literal)):
            try:
                value = parse(source)
            except (ValueError, SyntaxError, RecursionError, TypeError, MemoryError):  # The last two mean nesting.
                continue
            if isinstance(value, list | tuple | dict):
                return list(value) if isinstance(value, tuple) else value
    return cell


def is_broken_object(value: object) -> bool:
    """Such as a cell that a spreadsheet cut short. Its braces and keys are no caption."""
    return isinstance(value, str) and bool(re.match(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""", value))


def _language_of(row: Mapping[Any, Any]) -> str:
    keys = meaning("language", map(str, row))
    return str(row[keys[0]] or "").strip() if keys else ""


def by_language(value: Any, language: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each caption with its language, or "". Keys such as those of {"short": ..., "long": ...} count as languages."""
    if isinstance(value, list) and depth < _DEEPEST:
        for item in value:
            yield from by_language(item, language, depth + 1)
    elif isinstance(value, dict) and depth < _DEEPEST:
        key = caption_key(value)
        if key is None:
            for name, item in value.items():
                if isinstance(item, str | list | dict):
                    yield from by_language(item, str(name), depth + 1)
        else:
            yield _language_of(value) or language, value
    else:
        yield language, value


def require_one_language(languages: Sequence[str], path: Path, columns: Sequence[str] = ()) -> None:
    """`columns` are those that the user has named, and has to name again."""
    if len(languages) > 1:
        raise OsicError(
            f"{path} has captions in several languages, or of several kinds: {quoted(languages)}. "
            f"Choose one, as in --config.data.caption_column={','.join([*columns, languages[0]])}."
        )
