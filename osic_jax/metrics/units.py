"""Splits captions and references into the units that are scored: words or characters, joined by spaces."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain

from osic_jax.console import warn
from osic_jax.metrics import official
from osic_jax.metrics.java import JavaError
from osic_jax.text.orthography import lower_turkish_i, tokenize_turkish
from osic_jax.text.scripts import Splitter, by_character, scoring_tokenizer

CHARACTERS = "characters"

_LIST_NUMBER = re.compile(r"1\. |(\.? [2-5]\. )")
_REPORT_PUNCTUATION = re.compile(r"""[!"%&'()*+,./:;<=>?@\[\\\]^_{}]""")


def _as_r2gen(report: str) -> list[str]:
    """Cleans a report as R2Gen does: lower case, and no punctuation but hyphens and sentences' stops."""
    unnumbered = _LIST_NUMBER.sub(lambda match: ". " if match[1] else "", re.sub(r"\.+", ".", report))
    sentences = unnumbered.strip().lower().split(". ") if report.strip() else []
    return [word for sentence in sentences for word in (*_REPORT_PUNCTUATION.sub("", sentence).split(), ".")]


_ON_REQUEST: dict[str, Splitter] = {"none": str.split, "r2gen": _as_r2gen}


def split_into_units(
    references: Sequence[str], systems: Sequence[Sequence[str]], tokenizer: str | None = None
) -> tuple[str, list[list[str]]]:
    """Returns the name of the tokenizer, and the references followed by each system's captions."""
    sides = [references, *systems]

    def split_by(split: Splitter) -> list[list[str]]:
        return [[" ".join(split(official.one_line(text))) for text in side] for side in sides]

    if tokenizer:
        return tokenizer, split_by(_ON_REQUEST[tokenizer])
    split = scoring_tokenizer(references, *systems)
    if split is by_character:
        return CHARACTERS, split_by(by_character)
    if split is tokenize_turkish:  # Lower-cased as English, "İki" would never match "iki".
        sides = [list(map(lower_turkish_i, side)) for side in sides]
    try:
        tokenized = list(map(official.ptb_tokenize, sides))
    except JavaError as error:
        warn(f"{error}, so METEOR is null and the other scores use our tokenizer. Install Java for both.")
        return "osic", split_by(split)
    pairs = zip(chain(*sides), chain(*tokenized), strict=True)
    if harmed := [raw for raw, words in pairs if not raw.isascii() and _letters(words) < _letters(raw)]:
        warn(f"pycocoevalcap's tokenizer drops letters from {len(harmed):,} captions, such as {harmed[0]!r}.")
    return "ptb", tokenized


def _letters(text: str) -> int:
    """Counts the letters and marks from Greek on, less the selectors that follow emoji."""
    composed = unicodedata.normalize("NFC", text.lower())
    return sum(c > "\u036f" and c != "\ufe0f" and unicodedata.category(c)[0] in "LM" for c in composed)
