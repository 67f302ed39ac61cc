"""How a run writes: with which tokenizer, in sentences or not, and to what prompt."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from osic_jax.config import Config, DataOptions
from osic_jax.console import say, warn
from osic_jax.data.records import Record
from osic_jax.errors import OsicError
from osic_jax.pretrained.hub import HubError, fetch, is_hub_id
from osic_jax.text.sentences import as_sentence, reattach
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import Tokenizer
from osic_jax.text.words import Vocabulary

_FILE = "tokenizer.json"
_TRIED = 1000  # Captions on which a user's tokenizer is tried.


def blank_tokenizer(name: str) -> Tokenizer:
    """Returns the tokenizer that `data.tokenizer` names, before it has seen a caption."""
    if name in ("words", "subwords"):
        return Vocabulary() if name == "words" else Subwords.of_bytes()
    file = Path(name, _FILE) if Path(name).is_dir() else Path(name)
    if not file.is_file():
        advice = f"data.tokenizer must be words, subwords, or a {_FILE} by path or hub id, and there is no file {file}."
        if not is_hub_id(name) or name.endswith(".json") or Path(name).exists():
            raise OsicError(advice)
        try:
            (file,) = fetch(name, [_FILE])
        except HubError as error:
            raise OsicError(f"{advice} {error}") from error
    return Subwords.from_file(file.read_bytes(), name)


def refuse_other_tokenizer(config: Config) -> None:
    if "data.tokenizer" in config.overridden:
        raise OsicError("data.tokenizer has no effect: a language model keeps its own tokenizer. Leave it out.")


def learn_tokenizer(
    options: DataOptions, captions: Sequence[str], blank: Tokenizer | None, source: Tokenizer | None
) -> Tokenizer:
    """`captions` are the training split's. `source` goes on, unless `blank` is of another kind."""
    first = source if source and (blank is None or source.extends(blank)) else blank
    assert first is not None
    tokenizer = first.grown(captions, options.min_count, options.max_words)
    if isinstance(source, Vocabulary) and isinstance(tokenizer, Subwords):
        # A word that the model knows becomes a token too, even if these captions lack it.
        known = [word for word in source.words if word.isalpha()]
        tokenizer = tokenizer.grown(known or captions, 1, options.max_words)
    if tokenizer.by_character:
        say("These captions have no spaces between words, so they are modelled and scored by character.")
    if isinstance(tokenizer, Subwords) and not tokenizer.learnt:
        tried = [reattach(text) for text in captions[:: max(1, len(captions) // _TRIED)]]
        if lost := [(text, back) for text in tried if (back := tokenizer.decode(tokenizer.encode(text))) != text]:
            warn(f"data.tokenizer changes {len(lost) / len(tried):.0%} of captions: {lost[0][0]!r} to {lost[0][1]!r}.")
    return tokenizer


def with_sentences_like(captions: Sequence[str], config: Config) -> Config:
    """Sets `decode.sentences` if most of the captions are sentences. A few hundred can't teach a model the stop."""
    if "decode.sentences" in config.explicit:
        return config
    sentences = sum(text == as_sentence(text) for text in map(reattach, captions))
    return config.updated({"decode.sentences": sentences > len(captions) / 2})


def with_usual_prompt(records: Sequence[Record], config: Config) -> Config:
    """Makes the data's commonest prompt the model's own, unless the user gave one or some captions have none."""
    counts = Counter(record.prompt for record in records)
    if not any(counts):
        return config
    if "model.decoder.prompt" not in config.explicit and "" not in counts:
        config = config.updated({"model.decoder.prompt": counts.most_common(1)[0][0]})
    say(
        f"Captions are learnt with the data's own prompts, which number {len(counts.keys() - {''}):,}. "
        f"Where none is given, the model is asked {config.model.decoder.prompt!r:.200}."
    )
    return config
