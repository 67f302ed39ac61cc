"""JSON with a list of `images`: COCO's own, which has `annotations`, and Karpathy's, which has `sentences`."""

import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault, Example
from osic_jax.data.sources.listing import Encoding, Item, flagged
from osic_jax.data.sources.names import as_id, is_true, meaning, require_one_language
from osic_jax.data.sources.readers import json_rows
from osic_jax.data.sources.readers.jsonfile import JsonFile, is_json
from osic_jax.data.sources.readers.textfile import Fit, read_decoded, read_text
from osic_jax.errors import OsicError

_FILE_NAME = re.compile(r"(?:COCO_[a-z-]+\d{4}_)?(\d{12})\.\w+")


def id_in_name(name: str) -> int | None:
    """Returns 139 for `COCO_val2014_000000000139.jpg` and for `000000000139.jpg`."""
    match = _FILE_NAME.fullmatch(name)
    return int(match[1]) if match else None


def detect(head: str, tail: str, options: DataOptions) -> Fit:
    keys = ("(?:images|annotations)", "image_id", "caption", "file_?name")
    both = head + tail
    return Fit.SURE if is_json(head) and all(re.search(rf'"{key}"\s*:', both) for key in keys) else Fit.NO


def _document(path: Path, options: DataOptions, shrink: Callable[..., Any] | None = None) -> Generator[Item, None, Any]:
    text, encoding = read_decoded(path, options.encoding)
    file = JsonFile(text, path, shrink)
    value = file.document()
    yield Encoding(encoding)
    yield from file.repeated_keys()
    return value


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    value = yield from _document(path, options)
    if not _has_lists(value, "images", "annotations"):
        yield from json_rows.read_value(value, path, options)
        return
    names = yield from _images(value["images"], path)
    notes = value["annotations"]
    name = str(path)
    keys = {key: None for note in notes if isinstance(note, dict) for key in note}
    flags = meaning("flag", keys)
    caption_key = options.caption_column or "caption"
    language_key = next(iter(meaning("language", keys)), None)
    stated = (note.get(language_key) for note in notes if isinstance(note, dict)) if language_key else ()
    languages = list(dict.fromkeys(str(language) for language in stated if language))
    wanted = languages
    if set(caption_key.split(",")) <= set(languages):
        wanted, caption_key = caption_key.split(","), "caption"
    else:
        require_one_language(languages, path)
    unwanted = set(languages) - set(wanted)
    for index, note in enumerate(notes):
        where = f"{name}, annotations[{index}]"
        image_id = as_id(note.get("image_id")) if isinstance(note, dict) else None
        if image_id not in names:
            yield DataFault(where, f'image_id {image_id} is not among the "images", so it is skipped')
        elif flags and (raised := [flag for flag in flags if is_true(note.get(flag))]):
            yield flagged(where, raised[0])
        elif not (unwanted and str(note.get(language_key)) in unwanted):
            yield Example(names[image_id], note.get(caption_key), where=where)


def read_images(path: Path) -> Iterator[Item]:
    """Reads the images alone, as in `image_info_test2014.json`."""
    value = JsonFile(read_text(path), path).document()
    if not _has_lists(value, "images"):
        raise OsicError(f'{path} has no list of "images". Pass a file like image_info_test2014.json.')
    return _images(value["images"], path)


def _has_lists(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), list) for key in keys)


def _images(images: list[Any], path: Path) -> Generator[Item, None, dict[int | str | None, str]]:
    """Yields the images, and returns their names by id."""
    names: dict[int | str | None, str] = {}
    contested = set()
    for index, image in enumerate(images):
        where = f"{path}, images[{index}]"
        own_id = as_id(image.get("id")) if isinstance(image, dict) else None
        if own_id is None:
            yield DataFault(where, 'no "id", so the image is skipped')
            continue
        name = str(image.get("file_name") or image.get("filename") or own_id)
        yield Example(name, (), id=own_id, where=where)
        if names.setdefault(own_id, name) != name:
            yield DataFault(where, f"{name} and {names[own_id]} share id {own_id}; both are skipped")
            contested.add(own_id)
    return {own_id: name for own_id, name in names.items() if own_id not in contested}


def detect_karpathy(head: str, tail: str, options: DataOptions) -> Fit:
    keys = (r'"images"\s*:\s*\[', r'"sentences"\s*:\s*\[', r'"file_?name"\s*:')
    return Fit.SURE if is_json(head) and all(re.search(key, head) for key in keys) else Fit.NO


def read_karpathy(path: Path, options: DataOptions) -> Iterator[Item]:
    value = yield from _document(path, options, _sentence_as_text)
    if not _has_lists(value, "images"):
        raise OsicError(f'{path} has no list of "images", so it is not in Karpathy\'s format.')
    for index, image in enumerate(value["images"]):
        where = f"{path}, images[{index}]"
        name = image.get("filename", image.get("file_name")) if isinstance(image, dict) else None
        if not name or not isinstance(name, str):
            yield DataFault(where, 'no "filename", so the image is skipped')
            continue
        if folder := image.get("filepath"):
            name = f"{str(folder).strip()}/{name.strip()}"
        own_id = as_id(image.get("cocoid", image.get("imgid")))
        yield Example(name, image.get("sentences"), image.get("split") or "", own_id, where=where)


def _sentence_as_text(item: dict[str, Any]) -> Any:
    """Drops each sentence's tokens as it is parsed: they would take most of the memory."""
    if "sentences" in item or "images" in item or not ("raw" in item or "tokens" in item):
        return item
    tokens = item.get("tokens")
    return item.get("raw") or (" ".join(map(str, tokens)) if isinstance(tokens, list) else "")
