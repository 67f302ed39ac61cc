"""Scores that can go in a paper: from raw captions and their references."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from osic_jax.console import say, warn, working
from osic_jax.errors import OsicError
from osic_jax.metrics import SCORES, official
from osic_jax.metrics.java import JavaError
from osic_jax.metrics.language import is_english
from osic_jax.metrics.markers import warn_of_markers
from osic_jax.metrics.paired import Tally
from osic_jax.metrics.units import CHARACTERS, split_into_units

_NOTES = {
    CHARACTERS: "Scored by character, without punctuation: the text has no spaces between its words.",
    "none": "Scored with no tokenizer: case and punctuation count.",
    "r2gen": "Scored in R2Gen's form: each sentence's full stop counts as a word.",
}
_NOT_ENGLISH = "METEOR is left out: it is for English, and the references are in another language."


class Scored(NamedTuple):
    scores: dict[str, Any]
    tallies: dict[str, Tally]  # Of those among SCORES that could be computed.

    @property
    def cider_by_image(self) -> Float[np.ndarray, "n"]:
        return self.tallies["CIDEr"].counts[:, 0]


def score_captions(
    captions: Sequence[str], references: Sequence[Sequence[str]], tokenizer: str | None = None
) -> dict[str, Any]:
    """Returns pycocoevalcap's scores x100, for one raw caption and any number of raw references an image.

    Where Java is missing, fails or hangs, a warning says so, METEOR is None and "tokenizer" may be "osic".
    "notes" says in sentences where the language or `tokenizer` has changed the method.
    """
    return score_systems([captions], references, tokenizer)[0].scores


def score_systems(
    systems: Sequence[Sequence[str]], references: Sequence[Sequence[str]], tokenizer: str | None = None
) -> list[Scored]:
    """Scores several sets of captions of the same images, all in the same units."""
    if other := [len(captions) for captions in systems if len(captions) != len(references)]:
        raise ValueError(f"got {other[0]} captions for {len(references)} images")
    if len(references) == 0 or any(isinstance(truths, str) or len(truths) == 0 for truths in references):
        raise ValueError("scoring needs at least one image, and a list of references for each")
    raw = list(chain.from_iterable(references))
    warn_of_markers(raw, "references")
    for captions in systems:
        warn_of_markers(captions, "captions")
    tokenizer, (flat, *candidates) = split_into_units(raw, systems, tokenizer)
    if not any(flat):
        raise OsicError("The references hold no words, so there is nothing to score against. Check the data.")
    if empty := sum(captions.count("") for captions in candidates):
        warn(f"{empty:,} of {len(systems) * len(references):,} captions have no words, and score 0.")
    if len(references) == 1:
        warn("CIDEr is 0 for a single image, because its word weights come from the scored set.")
    remaining = iter(flat)
    truths = [list(islice(remaining, len(texts))) for texts in references]

    english = is_english(raw)
    notes = [note for note in (_NOTES.get(tokenizer), None if english else _NOT_ENGLISH) if note]
    meteors = _meteor(candidates, truths) if english and tokenizer != "osic" else []
    return [
        _score(captions, truths, meteors[i] if meteors else None, {"tokenizer": tokenizer, "notes": list(notes)})
        for i, captions in enumerate(candidates)
    ]


def _score(
    captions: Sequence[str], truths: Sequence[Sequence[str]], meteor: Tally | None, method: dict[str, Any]
) -> Scored:
    cider = official.cider(captions, truths)
    found = [*official.bleu(captions, truths), meteor, official.rouge_l(captions, truths), cider]
    tallies = {name: tally for name, tally in zip(SCORES, found, strict=True) if tally}
    ordered = Tally.of_mean(np.sort(cider.counts[:, 0]))  # So that the interval doesn't depend on the images' order.
    scores = {
        **{name: tallies[name].score if name in tallies else None for name in SCORES},
        "CIDEr-95%": ordered.interval() if len(captions) > 1 else None,
        "images": len(captions),
    }
    return Scored(scores | method, tallies)


def _meteor(systems: Sequence[Sequence[str]], truths: Sequence[Sequence[str]]) -> list[Tally]:
    say("Computing METEOR, which is slow to start.")
    try:
        with working("Waiting for Java"):
            return official.meteor(systems, truths)
    except JavaError as error:
        warn(f"{error}, so METEOR is null. It needs Java, and about 1.2 GB of free memory.")
        return []
