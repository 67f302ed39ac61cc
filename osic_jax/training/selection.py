"""Which checkpoint a run gives, and when it has stopped improving.

A run is judged by `cider`, `loss`, `reward`, `last` or `form`. CIDEr ignores case and punctuation, and gives no weight
to a word that all the references share. So under `form`, a checkpoint that lacks fewer traits of the training captions
comes first, and CIDEr ranks those that are alike in that.
"""

import collections
import difflib
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from osic_jax.runs.validations import FEWEST_IMAGES, Validation, outcome_of
from osic_jax.text.sentences import reattach

_TRAIT_SHARE = 2 / 3  # Of the training captions.
_TRAIT_SLACK = 0.1  # By which a model may fall short of that share, beyond what chance explains.
_CLEARLY_LESS = 0.9  # Of the starting model's CIDEr.
_MOST_CAPTIONS = 2000
_DRAFTED_SHARE = 0.1  # People who never saw a model's caption repeat it for a few pictures in a hundred.
_EDITED_DRAFT = 0.6  # The similarity of a caption's words to a draft's, after a correction.
_MOST_WORDS = 200  # Compared for that, which takes quadratic time.


class Form:
    """The traits that most of the training captions share: words, an opening, an ending, a case and a length."""

    def __init__(self, captions: Sequence[str]) -> None:
        captions = captions[:: -(-len(captions) // _MOST_CAPTIONS)]
        self._usual_length = statistics.median(map(len, captions))
        self._shares = {trait: share for trait, share in self._shares_in(captions).items() if share >= _TRAIT_SHARE}

    def missing_from(self, captions: Sequence[str]) -> list[str]:
        found = self._shares_in(captions)
        missing = []
        for trait, share in self._shares.items():
            chance = 2 * math.sqrt(share * (1 - share) / len(captions))
            if found.get(trait, 0) < share - _TRAIT_SLACK - chance:
                missing.append(trait)
        return missing

    def _shares_in(self, captions: Sequence[str]) -> dict[str, float]:
        counts = collections.Counter(trait for caption in captions for trait in self._traits(reattach(caption)))
        return {trait: count / len(captions) for trait, count in counts.items()}

    def _traits(self, caption: str) -> list[str]:
        pieces = re.findall(r"\w+|[^\w\s]", caption)
        if not pieces:
            return []
        traits = [f"the opening {pieces[0]!r}"]
        traits.append("capitals" if caption.isupper() else "lower case" if caption.islower() else "mixed case")
        traits.append("no closing mark" if pieces[-1][-1].isalnum() else f"the ending {pieces[-1]!r}")
        if self._usual_length / 2 <= len(caption) <= 2 * self._usual_length:
            traits.append("the length")
        return traits + list(map(repr, dict.fromkeys(pieces)))


def drafted_images(drafts: Sequence[str], references: Sequence[Sequence[str]]) -> list[int]:
    """Returns the images with a reference that repeats the draft. If many do, edited drafts count too."""

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.casefold())[:_MOST_WORDS]

    repeated, edited = set(), set()
    for image, (draft, texts) in enumerate(zip(map(words, drafts), references, strict=True)):
        for text in texts if draft else ():
            matcher = difflib.SequenceMatcher(None, draft, words(text), autojunk=False)
            if matcher.find_longest_match().size == len(draft):
                repeated.add(image)
            if matcher.ratio() >= _EDITED_DRAFT:
                edited.add(image)
    return sorted(repeated | edited if len(repeated) >= _DRAFTED_SHARE * len(drafts) else repeated)


def _is_clearly_worse(validation: Validation, start: Validation) -> bool:
    """The interval alone won't do: of many checkpoints that are all worse, one is too close to tell by chance."""
    if len(images := start.evidence) < FEWEST_IMAGES:
        return start.cider > 0 and validation.cider == 0
    ours, theirs = (each.by_image["CIDEr"][images].mean() for each in (validation, start))
    return bool(ours < _CLEARLY_LESS * theirs) or outcome_of(start, validation) == "Worse"


def standing(validation: Validation, start: Validation | None) -> list[int]:
    """Returns what ranks a checkpoint ahead of its score: whether it displaces a fine-tune's `start`, and its form.

    The start stays only if it has all the form that the checkpoint has, and is either clearly better, or has more of
    the form and is not clearly worse.
    """
    missing = set(validation.missing_form)
    if start is None:
        return [0, -len(missing)]
    start_has_more = set(start.missing_form) < missing and outcome_of(start, validation) != "Better"
    start_stays = start_has_more or (set(start.missing_form) <= missing and _is_clearly_worse(validation, start))
    return [-1 if start_stays else 1, -len(missing)]


class Patience:
    """Counts the validations since the best of the weights that were trained in this run."""

    def __init__(self, limit: int, stored: Mapping[str, Any]) -> None:
        self._limit = limit
        self._peak = stored.get("peak")
        self._missing_at_peak = stored.get("missing_at_peak", 0)
        self.stale = int(stored.get("stale", 0))

    @property
    def has_run_out(self) -> bool:
        return 0 < self._limit <= self.stale

    def note(self, score: float, missing: int) -> None:
        if not score:  # A new language scores 0 for a while.
            return
        self.stale += 1
        if self._peak is None or (-missing, score) > (-self._missing_at_peak, self._peak):
            self._peak, self._missing_at_peak, self.stale = score, missing, 0

    def to_json(self) -> dict[str, Any]:
        return {"peak": self._peak, "missing_at_peak": self._missing_at_peak, "stale": self.stale}
