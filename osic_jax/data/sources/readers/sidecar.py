"""Images with their captions beside them: `dog.jpg` and `dog.txt` or `dog.caption`."""

import dataclasses
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault, Example, ImageFile
from osic_jax.data.sources.folders import has_image_suffix, walk
from osic_jax.data.sources.listing import Counted, Encoding, Item, Note, without_reasoning
from osic_jax.data.sources.readers.columns import Embedded, Unclear
from osic_jax.data.sources.readers.jsonfile import JsonFile, is_json
from osic_jax.data.sources.readers.nested import read_rows
from osic_jax.data.sources.readers.textfile import PEEK_BYTES, decode, encoding_of, read_bytes, unsupported_type
from osic_jax.errors import OsicError

SUFFIXES = (".txt", ".caption")
BLANK = b" \t\r\n\0\xef\xbb\xbf\xff\xfe"  # White space and byte-order marks, in UTF-8 or UTF-16.
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # Models put one around the JSON that they write.
_PICTURE = "the picture"  # A column's name that no file has.


def pairs(names: Sequence[str], suffix: str) -> dict[str, str]:
    """Maps each image among one folder's `names` to its text file with this suffix, if it has one."""
    texts = {name[: -len(suffix)]: name for name in names if name.lower().endswith(suffix)}
    folded = {stem.lower(): name for stem, name in texts.items()}
    found = {}
    for name in filter(has_image_suffix, names if texts else ()):
        stem = os.path.splitext(name)[0]
        if text := folded.get(name.lower()) or texts.get(stem) or folded.get(stem.lower()):
            found[name] = text
    return found


def caption_files(folder: Path, names: Sequence[str], suffixes: Sequence[str] = SUFFIXES) -> dict[str, Path]:
    """Returns the sidecar of each image among `names` that has a caption. A blank file is no caption."""
    found = ((image, folder / text) for suffix in reversed(suffixes) for image, text in pairs(names, suffix).items())
    return {image: file for image, file in found if read_bytes(file, count=PEEK_BYTES).strip(BLANK)}


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    suffixes: Sequence[str] = SUFFIXES
    if (asked := "." + options.caption_column.lower().lstrip(".")) in SUFFIXES:  # Any other name is a key of JSON.
        suffixes = [asked]
        options = dataclasses.replace(options, caption_column="")
    images: list[Path] = []
    kinds: dict[str, dict[Path, Path]] = {}
    for folder, names in walk(path):
        images += [folder / name for name in names if has_image_suffix(name)]
        for suffix in suffixes:
            for name, file in caption_files(folder, names, [suffix]).items():
                kinds.setdefault(suffix, {})[folder / name] = file
            if paired := set(pairs(names, suffix).values()):
                orphans = (folder / name for name in names if name.endswith(suffix) and name not in paired)
                yield from (DataFault(str(file), "no image beside it, so it is left out") for file in orphans)
    chosen = yield from _choose(kinds)
    contents = {}
    for image in images:
        if image not in chosen:
            yield DataFault(str(image), "no caption in a .txt file beside it, so it is left out")
        elif what := unsupported_type(data := read_bytes(chosen[image])):
            yield DataFault(str(chosen[image]), f"it is left out, as it is {what}")
        else:
            contents[image] = data
    # One line is too little to tell a code page by, so the files that need one are judged together.
    encodings = {image: options.encoding or encoding_of(data) for image, data in contents.items()}
    legacy = [image for image, name in encodings.items() if not name.startswith("utf")]
    encodings |= dict.fromkeys(legacy, options.encoding or encoding_of(b"\n".join(contents[image] for image in legacy)))
    yield from map(Encoding, dict.fromkeys(encodings.values()))
    texts = []
    for image, data in contents.items():
        picture = Embedded(ImageFile(str(image)), image.relative_to(path).as_posix())
        texts.append((picture, str(chosen[image]), decode(data, chosen[image], encodings[image])[0]))
    yield from read_texts(texts, path, options)


def read_texts(texts: Iterable[tuple[Embedded, str, str]], path: Path, options: DataOptions) -> Iterator[Item]:
    """Reads the sidecars of a folder or a shard, each given as its picture, its name and its text."""
    rows = []
    for picture, where, text in texts:
        answer = (text if is_json(text) else without_reasoning(text)).strip()
        if where.lower().endswith(".json") or (is_json(answer) and not answer.startswith("[[")):
            try:
                value = JsonFile(_FENCE.sub("", answer), Path(where)).document()
            except OsicError:
                yield DataFault(where, "not valid JSON, so the image is left out")
                continue
            rows.append((where, (value if isinstance(value, dict) else {"caption": value}) | {_PICTURE: picture}))
            continue
        lines = [line for line in text.split("\n") if line.strip()]
        if has_paragraphs := bool(re.search(r"\n\s*\n", answer)):
            yield Counted(where, "files with a blank line between paragraphs, each read as one caption")
        is_one_caption = has_paragraphs or answer != text.strip()
        yield Example(picture.image, text if is_one_caption else lines, where=where, name=picture.name)
    try:
        yield from read_rows(lambda: rows, path, options, _PICTURE) if rows else ()
    except Unclear as error:
        raise OsicError(f"The files beside the images hold JSON. {error}") from None


def _choose(kinds: dict[str, dict[Path, Path]]) -> Generator[Item, None, dict[Path, Path]]:
    """Returns each image's sidecar. Where images have both kinds, one is often a list of tags."""
    mend = "--config.data.caption_column={} reads those."
    if len(kinds) == 2 and (both := len(kinds[".txt"].keys() & kinds[".caption"].keys())):
        tags = [suffix for suffix, files in kinds.items() if _are_tags(list(files.values())[:50])]
        if len(tags) == 1:
            passed = kinds.pop(tags[0])
            yield Note(f"Passed over {len(passed):,} {tags[0]} files, which hold tags. {mend.format(tags[0][1:])}")
        else:
            yield Note(f"Passed over {both:,} .caption files for the .txt beside them. {mend.format('caption')}")
    return kinds.get(".caption", {}) | kinds.get(".txt", {})


def _are_tags(files: Sequence[Path]) -> bool:
    """Tags, such as "outdoors, red_kite, stone wall", average at most two words between commas."""
    lines = [line for file in files for line in read_bytes(file).splitlines()]
    parts = [part for line in lines for part in line.split(b",") if part.strip()]
    return sum(len(part.split()) for part in parts) <= 2 * len(parts)
