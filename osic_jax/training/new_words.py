"""Carries a trained model over to another tokenizer. Only the decoder's weights for each token depend on it.

Each new token starts at the old tokens that it seems to mean. The starting model captions the training pictures in its
own words. Those drafts and the user's captions say much the same, so aligning them shows that "Hund" stands for "dog".
The model can then name a dog before it has learnt to.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from osic_jax.data.records import Record
from osic_jax.model.osic import token_axes
from osic_jax.runs.recipe import Recipe
from osic_jax.text.alignment import Links, align
from osic_jax.text.tokens import SPECIAL_WORDS, Tokenizer

# Limits on the work. More data than this teaches new tokens well enough by itself.
MOST_DRAFTS = 2000
_MOST_CAPTIONS = 5
_MOST_TOKENS = 40
_NOISE = 0.5  # Of the rows' own spread, so that new tokens differ as inputs from the first step.


@dataclass(frozen=True)
class StartingModel:
    """The model that a run began from, where its tokens are not the run's. It is what step 0 scores and stores."""

    recipe: Recipe
    token_weights: dict[str, Any]

    @classmethod
    def of(cls, recipe: Recipe, params: Mapping[str, Any]) -> "StartingModel":
        return cls(recipe, {path: np.asarray(params[path], np.float32) for path in token_axes(recipe.model)})


def same_tokens(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """Returns the old id of each new token that has one. A capital makes no difference to a `words` model."""
    if new.extends(old):
        return {token: token for token in range(len(old))}
    found = {token: token for token in range(len(SPECIAL_WORDS))}
    for token in range(len(SPECIAL_WORDS), len(new)):
        text = new.decode([token])
        if new.encode(text) == [token] and len(ids := old.encode(text)) == 1 and ids[0] not in old.special.banned:
            found[token] = ids[0]
    return found


def carry_over(params: Mapping[str, Any], kept: Mapping[int, int], recipe: Recipe) -> dict[str, Any]:
    """Returns `params` for the tokens of `recipe`. One that is not `kept` starts near the mean, like a rare word."""
    rng = np.random.default_rng(recipe.config.seed)
    carried = dict(params)
    for path, axis in token_axes(recipe.model).items():
        old = np.moveaxis(np.asarray(params[path], np.float32), axis, 0)
        shape = (len(recipe.tokenizer), *old.shape[1:])
        is_bias = old.ndim == 1
        new = np.full(shape, np.median(old)) if is_bias else rng.normal(old.mean(0), _NOISE * old.std(0), shape)
        new[list(kept)] = old[list(kept.values())]
        carried[path] = np.ascontiguousarray(np.moveaxis(new, 0, axis), np.float32)
    return carried


def moved_to_meanings(params: Mapping[str, Any], start: StartingModel, links: Links, recipe: Recipe) -> dict[str, Any]:
    """Returns the tables of tokens, with each linked new token moved from the mean of all old ones to its own."""
    is_new = ~np.isin(links.targets, list(same_tokens(start.recipe.tokenizer, recipe.tokenizer)))
    old_ids, new_ids, counts = (part[is_new] for part in links)
    weights = counts**2  # Squared, so that the likeliest meaning outweighs the many faint ones.
    weights /= np.bincount(new_ids, weights)[new_ids]
    moved = {}
    for path, axis in token_axes(recipe.model).items():
        old = np.moveaxis(start.token_weights[path], axis, 0)
        if old.ndim == 1:  # A bias says how common a token is, not what it means.
            continue
        new = np.moveaxis(np.array(params[path]), axis, 0)
        offsets = old - old.mean(0)
        for new_id, old_id, weight in zip(new_ids, old_ids, weights, strict=True):
            new[new_id] += weight * offsets[old_id]
        moved[path] = np.moveaxis(new, 0, axis)
    return moved


def link_tokens(drafts: Sequence[str | None], records: Sequence[Record], old: Tokenizer, new: Tokenizer) -> Links:
    """Aligns the starting model's drafts with the records' captions."""
    pairs = []
    for draft, record in zip(drafts, records, strict=True):
        said = sorted(set(old.encode(draft or "")[:_MOST_TOKENS]) - set(old.special.banned))
        pairs += [(said, new.encode(caption)[:_MOST_TOKENS]) for caption in record.captions[:_MOST_CAPTIONS]]
    return align(pairs)
