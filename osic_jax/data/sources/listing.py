"""Collects what a reader yields into one entry for each image, before the files are looked for."""

import math
import posixpath
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.data.records import Answer, DataFault, Example, ImageSource
from osic_jax.data.sources.names import MISSING, caption_key, is_true, meaning, split_in, split_named
from osic_jax.errors import OsicError

MOST_CAPTIONS = 200  # Of one training image. They share a row, whose attention is quadratic.
LONGEST_CAPTION = 1_000_000  # Characters.
# A chat template may hold the opening tag, and a model that ran out of tokens never wrote the closing one.
_REASONING = re.compile(r"\A(?:.*?</(?:think|thinking|reasoning)>|\s*<(?:think|thinking|reasoning)>.*)", re.DOTALL)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Note(NamedTuple):
    """A choice that a reader made, which the user should hear of."""

    text: str


class Encoding(NamedTuple):
    name: str


class Counted(NamedTuple):
    """A problem that may come thousands of times. It is reported once, with the count."""

    where: str
    what: str


Item = Example | DataFault | Counted | Note | Encoding


def flagged(where: str, flag: str) -> Counted:
    return Counted(where, f"captions left out because {flag} is true")


def without_reasoning(text: str) -> str:
    """Returns a model's answer without the <think> block before it."""
    match = _REASONING.match(text) if "<" in text else None
    return re.sub("</?answer>", "", text[match.end() :]).strip() if match else text


@dataclass(slots=True)
class Entry:
    name: str  # With forward slashes, usually relative.
    file: Path  # What the reader was given.
    folder: Path  # Where names start from.
    where: str  # The place that first names the image.
    id: int | str | None
    split: str
    image: ImageSource | None = None
    group: str = ""
    row_id: int | str | None = None
    captions: list[str] = field(default_factory=list)


class Listing:
    """One reader's images, in its order."""

    def __init__(self, items: Iterable[Item], file: Path) -> None:
        self.problems: list[DataFault] = []
        self.notes: list[str] = []
        self.encodings: list[str] = []
        self._file = file
        self._folder = file if file.is_dir() else file.parent
        self._entries: dict[tuple[str, str], Entry] = {}
        self._counted: dict[str, list[str]] = {}
        for item in items:
            self._add(item)
        self.problems += [DataFault(at[0], f"{what}: {len(at):,}") for what, at in self._counted.items()]
        self.entries = list(self._entries.values())

    def _add(self, item: Item) -> None:
        if isinstance(item, Example):
            entry = self._entry(item)
            if item.captions != ():  # That only lists the image.
                known = len(entry.captions)
                self._caption(entry, item.captions, item.where)
                if item.prompt:
                    prompt = _tidy_caption(item.prompt, item.where)
                    entry.captions[known:] = [Answer.to(prompt, text) for text in entry.captions[known:]]
        elif isinstance(item, DataFault):
            self.problems.append(item)
        elif isinstance(item, Counted):
            self._counted.setdefault(item.what, []).append(item.where)
        elif isinstance(item, Note):
            self.notes.append(item.text)
        else:
            self.encodings.append(item.name)

    def _entry(self, example: Example) -> Entry:
        image: Any = example.image
        split = example.split and _split(example.split, example.where)
        if isinstance(image, str):
            key = name = tidy_name(image)
            image = None
        else:
            key = image.name
            name = example.name
        if (key, split) not in self._entries:
            self._entries[key, split] = Entry(
                name, self._file, self._folder, example.where, example.id, split, image, example.group, example.row_id
            )
        return self._entries[key, split]

    def _caption(self, entry: Entry, value: object, where: str, depth: int = 0) -> None:
        """Adds a caption, or each of a list of them."""
        name = entry.name or "the image"
        fault = ""
        if isinstance(value, str):
            text = _tidy_caption(answer := without_reasoning(value), where)
            if answer != value:
                self._add(Counted(where, "captions that began with a model's reasoning, which is removed"))
            if text in MISSING:
                fault = f"the caption of {name} is {text}, a missing value, so it is left out"
            elif text:
                entry.captions.append(text)
            else:
                fault = f"empty caption for {name}"
        elif depth > 8 or isinstance(value, bool | bytes):
            fault = f"the caption of {name} is not text"
        elif isinstance(value, list | tuple) and value:
            for item in value:
                self._caption(entry, item, where, depth + 1)
        elif isinstance(value, dict):
            if flags := [flag for flag in meaning("flag", map(str, value)) if is_true(value[flag])]:
                self._add(flagged(where, flags[0]))
            elif key := caption_key(value):
                self._caption(entry, value[key], where, depth + 1)
            else:
                fault = f"the caption of {name} is not text"
        elif isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            entry.captions.append(str(value))
        else:
            fault = f"empty caption for {name}"
        if fault:
            self.problems.append(DataFault(where, fault))


def _tidy_caption(text: str, where: str) -> str:
    if len(text) > LONGEST_CAPTION:
        raise OsicError(f"{where}: a caption is over the limit of {LONGEST_CAPTION:,} characters. Shorten it.")
    text = text.replace("\0", "").strip()
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", unicodedata.normalize("NFC", text))


def tidy_name(name: str) -> str:
    name = name.strip()
    if ("\\" in name or "./" in name) and "://" not in name:
        return posixpath.normpath(name.replace("\\", "/"))
    return name


def _split(value: object, where: str) -> str:
    text = str(value).strip()
    split = split_named(text) or split_in(text[:200])
    if text and not split and text not in MISSING:
        raise OsicError(f"{where}: the split is {text[:60]!r}. Write train, val or test there.")
    return split
