"""Parses a results file with one caption for each image: COCO's list, or an object keyed by image."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.errors import OsicError

_SHAPE = 'A results file is a JSON list such as [{"image_id": 42, "caption": "a dog runs"}], or {"42": "a dog runs"}.'
_ID_KEYS = ("image_id", "image")  # `caption --json` writes the second.
_NOT_SPACE = re.compile(r"\S")


class Result(NamedTuple):
    image_id: str
    caption: str


class _Object(dict):
    """A JSON object with its keys in lower case. `pairs` keeps them as they were written."""

    pairs: list[tuple[str, Any]]


def parse_results(text: str, path: Path) -> list[Result]:
    """Returns the entries in order. JSON Lines is read too. `path` is for messages."""
    try:
        values = _parse(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        near = text[max(0, error.pos - 20) : error.pos + 20]
        rules = "JSON takes double quotes, no comments and no comma after the last item."
        raise OsicError(f"{where}: not valid JSON near {near!r} ({error.msg}).\n{rules} {_SHAPE}") from None
    except (ValueError, RecursionError) as error:
        raise OsicError(f"{path}: {error}. {_SHAPE}") from None
    entries = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if all(map(_is_keyed, entries)) and not _are_rows(entries):
        entries = [_keyed_entry(image, value, path) for entry in entries for image, value in entry.pairs]
    if not entries:
        raise OsicError(f"{path} holds no captions. {_SHAPE}")
    return [_result(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, 1)]


def _parse(text: str) -> list[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_object, strict=False)
    values = []
    end = 0
    while found := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        values.append(value)
    return values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = _Object()
    fields.pairs = pairs
    for key, value in pairs:
        name = key.strip().lower()
        if name in ("caption", *_ID_KEYS) and fields.get(name, value) != value:
            raise ValueError(f'an entry gives "{name}" twice, as {fields[name]!r} and as {value!r}')
        fields[name] = value
    return fields


def _is_keyed(entry: Any) -> bool:
    return isinstance(entry, _Object) and entry.keys().isdisjoint(("caption", *_ID_KEYS, "annotations", "images", "id"))


def _are_rows(entries: list[Any]) -> bool:
    """Objects that share several keys are the rows of a table, whose keys are no images' ids."""
    return len(entries) > 1 and len(entries[0].keys() & entries[1].keys()) > 1


def _keyed_entry(image: str, value: Any, path: Path) -> dict[str, Any]:
    """Reads {id: caption}, {id: [caption]} as pycocoevalcap's scorers take it, or {id: [{"caption": caption}]}."""
    if isinstance(value, list):
        if len(value) != 1:
            raise OsicError(
                f"{path} has {len(value)} captions for {image}, and results have one an image. "
                "If these are the references, they go after --references."
            )
        value = value[0]
    return {"image_id": image, "caption": value.get("caption", value) if isinstance(value, dict) else value}


def _result(entry: Any, where: str) -> Result:
    if not isinstance(entry, dict):
        raise OsicError(f"{where}: expected an object, but found {_show(entry)}. {_SHAPE}")
    if "annotations" in entry or "images" in entry:
        raise OsicError(f"{where}: this looks like a data set, which goes after --references. {_SHAPE}")
    id_key = next((key for key in _ID_KEYS if key in entry), None)
    if id_key is None:
        raise OsicError(f'{where}: no "image_id" or other image column in {_show(entry)}. {_SHAPE}')
    if "caption" not in entry:
        raise OsicError(f'{where}: no "caption" in {_show(entry)}. {_SHAPE}')
    image_id = entry[id_key]
    caption = entry["caption"]
    if isinstance(image_id, float) and image_id.is_integer() and abs(image_id) < 2**53:
        image_id = int(image_id)  # Data frames write 42.0.
    if isinstance(image_id, bool) or not isinstance(image_id, int | str):
        raise OsicError(f'{where}: "{id_key}" must be a whole number or a file name, not {_show(image_id)}.')
    if not isinstance(caption, str):
        raise OsicError(f'{where} (image {image_id}): "caption" must be one string, not {_show(caption)}.')
    return Result(str(image_id), caption)


def _show(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "a deeply nested value"
    return text if len(text) <= 120 else text[:117] + "..."
