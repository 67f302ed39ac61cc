"""Rows into examples: which column names the image and which hold captions. For tables, JSON and shards alike."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault, Example, ImageSource
from osic_jax.data.sources.listing import Item, Note, flagged
from osic_jax.data.sources.names import (
    CAPTION_NUMBER,
    MISSING,
    as_id,
    caption_key,
    is_true,
    meaning,
    names_an_image,
    plain,
    quoted,
    split_in,
    split_named,
)
from osic_jax.data.sources.readers.cells import by_language, is_broken_object, require_one_language, unpacked
from osic_jax.data.sources.readers.jsonfile import Repeated
from osic_jax.errors import OsicError
from osic_jax.text.scripts import is_unspaced

SAMPLE_ROWS = 200
PREDICTED = "<predicted>"  # As `caption_column`, it asks for the column that a model wrote.
_NUMBERED = re.compile(rf"(?:(\.\w+){CAPTION_NUMBER}|^([^\s#]+){CAPTION_NUMBER})$")
_CODE = re.compile(r"(?=[!-~]*[\d/\\@])[!-~]+|(?i:true|false)")  # An id, a date, an address or a flag.

Row = Mapping[str, Any]


class Embedded(NamedTuple):
    """A cell that holds the picture itself."""

    image: ImageSource
    name: str


class Unclear(OsicError):
    """No column fits, or several do."""

    def __init__(self, cause: str, mend: str, has_rivals: bool = False) -> None:
        super().__init__(f"{cause} {mend}")
        self.cause = cause
        self.has_rivals = has_rivals


@dataclass(frozen=True)
class Columns:
    image: str
    captions: tuple[str, ...]
    id: str | None
    split: str | None
    flags: tuple[str, ...]
    notes: tuple[Note, ...]
    language_column: str | None
    languages: tuple[str, ...]  # Those to read. Empty if the captions name none.
    row_id: str | None

    def examples(self, row: Row, where: str) -> Iterator[Item]:
        value = unpacked(row.get(self.image))
        if isinstance(value, Repeated):
            yield DataFault(where, f"{self.image!r} is given twice, so the row is skipped")
            return
        images = _as_list(value)
        if len(self.captions) == 1:
            captions: Any = unpacked(row.get(self.captions[0]))
        else:  # With a column for each caption, some images simply have fewer.
            captions = [unpacked(row[key]) for key in self.captions if not _is_blank(row.get(key))]
        if is_broken_object(captions):
            yield DataFault(where, f"{captions[:40]!r} begins an object that is not valid, so the row is skipped")
            return
        if self.languages:
            pairs = by_language(captions, _cell_text(row, self.language_column))
            captions = [text for language, text in pairs if language in ("", *self.languages)] or ()
        for flag in self.flags:
            if is_true(row.get(flag)):
                yield flagged(where, flag)
                captions = ()
                break
        split = "" if self.split is None or row.get(self.split) is None else str(row[self.split])
        # Each view of a study gets its text, and they stay in one split.
        group = str(getattr(images[0], "name", "") or images[0]) if len(images) > 1 else ""
        own_id = None if self.id is None or group else as_id(row.get(self.id))
        if one_each := len(images) > 1 and isinstance(captions, list) and len(captions) == len(images):
            yield Note("Where a row has as many captions as images, each image gets its own, in order.")
        for image, texts in zip(images or [None], captions if one_each else itertools.repeat(captions), strict=False):
            if isinstance(image, Embedded):
                yield Example(image.image, texts, split, own_id, group and where, where, image.name)
                continue
            name = as_id(image.get("path") if isinstance(image, dict) else image)  # As Hugging Face exports it.
            if name is None or name in MISSING:
                yield DataFault(where, f"no image is named under {self.image!r}, so the row is skipped")
            elif isinstance(name, int):
                yield Example(str(name), texts, split, name if self.id is None else own_id, group, where)
            else:
                name = _NUMBERED.sub(r"\1\2", name) if "#" in name else name
                row_id = None if self.row_id is None or group else as_id(row.get(self.row_id))
                yield Example(name, texts, split, own_id, group, where, row_id=row_id)


def is_header(names: Sequence[str], options: DataOptions) -> bool:
    """Whether one of `names` is known for images and another for captions."""
    images = _asked_among(names, options.image_column) or meaning("image", names)
    captions = _asked_among(names, options.caption_column) or meaning("caption", names)
    captions = captions or meaning("answer", names) or meaning("dialogue", names)
    if options.caption_column == PREDICTED:
        captions = captions or meaning("prediction", names)
    return any(image != caption for image in images for caption in captions)


def choose_columns(
    rows: Callable[[], Iterable[Row]], path: Path, options: DataOptions, names: Sequence[str] = (), image: str = ""
) -> Columns:
    """From the first rows, and from more where those can't tell. `names` and `image` are given if they are known."""
    sample = list(itertools.islice(rows(), SAMPLE_ROWS))
    names = names or list(dict.fromkeys(name for row in sample for name in row))
    values: dict[str, list[Any]] = {name: [] for name in names}
    for row in sample:
        for name, value in row.items():
            if name in values and not _is_blank(value):
                values[name].append(unpacked(value))
    if not image:
        image = asked_for(options.image_column, "image", names, path) if options.image_column else ""
        image = image or _image_column(values, path)
    several_images = len(set(map(str, values.pop(image, [])))) > 2

    def is_constant(name: str) -> bool:
        first = values[name][0]
        return several_images and all(_is_blank(row.get(name)) or unpacked(row[name]) == first for row in rows())

    notes: list[Note] = []
    language_column = next(iter(meaning("language", values)), None)

    asked = _asked_captions(options.caption_column, values, names, path)
    # A part of `caption_column` that is no column may be a language.
    languages = [part for part in asked if not _column_named(part, names)]
    if languages and not _languages_in(sample, list(values), language_column):
        raise _no_column(languages[0], "caption", names, path)
    captions = [asked_for(part, "caption", names, path) for part in asked if part not in languages]
    captions = captions or _caption_columns(values, is_constant, names, path, notes)
    present: list[str] = []
    if _languages_in(sample, captions, language_column):
        present = _languages_in(rows(), captions, language_column)
    if unknown := [language for language in languages if language not in present]:
        raise _no_column(unknown[0], "caption", [*names, *present], path)
    if not languages:
        require_one_language(present, path, asked)

    rest = [name for name in values if name not in captions]
    splits = [
        name
        for name in meaning("split", rest)
        if plain(name) == "split" or all(split_in(str(value)[:200]) for value in values[name])
    ]
    own_id = next(iter(meaning("id", rest)), None)
    split = next(iter(splits), None)
    flags = tuple(meaning("flag", rest))
    row_id = next((name for name in rest if plain(name) == "id"), None)
    return Columns(
        image, tuple(captions), own_id, split, flags, tuple(notes), language_column, tuple(languages or present), row_id
    )


def _asked_captions(wanted: str, values: Mapping[str, list[Any]], names: Sequence[str], path: Path) -> list[str]:
    if wanted == PREDICTED:
        return [_predicted_column(values, path)]
    if not wanted:
        return []
    return [wanted] if plain(wanted) in map(plain, names) else wanted.split(",")


def _languages_in(rows: Iterable[Row], columns: Sequence[str], language_column: str | None) -> list[str]:
    cells = ((unpacked(row.get(name)), _cell_text(row, language_column)) for row in rows for name in columns)
    return list(dict.fromkeys(language for cell in cells for language, _ in by_language(*cell) if language))


def _image_column(values: Mapping[str, list[Any]], path: Path) -> str:
    files = [name for name, cells in values.items() if _mostly(list(map(names_an_image, cells)))]
    local = [name for name in files if "://" not in str(values[name][0])] or files
    found = meaning("image", local or values) or local
    if len(found) > 1 and len({tuple(_last_part(cell) for cell in values[name]) for name in found}) == 1:
        found = [max(found, key=lambda name: len(str(values[name])))]  # A path, and the same file's name.
    if len(found) != 1:
        raise unclear("image", found, list(values), path)
    return found[0]


def _caption_columns(
    values: Mapping[str, list[Any]],
    is_constant: Callable[[str], bool],
    names: Sequence[str],
    path: Path,
    notes: list[Note],
) -> list[str]:
    unfit = {}
    answered = any(values[name] for name in meaning("answer", values))
    for name, cells in values.items():
        if _mostly([isinstance(cell, str) and bool(split_named(cell)) for cell in cells]):
            unfit[name] = "holds the names of splits"
        elif cells and is_constant(name):
            unfit[name] = "is the same on every row"
        elif _asks(name, cells, answered):
            unfit[name] = "holds what was asked"
    fit = [name for name in values if name not in unfit]
    prose = [name for name in fit if _mostly(list(map(_is_prose, values[name])))]
    found = meaning("caption", fit) or [name for name in meaning("answer", fit) if name in prose or not prose]
    found = [name for name in found if values[name]] or found[:1]
    numbered = len({plain(name).rstrip("0123456789") for name in found}) == 1
    if not found:
        # Where the user has called it that, and no other can be meant, it is a trial with one caption.
        found = [name for name in unfit if plain(name) in ("caption", "captions") and "same" in unfit[name]]
        if found and not prose:
            notes.append(Note(f"Every image has the same caption, {str(values[found[0]][0])[:60]!r}."))
            return found[:1]
        found = prose
    if not found and len(values) == 1:  # One word each, or a script without spaces.
        found = [name for name in fit if _mostly(list(map(_is_word, values[name])))]
        if found and (first := str(values[found[0]][0])).isascii():
            notes.append(Note(f"The captions are single words, such as {first[:60]!r}. Are they class labels?"))
    tempting = [name for name in unfit if meaning("caption", [name]) or any(map(_is_prose, values[name]))]
    if len(found) != 1 and not numbered:
        reasons = "".join(f" {name[:40]!r} {unfit[name]}." for name in (tempting or list(unfit))[:5])
        raise unclear("caption", found, names, path, reasons)
    if others := [name for name in prose + tempting if name not in found and not names_an_image(values[name])]:
        notes.append(
            Note(
                f"The captions are those of {quoted(found)}, not of {quoted(others)}. "
                "--config.data.caption_column=NAME chooses otherwise."
            )
        )
    return found


def _predicted_column(values: Mapping[str, list[Any]], path: Path) -> str:
    """Results often repeat the references, which would score far too well. So any doubt is refused."""
    found = meaning("prediction", [name for name, cells in values.items() if not cells or any(map(_is_word, cells))])
    if not found:
        names = [name for name in values if not meaning("reference", [name]) and not meaning("question", [name])]
        prose = [name for name in names if any(map(_is_prose, values[name])) and not names_an_image(values[name])]
        found = prose or meaning("caption", names) or meaning("answer", names)
    if len(found) != 1:
        raise unclear("caption", found, list(values), path)
    return found[0]


def _asks(name: str, cells: list[Any], answered: bool) -> bool:
    """With no answer beside it, a prompt is what the picture was made from."""
    if meaning("question", [name]):
        return answered or not meaning("caption", [name])
    return answered and _mostly([isinstance(cell, str) and cell.rstrip().endswith("?") for cell in cells])


def asked_for(wanted: str, role: str, names: Sequence[str], path: Path) -> str:
    if name := _column_named(wanted, names):
        return name
    raise _no_column(wanted, role, names, path)


def _no_column(wanted: str, role: str, names: Sequence[str], path: Path) -> Unclear:
    return Unclear(f"{path} has no column {wanted!r}.", f"Set --config.data.{role}_column to one of {quoted(names)}.")


def _column_named(wanted: str, names: Sequence[str]) -> str | None:
    """By its name, or by its number from 1."""
    for name in (wanted, *names):
        if name in names and plain(name) == plain(wanted):
            return name
    number = as_id(wanted)
    return names[number - 1] if isinstance(number, int) and 1 <= number <= len(names) else None


def unclear(role: str, found: Sequence[str], names: Sequence[str], path: Path, reasons: str = "") -> Unclear:
    cause = f"any of {quoted(found)} could be" if found else f"none of {quoted(names)} is known as"
    mend = f"Choose with --config.data.{role}_column=NAME."
    return Unclear(f"{path}: {cause} the {role} column.{reasons}", mend, has_rivals=bool(found))


def _asked_among(names: Sequence[str], asked: str) -> list[str]:
    wanted = {plain(part) for part in (asked, *asked.split(",")) if part and not part.isdecimal()}
    return [name for name in names if wanted and plain(name) in wanted]


def _cell_text(row: Row, column: str | None) -> str:
    return "" if column is None or _is_blank(row.get(column)) else str(row[column]).strip()


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and (not (text := value.strip()) or text in MISSING))


def _is_prose(value: object) -> bool:
    """Of a text, or of the texts in a cell's list or objects."""
    items = [item.get(caption_key(item)) if isinstance(item, dict) else item for item in _as_list(value)]
    texts = (text[:200] for item in items for text in _as_list(item) if isinstance(text, str))
    return any(_word_count(text) > 1 or (len(text) > 4 and is_unspaced([text])) for text in texts)


def _word_count(text: str) -> int:
    return sum(any(map(str.isalpha, word)) for word in text.split())


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_word(value: object) -> bool:
    return any(map(str.isalpha, text := str(value))) and not _CODE.fullmatch(text.strip())


def _mostly(flags: Sequence[bool]) -> bool:
    return any(flags) and 2 * sum(flags) >= len(flags)


def _last_part(value: object) -> str:
    return re.split(r"[\\/]", str(value).strip())[-1]
