"""From a stored tokenizer and a search's tokens to the caption that is shown. An ONNX export takes this along."""

from collections.abc import Iterable
from typing import Any

from osic_jax.text.orthography import Orthography
from osic_jax.text.sentences import as_sentence, whole_sentences, without_markdown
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


def within_limit(tokens: Iterable[int], tokenizer: Tokenizer, max_words: int) -> tuple[list[int], bool]:
    """Returns the tokens of a row's first `max_words` words, and whether it reached a limit before it ended."""
    row = list(map(int, tokens))
    said = [token for token in row if token not in (tokenizer.special.pad, tokenizer.special.end)]
    cut = tokenizer.special.end not in row
    if len(said) > max_words:
        words = tokenizer.spell(said)
        said = said[: sum(size for _, size in words[:max_words])]
        cut |= len(words) > max_words
    return said, cut


def as_caption(tokens: Iterable[int], tokenizer: Tokenizer, max_words: int, sentences: bool) -> str:
    """Returns a row's text as benchmarks score it: all of its words up to the limit, whether it was cut or not."""
    text = " ".join(tokenizer.decode(within_limit(tokens, tokenizer, max_words)[0]).split())
    return as_sentence(text, tokenizer.turkish) if sentences else text


def shown_caption(tokens: Iterable[int], tokenizer: Tokenizer, max_words: int, sentences: bool) -> tuple[str, bool]:
    """Returns a row's text for a user, and whether it was cut. A cut one ends at a whole sentence if it has one."""
    said, cut = within_limit(tokens, tokenizer, max_words)
    text = tokenizer.decode(said)
    is_a_language_models = hasattr(tokenizer, "chat")  # An ONNX export has no `ChatTokenizer` to import.
    text = " ".join((without_markdown(text) if is_a_language_models else text).split())
    if cut and not isinstance(tokenizer, Vocabulary):  # A vocabulary of words has stops only in abbreviations.
        text = whole_sentences(text)
    return as_sentence(text, tokenizer.turkish, finished=not cut) if sentences else text, cut


def cut_warning(cut: int, captions: int) -> str:
    return f"{cut:,} of {captions:,} captions reached the length limit and {'was' if cut == 1 else 'were'} cut."
