"""From a stored tokenizer and a search's tokens to the caption that is shown. An ONNX export takes this along."""

from collections.abc import Iterable
from typing import Any

from osic_jax.text.orthography import Orthography
from osic_jax.text.sentences import as_sentence
from osic_jax.text.tokens import Tokenizer
from osic_jax.text.words import Vocabulary


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    if "words" in stored:
        orthography = Orthography(**stored.get("orthography", {}))
        return Vocabulary(stored["words"], bool(stored.get("by_character")), orthography)
    from osic_jax.text.subwords import Subwords  # An export of words has no `tokenizers`.

    if "chat" in stored:
        from osic_jax.text.chat import ChatTokenizer

        return ChatTokenizer.from_json(stored)
    return Subwords.from_json(stored)


def as_caption(tokens: Iterable[int], tokenizer: Tokenizer, max_words: int, sentences: bool) -> str:
    said = [token for token in map(int, tokens) if token not in (tokenizer.special.pad, tokenizer.special.end)]
    if len(said) > max_words:
        said = said[: sum(size for _, size in tokenizer.spell(said)[:max_words])]
    text = " ".join(tokenizer.decode(said).split())
    return as_sentence(text, tokenizer.turkish) if sentences else text
