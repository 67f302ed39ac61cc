"""Karpathy's `dataset_coco.json`, `dataset_flickr30k.json` and `dataset_flickr8k.json`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault, Example
from osic_jax.data.sources.listing import Encoding, Item
from osic_jax.data.sources.names import as_id
from osic_jax.data.sources.readers.jsonfile import JsonFile, is_json
from osic_jax.data.sources.readers.textfile import Fit, read_decoded
from osic_jax.errors import OsicError


def detect(head: str, tail: str, options: DataOptions) -> Fit:
    keys = (r'"images"\s*:\s*\[', r'"sentences"\s*:\s*\[', r'"file_?name"\s*:')
    return Fit.SURE if is_json(head) and all(re.search(key, head) for key in keys) else Fit.NO


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    text, encoding = read_decoded(path, options.encoding)
    file = JsonFile(text, path, _sentence_as_text)
    value = file.document()
    yield Encoding(encoding)
    yield from file.repeated_keys()
    del text, file
    if not isinstance(value, dict) or not isinstance(value.get("images"), list):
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
