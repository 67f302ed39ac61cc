"""Carries a trained model over to another tokenizer. Only the decoder's weights for each token depend on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from osic_jax.model.osic import token_axes
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SPECIAL_WORDS, Tokenizer

_NOISE = 0.5  # Of the rows' own spread, so that new tokens differ as inputs from the first step.


@dataclass(frozen=True)
class StartingModel:
    """The model that a run began from, where its tokens are not the run's. It is what step 0 scores and stores."""

    recipe: Recipe
    token_weights: dict[str, Any]

    @classmethod
    def of(cls, recipe: Recipe, params: Mapping[str, Any]) -> "StartingModel":
        return cls(recipe, {path: params[path] for path in token_axes(recipe.model)})


def same_tokens(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """For each of `new`'s tokens that `old` has too, its id there. A capital makes no difference to a `words` model."""
    if new.extends(old):
        return {token: token for token in range(len(old))}
    found = {token: token for token in range(len(SPECIAL_WORDS))}
    for token in range(len(SPECIAL_WORDS), len(new)):
        text = new.decode([token])
        if new.encode(text) == [token] and len(ids := old.encode(text)) == 1 and ids[0] not in old.special.banned:
            found[token] = ids[0]
    return found


def carry_over(params: Mapping[str, Any], kept: Mapping[int, int], recipe: Recipe) -> dict[str, Any]:
    """`params` for the tokens of `recipe`. A token that is not `kept` starts near the mean, like a rare word."""
    rng = np.random.default_rng(recipe.config.seed)
    carried = dict(params)
    for path, axis in token_axes(recipe.model).items():
        old = np.moveaxis(np.asarray(params[path]), axis, 0)
        shape = (len(recipe.tokenizer), *old.shape[1:])
        is_bias = old.ndim == 1
        new = np.full(shape, np.median(old)) if is_bias else rng.normal(old.mean(0), _NOISE * old.std(0), shape)
        new[list(kept)] = old[list(kept.values())]
        carried[path] = np.ascontiguousarray(np.moveaxis(new, 0, axis), np.float32)
    return carried
