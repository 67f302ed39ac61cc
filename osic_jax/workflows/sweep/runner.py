"""Trains and scores a sweep's runs, one after another."""

from collections.abc import Mapping
from pathlib import Path

import jax
from ml_collections import ConfigDict

from osic_jax.config import Values
from osic_jax.console import say, warn
from osic_jax.errors import OsicError
from osic_jax.metrics.extra import ExtraMetrics
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.scores import current_evaluation
from osic_jax.workflows.evaluate import evaluate
from osic_jax.workflows.train import train


def _is_scored(run: RunFolder, split: str | None, metrics: ExtraMetrics) -> bool:
    try:
        scored = current_evaluation(run, split)
    except OsicError:  # Scoring again replaces damaged files.
        return False
    if scored is None or metrics.match_model not in (None, scored.scores.get("match_model")):
        return False
    return set(metrics.names) <= set(scored.scores.get("metrics", ()))


def train_and_score(
    config: ConfigDict,
    workdir: Path,
    runs: Mapping[str, Values],
    split: str | None,
    metrics: ExtraMetrics,
    trust_code: bool,
) -> dict[str, str]:
    """Returns why each failed run failed. A finished run is checked against its config, and not run again."""
    failures = {}
    for number, (folder, overrides) in enumerate(runs.items(), start=1):
        say(f"\nRun {number} of {len(runs)}: {workdir / folder}")
        try:
            train(config, workdir / folder, overrides, trust_code=trust_code)
            if not _is_scored(RunFolder(workdir / folder), split, metrics):
                # Training has just refused any code that the user neither named nor trusts.
                evaluate(workdir / folder, split, metrics=metrics, trust_code=True)
        except Exception as error:  # Whatever stops one run, the others are still worth having.
            failures[folder] = str(error) if isinstance(error, OsicError) else repr(error)
            warn(f"{folder} failed: {failures[folder]}")
        jax.clear_caches()
    return failures
