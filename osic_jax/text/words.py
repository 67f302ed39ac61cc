"""The paper's tokenizer: a token is a lower-cased word, as the scores count them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from osic_jax.data.text import tokenize
from osic_jax.errors import OsicError
from osic_jax.text import scripts
from osic_jax.text.orthography import Orthography
from osic_jax.text.tokens import END, SPECIAL_WORDS, UNKNOWN, SpecialIds, Tokenizer

# The scorer renames brackets and these signs. A caption shows them as they are written.
_BRACKETS = {"-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]", "-lcb-": "{", "-rcb-": "}"}
_BRACKET = re.compile("|".join(_BRACKETS))
_SIGNS = {"€": "$", "¤": "$", "£": "#", "¢": "cents"}
_SIGN = re.compile(f"([{''.join(_SIGNS)}])")


def _split_as_scored(text: str, by_character: bool) -> list[str]:
    split = scripts.by_character if by_character else tokenize
    if text.isascii():
        return split(text)
    return [word for part in _SIGN.split(text) for word in ([part] if part in _SIGNS else split(part))]


def _split(text: str, by_character: bool, orthography: Orthography) -> list[str]:
    words = []
    for part, is_word in orthography.parts(text):
        words += [part] if is_word else _split_as_scored(part, by_character)
    return words


class Vocabulary:
    special = SpecialIds()

    def __init__(
        self, words: Sequence[str] = SPECIAL_WORDS, by_character: bool = False, orthography: Orthography = Orthography()
    ) -> None:
        """`words` is in id order, and opens with the special tokens."""
        self.words = list(words)
        self.by_character = by_character
        self.orthography = orthography
        self.turkish = orthography.turkish
        self._written = [_BRACKET.sub(lambda match: _BRACKETS[match[0]], word) for word in words]
        ids = {word: i for i, word in enumerate(words) if i > UNKNOWN}
        # A vocabulary of format 1 has only the scorer's names for the signs.
        self._ids = {sign: ids[name] for sign, name in _SIGNS.items() if name in ids} | ids

    def grown(self, captions: Sequence[str], min_count: int, max_words: int = 0) -> "Vocabulary":
        by_character = self.by_character or scripts.is_unspaced(captions)
        orthography = Orthography() if by_character else Orthography.of(captions)
        counts = Counter(word for text in captions for word in _split(text, by_character, orthography))
        known = set(self.words)
        new = [word for word, count in counts.items() if count >= min_count and word not in known]
        if len(self) + len(new) == len(SPECIAL_WORDS):
            raise OsicError(
                f"No word occurs {min_count} times in the training captions. Lower --config.data.min_count."
            )
        new.sort(key=lambda word: (-counts[word], word))
        return Vocabulary([*self.words, *new], by_character, orthography)

    def extends(self, other: Tokenizer) -> bool:
        return isinstance(other, Vocabulary) and self.words[: len(other)] == other.words

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in _split(text, self.by_character, self.orthography)]

    def decode(self, tokens: Iterable[int]) -> str:
        text = " ".join(self._written[token] for token in tokens if token > UNKNOWN)
        text = re.sub(r"(?<![^ (\[{])([(\[{]) |(?<![:;=]) ([)\]}])", r"\1\2", text)  # But ": )" is no smiley.
        return scripts.close_gaps(text) if self.by_character else self.orthography.rejoined(text)

    def spell(self, tokens: Sequence[int]) -> list[tuple[str, int]]:
        return [(self.orthography.rejoined(self._written[token]), 1) for token in tokens]

    def room(self, max_words: int) -> int:
        return max_words

    def targets(self, text: str, max_words: int) -> list[int]:
        return [*self.encode(text), END][:max_words]

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"words": self.words}
        if self.by_character:
            stored["by_character"] = True
        if self.orthography != Orthography():
            stored["orthography"] = self.orthography._asdict()
        return stored
