"""A pretrained language model's own tokenizer, with the tokens that its chat template puts around our texts."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

from osic_jax.errors import OsicError
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import PICTURE, SpecialIds, Tokenizer, check_text

IMAGE = "<image>"  # What a template and a processor write for a picture's tokens.
_TOKENS_A_WORD = 1.5  # Room for English, until captions show that they need more.
_MOST_PROMPT_TOKENS = 1024


class Chat(NamedTuple):
    before_picture: tuple[int, ...]
    after_picture: tuple[int, ...]
    after_prompt: tuple[int, ...]
    lead: str  # What an answer starts with, such as a space.
    end: int
    bos: tuple[int, ...] = ()  # Those of `before_picture` that the template's text doesn't spell.
    # The template's own text, since a text's tokens depend on what is around it. Format 3 stored none.
    opening: str = ""  # Before the prompt, less the picture's tokens.
    closing: str = ""  # Between the prompt and the answer.
    trail: str = ""  # Between the answer and its end token.


def shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns how many tokens two sequences start with alike."""
    pairs = zip(one, other, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)))


class ChatTokenizer(Subwords):
    """Its ids are the model's. A caption's start token is the last one of the template."""

    first_id = 0

    def __init__(self, inner: tokenizers.Tokenizer, chat: Chat, size: int) -> None:
        """`size` counts the rows of the model's table, which may have spare ones."""
        super().__init__(inner, learnt=False, tokens_a_word=_TOKENS_A_WORD)
        self.chat = chat
        banned = [token for token in (*sorted(self._special_texts), *range(self._size, size)) if token != chat.end]
        self.special = SpecialIds(pad=banned[0], start=chat.after_prompt[-1], end=chat.end, banned=tuple(banned))
        self._size = size

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ChatTokenizer":
        inner = tokenizers.Tokenizer.from_buffer(json.dumps(stored["subwords"]).encode())
        chat: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in stored["chat"].items()}
        return cls(inner, Chat(**chat), int(stored["size"]))._with_habits(stored)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"chat": self.chat._asdict(), "size": self._size}

    def extends(self, other: Tokenizer) -> bool:
        return isinstance(other, ChatTokenizer) and super().extends(other)

    @property
    def _lead(self) -> str:
        return self.chat.lead

    @property
    def _trail(self) -> str:
        return self.chat.trail

    @functools.cached_property
    def _template_tokenizer(self) -> tokenizers.Tokenizer:
        """A copy that finds special tokens in a text, as the template needs."""
        return tokenizers.Tokenizer.from_str(self._inner.to_str())

    def _template_ids(self, text: str) -> list[int]:
        return self._template_tokenizer.encode(text, add_special_tokens=False).ids

    def _specials(self, ids: Sequence[int]) -> list[int]:
        return [token for token in ids if token in self._special_texts]

    def _ids(self, text: str) -> list[int]:
        """Returns an answer's tokens as they are within the conversation."""
        if text and self.chat.closing:
            context = self._template_ids(self.chat.closing)
            whole = self._template_ids(self.chat.closing + self._lead + text)
            answer = whole[len(context) :]
            if whole[: len(context)] == context and not self._specials(answer):
                return answer
        return super()._ids(text)

    def prompt(self, text: str, tile_marks: str = "") -> tuple[int, ...]:
        """Returns the tokens before the start token, with a `PICTURE` for each tile and one for the whole picture.

        `text` can't spell a special token.
        """
        check_text(text, "The prompt")
        ids = self._plain_ids(text)
        if len(ids) > _MOST_PROMPT_TOKENS:
            raise OsicError(f"The prompt has {len(ids):,} tokens, and the limit is {_MOST_PROMPT_TOKENS:,}.")
        chat = self.chat
        conversation = (*chat.before_picture, *chat.after_picture, *ids, *chat.after_prompt)
        if chat.closing:
            whole = (*chat.bos, *self._template_ids(chat.opening + text + chat.closing))
            if whole[-1] == self.special.start and self._specials(whole) == self._specials(conversation):
                conversation = whole
        picture_at = shared_start(conversation[:-1], chat.before_picture)
        before = conversation[:picture_at]
        if tile_marks:
            image = self._inner.token_to_id(IMAGE)
            tiles = [PICTURE if token == image else token for token in self._template_ids(tile_marks)]
            if image is None or tiles[0] not in before:
                raise OsicError(
                    f"This model's tokenizer has no tokens for {IMAGE} and its marks, so it takes one tile."
                )
            at = before.index(tiles[0])  # The whole picture opens with the same mark as a tile.
            before = (*before[:at], *tiles, *before[at:])
        return (*before, PICTURE, *conversation[picture_at:-1])
