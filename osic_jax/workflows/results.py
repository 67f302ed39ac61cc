"""Reads results, one caption an image, from COCO's JSON or from any table that references can be in."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault, Example
from osic_jax.data.sources.discover import format_of_file
from osic_jax.data.sources.listing import Counted, Item
from osic_jax.data.sources.names import caption_key, meaning
from osic_jax.data.sources.readers import READERS, json_rows
from osic_jax.data.sources.readers.columns import PREDICTED, Unclear, is_header
from osic_jax.data.sources.readers.jsonfile import is_json
from osic_jax.data.sources.readers.textfile import peek, read_text
from osic_jax.errors import OsicError
from osic_jax.metrics.results_file import Result, parse_results

_OPTIONS = DataOptions(caption_column=PREDICTED)
_OBJECT_OF_COLUMNS = re.compile(r'\s*\{\s*"columns"\s*:|.*"(image|image_id)"\s*:\s*[\[{]', re.DOTALL)


def read_results(path: Path) -> list[Result]:
    format = _table_format(path)
    if format is None:
        return parse_results(read_text(path), path)
    try:
        results = _results(READERS[format].read(path, _OPTIONS))
    except Unclear as error:
        # The data.* keys are for the references, so they are no mend here.
        raise OsicError(f"{error.cause} In results, call the two columns `image` and `prediction`.") from None
    if not results:
        raise OsicError(f"{path} holds no captions.")
    return results


def _table_format(path: Path) -> str | None:
    """Returns None for COCO's own shapes of JSON, whose parser also explains an absent or empty file."""
    if not os.path.isfile(path):
        return None
    head = peek(path)[0]
    if not head.strip():
        return None
    if is_json(head) or path.suffix.lower() in (".json", ".jsonl"):
        return "json" if _is_json_table(head) else None
    format = format_of_file(path, _OPTIONS)
    return format if format in ("flickr", "parquet", "workbook") else "table"


def _is_json_table(head: str) -> bool:
    keys = json_rows.keys_in(head)
    if meaning("prediction", keys) or _OBJECT_OF_COLUMNS.match(head):
        return True
    names = {key.strip().lower() for key in keys}
    is_cocos = "caption" in names and not names.isdisjoint(("image_id", "image"))
    # A bare "id" may number the captions.
    return not is_cocos and is_header(sorted(names - {"id", "images"}), _OPTIONS)


def _results(items: Iterable[Item]) -> list[Result]:
    results = []
    for item in items:
        if isinstance(item, DataFault | Counted):  # Leaving a row out would change the score.
            raise OsicError(f"{item.where}: {item.what}. Mend that row of the results.")
        if isinstance(item, Example):
            name = item.image if isinstance(item.image, str) else item.name
            results.append(Result(name if item.id is None else str(item.id), _caption(item.captions, item.where)))
    return results


def _caption(value: Any, where: str) -> str:
    if value is None:  # An empty cell. The model wrote nothing, and that is scored.
        return ""
    if isinstance(value, list | tuple):
        if len(value) != 1:
            raise OsicError(
                f"{where} has {len(value)} captions, and results have one an image. "
                "If these are the references, they go after --references."
            )
        value = value[0]
    if isinstance(value, dict):
        value = value.get(caption_key(value))
    if not isinstance(value, str):
        raise OsicError(f"{where}: the caption is not text.")
    return value.strip()
