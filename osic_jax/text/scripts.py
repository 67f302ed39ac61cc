"""Chooses the scoring tokenizer. Chinese, Japanese and Thai have no spaces, so their unit is the character."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from osic_jax.data.text import tokenize
from osic_jax.text.orthography import is_turkish, tokenize_turkish

# The letters and marks of Thai, Lao, Burmese, Khmer, kana and Han, for a character class.
UNSPACED = (
    "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u1000-\u103f\u1780-\u17d3\u3005-\u3007\u3041-\u309f\u30a1-\u30fa"
    "\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
_CHARACTER = re.compile(f"[{UNSPACED}]")
_GAP = re.compile(rf"(?<=[{UNSPACED}])\s+(?=[{UNSPACED}])")
_LEAST_SHARE = 0.1  # Of the text. A shop sign quoted in English captions changes nothing.
_LONGEST_WORDS = 8  # A segmenter leaves a space every 2 characters in Chinese, and every 5 in Thai.

# A word as it is written, with its punctuation, by whether the text is unspaced.
WRITTEN_WORD = {False: re.compile(r"\S+"), True: re.compile(rf"[{UNSPACED}][^\w\s\ufffd{UNSPACED}]*|[^\s{UNSPACED}]+")}

Splitter = Callable[[str], list[str]]


def is_unspaced(texts: Iterable[str]) -> bool:
    """Returns whether a set of captions lacks spaces between its words. Segmented text has them."""
    if (text := "\0".join(texts)).isascii():
        return False
    characters = _CHARACTER.subn("", text)[1]
    return characters > _LEAST_SHARE * len(text) and characters > _LONGEST_WORDS * _GAP.subn("", text)[1]


def by_character(caption: str) -> list[str]:
    """As `tokenize`, but each character of those scripts is a word, and their punctuation is dropped too."""
    spaced = _CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFC", caption))
    return tokenize("".join(" " if c > "\u2019" and unicodedata.category(c)[0] == "P" else c for c in spaced))


def scoring_tokenizer(references: Sequence[str], *systems: Sequence[str]) -> Splitter:
    """Returns the function that splits these references, and the captions scored against them, into words.

    Every score, reward and statistic chooses its tokenizer here. If the captions of the `systems` are known already,
    they count too: words can be matched only if both sides have been segmented into them.
    """
    if is_unspaced(references) or (any(map(is_unspaced, systems)) and _CHARACTER.search("".join(references))):
        return by_character
    return tokenize_turkish if is_turkish(references) else tokenize


def close_gaps(text: str) -> str:
    return re.sub(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])", "", text)
