"""Chooses the image and caption columns of a table, JSON file or shard, and turns its rows into examples."""

import ast
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault, Example, ImageSource
from osic_jax.data.sources.listing import Counted, Item, Note, flagged
from osic_jax.data.sources.names import (
    CAPTION_NUMBER,
    IMAGE_TAG,
    MISSING,
    as_id,
    caption_key,
    is_true,
    meaning,
    names_an_image,
    plain,
    quoted,
    require_one_language,
    split_in,
    split_named,
)
from osic_jax.data.sources.readers.jsonfile import Repeated
from osic_jax.errors import OsicError
from osic_jax.text.scripts import is_unspaced

SAMPLE_ROWS = 200
PREDICTED = "<predicted>"  # As `caption_column`, it asks for the column that a model wrote.
PROMPT = "<user>"  # The column that a conversation's prompts are put in.
_NUMBERED = re.compile(rf"(?:(\.\w+){CAPTION_NUMBER}|^([^\s#]+){CAPTION_NUMBER})$")
_CODE = re.compile(r"(?=[!-~]*[\d/\\@])[!-~]+|(?i:true|false)")  # An id, a date, an address or a flag.
_PACKED = re.compile(r"""\s*[\[({][\s\[{]*["']|\s*\[\]\s*$""")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ARRAY = re.compile(rf"\[(?:\s*{_STRING})++\s*\]")  # NumPy prints no comma between the items.
_CUT_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""")  # As when a spreadsheet cuts a cell short.
_DEEPEST = 8

Row = Mapping[str, Any]
_Values = Mapping[str, list[Any]]  # The cells of each column that are not blank, in the first rows.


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
    prompts: tuple[str, ...]  # The columns that say what was asked, where the captions are answers.
    prompts_by_image: Mapping[str, set[str]]  # Empty if every answer is to be read.
    kept_prompts: tuple[str, ...]  # The columns whose text goes with each caption, as its prompt.

    def examples(self, row: Row, where: str) -> Iterator[Item]:
        value = parse_cell(row.get(self.image))
        if isinstance(value, Repeated):
            yield DataFault(where, f"{self.image!r} is given twice, so the row is skipped")
            return
        images = _as_list(value)
        if len(self.captions) == 1:
            captions: Any = parse_cell(row.get(self.captions[0]))
        else:  # With a column for each caption, some images simply have fewer.
            captions = [parse_cell(row[key]) for key in self.captions if not _is_blank(row.get(key))]
        if isinstance(captions, str) and _CUT_OBJECT.match(captions):
            yield DataFault(where, f"{captions[:40]!r} begins an object that is not valid, so the row is skipped")
            return
        if self.languages:
            pairs = by_language(captions, _cell_text(row, self.language_column))
            captions = [text for language, text in pairs if language in ("", *self.languages)] or ()
        if flags := [flag for flag in self.flags if is_true(row.get(flag))]:
            yield flagged(where, flags[0])
            captions = ()
        elif self.prompts_by_image and self._answers_a_question(row, captions):
            mend = f"--config.data.caption_column={','.join(self.captions)} keeps them"
            yield Counted(where, f"answers left out because their prompt is a question ({mend})")
            captions = ()
        split = "" if self.split is None or row.get(self.split) is None else str(row[self.split])
        # Each view of a study gets its text, and they stay in one split.
        group = str(getattr(images[0], "name", "") or images[0]) if len(images) > 1 else ""
        own_id = None if self.id is None or group else as_id(row.get(self.id))
        if one_each := len(images) > 1 and isinstance(captions, list) and len(captions) == len(images):
            yield Note("Where a row has as many captions as images, each image gets its own, in order.")
        prompt = IMAGE_TAG.sub("", _prompt(row, self.kept_prompts)).strip()
        for image, texts in zip(images or [None], captions if one_each else itertools.repeat(captions), strict=False):
            if isinstance(image, Embedded):
                yield Example(image.image, texts, split, own_id, group and where, where, image.name, prompt=prompt)
                continue
            name = as_id(image.get("path") if isinstance(image, dict) else image)  # As Hugging Face exports it.
            if name is None or name in MISSING:
                yield DataFault(where, f"no image is named under {self.image!r}, so the row is skipped")
            elif isinstance(name, int):
                yield Example(str(name), texts, split, name if self.id is None else own_id, group, where, prompt=prompt)
            else:
                name = _NUMBERED.sub(r"\1\2", name) if "#" in name else name
                row_id = None if self.row_id is None or group else as_id(row.get(self.row_id))
                yield Example(name, texts, split, own_id, group, where, row_id=row_id, prompt=prompt)

    def _answers_a_question(self, row: Row, answer: object) -> bool:
        """A question may ask for a caption, unless its answer is one word or its image has other prompts too."""
        is_question = bool(re.search("[?\uff1f\u061f]", _prompt(row, self.prompts)))
        return is_question and (len(self.prompts_by_image[_image_key(row, self.image)]) > 1 or not _is_prose(answer))


def is_header(names: Sequence[str], options: DataOptions) -> bool:
    """Returns whether `names` has both an image column and a caption column."""
    images = _asked_among(names, options.image_column) or meaning("image", names)
    captions = _asked_among(names, options.caption_column) or meaning("caption", names)
    captions = captions or meaning("answer", names) or meaning("dialogue", names)
    if options.caption_column == PREDICTED:
        captions = captions or meaning("prediction", names)
    return any(image != caption for image in images for caption in captions)


def choose_columns(
    rows: Callable[[], Iterable[Row]], path: Path, options: DataOptions, names: Sequence[str] = (), image: str = ""
) -> Columns:
    """Chooses mostly by the first rows. Pass the column `names` and the `image` column if they are known."""
    sample = list(itertools.islice(rows(), SAMPLE_ROWS))
    names = names or list(dict.fromkeys(name for row in sample for name in row))
    values: dict[str, list[Any]] = {name: [] for name in names}
    for row in sample:
        for name, value in row.items():
            if name in values and not _is_blank(value):
                values[name].append(parse_cell(value))
    if not image and options.image_column:
        image = require_column(options.image_column, "image", names, path)
    image = image or _image_column(values, path)
    several_images = len(set(map(str, values.pop(image, [])))) > 2

    is_named = options.prompt_column not in ("", "none")
    named_prompts = (require_column(options.prompt_column, "prompt", names, path),) if is_named else ()
    values = {name: cells for name, cells in values.items() if name not in named_prompts}

    def is_constant(name: str) -> bool:
        first = values[name][0]
        return several_images and all(_is_blank(row.get(name)) or parse_cell(row[name]) == first for row in rows())

    notes: list[Note] = []
    language_column = next(iter(meaning("language", values)), None)

    asked = _asked_captions(options.caption_column, values, names, path)
    # A part of `caption_column` that is no column may be a language.
    languages = [part for part in asked if not _find_column(part, names)]
    if languages and not _languages_in(sample, list(values), language_column):
        raise _no_column(languages[0], "caption", names, path)
    captions = [require_column(part, "caption", names, path) for part in asked if part not in languages]
    captions = captions or _caption_columns(values, is_constant, names, path, notes)
    present: list[str] = []
    if _languages_in(sample, captions, language_column):
        present = _languages_in(rows(), captions, language_column)
    if unknown := [language for language in languages if language not in present]:
        raise _no_column(unknown[0], "caption", [*names, *present], path)
    if not languages:
        require_one_language(present, path, asked)

    rest = [name for name in values if name not in captions]
    splits = meaning("split", rest)
    splits = [name for name in splits if plain(name) == "split" or all(split_in(str(v)[:200]) for v in values[name])]
    prompts = tuple(name for name in rest if not meaning("caption", captions) and _is_prompt(name, values[name], True))
    prompts_by_image: dict[str, set[str]] = {}
    for row in rows() if prompts else ():
        prompts_by_image.setdefault(_image_key(row, image), set()).add(_prompt(row, prompts))
    if len(distinct := sorted(set().union(*prompts_by_image.values()))) > 1:
        notes.append(Note(f"The prompts differ, as in {quoted(distinct[:3])}. Check that all ask for a caption."))
    kept_prompts = named_prompts or _prompt_columns(rest, prompts, sample, image, notes)
    return Columns(
        image,
        tuple(captions),
        id=next(iter(meaning("id", rest)), None),
        split=next(iter(splits), None),
        flags=tuple(meaning("flag", rest)),
        notes=tuple(notes),
        language_column=language_column,
        languages=tuple(languages or present),
        row_id=next((name for name in rest if plain(name) == "id"), None),
        prompts=prompts,
        prompts_by_image={} if asked or is_named else prompts_by_image,
        kept_prompts=kept_prompts if options.reads_prompts else (),
    )


def _prompt_columns(
    names: Sequence[str], of_answers: Sequence[str], sample: Sequence[Row], image: str, notes: list[Note]
) -> tuple[str, ...]:
    """Returns the columns that a model is to be asked. `of_answers` say what was asked, if the captions are answers."""
    if PROMPT in names:
        return (PROMPT,)
    if of_answers:
        return tuple(name for name in of_answers if plain(name) != "system")
    found = tuple(meaning("prompt", names)[:1])
    pairs = {(_image_key(row, image), _prompt(row, found)) for row in sample}
    if len(pairs) > 2 and all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True)):
        mend = f"--config.data.prompt_column={found[0]} reads it."
        notes.append(Note(f"Each image has its own {found[0]!r}, as if made from it, so that is no prompt. {mend}"))
        return ()
    return found


def _prompt(row: Row, columns: Sequence[str]) -> str:
    return " ".join(_cell_text(row, column) for column in columns).strip()


def _image_key(row: Row, column: str) -> str:
    return str([cell.image.stamp() if isinstance(cell, Embedded) else cell for cell in _as_list(row.get(column))])


def _asked_captions(wanted: str, values: _Values, names: Sequence[str], path: Path) -> list[str]:
    if wanted == PREDICTED:
        return [_predicted_column(values, path)]
    return [wanted] if wanted and plain(wanted) in map(plain, names) else list(filter(None, wanted.split(",")))


def _languages_in(rows: Iterable[Row], columns: Sequence[str], language_column: str | None) -> list[str]:
    cells = ((parse_cell(row.get(name)), _cell_text(row, language_column)) for row in rows for name in columns)
    return list(dict.fromkeys(language for cell in cells for language, _ in by_language(*cell) if language))


def _image_column(values: _Values, path: Path) -> str:
    files = [name for name, cells in values.items() if _mostly(list(map(names_an_image, cells)))]
    local = [name for name in files if "://" not in str(values[name][0])] or files
    found = meaning("image", local or values) or local
    if len({tuple(re.split(r"[\\/]", str(cell).strip())[-1] for cell in values[name]) for name in found}) == 1:
        found = [max(found, key=lambda name: len(str(values[name])))]  # A path, and the same file's name.
    if len(found) != 1:
        raise unclear("image", found, list(values), path)
    return found[0]


def _caption_columns(
    values: _Values, is_constant: Callable[[str], bool], names: Sequence[str], path: Path, notes: list[Note]
) -> list[str]:
    unfit = {}
    answered = any(values[name] for name in meaning("answer", values))
    for name, cells in values.items():
        if _mostly([isinstance(cell, str) and bool(split_named(cell)) for cell in cells]):
            unfit[name] = "holds the names of splits"
        elif cells and is_constant(name):
            unfit[name] = "is the same on every row"
        elif _is_prompt(name, cells, answered):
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
    rejected = [name for name in unfit if meaning("caption", [name]) or any(map(_is_prose, values[name]))]
    if len(found) != 1 and not numbered:
        reasons = "".join(f" {name[:40]!r} {unfit[name]}." for name in (rejected or list(unfit))[:5])
        raise unclear("caption", found, names, path, reasons)
    if others := [
        name for name in prose + rejected if name not in (*found, PROMPT) and not names_an_image(values[name])
    ]:
        mend = "--config.data.caption_column=NAME chooses otherwise."
        notes.append(Note(f"The captions are those of {quoted(found)}, not of {quoted(others)}. {mend}"))
    return found


def _predicted_column(values: _Values, path: Path) -> str:
    """Finds the model's column, and raises on any doubt: a column of references would score far too well."""
    found = meaning("prediction", [name for name, cells in values.items() if not cells or any(map(_is_word, cells))])
    if not found:
        names = [name for name in values if not meaning("reference", [name]) and not meaning("question", [name])]
        prose = [name for name in names if any(map(_is_prose, values[name])) and not names_an_image(values[name])]
        found = prose or meaning("caption", names) or meaning("answer", filter(values.get, names))
    if len(found) != 1:
        raise unclear("caption", found, list(values), path)
    return found[0]


def _is_prompt(name: str, cells: list[Any], answered: bool) -> bool:
    """A `prompt` column with no answers beside it is not one: it holds the text that each image was made from."""
    if name == PROMPT or meaning("question", [name]):
        return answered or not meaning("caption", [name])
    return answered and _mostly([isinstance(cell, str) and cell.rstrip().endswith("?") for cell in cells])


def require_column(wanted: str, role: str, names: Sequence[str], path: Path) -> str:
    if name := _find_column(wanted, names):
        return name
    raise _no_column(wanted, role, names, path)


def _no_column(wanted: str, role: str, names: Sequence[str], path: Path) -> Unclear:
    return Unclear(f"{path} has no column {wanted!r}.", f"Set --config.data.{role}_column to one of {quoted(names)}.")


def _find_column(wanted: str, names: Sequence[str]) -> str | None:
    """Finds a column by its name, or by its number from 1."""
    for name in (wanted, *names):
        if name in names and plain(name) == plain(wanted):
            return name
    number = as_id(wanted)
    return names[number - 1] if isinstance(number, int) and 1 <= number <= len(names) else None


def unclear(role: str, found: Sequence[str], names: Sequence[str], path: Path, reasons: str = "") -> Unclear:
    cause = f"any of {quoted(found)} could be" if found else f"none of {quoted(names)} is known as"
    mend = f"Choose with --config.data.{role}_column=NAME."
    return Unclear(f"{path}: {cause} the {role} column.{reasons}", mend, has_rivals=bool(found))


def parse_cell(cell: Any) -> Any:
    """Parses a cell that holds a list or an object, in JSON or as Python prints it. Returns any other as it is."""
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


def by_language(value: Any, language: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields each caption with its language, or "". The keys of {"short": ..., "long": ...} count as languages."""
    if isinstance(value, list) and depth < _DEEPEST:
        for item in value:
            yield from by_language(item, language, depth + 1)
    elif isinstance(value, dict) and depth < _DEEPEST:
        if caption_key(value) is None and value.keys().isdisjoint(("role", "from")):  # Those two mark a turn.
            for name, item in value.items():
                if isinstance(item, str | list | dict):
                    yield from by_language(item, str(name), depth + 1)
        else:
            yield _cell_text(value, next(iter(meaning("language", map(str, value))), None)) or language, value
    else:
        yield language, value


def _asked_among(names: Sequence[str], asked: str) -> list[str]:
    wanted = {plain(part) for part in (asked, *asked.split(",")) if part and not part.isdecimal()}
    return [name for name in names if wanted and plain(name) in wanted]


def _cell_text(row: Row, column: str | None) -> str:
    return "" if column is None or _is_blank(row.get(column)) else str(row[column]).strip()


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and (not (text := value.strip()) or text in MISSING))


def _is_prose(value: object) -> bool:
    """Returns whether any text in the cell has several words."""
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
