"""Flattens rows that hold their image or caption further down: conversations, Label Studio's tasks, nested objects."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault
from osic_jax.data.sources.listing import Counted, Item, flagged
from osic_jax.data.sources.names import IMAGE_TAG, meaning, names_an_image
from osic_jax.data.sources.readers.columns import PROMPT, SAMPLE_ROWS, Row, Unclear, choose_columns, parse_cell
from osic_jax.errors import OsicError

_ASSISTANTS = ("gpt", "assistant", "model", "bot", "ai")

Rows = Callable[[], Iterable[tuple[str, Any]]]  # Yields each row with its place, and is called more than once.
_Flat = Iterable[dict[str, Any] | DataFault | Counted]


def read_rows(rows: Rows, path: Path, options: DataOptions, image: str = "") -> Iterator[Item]:
    sample = [row for _, row in itertools.islice(rows(), SAMPLE_ROWS) if isinstance(row, dict) and row]
    if not sample:
        raise OsicError(f'{path} holds no object such as {{"image": "a.jpg", "caption": "A dog."}}.')
    flatten: Callable[[Row, str], _Flat] | None = None
    if any(map(_is_task, sample)):
        flatten = _flatten_task
    elif keys := conversation_columns(sample, options):
        answer = options.caption_column if options.caption_column in keys else "response"
        flatten = functools.partial(_flatten_conversation, keys, image, answer)

    def items() -> Iterator[tuple[str, Any]]:
        for where, row in rows():
            if not isinstance(row, dict):
                yield where, DataFault(where, "not an object, so it is skipped")
            else:
                yield from ((where, item) for item in (flatten(row, where) if flatten else [row]))

    def flat_rows() -> Iterator[Row]:
        return (item for _, item in items() if isinstance(item, dict) and item)

    try:
        columns = choose_columns(flat_rows, path, options, image=image)
    except Unclear as outer:
        if flatten or not _objects(sample[0]):
            raise
        flatten = functools.partial(_flatten_objects, _clashing_keys(sample))
        try:
            columns = choose_columns(flat_rows, path, options, image=image)
        except Unclear as inner:
            raise outer if outer.has_rivals else inner from None
    yield from columns.notes
    for where, item in items():
        yield from columns.examples(item, where) if isinstance(item, dict) else [item]


def _objects(row: Row) -> dict[str, Row]:
    return {name: value for name, value in row.items() if isinstance(value, dict)}


def _clashing_keys(sample: Sequence[Row]) -> set[str]:
    """Returns the keys on which a row's objects differ, as "caption" in {"en": {"caption": ...}, "de": {...}}."""
    rows = list(map(_objects, sample))
    paths = {(outer, key) for row in rows for outer, item in row.items() for key in item}
    first = {key: outer for outer, key in paths}
    return {k for outer, k in paths for row in rows if row.get(outer, {}).get(k) != row.get(first[k], {}).get(k)}


def _flatten_objects(clashing: set[str], row: Row, where: str) -> _Flat:
    inner = {
        f"{outer}.{key}" if key in clashing else key: value
        for outer, item in _objects(row).items()
        for key, value in item.items()
    }
    yield inner | {key: value for key, value in row.items() if not isinstance(value, dict)}


def conversation_columns(sample: Sequence[Row], options: DataOptions) -> list[str]:
    """Returns the columns that hold turns, in order. TRL keeps the prompt and the completion in two."""
    keys = list(dict.fromkeys(key for row in sample for key in row if _turns(row[key])))
    asked = [key for key in keys if key == options.caption_column]
    start = meaning("dialogue", keys) or meaning("question", keys)
    return list(dict.fromkeys(start[:1] + (asked or meaning("answer", keys))[:1]))


def _turns(cell: object) -> list[tuple[str, Any]]:
    """Returns each turn's speaker and content."""
    turns = []
    for turn in _dicts(parse_cell(cell)):
        if "assistant" in turn:
            turns += [("user", turn.get("user")), ("assistant", turn["assistant"])]
        elif speaker := str(turn.get("from") or turn.get("role") or "").lower().strip("<|>"):
            turns.append((speaker, turn.get("value") or turn.get("content") or turn.get("text")))
    return turns


def _tagged_text(content: object) -> str:
    """Joins the parts of a turn, with a tag in place of each one that is an image or reasoning."""
    texts = [content] if isinstance(content, str) else []
    for part in _dicts(content):
        kind = str(part.get("type") or "")
        name = part.get("image") or part.get("image_url") or part.get("path") or part.get("url")
        if "image" in kind or (name and not kind):
            name = name.get("url") if isinstance(name, dict) else name or part.get("value")
            texts.append(f"<img>{name}</img>" if isinstance(name, str) else "<image>")
        elif kind in ("reasoning", "thinking"):
            texts.insert(0, "<think></think>")
        elif kind.endswith("text") or not kind:
            texts.append(str(part.get("text") or part.get("value") or ""))
    return " ".join(texts)


@dataclass
class _Exchange:
    prompt: str = ""  # With its image tags.
    answer: Any = None


def _exchanges(turns: Iterable[tuple[str, Any]]) -> list[_Exchange]:
    """Pairs each answer with what the user said since the answer before it."""
    exchanges = [_Exchange()]
    for speaker, content in turns:
        if exchanges[-1].answer is not None:
            exchanges.append(_Exchange())
        if speaker in _ASSISTANTS:
            exchanges[-1].answer = IMAGE_TAG.sub("", _tagged_text(content))
        elif speaker != "system":
            exchanges[-1].prompt += _tagged_text(content) + " "
    return exchanges


def _flatten_conversation(keys: Sequence[str], image: str, answer: str, row: Row, where: str) -> _Flat:
    """Yields a row for each exchange that brings an image. The others depend on turns that the model will not see."""
    exchanges = _exchanges(turn for key in keys for turn in _turns(row.get(key)))
    rest = {name: parse_cell(value) for name, value in row.items() if name not in keys}
    exchanges[-1].answer = rest.get(answer) or exchanges[-1].answer  # ms-swift keeps the last one beside the turns.
    lists = {name: value for name, value in rest.items() if isinstance(value, list)}
    lists = {name: v for name, v in lists.items() if name == image or names_an_image(v) or meaning("image", [name])}
    count = max(map(len, lists.values()), default=0)
    tags = [IMAGE_TAG.findall(exchange.prompt) for exchange in exchanges]
    if count > 1 and len(exchanges) > 1 and count != sum(map(len, tags)):
        yield DataFault(where, f"{count} images need an <image> tag each to find their answers, so the row is skipped")
        return
    if len(exchanges) == 1 or not any(tags):
        tags[0] += [""] * max(count, 1)  # The first answer is about all the row's images.
    start = 0
    for exchange, names in zip(exchanges, tags, strict=True):
        images = {name: value[start : start + len(names)] for name, value in lists.items()}
        if not count and any(names) and (start or not rest.get("image")):
            images = {"image": list(filter(None, names))}
        if names and (start == 0 or any(images.values())):
            yield rest | images | {PROMPT: IMAGE_TAG.sub("", exchange.prompt).strip(), answer: exchange.answer}
        else:
            yield Counted(where, "answers left out because their prompt brings no image")
        start += len(names)


def _is_task(row: Row) -> bool:
    done = _dicts(row.get("annotations") or row.get("completions"))
    return isinstance(row.get("data"), dict) and any("result" in annotation for annotation in done)


def _flatten_task(row: Row, where: str) -> _Flat:
    """Makes a column of each text field in a Label Studio task. Predictions and drafts are not captions."""
    data = _objects(row).get("data", {})
    texts: dict[str, list[Any]] = {}
    for annotation in _dicts(row.get("annotations") or row.get("completions")):
        if annotation.get("was_cancelled"):
            yield flagged(where, "was_cancelled")
            continue
        for result in _dicts(annotation.get("result")):
            if isinstance(value := result.get("value"), dict) and "text" in value:
                field = texts.setdefault(str(result.get("from_name", "caption")), [])
                field += value["text"] if isinstance(value["text"], list) else [value["text"]]
    kept = {key: value for key, value in data.items() if names_an_image(value) or meaning("split", [key])}
    yield (kept or {key: data[key] for key in meaning("image", data)}) | texts


def _dicts(value: object) -> list[Row]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
