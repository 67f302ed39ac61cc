"""What `--metrics` adds to the default scores: diversity, SPICE, CHAIR, the match, and a user's own."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from osic_jax.config import is_code
from osic_jax.config.sections import DEFAULT_MATCHER
from osic_jax.console import say, warn
from osic_jax.errors import OsicError
from osic_jax.metrics.chair import Chair
from osic_jax.metrics.java import JavaError
from osic_jax.metrics.language import is_english
from osic_jax.metrics.own import load_own, measure_own
from osic_jax.metrics.paired import Tally
from osic_jax.metrics.scoring import Scored
from osic_jax.metrics.spice import corenlp_jars, spice
from osic_jax.metrics.statistics import caption_statistics
from osic_jax.text.scripts import scoring_tokenizer

_BUILT_IN = {
    "diversity": ("distinct_words", "novel_captions", "mean_length"),
    "spice": ("SPICE",),
    "chair": ("CHAIRs", "CHAIRi"),
    "match": ("Match", "R@1", "CLIPScore", "RefCLIPScore"),
}
_TRIED = 2  # Images on which a user's metric is tried first.

File = str | os.PathLike[str] | None


class Record(Protocol):
    """An image with its references."""

    @property
    def id(self) -> int | str: ...

    @property
    def image(self) -> Any: ...

    @property
    def captions(self) -> Sequence[str]: ...


class ExtraMetrics:
    def __init__(
        self,
        names: Sequence[str] = (),
        chair_objects: File = None,
        chair_synonyms: File = None,
        match_model: File = None,
    ) -> None:
        """Raises for a metric that is unknown, can't be imported or lacks its files."""
        self.names = list(names)
        self._built_in = {name.lower(): name for name in names if not is_code(name)}  # With the spelling given.
        self._own = list(filter(is_code, names))
        if unknown := [name for key, name in self._built_in.items() if key not in _BUILT_IN]:
            raise OsicError(
                f"There is no metric {unknown[0]} to add. --metrics takes {', '.join(_BUILT_IN)}, or your own as "
                "module:function. BLEU, METEOR, ROUGE-L and CIDEr are always computed."
            )
        if "spice" in self._built_in:
            corenlp_jars()
        load_own(self._own)
        self._chair = None
        if "chair" in self._built_in and chair_objects and chair_synonyms:
            self._chair = Chair(Path(chair_objects), Path(chair_synonyms))
        elif "chair" in self._built_in or chair_objects or chair_synonyms:
            raise OsicError(
                "CHAIR needs all three of --metrics chair, --chair-objects with COCO's instances (a .json file), "
                "and --chair-synonyms with the list that Rohrbach et al. published."
            )
        self._matcher = None
        self.match_model: str | None = None  # As the scores name it.
        if "match" in self._built_in:
            from osic_jax.metrics.match import open_matcher  # The other metrics need no JAX.

            name = os.fspath(match_model or DEFAULT_MATCHER)
            self._matcher = open_matcher(name)
            self.match_model = Path(name).resolve().name if os.path.isdir(name) else name
        elif match_model:
            raise OsicError("--match-model needs --metrics match.")

    def try_on(self, records: Sequence[Record]) -> None:
        """Tries the metrics, so that a fault shows before slow work. A user's own get two images."""
        references = [record.captions for record in records]
        for name in ("spice", "chair"):
            if name in self._built_in and not is_english(list(chain.from_iterable(references))):
                raise OsicError(
                    f"{name.upper()} is for English, and the references are in another language. "
                    "Take it out of --metrics."
                )
        if self._chair:
            _labels(self._chair, records)
        if self._matcher:
            self._matcher.require_its_language(list(chain.from_iterable(references)), "references")
        few = references[:_TRIED]
        measure_own(self._own, [texts[0] for texts in few], few, [record.image for record in records[:_TRIED]])

    def added_to(
        self, scored: Scored, captions: Sequence[str], records: Sequence[Record], training: Iterable[str] | None = None
    ) -> Scored:
        """Returns `scored` with these metrics' scores. Its entry "metrics" lists which scores each name gave."""
        references = [record.captions for record in records]
        scores = dict(scored.scores)
        tallies = dict(scored.tallies)

        def add(name: str, value: float | Tally | None) -> None:
            if isinstance(value, Tally):
                tallies[name] = value
                scores[f"{name}-95%"] = value.interval() if len(records) > 1 else None
            scores[name] = value.score if isinstance(value, Tally) else value

        if "diversity" in self._built_in and "distinct_words" not in scores:
            scores |= describe_captions(captions, list(chain.from_iterable(references)), training)
        if "spice" in self._built_in:
            add("SPICE", _spice(captions, references))
        if self._chair:
            for name, tally in self._chair.score(captions, references, _labels(self._chair, records)).items():
                add(name, tally)
        images = [record.image for record in records]
        if self._matcher:
            for name, tally in self._matcher.score(captions, references, images).items():
                add(name, tally)
            scores["match_model"] = self.match_model
            scores["notes"] = [*scores["notes"], f"The match is judged by {self.match_model}."]
        gave = {name: [each for each in _BUILT_IN[key] if each in scores] for key, name in self._built_in.items()}
        for metric, measured in measure_own(self._own, captions, references, images, taken=scores).items():
            gave[metric] = list(measured)
            for name, value in measured.items():
                add(name, value)
        return Scored(scores | {"metrics": gave} if gave else scores, tallies)


def describe_captions(
    captions: Sequence[str], references: Sequence[str], training: Iterable[str] | None
) -> dict[str, Any]:
    """Returns the `caption_statistics` of raw captions, in the words that they are scored by."""
    split = scoring_tokenizer(references, captions)
    return caption_statistics(list(map(split, captions)), None if training is None else map(split, training))


def _labels(chair: Chair, records: Sequence[Record]) -> list[set[str]]:
    return chair.labels([record.id for record in records], [record.image.name for record in records])


def _spice(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float | None:
    say("Computing SPICE, which parses every caption.")
    try:
        return spice(captions, references)
    except JavaError as error:
        warn(f"{error}, so SPICE is null. It needs up to 8 GB of free memory.")
        return None
