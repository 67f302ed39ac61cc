"""What the rest of the package knows of a tokenizer. A token need not be a word."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from osic_jax.errors import OsicError

PAD, START, END, UNKNOWN = range(4)
PICTURE = -1  # In a prompt, where the tokens of a picture or of a tile go.
SPECIAL_WORDS = ("<pad>", "<start>", "<end>", "<unk>")
MOST_CHARACTERS = 50_000  # Tokenizing takes over a hundred bytes of memory for each.


def check_text(text: str, name: str) -> None:
    """Raises for a text that must not reach a tokenizer."""
    if len(text) > MOST_CHARACTERS:
        raise OsicError(f"{name} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
    if re.search("[\0\ud800-\udfff]", text):
        raise OsicError(f"{name} {text!r:.80} holds bytes that are not text. Check the terminal's encoding.")


class SpecialIds(NamedTuple):
    pad: int = PAD
    start: int = START
    end: int = END
    banned: tuple[int, ...] = (PAD, START, UNKNOWN)  # Never produced.


class Tokenizer(Protocol):
    special: SpecialIds
    by_character: bool  # Its captions have no spaces, so a "word" is a character.
    turkish: bool  # Its captions are, so the capital of "i" is "İ".

    def __len__(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """Returns the text's tokens, with neither a start nor an end token."""

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text of the tokens that are not special."""

    def spell(self, tokens: Sequence[int]) -> list[tuple[str, int]]:
        """Returns each word of a caption, with its number of tokens. `tokens` stop before the end token."""

    def room(self, max_words: int) -> int:
        """Returns how many tokens a caption of so many words may take."""

    def targets(self, text: str, max_words: int) -> list[int]:
        """Returns the tokens to predict. A cut caption gets no end token, which would teach a false ending."""

    def grown(self, captions: Sequence[str], min_count: int, max_words: int) -> "Tokenizer":
        """Returns a tokenizer that also fits these captions. Every token keeps its id."""

    def extends(self, other: "Tokenizer") -> bool:
        """Says whether it is `other`, or could have grown from it."""

    def to_json(self) -> dict[str, Any]: ...
