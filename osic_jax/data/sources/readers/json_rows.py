"""Reads JSON Lines, a list of objects, an object of columns, or an object keyed by image, as rows."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.sources.listing import Encoding, Item
from osic_jax.data.sources.names import IMAGE_ENDING, meaning, names_an_image, split_named, split_of_folder
from osic_jax.data.sources.readers.columns import SAMPLE_ROWS, is_header
from osic_jax.data.sources.readers.jsonfile import JsonFile, Repeated, is_json
from osic_jax.data.sources.readers.nested import read_rows
from osic_jax.data.sources.readers.textfile import Fit, read_decoded
from osic_jax.errors import OsicError

_KEY = re.compile(r'"([^"\\\n]{1,40})"\s*:')
_STRING = re.compile(r'"([^"]*)"')


def keys_in(text: str) -> list[str]:
    return list(dict.fromkeys(_KEY.findall(text)))


def detect(head: str, tail: str, options: DataOptions) -> Fit:
    if not is_json(head) or ("bbox" in tail and "category_id" in tail):  # COCO's detection files are huge.
        return Fit.NO
    texts = _STRING.findall(head)
    if texts and all(names_an_image(text) or split_named(text) for text in texts):  # Lists of the splits' images.
        return Fit.NO
    keys = keys_in(head + tail)
    if set(keys) == {"image_id", "caption"}:  # More likely a model's results than references.
        return Fit.MAYBE
    if is_header(keys, options) or re.search(rf'{IMAGE_ENDING}"\s*:\s*[\["]', head):
        return Fit.SURE
    if re.search(rf'{IMAGE_ENDING}"', head):
        return Fit.MAYBE
    return Fit.FAINT if meaning("caption", keys) or re.search(r'"\s*:\s*\[?\s*"\w+ \w+ ', head) else Fit.NO


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    text, encoding = read_decoded(path, options.encoding)
    file = JsonFile(text, path)
    yield Encoding(encoding)
    first = [value for _, value in itertools.islice(file.values(), 2)]
    if len(first) == 1:
        yield from read_value(first[0], path, options)
    else:
        yield from read_rows(lambda: _lines(file, str(path)), path, options)
    yield from file.repeated_keys()


def read_value(value: Any, path: Path, options: DataOptions) -> Iterator[Item]:
    return read_rows(lambda: _rows(value, f"{path}, ", options), path, options)


def _lines(file: JsonFile, path: str) -> Iterator[tuple[str, Any]]:
    for line, value in file.values():
        if isinstance(value, dict) and len(value) == 1 and names_an_image(name := next(iter(value))):
            value = _keyed_row(name, value[name])
        is_joined_file = isinstance(value, list) and value and isinstance(value[0], dict)
        yield from ((f"{path}:{line}", row) for row in (value if is_joined_file else [_numbered(value)]))


def _rows(value: Any, at: str, options: DataOptions, inner: bool = False) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        return ((f"{at}[{index}]", _numbered(row)) for index, row in enumerate(value))
    if not isinstance(value, dict):
        raise OsicError(f'{at}which should be a list such as [{{"image": "a.jpg", "caption": "A dog."}}], is not.')
    sample = dict(itertools.islice(value.items(), SAMPLE_ROWS))
    keyed = ((f"{at}{name!r}", _keyed_row(name, item)) for name, item in value.items())
    if any(map(names_an_image, sample)):
        return keyed
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):  # pandas' `split` layout.
        names = list(map(str, value["columns"]))
        rows = [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in value["data"]]
        return _rows(rows, f"{at}data", options)
    if _is_columns(sample, options):
        return _transposed(value, at)
    is_one_row = is_header(list(sample), options) or any(map(names_an_image, sample.values()))
    items = [item[0] if isinstance(item, list) and item else item for item in sample.values()]
    if not is_one_row and all(isinstance(item, str | None) or item == [] for item in items):
        return keyed
    parts = {key: item for key, item in value.items() if _holds_rows(item)}
    if inner or not parts or any(isinstance(item, str) and names_an_image(item) for item in sample.values()):
        if not is_one_row and all(isinstance(item, dict) for item in items):  # Rows by their id or number.
            named = any(meaning("image", item) or any(map(names_an_image, item.values())) for item in items)
            return ((f"{at}{key!r}", row) for key, row in value.items()) if named else keyed
        return iter([(f"{at.removesuffix(', ')}:1", value)])  # JSON Lines with one line.
    return _parts(parts, at, options) or keyed


def _parts(parts: dict[str, Any], at: str, options: DataOptions) -> Iterator[tuple[str, Any]] | None:
    """Returns the rows under one key, or under a key for each split, and None if the keys are images' ids."""
    firsts = {key: list(part[0]) for key, part in parts.items() if isinstance(part, list)}
    known = {key: parts[key] for key, names in firsts.items() if is_header(names, options)}
    # pycocoevalcap's shape, {id: [{"caption": ...}]}, names no file and no split.
    if (
        len(firsts) > 1
        and all(meaning("caption", names) for names in firsts.values())
        and not any(names_an_image(cell) for key in firsts for cell in parts[key][0].values())
        and not any(split_of_folder(key) or key == "annotations" for key in parts)
    ):
        return None
    parts = known or parts
    if len(parts) > 1 and not all(map(split_of_folder, parts)):
        raise OsicError(
            f"{at.removesuffix(', ')} has several lists ({', '.join(list(parts)[:8])}), and none is clearly the "
            "captions. Name their keys with --config.data.image_column and --config.data.caption_column."
        )
    return (
        (where, {"split": split_of_folder(key)} | row if len(parts) > 1 and isinstance(row, dict) else row)
        for key, part in parts.items()
        for where, row in _rows(part, at + key, options, inner=True)
    )


def _holds_rows(value: Any) -> bool:
    if isinstance(value, dict):
        return names_an_image(next(iter(value), None))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_columns(value: dict[str, Any], options: DataOptions) -> bool:
    """Recognises pandas' default layout, {"image": {"0": "a.jpg"}, ...}, and a list for each column."""
    value = {name: column for name, column in value.items() if isinstance(column, list | dict) and column}
    if not value:
        return False
    if any(isinstance(column, Repeated) or split_of_folder(name) for name, column in value.items()):
        return False
    cells = {name: list(itertools.islice(_cells(column).items(), 5)) for name, column in value.items()}
    if not set.intersection(*({key for key, _ in some} for some in cells.values())):
        return False
    if any(isinstance(some[0][1], dict) and "path" not in some[0][1] for some in cells.values()):
        return False
    if all(names_an_image(some[0][0]) for some in cells.values()):  # The images' names are the index.
        return bool(meaning("caption", value))
    named = any(all(names_an_image(cell) for _, cell in some) for some in cells.values())
    index = [str(key) for key, _ in next(iter(cells.values()))]
    return is_header(list(value), options) or (named and len(value) > 1 and not meaning("image", index))


def _cells(column: list[Any] | dict[str, Any]) -> dict[Any, Any]:
    return column if isinstance(column, dict) else dict(enumerate(column))


def _transposed(value: dict[str, Any], at: str) -> Iterator[tuple[str, Any]]:
    lengths = {name: len(column) for name, column in value.items() if isinstance(column, list) and column}
    if len(set(lengths.values())) > 1:
        told = ", ".join(f"{name} has {length:,}" for name, length in list(lengths.items())[:8])
        raise OsicError(f"{at}whose lists should be columns, differ in length: {told}. Give each a value for each row.")
    columns = {name: _cells(column) for name, column in value.items() if isinstance(column, list | dict)}
    for key in dict.fromkeys(itertools.chain.from_iterable(columns.values())):
        row = {name: column.get(key) for name, column in columns.items()}
        yield f"{at}row {key}", {"image": key} | row if names_an_image(key) else row


def _keyed_row(name: str, item: Any) -> dict[str, Any]:
    return {**(item if isinstance(item, dict) else {"caption": item}), "image": name}


def _numbered(row: Any) -> Any:
    return {str(number): cell for number, cell in enumerate(row, 1)} if isinstance(row, list) else row
