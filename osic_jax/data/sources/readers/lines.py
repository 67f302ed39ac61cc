"""A file of image names and a file of captions that match line by line, as Multi30k has for each split."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.records import Example
from osic_jax.data.sources.folders import CAPTIONS_DEPTH, walk
from osic_jax.data.sources.listing import Encoding, Item, Note
from osic_jax.data.sources.names import names_an_image, split_in, split_of_folder
from osic_jax.data.sources.readers.jsonfile import is_json
from osic_jax.data.sources.readers.textfile import peek, read_decoded
from osic_jax.errors import OsicError

# Text, or a language's code as in `train.en`.
_NAME = re.compile(r"(?!readme|licen[cs]e|notes?\b).*\.(txt|lst|list|images?|imgs?|ids?|names|caps|captions?|[a-z]{2})")
_NOT_LANGUAGES = (".gz", ".xz", ".py", ".sh", ".md", ".pt", ".js", ".db", ".so", ".rs", ".go")
_MOST_FILES = 100


def find(path: Path, options: DataOptions) -> dict[Path, list[Path]]:
    """Maps each file of names to the captions files of its split. `path` is a folder or one of the files."""
    root = path if path.is_dir() else path.parent
    names, captions = [], []
    for folder, files in walk(root, CAPTIONS_DEPTH if path.is_dir() else 0, quiet=True):
        texts = [name for name in files if _NAME.fullmatch(name.lower()) and not name.endswith(_NOT_LANGUAGES)]
        for file in (folder / name for name in texts[:_MOST_FILES] if os.access(folder / name, os.R_OK)):
            head = peek(file, options.encoding)[0]
            lines = [line.strip() for line in head.split("\n", 200)[:200] if line.strip()]
            called_images = re.search(r"image|img|name|(?<![a-z])ids?\b|file", file.name.lower())
            if 2 * sum(names_an_image(ln) or bool(called_images and " " not in ln) for ln in lines) > len(lines):
                names.append(file)
            elif lines and not is_json(head) and 10 * head.count("\0") < len(head):
                captions.append(file)
    if path in names:
        names = [path]
    elif path in captions:
        captions = [path]
    found = {file: [text for text in captions if _key(text, root) == _key(file, root)] for file in names}
    return {file: texts for file, texts in found.items() if texts}


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    root = path if path.is_dir() else path.parent
    found = find(path, options)
    if not found:
        raise OsicError(f"Found no file of image names with a file of captions for it in {root}.")
    splits = {file: _key(file, root)[0] for file in found}
    for file, candidates in found.items():
        if rivals := [other for other in found if other != file and found[other] == candidates]:
            raise OsicError(f"Both {file} and {rivals[0]} could name the images. Pass one as --config.data.path.")
        names = _lines(file, options)[0]
        split = splits[file] if len(set(splits.values())) > 1 else ""
        for source in _choose(candidates, len(names), file, options):
            captions, encoding = _lines(source, options)
            each = len(captions) // len(names)
            yield Encoding(encoding)
            several = f", {each} to a name" if each > 1 else ""
            yield Note(f"{source} is matched with {file.name} line by line{several}.")
            for number, caption in enumerate(captions):
                if name := names[number // each].strip():
                    yield Example(name, caption, split, where=f"{source}:{number + 1}")


def _key(file: Path, root: Path) -> tuple[str, str]:
    split = split_in(file.name) or split_of_folder(file.parent.relative_to(root).as_posix())
    return split, "".join(re.findall(r"20\d\d", file.name))


def _lines(file: Path, options: DataOptions) -> tuple[list[str], str]:
    text, encoding = read_decoded(file, options.encoding)
    return text.rstrip().split("\n"), encoding


def _choose(files: Sequence[Path], count: int, names: Path, options: DataOptions) -> Sequence[Path]:
    """Files that differ in a number, as `train.1.en` and `train.2.en`, are all read."""
    if wanted := options.caption_column:
        files = [file for file in files if wanted in (file.name, *re.split(r"[._-]", file.name))] or files
    lengths = {file: len(_lines(file, options)[0]) for file in files}
    fitting = [file for file in files if lengths[file] == count] or [f for f in files if lengths[f] % count == 0]
    if not fitting:
        raise OsicError(
            f"{names} has {count:,} lines and {files[0]} has {lengths[files[0]]:,}, so names and captions cannot be "
            "matched line by line. Give each image its line in both."
        )
    if len({re.sub(r"\d+", "", file.name) for file in fitting}) > 1:
        part = re.split(r"[._-]", fitting[0].name.removesuffix(".txt"))[-1]
        raise OsicError(
            f"Any of {', '.join(file.name for file in fitting[:8])} could hold the captions for {names}. Choose by a "
            f"part of its name, as in --config.data.caption_column={part}."
        )
    return fitting
