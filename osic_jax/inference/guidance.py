"""A prefix and a ban on repeats: from the user's text to a search's guide, and from its rows back to text."""

import bisect
import functools
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import tokenizers
from jaxtyping import Float, Int, UInt8, UInt32

from osic_jax.console import warn
from osic_jax.decoding.guide import Guide, Kind, Rules, WrittenText, write
from osic_jax.errors import OsicError
from osic_jax.runs.recipe import Recipe
from osic_jax.text.captions import as_caption, shown_caption, within_limit
from osic_jax.text.scripts import UNSPACED, WRITTEN_WORD, close_gaps
from osic_jax.text.sentences import LINE_ENDINGS, MARKDOWN_MARKS, as_sentence
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import Tokenizer, check_text

_NEVER = 2**31 - 1
_write = jax.jit(write)
_CODE_POINTS = 0x32400  # No later one is a letter.
_STOPS = '.,;:!?"…。、\uff0c\uff1b\uff1a\uff01\uff1f\u0964\u060c\u061f'
# A byte-level vocabulary writes a byte that has no glyph as a character from U+0100 on.
_GLYPHS = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _GLYPHS} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_GLYPHS}))}


class Word(NamedTuple):
    word: str
    probability: float  # Given the picture and the words before it.


class Prefix(NamedTuple):
    text: str = ""
    tokens: Sequence[int] = ()


class Caption(NamedTuple):
    text: str
    words: list[Word]
    cut: bool  # It reached the limit before it ended.
    log_prob: float  # Of all that the model wrote, as is the next.
    confidence: float  # The geometric mean of the probabilities of the words that the model chose, and of its ending.


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Returns what each token adds to a caption, in UTF-8, with the space that parts it from its neighbour."""
    if isinstance(tokenizer, Subwords):
        stored = json.dumps(tokenizer.to_json()["subwords"])
        spelt = [b""] * tokenizer.first_id + _piece_bytes(stored, len(tokenizer) - tokenizer.first_id)
    else:
        spelt = [f" {word}".encode(errors="replace") for word, _ in tokenizer.spell(range(len(tokenizer)))]
    spelt[tokenizer.special.end] = b""
    return spelt


def _piece_bytes(stored: str, count: int) -> list[bytes]:
    inner = tokenizers.Tokenizer.from_str(stored)
    pieces = [inner.id_to_token(i) or "" for i in range(count)]
    # Tokenizers mark a word's edge in many ways, so each piece is decoded between two others, which join if any do.
    plain = [i for i, piece in enumerate(pieces) if piece.isascii() and piece.isalnum()] or range(count)
    other = min(plain, key=lambda i: len(inner.decode([i, i])) - 2 * len(inner.decode([i])))
    edge = inner.decode([other])
    gap = inner.decode([other, other]).removeprefix(edge)
    spelt = []
    for i, piece in enumerate(pieces):
        text = inner.decode([other, i, other]).removeprefix(edge).removesuffix(gap)
        if "\ufffd" not in text or "\ufffd" in piece:
            spelt.append(text.encode())
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece):
            spelt.append(bytes.fromhex(piece[3:5]))
        else:
            spelt.append(bytes(_BYTES[character] for character in piece))
    return spelt


def _kind(character: str) -> Kind:
    category = unicodedata.category(character)
    if category[0] in "LMN":
        return Kind.LETTER
    if character.isspace():
        return Kind.SPACE
    return Kind.STOP if character in _STOPS or category in ("Pe", "Pf") else Kind.SIGN


@functools.cache
def character_tables(by_character: bool) -> tuple[UInt8[np.ndarray, "C"], UInt32[np.ndarray, "C"]]:
    """Returns each code point's `Kind`, and its code point without case."""
    characters = "".join(map(chr, range(_CODE_POINTS)))
    kinds = np.fromiter(map(_kind, characters), np.uint8)
    for run in re.finditer(f"[{UNSPACED}]+", characters) if by_character else ():
        kinds[run.start() : run.end()] = Kind.ALONE
    folded = (ord(c.casefold() if len(c.casefold()) == 1 else c.lower()[0]) for c in characters)
    return kinds, np.fromiter(folded, np.uint32)


def _padded(texts: Sequence[bytes], width: int) -> UInt8[np.ndarray, "rows width"]:
    joined = b"".join(text.replace(b"\0", b"").ljust(width, b"\0") for text in texts)
    return np.frombuffer(joined, np.uint8).reshape(-1, width)


def _as_shown(words: Sequence[Word], shown: Sequence[str]) -> list[Word]:
    """Gives the `shown` words their probabilities. They have commas and "'s" joined to them, and no Markdown."""
    text = "".join(shown)
    ends = list(itertools.accumulate(map(len, shown)))
    probabilities = [1.0] * len(shown)
    at = 0
    for word, probability in words:
        first = None
        for character in "".join(word.split()):
            if text[at : at + 1] != character:
                if character in MARKDOWN_MARKS:
                    continue
                at += text[at : at + 1] in LINE_ENDINGS
            first = at if first is None else first
            at += 1
        # Words past the end followed a cut caption's last sentence.
        if (index := bisect.bisect(ends, at if first is None else first)) < len(shown):
            probabilities[index] *= probability
    return list(map(Word, shown, probabilities))


class Guidance:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._tokenizer = recipe.tokenizer
        self._max_words = recipe.config.data.max_words
        self._sentences = recipe.config.decode.sentences
        self._spelt: list[bytes] = []
        self._rules: Rules | None = None
        self._room = 0

    def _words(self, text: str) -> list[str]:
        return WRITTEN_WORD[self._tokenizer.by_character].findall(text)

    def prefix(self, text: str) -> Prefix:
        check_text(text, "The prefix")
        text = text.strip()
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
        """Returns None without a prefix or a rule. The first guide makes the tables, so hold a lock."""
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

    def read(
        self, prefix: Prefix, row: Int[np.ndarray, "L"], log_probs: Float[np.ndarray, "L"], as_scored: bool = False
    ) -> Caption:
        """Returns a search's row as a caption. With `as_scored`, a cut one is left as `eval` scores it."""
        special = self._tokenizer.special
        given = self._words(prefix.text)
        rest, log_probs = row[len(prefix.tokens) :].tolist(), log_probs[len(prefix.tokens) :]
        room = self._max_words - len(given)
        text, cut = shown_caption(rest, self._tokenizer, room, self._sentences and not prefix.text)
        if as_scored:
            text = as_caption(rest, self._tokenizer, room, self._sentences and not prefix.text)
        if prefix.text:
            text = self._continued(prefix, text, rest[:1], finished=as_scored or not cut)

        said = list(itertools.takewhile(lambda token: token not in (special.pad, special.end), rest))
        spelt = self._tokenizer.spell(said)
        words = [Word(word, 1.0) for word in given]
        used = 0
        for word, size in spelt[:room]:
            words.append(Word(word, min(math.exp(log_probs[used : used + size].sum()), 1.0)))
            used += size
        shown = self._words(text)
        log_prob = float(log_probs.sum())
        # A cut caption's dropped words count too, since they are in its log-probability.
        count = len(spelt) if cut else max(len(shown) - len(given), 0)
        confidence = min(math.exp(log_prob / (count + 1)), 1.0)
        return Caption(text, _as_shown(words, shown), cut, log_prob, confidence)

    def by_word(
        self, row: Int[np.ndarray, "L"], maps: Float[np.ndarray, "L T"]
    ) -> list[tuple[str, Float[np.ndarray, "h h"]]]:
        """Returns each word of a search's row, with the mean of its tokens' attention maps."""
        words = self._tokenizer.spell(within_limit(row, self._tokenizer, self._max_words)[0])
        by_word = np.split(maps, np.cumsum([size for _, size in words]))
        side = math.isqrt(maps.shape[1])
        return [(word, own.mean(0).reshape(side, side)) for (word, _), own in zip(words, by_word, strict=False)]

    def _continued(self, prefix: Prefix, text: str, first: Sequence[int], finished: bool) -> str:
        """Joins the prefix and the `text` that the model added. `first` holds that text's first token, if any."""
        before, after = (b"".join(self._spelt[token] for token in some) for some in (prefix.tokens[-1:], first))
        gap = " " if before[-1:].isspace() or after[:1].isspace() else ""
        rest = (gap + text).rstrip()
        last = prefix.text.split()[-1]
        if self._tokenizer.by_character:
            rest = close_gaps(last + rest[:2])[len(last) :] + rest[2:]
        if self._sentences:
            rest = as_sentence(f"_{last}{rest}", finished=finished)[1 + len(last) :]  # The capital is the user's.
        return prefix.text + rest
