"""What the rest of the package knows of a tokenizer. A token need not be a word."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

PAD, START, END, UNKNOWN = range(4)
SPECIAL_WORDS = ("<pad>", "<start>", "<end>", "<unk>")


class SpecialIds(NamedTuple):
    pad: int = PAD
    start: int = START
    end: int = END
    banned: tuple[int, ...] = (PAD, START, UNKNOWN)  # Never produced.


class Prompt(NamedTuple):
    """The tokens that a language model reads before the picture, and between it and the start token."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class Tokenizer(Protocol):
    special: SpecialIds
    by_character: bool  # Its captions have no spaces, so a "word" is a character.
    turkish: bool  # Its captions are, so the capital of "i" is "İ".

    def __len__(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """With neither a start nor an end token."""

    def decode(self, tokens: Iterable[int]) -> str:
        """Special tokens leave no trace."""

    def spell(self, tokens: Sequence[int]) -> list[tuple[str, int]]:
        """Each word of a caption, with the number of tokens that make it. `tokens` stop before the end token."""

    def room(self, max_words: int) -> int:
        """How many tokens a caption of so many words may take."""

    def targets(self, text: str, max_words: int) -> list[int]:
        """The tokens to predict. A caption that was cut gets no end token, which would teach a false ending."""

    def grown(self, captions: Sequence[str], min_count: int, max_words: int) -> "Tokenizer":
        """Fit for these captions too. Every token keeps its id."""

    def extends(self, other: "Tokenizer") -> bool:
        """Whether it is `other`, or could have grown from it."""

    def to_json(self) -> dict[str, Any]: ...
