"""Where a language's spelling departs from the rules of the scoring tokenizer, which are for English."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from osic_jax.data.text import tokenize

_CURLY = "\u2019"
_LETTERS = r"[^\W_][\w\u0300-\u036f]*+"
# A word with an apostrophe inside, or Catalan's middle dot: aujourd'hui, c'est-à-dire, col·lecció.
_JOINED = re.compile(rf"(?<![\w\u0300-\u036f])(?<!\w-)(?:{_LETTERS}-)*+{_LETTERS}['·]{_LETTERS}(?:['·-]{_LETTERS})*+")
_ENGLISH = re.compile(r"[^']+(?:'(?:s|re|ve|ll|d|m)|n't)+|y'all|\w+'n'\w+|\w+'em")
_PARTED = re.compile(r" (?:'(?:s|re|ve|ll|d|m)|n't)(?!\S)|\b(?:gon na|wan na|got ta|lem me|gim me)\b")
_OTHER_LETTER = re.compile(r"(?![\x00-\x7f])[^\W\d]")
_LEAST_FOREIGN = 0.01  # Of the captions. English ones name a café now and then.
_LEAST_TURKISH = 0.1
_DOTLESS_I = "\u0131"


def is_turkish(texts: Sequence[str]) -> bool:
    """Or Azerbaijani. They have an i with a dot and one without, and a capital for each."""
    marked = sum(_DOTLESS_I in text or "İ" in unicodedata.normalize("NFC", text) for text in texts)
    return marked > _LEAST_TURKISH * len(texts)


def lower_turkish_i(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("İ", "i").replace("I", _DOTLESS_I)


def tokenize_turkish(caption: str) -> list[str]:
    return tokenize(lower_turkish_i(caption))


def joined_words(text: str) -> list[re.Match[str]]:
    """Those that the scorer takes apart, though they are not English."""
    words = _JOINED.finditer(text) if "'" in text or "·" in text else ()
    return [word for word in words if not _ENGLISH.fullmatch(word[0].lower()) and len(tokenize(word[0])) > 1]


def _is_foreign(text: str) -> bool:
    text = unicodedata.normalize("NFC", text).replace(_CURLY, "'")
    return bool((not text.isascii() and _OTHER_LETTER.search(text)) or joined_words(text))


class Orthography(NamedTuple):
    """The default is the scorer's own."""

    apostrophe: str = ""  # As the captions write it. If there is one, words that hold it stay whole.
    turkish: bool = False

    @classmethod
    def of(cls, captions: Sequence[str]) -> "Orthography":
        foreign = sum(map(_is_foreign, captions))
        if foreign <= _LEAST_FOREIGN * len(captions):
            return cls()
        return cls(max("'", _CURLY, key="".join(captions).count), is_turkish(captions))

    def parts(self, text: str) -> list[tuple[str, bool]]:
        """The text in pieces, each with whether it is one finished word, which the scorer's rules must not touch."""
        if self.turkish:
            text = lower_turkish_i(text)
        if not self.apostrophe:
            return [(text, False)]
        text = unicodedata.normalize("NFC", text).replace("İ", "I").replace(_CURLY, "'")
        parts = []
        start = 0
        for word in joined_words(text):
            parts += [(text[start : word.start()], False), (word[0].lower(), True)]
            start = word.end()
        return [*parts, (text[start:], False)]

    def rejoined(self, text: str) -> str:
        """Mends what was split as English, such as the Dutch "auto's" and the Italian "gonna"."""
        if not self.apostrophe:
            return text
        return _PARTED.sub(lambda found: found[0].replace(" ", ""), text).replace("'", self.apostrophe)
