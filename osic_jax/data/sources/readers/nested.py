"""Rows that hold their image or caption further down: conversations, Label Studio's tasks, objects in objects."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault
from osic_jax.data.sources.listing import Counted, Item, flagged
from osic_jax.data.sources.names import meaning, names_an_image
from osic_jax.data.sources.readers.cells import unpacked
from osic_jax.data.sources.readers.columns import SAMPLE_ROWS, Row, Unclear, choose_columns
from osic_jax.errors import OsicError

_ANSWERERS = ("gpt", "assistant", "model", "bot", "ai")
_PLACEHOLDER = re.compile(r"<\|?image(?:_\d+)?\|?>")
_INLINE_IMAGE = re.compile(r"<img>([^<]*)</img>")  # Qwen-VL's.

Rows = Callable[[], Iterable[tuple[str, Any]]]  # Each row with its place. They are gone through more than once.


def read_rows(rows: Rows, path: Path, options: DataOptions, image: str = "") -> Iterator[Item]:
    sample = [row for _, row in itertools.islice(rows(), SAMPLE_ROWS) if isinstance(row, dict) and row]
    if not sample:
        raise OsicError(f'{path} holds no object such as {{"image": "a.jpg", "caption": "A dog."}}.')
    dialogues = dialogue_columns(sample)
    flatten: Callable[[Row, str, list[Item]], Row] = _as_it_is
    if any(map(_is_task, sample)):
        flatten = _task
    elif dialogues:
        flatten = functools.partial(_dialogue, dialogues[0])

    def flat() -> Iterator[Row]:
        return (flatten(row, where, []) for where, row in rows() if isinstance(row, dict) and row)

    try:
        columns = choose_columns(flat, path, options, image=image)
    except Unclear as outer:
        if flatten is not _as_it_is or not any(isinstance(value, dict) for value in sample[0].values()):
            raise
        flatten = functools.partial(_inner_keys, _shared_keys(sample))
        try:
            columns = choose_columns(flat, path, options, image=image)
        except Unclear as inner:
            raise outer if outer.has_rivals else inner from None
    yield from columns.notes
    remarks: list[Item] = []
    for where, row in rows():
        if isinstance(row, dict):
            yield from columns.examples(flatten(row, where, remarks), where)
        else:
            yield DataFault(where, "not an object, so it is skipped")
    yield from remarks


def dialogue_columns(sample: Sequence[Row]) -> list[str]:
    keys = meaning("dialogue", dict.fromkeys(key for row in sample for key in row))
    return [key for key in keys if any(_is_turn(turn) for row in sample for turn in _turns(row, key))]


def _turns(row: Row, key: str) -> list[Row]:
    return _dicts(unpacked(row.get(key)))


def _as_it_is(row: Row, where: str, remarks: list[Item]) -> Row:
    return row


def _shared_keys(sample: Sequence[Row]) -> set[str]:
    """Those that several of a row's objects have, as "caption" in {"en": {"caption": ...}, "de": {"caption": ...}}."""
    paths = {(outer, key) for row in sample for outer, item in row.items() if isinstance(item, dict) for key in item}
    return {key for key, count in Counter(key for _, key in paths).items() if count > 1}


def _inner_keys(shared: set[str], row: Row, where: str, remarks: list[Item]) -> Row:
    objects = {outer: item for outer, item in row.items() if isinstance(item, dict)}
    inner = {
        f"{outer}.{key}" if key in shared else key: value
        for outer, item in objects.items()
        for key, value in item.items()
    }
    return inner | {key: value for key, value in row.items() if not isinstance(value, dict)}


def _is_turn(turn: Row) -> bool:
    return "from" in turn or "role" in turn or "assistant" in turn


def _dialogue(key: str, row: Row, where: str, remarks: list[Item]) -> Row:
    """The caption is the first answer. Later ones answer questions that the model will not see."""
    answers, images = [], []
    for turn in _turns(row, key):
        content = turn.get("assistant", turn.get("value", turn.get("content")))
        texts = [content] if isinstance(content, str) else [part.get("text") for part in _dicts(content)]
        text = " ".join(text for text in texts if isinstance(text, str))
        images += _INLINE_IMAGE.findall(text)
        for part in _dicts(content):
            named = part.get("image") or part.get("image_url") or part.get("path") or part.get("url")
            named = named.get("url") if isinstance(named, dict) else named
            images += [named.removeprefix("file://")] if isinstance(named, str) else []
        speaker = str(turn.get("from") or turn.get("role")).lower().strip("<|>")
        if "assistant" in turn or speaker in _ANSWERERS:
            answers.append(_PLACEHOLDER.sub("", text))
    if len(answers) > 1:
        remarks.append(Counted(where, "conversations of which only the first answer is read"))
    rest = {name: value for name, value in row.items() if name != key}
    return ({"image": images} if images else {}) | rest | {"response": answers[0] if answers else None}


def _is_task(row: Row) -> bool:
    done = _dicts(row.get("annotations") or row.get("completions"))
    return isinstance(row.get("data"), dict) and any("result" in annotation for annotation in done)


def _task(row: Row, where: str, remarks: list[Item]) -> Row:
    """Each text field of the labelling form is a column. Predictions and drafts are not captions."""
    data = row["data"] if isinstance(row.get("data"), dict) else {}
    texts: dict[str, list[Any]] = {}
    for annotation in _dicts(row.get("annotations") or row.get("completions")):
        if annotation.get("was_cancelled"):
            remarks.append(flagged(where, "was_cancelled"))
            continue
        for result in _dicts(annotation.get("result")):
            if isinstance(value := result.get("value"), dict) and "text" in value:
                field = texts.setdefault(str(result.get("from_name", "caption")), [])
                field += value["text"] if isinstance(value["text"], list) else [value["text"]]
    kept = {key: value for key, value in data.items() if names_an_image(value) or meaning("split", [key])}
    return (kept or {key: data[key] for key in meaning("image", data)}) | texts


def _dicts(value: object) -> list[Row]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
