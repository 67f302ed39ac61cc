"""Scores a results file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.metrics.further import check_metrics, try_metrics, with_metrics
from osic_jax.metrics.scoring import score_captions
from osic_jax.workflows.coverage import cover, match_results
from osic_jax.workflows.results import read_results


def score_results(
    path: Path,
    options: DataOptions,
    split: str | None = None,
    subset: bool = False,
    metrics: Sequence[str] = (),
    tokenizer: str | None = None,
) -> dict[str, Any]:
    """Scores a COCO results file. It must cover whole splits unless `subset` is set.

    `split` is a split's name or "all", and is inferred if None. The result says under "split" what was
    scored, and under "missing_images" how much of it was left out.
    """
    check_metrics(metrics)
    results = read_results(path)
    dataset, matched = match_results({str(path): results}, open_dataset(options), options.path)
    captions = matched[str(path)]
    covered = cover(captions, path, dataset, options.path, split, subset)
    texts, references, images = zip(*((captions[r.id], r.captions, r.image) for r in covered.records), strict=True)
    try_metrics(metrics, references, images)
    scores = score_captions(texts, references, tokenizer) | covered.summary
    return with_metrics(scores, metrics, texts, references, images, covered.training)
