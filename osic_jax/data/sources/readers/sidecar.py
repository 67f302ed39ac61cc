"""Images with their captions beside them: `dog.jpg` and `dog.txt` or `dog.caption`, one caption a line."""

import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.records import DataFault, Example, ImageFile
from osic_jax.data.sources.folders import has_image_suffix, walk
from osic_jax.data.sources.listing import Encoding, Item, Note
from osic_jax.data.sources.readers.textfile import decode, encoding_of, read_bytes

SUFFIXES = (".txt", ".caption")
_BLANK = b" \t\r\n\0\xef\xbb\xbf\xff\xfe"  # White space and byte-order marks, in UTF-8 or UTF-16.
_DOCUMENTS = {b"{\\rtf": "RTF", b"PK\x03\x04": "a Word or Pages document", b"\xd0\xcf\x11\xe0": "a Word document"}


def pairs(names: Sequence[str], suffix: str) -> dict[str, str]:
    """The images among one folder's `names` that have a text file with this suffix, and that file."""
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
    return {image: file for image, file in found if read_bytes(file).strip(_BLANK)}


def suffixes(options: DataOptions) -> Sequence[str]:
    """`data.caption_column` may name one. Any other name leaves the usual two."""
    asked = "." + options.caption_column.lower().lstrip(".")
    return [asked] if asked in SUFFIXES else SUFFIXES


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    folders = dict(walk(path))
    kinds = {
        suffix: {folder / a: folder / b for folder, names in folders.items() for a, b in pairs(names, suffix).items()}
        for suffix in suffixes(options)
    }
    chosen = yield from _choose({suffix: files for suffix, files in kinds.items() if files})
    contents = {file: read_bytes(file) for file in chosen.values()}
    documents = {
        f: kind for f, data in contents.items() for start, kind in _DOCUMENTS.items() if data.startswith(start)
    }
    # One line is too little to tell a code page by, so the files that need one are judged together.
    encodings = {
        file: options.encoding or encoding_of(data) for file, data in contents.items() if file not in documents
    }
    legacy = [file for file, name in encodings.items() if not name.startswith("utf")]
    encodings |= dict.fromkeys(legacy, options.encoding or encoding_of(b"\n".join(contents[file] for file in legacy)))
    yield from map(Encoding, dict.fromkeys(encodings.values()))
    paired = {file for files in kinds.values() for file in files.values()}
    for folder, names in folders.items():
        for image in (folder / name for name in names if has_image_suffix(name)):
            if (file := chosen.get(image)) is None:
                yield DataFault(str(image), "no .txt file beside it, so it is left out")
            elif file in documents:
                yield DataFault(str(file), f"it is {documents[file]}, so it is left out; save it as plain text")
            else:
                source = ImageFile(str(image))
                name = image.relative_to(path).as_posix()
                lines = [line for line in decode(contents[file], file, encodings[file])[0].split("\n") if line.strip()]
                yield Example(source, (), where=str(file), name=name)
                yield Example(source, lines, where=f"{file}:1")
        texts = [folder / name for name in names if name.endswith(tuple(kinds))]
        if not paired.isdisjoint(texts):
            yield from (DataFault(str(f), "no image beside it, so it is left out") for f in texts if f not in paired)


def _choose(kinds: dict[str, dict[Path, Path]]) -> Generator[Item, None, dict[Path, Path]]:
    """Each image's file. Where images have both kinds, one is often a list of tags."""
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
    """Such as "outdoors, red_kite, stone wall": at most two words between commas, on average."""
    lines = [line for file in files for line in read_bytes(file).splitlines()]
    parts = [part for line in lines for part in line.split(b",") if part.strip()]
    return sum(len(part.split()) for part in parts) <= 2 * len(parts)
