"""Recognises the names of columns, splits and images, for all readers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from osic_jax.data.sources.folders import IMAGE_SUFFIXES
from osic_jax.errors import OsicError

# For each meaning, best first. Names are compared in lower case, without spaces or punctuation.
_COLUMNS = {
    "image": (
        r"(image|img|photo|picture)?(file)?(name|path)?(?<!^name)(?<=.)|images|(image|img)(paths|files|names)",
        r"(image|img|photo|coco)id",
        r"name|id",
    ),
    "caption": (
        r"(captions?|texts?)\d*",
        r"(comments?|sentences?|descriptions?|references?|raw|alt|alttext|prompt)\d*",
        r"(?!.*(ids?|number|num|no|index|idx|count|length|tokens)$).*caption.*",
        r"reports?|txt",
    ),
    # The answer is the caption where no other column is, and what was asked is then none.
    "answer": (r"(responses?|answers?|outputs?|completion|chosen|assistant|suffix)\d*", r"targets?|targettext"),
    "question": (r"(prompt|questions?|instructions?|query|input|user|system|prefix)\d*",),
    "prompt": (r"prompt|question|instruction",),  # Beside a column of captions, where `user` may be the photographer.
    "dialogue": (r"conversations?|messages|dialog(ue)?s?|texts",),
    # In a table of results, what the model wrote, and the references that may stand beside it.
    "prediction": (
        r"(model)?(pred(ict(ed|ion)?)?|gen(erat(ed|ion))?|hyp(othesis)?)s?(caption|text|answer|report)?s?",
        r"model(caption|output|answer|response)|candidate|captionpred(icted)?|filteredresps",
    ),
    "reference": (r"(gts?|gold|true|truth|groundtruth|ref(erence)?s?|targets?|labels?|human)(caption|text)?s?\d*",),
    "language": (r"(caption|text)?(lang|language|locale)(code|id)?",),
    "id": (r"cocoid", r"imageid"),
    "split": (r"split", r"set|subset|partition"),
    "flag": (r"(is|was)?(precanned|rejected|cancell?ed|flagged)",),  # Where it is true, the caption is left out.
}
_PATTERNS = {meaning: list(map(re.compile, patterns)) for meaning, patterns in _COLUMNS.items()}

# How R, pandas, spreadsheets and databases write a cell that has no value.
MISSING = frozenset(
    {"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "None", "NULL", "null", "\\N", "NaT", "-NaN", "-nan", "N.A.", "n.a."}
    | {"#N/A", "#NA", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#DIV/0!", "#ERROR!"}
)
_SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MOST_QUOTED = 60
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_INTEGER = re.compile(r"0|[1-9][0-9]{0,17}")

CAPTION_NUMBER = r"(?:#[A-Za-z][\w-]{0,9})?#\d+"  # Flickr's `name.jpg#0`, or `name.jpg#en#0` with a language.
IMAGE_ENDING = rf"\.(?i:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})(?:\.\d+)?(?:{CAPTION_NUMBER})?"
IMAGE_TAG = re.compile(r"<img>(?:file://)?([^<]*)</img>|<\|?image(?:_\d+)?\|?>")  # A name, or a bare placeholder.
_IMAGE = re.compile(rf"[^\t|\n]{{1,2000}}{IMAGE_ENDING}|[^\s#]+{CAPTION_NUMBER}")


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def meaning(what: str, names: Iterable[str]) -> list[str]:
    """Returns those of `names` that best mean `what`, which is a key of the table above."""
    short = {name: plain(name) for name in names if len(name) < 80 and len(name.split()) <= 3}  # No sentences.
    for pattern in _PATTERNS[what]:
        if found := [name for name, bare in short.items() if pattern.fullmatch(bare)]:
            return found
    return []


def caption_key(item: Mapping[Any, Any]) -> str | None:
    """Returns the key of the text, in an object that stands for one caption."""
    if usual := [key for key in ("raw", "caption", "text") if key in item]:
        return usual[0]
    keys = meaning("caption", map(str, item))
    return keys[0] if len(keys) == 1 else None


def quoted(names: Sequence[str]) -> str:
    """Lists the names for a message."""
    return ", ".join(repr(name[:40]) for name in names[:_MOST_QUOTED]) + (", ..." if len(names) > _MOST_QUOTED else "")


def require_one_language(languages: Sequence[str], path: Path, columns: Sequence[str] = ()) -> None:
    """Raises if there are several. `columns` are those that the user has named, and has to name again."""
    if len(languages) > 1:
        raise OsicError(
            f"{path} has captions in several languages, or of several kinds: {quoted(languages)}. "
            f"Choose one, as in --config.data.caption_column={','.join([*columns, languages[0]])}."
        )


def names_an_image(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], str) and names_an_image(value[0])
    return isinstance(value, str) and bool(_IMAGE.fullmatch(value.strip()))


def is_true(value: object) -> bool:
    return value is True or str(value).strip().lower() in ("true", "1", "1.0", "yes")


def as_id(value: object) -> int | str | None:
    """Returns 12 for 12, 12.0 and "12", as exports write it. "012" stays a name."""
    if isinstance(value, str):
        value = value.strip()
        return int(value) if value.isdecimal() and _INTEGER.fullmatch(value) else value or None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) else None


def split_named(word: object) -> str:
    return _SPLITS.get(str(word).strip().lower(), "")


def split_in(name: str) -> str:
    """Returns the one split that a name such as `captions_val2014.json` or `devImages.txt` mentions, or ""."""
    splits = set(map(split_named, _WORD.findall(name))) - {""}
    return splits.pop() if len(splits) == 1 else ""


def without_split(name: str) -> str:
    return _WORD.sub(lambda word: "" if split_named(word[0]) else word[0], name)


def split_of_folder(folder: str) -> str:
    """Returns a folder's split. `train2014` is a split, but `train_station` and `test tubes` are subjects."""
    bare = (re.sub(r"images?|imgs?|data|set|split|partial|[^a-z]", "", part) for part in folder.lower().split("/"))
    return next(filter(None, map(split_named, bare)), "")
