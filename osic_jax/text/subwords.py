"""Sub-words, by the `tokenizers` library. They keep a caption's case, punctuation, digits and script."""

import copy
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from osic_jax.errors import OsicError
from osic_jax.text.orthography import is_turkish
from osic_jax.text.scripts import UNSPACED, WRITTEN_WORD, is_unspaced
from osic_jax.text.sentences import reattach
from osic_jax.text.tokens import SPECIAL_WORDS, SpecialIds, Tokenizer

_MOST_NEW_TOKENS = 10_000
_MOST_TOKENS_A_WORD = 8  # One caption that is a web address must not lengthen every search.
_PRIVATE_USE = 0xF0000
_LETTER = rf"[\p{{L}}\p{{M}}&&[^{UNSPACED}]]"
# No token crosses these, so a character of an unspaced script is never joined to another.
_PARTS = rf" ?[{UNSPACED}]| ?{_LETTER}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+|\s"


def _byte_pairs(pieces: Sequence[str], merges: Iterable[Sequence[str]]) -> tokenizers.Tokenizer:
    pairs = [(left, right) for left, right in merges]
    inner = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, pairs))
    parts = pre_tokenizers.Split(tokenizers.Regex(_PARTS), "isolated")
    inner.pre_tokenizer = pre_tokenizers.Sequence([parts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    inner.decoder = decoders.ByteLevel()
    return inner


def _with_more_merges(inner: tokenizers.Tokenizer, texts: Sequence[str], min_count: int) -> tokenizers.Tokenizer:
    """Goes on learning where `inner` stopped. The library starts from characters, so each token stands in as one."""
    parts = Counter(part for text in texts for part, _ in inner.pre_tokenizer.pre_tokenize_str(text))
    spelt = {"".join(chr(_PRIVATE_USE + t.id) for t in inner.model.tokenize(part)): n for part, n in parts.items()}
    ids = inner.get_vocab()
    learner = tokenizers.Tokenizer(models.BPE())
    pieces = sorted(ids, key=ids.__getitem__)
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = len(set("".join(spelt))) + _MOST_NEW_TOKENS
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=min_count, show_progress=False)
    learner.train_from_iterator((f"{part} " * count for part, count in spelt.items()), trainer)
    old, found = (json.loads(each.to_str())["model"]["merges"] for each in (inner, learner))
    new = [["".join(pieces[ord(c) - _PRIVATE_USE] for c in side) for side in pair] for pair in found]
    return _byte_pairs(list(dict.fromkeys([*pieces, *map("".join, new)])), old + new)


def read_tokenizer(content: bytes, name: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(content.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise OsicError(f"{name} is not a tokenizer.json of the tokenizers library: {error}") from error


class Subwords:
    first_id = len(SPECIAL_WORDS)  # Our special ids come before the library's, so that no text can spell one.

    def __init__(
        self, inner: tokenizers.Tokenizer, learnt: bool, by_character: bool = False, tokens_a_word: float = 1.0
    ) -> None:
        """A tokenizer that is not `learnt` is the user's, and never gains a token."""
        self._inner = inner
        self.learnt = learnt
        self.by_character = by_character
        self._tokens_a_word = tokens_a_word
        self.turkish = False
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        added = inner.get_added_tokens_decoder()
        self._special_texts = {i: token.content for i, token in added.items() if token.special}
        theirs = [self.first_id + i for i in sorted(self._special_texts)]
        self.special = SpecialIds(banned=(*SpecialIds().banned, *theirs))
        self._size = self.first_id + max(inner.get_vocab().values(), default=-1) + 1

    @classmethod
    def of_bytes(cls) -> "Subwords":
        """Returns the tokenizer that `grown` starts from. Every byte is a token, so it can spell any text."""
        return cls(_byte_pairs(sorted(pre_tokenizers.ByteLevel.alphabet()), []), learnt=True)

    @classmethod
    def from_file(cls, content: bytes, name: str) -> "Subwords":
        return cls(read_tokenizer(content, name), learnt=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Subwords":
        inner = tokenizers.Tokenizer.from_buffer(json.dumps(stored["subwords"]).encode())
        return cls(inner, bool(stored["learnt"]))._with_habits(stored)

    def _with_habits(self, habits: dict[str, Any]) -> Self:
        """Returns a copy with the captions' script, language and tokens a word."""
        new = copy.copy(self)
        new._tokens_a_word = min(max(float(habits["tokens_a_word"]), 1), _MOST_TOKENS_A_WORD)
        new.by_character = bool(habits["by_character"])
        new.turkish = bool(habits.get("turkish"))
        return new

    def to_json(self) -> dict[str, Any]:
        about = {"learnt": self.learnt, "by_character": self.by_character, "tokens_a_word": self._tokens_a_word}
        return {**about, "turkish": self.turkish, "subwords": json.loads(self._inner.to_str())}

    def grown(self, captions: Sequence[str], min_count: int, max_words: int) -> "Subwords":
        new = self
        if self.learnt:
            texts = [self._lead + reattach(text) for text in captions]
            new = Subwords(_with_more_merges(self._inner, texts, min_count), learnt=True)
        habits = {
            "by_character": self.by_character or is_unspaced(captions),
            "turkish": self.turkish or is_turkish(captions),
        }
        roomy = new._with_habits(habits | {"tokens_a_word": _MOST_TOKENS_A_WORD})
        longest = max(len(roomy.targets(text, max_words)) for text in captions)
        return new._with_habits(habits | {"tokens_a_word": max(self._tokens_a_word, longest / max_words)})

    def extends(self, other: Tokenizer) -> bool:
        if not isinstance(other, Subwords) or other.learnt != self.learnt:
            return False
        return self._inner.get_vocab().items() >= other._inner.get_vocab().items()

    def __len__(self) -> int:
        return self._size

    @property
    def _lead(self) -> str:
        return " " if self.learnt else ""  # A caption's first word is then the same token as anywhere else.

    @property
    def _trail(self) -> str:
        return ""

    def _ids(self, text: str) -> list[int]:
        return self._plain_ids(self._lead + text) if text else []

    def _plain_ids(self, text: str) -> list[int]:
        ids = self._inner.encode(text, add_special_tokens=False).ids
        if not self._special_texts.keys().isdisjoint(ids):
            ids = [piece for i in ids for piece in self._as_plain_text(i, text)]
        return [self.first_id + i for i in ids]

    def _as_plain_text(self, piece: int, text: str) -> list[int]:
        """A Unigram model has "</s>" among its pieces, and finds it in a caption. There it is only characters."""
        special = self._special_texts.get(piece)
        if special is None or special.lower() not in text.lower():  # The second is an unknown character's token.
            return [piece]
        return [token.id for character in special for token in self._inner.model.tokenize(character)]

    def _text(self, tokens: Iterable[int]) -> str:
        ids = [token - self.first_id for token in tokens if token >= self.first_id]
        return self._inner.decode(ids).removeprefix(self._lead)

    def encode(self, text: str) -> list[int]:
        return self._ids(reattach(text))

    def decode(self, tokens: Iterable[int]) -> str:
        marks = (self.special.pad, self.special.end)
        tokens = [token for token in tokens if token >= self.first_id and token not in marks]
        text = self._text(tokens)
        # A model may stop within a character.
        return text.replace("\ufffd", "") if "\ufffd" in text and self._ids(text) != tokens else text

    def spell(self, tokens: Sequence[int]) -> list[tuple[str, int]]:
        word = WRITTEN_WORD[self.by_character]
        words = word.findall(self.decode(tokens))
        so_far = (self._text(tokens[: i + 1]) for i in range(len(tokens)))
        begun = (len(word.findall(text)) + text[-1:].isspace() for text in so_far)  # A space opens the next word.
        sizes = Counter(min(max(count, 1), len(words)) for count in begun)
        return [(text, sizes[i]) for i, text in enumerate(words, start=1)]

    def room(self, max_words: int) -> int:
        return math.ceil(round(self._tokens_a_word * max_words, 6))

    def targets(self, text: str, max_words: int) -> list[int]:
        text = reattach(text)
        words = list(WRITTEN_WORD[self.by_character].finditer(text))
        if len(words) > max_words:
            tokens = self._ids(text[: words[max_words - 1].end()])
        else:
            tokens = [*self._ids(text + self._trail), self.special.end]
        return tokens[: self.room(max_words)]
