"""A pretrained language model's own tokenizer, with the tokens that its chat template puts around our texts."""

import json
from typing import Any, NamedTuple

import tokenizers

from osic_jax.errors import OsicError
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import Prompt, SpecialIds, Tokenizer

_TOKENS_A_WORD = 1.5  # Room for English, until captions show that they need more.
_MOST_PROMPT_TOKENS = 1024


class Chat(NamedTuple):
    before_picture: tuple[int, ...]
    after_picture: tuple[int, ...]
    after_prompt: tuple[int, ...]
    lead: str  # What an answer starts with, such as a space.
    end: int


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

    def prompt(self, text: str) -> Prompt:
        """The user's `text` stays text: it can't spell a special token."""
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise OsicError(f"The prompt {text!r:.80} holds bytes that are not text. Check the terminal's encoding.")
        ids = self._plain_ids(text)
        if len(ids) > _MOST_PROMPT_TOKENS:
            raise OsicError(f"The prompt has {len(ids):,} tokens, and the limit is {_MOST_PROMPT_TOKENS:,}.")
        return Prompt(self.chat.before_picture, (*self.chat.after_picture, *ids, *self.chat.after_prompt[:-1]))
