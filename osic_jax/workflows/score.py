"""Scores a results file."""

from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.records import ImageFile, Record
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.metrics import SCORES
from osic_jax.metrics.extra import ExtraMetrics
from osic_jax.metrics.scoring import Scored, score_captions
from osic_jax.workflows.coverage import cover, match_results
from osic_jax.workflows.results import read_results


def score_results(
    path: Path,
    options: DataOptions,
    split: str | None = None,
    subset: bool = False,
    metrics: ExtraMetrics | None = None,
    tokenizer: str | None = None,
) -> dict[str, Any]:
    """Scores a COCO results file. It must cover whole splits unless `subset` is set.

    `split` is a split's name or "all", and is inferred if None. The result says under "split" what was
    scored, and under "missing_images" how much of it was left out.
    """
    metrics = metrics or ExtraMetrics()
    if not options.path:
        return _match_alone(path, options, metrics)
    results = read_results(path)
    dataset, matched = match_results({str(path): results}, open_dataset(options), options.path)
    captions = matched[str(path)]
    covered = cover(captions, path, dataset, options.path, split, subset)
    metrics.try_on(covered.records)
    texts = [captions[record.id] for record in covered.records]
    scores = score_captions(texts, [record.captions for record in covered.records], tokenizer) | covered.summary
    return metrics.added_to(Scored(scores, {}), texts, covered.records, covered.training).scores


def _match_alone(path: Path, options: DataOptions, metrics: ExtraMetrics) -> dict[str, Any]:
    """Scores results that name their pictures by path, as `caption` writes them."""
    if not metrics.match_model or len(metrics.names) > 1:
        raise OsicError("--references PATH is required, except with --metrics match alone.")
    results = read_results(path)
    files = [expand_home(options.images) / result.image_id for result in results]
    if missing := [file for file in files if not file.is_file()]:
        raise OsicError(
            f"{path} names {len(missing):,} pictures that are not there, such as {missing[0]}. "
            "Give their folder with --config.data.images=FOLDER."
        )
    records = [Record(str(file), ImageFile(str(file)), ()) for file in files]
    scores = dict.fromkeys(SCORES) | {"images": len(records), "notes": []}
    return metrics.added_to(Scored(scores, {}), [result.caption for result in results], records).scores
