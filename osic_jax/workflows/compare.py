"""Compares models and results files on the same images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from osic_jax.config import DataOptions, data_options
from osic_jax.console import warn
from osic_jax.data.records import Dataset, Record
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.metrics import SCORES, own_scores
from osic_jax.metrics.extra import ExtraMetrics
from osic_jax.metrics.paired import paired_difference
from osic_jax.metrics.scoring import Scored, score_systems
from osic_jax.workflows.coverage import (
    Coverage,
    cover,
    match_results,
    require_same_images,
    warn_of_doubts,
    whole_split,
)
from osic_jax.workflows.results import read_results

if TYPE_CHECKING:
    from osic_jax.runs.trained import TrainedModel
    from osic_jax.workflows.unseen import Unseen

_FEW_IMAGES = 50
_FOR_LANGUAGE_MODELS = frozenset({"model.decoder.prompt", "data.tiles"})  # The other models go without.


def is_results_file(name: str) -> bool:
    path = expand_home(name)
    return not os.path.isdir(path) and (os.path.exists(path) or path.suffix.lower() in (".json", ".jsonl"))


def compare(
    names: Sequence[str],
    overrides: Mapping[str, Any],
    *,
    split: str | None = None,
    subset: bool = False,
    checkpoint: str | int = "best",
    metrics: ExtraMetrics | None = None,
    tokenizer: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Compares results files and models with the first of them. Nothing is written into a run.

    The references are data.path among the `overrides`, or else the first run's. Pictures that any of the models was
    trained on are left out.
    """
    metrics = metrics or ExtraMetrics()
    files = {name: read_results(expand_home(name)) for name in names if is_results_file(name)}
    models = {name: _open(name, checkpoint, overrides, trust_code) for name in names if name not in files}
    _refuse_unused(overrides, models.values())
    first_run = next((model for model in models.values() if model.run), None)
    if first_run:
        options = first_run.recipe.config.data
    elif "data.path" in overrides:
        keys = {
            key: value for key, value in overrides.items() if not (models and key.startswith(("decode.", "model.")))
        }
        options = data_options(overrides["data.path"], keys)
    else:
        raise OsicError("Results files and exports come without data. Add --references PATH.")
    dataset = open_dataset(options, first_run.history() if first_run else None)

    dataset, results = match_results(files, dataset, options.path)
    if results:
        in_scope = {record.id for record in whole_split(dataset, split or "all", options.path).records}
        require_same_images({name: in_scope.intersection(captions) for name, captions in results.items()})
        name = next(iter(results))
        covered = cover(results[name], Path(name), dataset, options.path, split, subset)
    else:
        from osic_jax.workflows.unseen import default_split

        split = split or default_split(list(models.values()), dataset, options, overrides)
        covered = whole_split(dataset, split, options.path)
        warn_of_doubts(dataset, covered.label, options.path)
    unseen = _unseen(list(models.values()), covered, dataset, options) if models else None
    records = unseen.records if unseen else covered.records
    notes = []
    if models:
        from osic_jax.workflows.evaluate import as_asked, precision_notes

        records = records if results else as_asked(records, list(models.values()))
        notes = precision_notes(list(models.values()))
    if len(records) < 2:
        cause = f" The other {unseen.left_out:,} were trained on: add others." if unseen and unseen.left_out else ""
        raise OsicError(f"A comparison resamples images, and so needs more than one.{cause}")
    if len(records) < _FEW_IMAGES:
        warn(f"With only {len(records)} images, the intervals are too narrow and the p-values too small.")
    references = [record.captions for record in records]
    metrics.try_on(records)

    captions = {name: [found[record.id] for record in records] for name, found in results.items()}
    captions |= {name: _caption(model, records) for name, model in models.items()}
    systems = [captions[name] for name in names]
    scored = []
    for texts, (scores, tallies) in zip(systems, score_systems(systems, references, tokenizer), strict=True):
        if unseen:
            scores |= unseen.summary(scores["notes"] + notes)
        scored.append(metrics.added_to(Scored(scores | covered.summary, tallies), texts, records, covered.training))
    against = [None, *(_differences(other, scored[0]) for other in scored[1:])]
    rows = zip(names, scored, against, strict=True)
    return {"rows": [{"name": name, "scores": each.scores, "against_baseline": found} for name, each, found in rows]}


def _open(name: str, checkpoint: str | int, overrides: Mapping[str, Any], trust: bool) -> "TrainedModel":
    from osic_jax.runs.documents import require_trust_in_reader
    from osic_jax.runs.trained import has_language_model, open_model  # Results files alone need no JAX.

    if not _FOR_LANGUAGE_MODELS.isdisjoint(overrides) and not has_language_model(name):
        overrides = {key: value for key, value in overrides.items() if key not in _FOR_LANGUAGE_MODELS}
    model = open_model(name, checkpoint, overrides, trust=trust)
    require_trust_in_reader(model.recipe.config, overrides, trust, model.folder)
    return model


def _refuse_unused(overrides: Mapping[str, Any], models: Iterable["TrainedModel"]) -> None:
    if (given := _FOR_LANGUAGE_MODELS & overrides.keys()) and not any(model.recipe.language_model for model in models):
        raise OsicError(f"{min(given)} has no effect: it is for a language model, and none is being compared.")


def _unseen(models: Sequence["TrainedModel"], covered: Coverage, dataset: Dataset, options: DataOptions) -> "Unseen":
    from osic_jax.workflows.unseen import unseen_by

    # Whoever asks for a train split means it.
    wants_train = covered.label == "train" or "train" in dataset.named_splits
    asked_for = {record.id for record in dataset.splits.get("train", []) if wants_train}
    return unseen_by(models, covered.records, dataset, options, covered.label, asked_for)


def _caption(model: "TrainedModel", records: Sequence[Record]) -> list[str]:
    from osic_jax.workflows.evaluate import caption_records

    return caption_records(model, records)


def _differences(other: Scored, baseline: Scored) -> dict[str, dict[str, Any]]:
    """Returns each score's difference. A score that is one number for all images has no interval."""
    found: dict[str, dict[str, Any]] = {}
    for name in (*SCORES, *own_scores(other.scores)):
        if name in other.tallies and name in baseline.tallies:
            difference, low, high, p = paired_difference(other.tallies[name], baseline.tallies[name])
            found[name] = {"difference": difference, "interval": [low, high], "p": p}
        elif other.scores[name] is not None and baseline.scores.get(name) is not None:
            found[name] = {"difference": other.scores[name] - baseline.scores[name], "interval": None, "p": None}
    return found
