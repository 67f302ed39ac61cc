"""A prefix and a ban on repeats: from the user's text to a search's guide, and from its rows back to text."""

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, UInt8

from osic_jax.console import warn
from osic_jax.decoding.beam import Guide
from osic_jax.decoding.word_rules import Kind, Rules, WrittenText, write
from osic_jax.errors import OsicError
from osic_jax.inference.spelling import character_tables, token_bytes
from osic_jax.runs.recipe import Recipe
from osic_jax.text.scripts import WRITTEN_WORD, close_gaps
from osic_jax.text.sentences import as_sentence

_NEVER = 2**31 - 1
_write = jax.jit(write)


class Word(NamedTuple):
    word: str
    probability: float  # Given the picture and the words before it.


class Prefix(NamedTuple):
    text: str = ""
    tokens: Sequence[int] = ()


def _padded(texts: Sequence[bytes], width: int) -> UInt8[np.ndarray, "rows width"]:
    joined = b"".join(text.replace(b"\0", b"").ljust(width, b"\0") for text in texts)
    return np.frombuffer(joined, np.uint8).reshape(-1, width)


def _as_shown(words: Sequence[Word], shown: Sequence[str]) -> list[Word]:
    """A caption as it is shown has a capital, a stop, and its brackets, commas and "'s" joined to their words."""
    ends = list(itertools.accumulate(map(len, shown)))
    probabilities = [1.0] * len(shown)
    at = 0
    for word, probability in words if shown else ():
        probabilities[min(bisect.bisect(ends, at), len(shown) - 1)] *= probability
        at += len("".join(word.split()))
    return list(map(Word, shown, probabilities))


class Guidance:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._tokenizer = recipe.tokenizer
        self._max_words = recipe.config.data.max_words
        self._plain = replace(recipe, config=recipe.config.updated({"decode.sentences": False}))
        self._spelt: list[bytes] = []
        self._rules: Rules | None = None
        self._room = 0

    def _words(self, text: str) -> list[str]:
        return WRITTEN_WORD[self._tokenizer.by_character].findall(text)

    def prefix(self, text: str) -> Prefix:
        text = text.strip()
        if re.search("[\0\ud800-\udfff]", text):
            raise OsicError(f"The prefix {text!r:.80} holds bytes that are not text. Check the terminal's encoding.")
        words = self._words(text)
        tokens = self._tokenizer.encode(text)
        for count, most, unit in (
            (len(words), self._max_words, "words"),
            (len(tokens), self._recipe.max_tokens, "tokens"),
        ):
            if count > most:
                raise OsicError(f"The prefix has {count} {unit}, and this model's captions have at most {most}.")
        banned = set(self._tokenizer.special.banned)
        if unknown := [word for word in dict.fromkeys(words) if banned.intersection(self._tokenizer.encode(word))]:
            warn(f"The model doesn't know {', '.join(unknown)}, and reads an unknown word there.")
        return Prefix(text, tokens)

    def guide(self, prefix: Prefix, no_repeat: int) -> Guide | None:
        """None if there is nothing to hold the search to. The first call makes the tables, and needs a lock."""
        if no_repeat < 0:
            raise OsicError(f"The number of words that may not repeat must be 1 or more, or 0, not {no_repeat}.")
        if not (prefix.text or no_repeat):
            return None
        length = self._recipe.max_tokens
        by_character = self._tokenizer.by_character
        if self._rules is None:
            self._spelt = token_bytes(self._tokenizer)
            # A token may also end a character that another began.
            words_a_token = 1 + max(len(self._words(each.decode(errors="replace"))) for each in self._spelt)
            self._room = self._max_words + length * words_a_token
            spellings = _padded(self._spelt, max(map(len, self._spelt)))
            self._rules = jax.device_put(Rules(spellings, *character_tables(by_character), by_character, _NEVER))  # type: ignore[arg-type]
        rules = self._rules._replace(no_repeat=np.int32(min(no_repeat or _NEVER, _NEVER)))  # type: ignore[arg-type]
        # The user's own spelling, since the tokens may have lost a word. Its last word is whole.
        text = prefix.text.encode() + (b" " if prefix.tokens and self._spelt[prefix.tokens[-1]][-1:].isspace() else b"")
        written = _write(WrittenText.empty(self._room), _padded([text], 256 << (len(text) >> 8).bit_length())[0], rules)
        if written.broken:
            raise OsicError(f"The prefix itself repeats a run of {no_repeat}. Reword it, or raise --no-repeat.")
        tokens = np.array([*prefix.tokens, *[0] * (length - len(prefix.tokens))], np.int32)
        written = written._replace(whole=np.asarray(written.kind) != Kind.SPACE)
        return Guide(tokens, np.int32(len(prefix.tokens)), written, rules)  # type: ignore[arg-type]

    def read(self, prefix: Prefix, row: Int[np.ndarray, "L"], gains: Float[np.ndarray, "L"]) -> tuple[str, list[Word]]:
        """A row's caption and its words. Those of the prefix are the user's, so they are certain."""
        special = self._tokenizer.special
        prefix_length = len(prefix.tokens)
        rest = row[prefix_length:].tolist()
        said = list(itertools.takewhile(lambda token: token not in (special.pad, special.end), rest))
        words = [Word(word, 1.0) for word in self._words(prefix.text)]
        used = 0
        for word, size in self._tokenizer.spell(said)[: self._max_words - len(words)]:
            words.append(Word(word, min(math.exp(gains[prefix_length + used :][:size].sum()), 1.0)))
            used += size
        caption = self._continued(prefix, said[:used]) if prefix.text else self._recipe.caption(said)
        return caption, _as_shown(words, self._words(caption))

    def confidence(self, prefix: Prefix, words: Sequence[Word], log_prob: float) -> float:
        """The geometric mean of the probabilities of the words that the model chose, and of its ending there."""
        chosen = max(len(words) - len(self._words(prefix.text)), 0)
        return min(math.exp(log_prob / (chosen + 1)), 1.0)

    def _continued(self, prefix: Prefix, tokens: Sequence[int]) -> str:
        before, after = (b"".join(self._spelt[token] for token in some) for some in (prefix.tokens[-1:], tokens[:1]))
        gap = " " if before[-1:].isspace() or after[:1].isspace() else ""
        rest = (gap + self._plain.caption(tokens)).rstrip()
        last = prefix.text.split()[-1]
        if self._tokenizer.by_character:
            rest = close_gaps(last + rest[:2])[len(last) :] + rest[2:]
        if self._recipe.config.decode.sentences:
            rest = as_sentence(f"_{last}{rest}")[1 + len(last) :]  # The capital is the user's to give.
        return prefix.text + rest
