"""Starts each new token at the old tokens that it seems to mean.

The starting model captions the training pictures in its own words. Those drafts and the user's captions say much the
same, so aligning them shows that "Hund" stands for "dog". The model can then name a dog before it has learnt to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from osic_jax.data.pipeline import Inputs
from osic_jax.data.records import Record
from osic_jax.model.osic import token_axes
from osic_jax.model.parameters import Params
from osic_jax.runs.recipe import Recipe
from osic_jax.text.alignment import Links, align
from osic_jax.training.new_words import StartingModel, same_tokens
from osic_jax.training.trainer import Trainer
from osic_jax.training.validation import split_decoder

# Limits on the work. More data than this teaches new tokens well enough by itself.
_MOST_PICTURES = 2000
_MOST_CAPTIONS = 5
_MOST_TOKENS = 40


@dataclass(frozen=True)
class _EveryNth:
    inputs: Inputs
    stride: int

    def load(self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Any:
        return self.inputs.load([index * self.stride for index in indices], seeds)


def moved_to_meanings(params: Params, start: StartingModel, links: Links, recipe: Recipe) -> dict[str, Any]:
    """The tables of tokens, with each linked new token moved from the mean of all old tokens to that of its own."""
    is_new = ~np.isin(links.targets, list(same_tokens(start.recipe.tokenizer, recipe.tokenizer)))
    old_ids, new_ids, counts = (part[is_new] for part in links)
    weights = counts**2  # Squared, so that the likeliest meaning outweighs the many faint ones.
    weights /= np.bincount(new_ids, weights)[new_ids]
    moved = {}
    for path, axis in token_axes(recipe.model).items():
        old = np.moveaxis(np.asarray(start.token_weights[path]), axis, 0)
        if old.ndim == 1:  # A bias says how common a token is, not what it means.
            continue
        new = np.moveaxis(np.array(params[path]), axis, 0)
        offsets = old - old.mean(0)
        for new_id, old_id, weight in zip(new_ids, old_ids, weights, strict=True):
            new[new_id] += weight * offsets[old_id]
        moved[path] = np.moveaxis(new, 0, axis)
    return moved


def with_meanings(
    params: Params, frozen: Params, start: StartingModel, trainer: Trainer, records: Sequence[Record], inputs: Inputs
) -> dict[str, Any]:
    """`params` are the run's first weights, and `frozen` those that are on the devices already."""
    stride = -(-len(records) // _MOST_PICTURES)
    records = records[::stride]
    others = {path: params[path] for path in params.keys() - trainer.frozen(dict(params)).keys()}
    starting_weights = {**frozen, **trainer.layout.put_state(others | start.token_weights)}
    drafts = split_decoder(start.recipe, trainer)(starting_weights, _EveryNth(inputs, stride), len(records))

    old, new = start.recipe.tokenizer, trainer.recipe.tokenizer
    pairs = []
    for draft, record in zip(drafts, records, strict=True):
        said = sorted(set(old.encode(draft or "")[:_MOST_TOKENS]) - set(old.special.banned))
        pairs += [(said, new.encode(caption)[:_MOST_TOKENS]) for caption in record.captions[:_MOST_CAPTIONS]]
    moved = moved_to_meanings(params, start, align(pairs), trainer.recipe)
    return {**params, **{path: table for path, table in moved.items() if path in trainer.trained}}
