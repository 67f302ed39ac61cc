"""One model whose weights are the mean of several models' weights."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np

from osic_jax.console import warn
from osic_jax.errors import OsicError
from osic_jax.model.osic import token_axes
from osic_jax.runs.trained import TrainedModel

_LEAST_COSINE = 0.5  # Models that began from different random weights are far below it.


def _check_shape(first: TrainedModel, other: TrainedModel) -> None:
    ours, theirs = first.recipe.model, other.recipe.model
    ours = dataclasses.replace(
        ours, backbone=first.recipe.backbone, dropout=theirs.dropout, frozen_backbone=theirs.frozen_backbone
    )
    theirs = dataclasses.replace(theirs, backbone=other.recipe.backbone)
    differing = [name for name, value in vars(ours).items() if value != getattr(theirs, name)]
    if first.recipe.config.model.decoder.prompt != other.recipe.config.model.decoder.prompt:
        differing.append("prompt")
    if differing:
        raise OsicError(
            f"{first.folder} and {other.folder} differ in shape ({', '.join(differing)}), so their weights can't be "
            "averaged. `caption` and `eval` take them as an ensemble."
        )


def _token_weights(model: TrainedModel) -> np.ndarray:
    """Returns the tables of tokens. The biases follow the words' frequencies in any model, so they are left out."""
    tables = [model.params[path] for path in token_axes(model.recipe.model)]
    return np.concatenate([np.ravel(table).astype(np.float32) for table in tables if table.ndim > 1])


def average(models: Sequence[TrainedModel]) -> TrainedModel:
    """It has the first one's config, and was trained on the pictures of all. They must have one tokenizer."""
    first, *others = models
    for other in others:
        _check_shape(first, other)
        ours, theirs = _token_weights(first), _token_weights(other)
        if np.vdot(ours, theirs) < _LEAST_COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs):
            warn(
                f"{first.folder} and {other.folder} don't seem to have started from the same weights, so their "
                "average will be much worse than either. Score it, or use them as an ensemble."
            )
    # In float64 the mean of equal values is exact, so a backbone that they share is still the hub's.
    params = {
        name: np.asarray(np.mean([model.params[name].astype(np.float64) for model in models], 0), np.float32)
        for name in first.params
    }
    record = functools.reduce(operator.or_, (model.recipe.trained_on for model in models))
    recipe = dataclasses.replace(first.recipe, trained_on=record)
    return dataclasses.replace(first, recipe=recipe, params=params, step=max(model.step for model in models), run=None)
