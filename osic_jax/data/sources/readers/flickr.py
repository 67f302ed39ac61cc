"""Flickr's token files and their kin: `name.jpg#0`, `name.jpg#en#0`, `name#0` or `name`, then a caption."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.sources.listing import Encoding, Item
from osic_jax.data.sources.names import CAPTION_NUMBER, IMAGE_ENDING
from osic_jax.data.sources.readers.cells import require_one_language
from osic_jax.data.sources.readers.table import read_table
from osic_jax.data.sources.readers.textfile import Fit, read_decoded

# Some copies have had their tabs turned into spaces.
_NAME = rf"[^\s,;|#]+(?:{IMAGE_ENDING}|{CAPTION_NUMBER})"
_SPACED_NAME = rf"[^\t\n,;|#]+(?<=\w){CAPTION_NUMBER}(?=\t)"
_KEY = re.compile(rf"^({_NAME}|{_SPACED_NAME})(?:(?<=\d)\t|[ \xa0]+(?![\s,;|]))", re.MULTILINE)
_BARE_KEY = re.compile(r'^((?=[^\s\d]*+\d)[^\s,;|#"]++)[ \t]++(?=[^\t\n]*+$)(?=.*?[^\W\d])', re.MULTILINE)
_LANGUAGE = re.compile(r"^[^\t\n#]+#([A-Za-z][\w-]*)#\d+\t.*", re.MULTILINE)


def detect(head: str, tail: str, options: DataOptions) -> Fit:
    return Fit.SURE if _opens_most_lines(_KEY, head) else Fit.FAINT if _opens_most_lines(_BARE_KEY, head) else Fit.NO


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    text, encoding = read_decoded(path, options.encoding)
    yield Encoding(encoding)
    text = _KEY.sub("\\1\t", text) if _opens_most_lines(_KEY, text) else _BARE_KEY.sub("\\1#0\t", text)
    languages = list(dict.fromkeys(_LANGUAGE.findall(text)))
    wanted = options.caption_column
    if wanted in languages:
        text = _LANGUAGE.sub(lambda line: line[0] if line[1] == wanted else "", text)
        options = dataclasses.replace(options, caption_column="")
    else:
        require_one_language(languages, path)
    yield from read_table(text, path, options)


def _opens_most_lines(key: re.Pattern[str], text: str) -> bool:
    lines = [line for line in text.split("\n", 500)[:500] if line.strip()]
    return 2 * sum(bool(key.match(line)) for line in lines) > len(lines)
