"""Scores a results file."""

from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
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
    results = read_results(path)
    dataset, matched = match_results({str(path): results}, open_dataset(options), options.path)
    captions = matched[str(path)]
    covered = cover(captions, path, dataset, options.path, split, subset)
    metrics.try_on(covered.records)
    texts = [captions[record.id] for record in covered.records]
    scores = score_captions(texts, [record.captions for record in covered.records], tokenizer) | covered.summary
    return metrics.added_to(Scored(scores, {}), texts, covered.records, covered.training).scores
