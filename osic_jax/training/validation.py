"""Validation CIDEr, by our own tokenizer and scorer, so that training needs no Java."""

import dataclasses
from collections.abc import Sequence

from osic_jax.console import warn
from osic_jax.data.pipeline import Inputs
from osic_jax.data.records import Record, captions_of
from osic_jax.inference.search import SearchOptions
from osic_jax.inference.split_decoder import SplitDecoder
from osic_jax.metrics.cider import CiderD
from osic_jax.model.parameters import Params
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.validations import Validation
from osic_jax.text.scripts import scoring_tokenizer
from osic_jax.training.trainer import Trainer


def split_decoder(recipe: Recipe, trainer: Trainer) -> SplitDecoder:
    """For the trainer's model or its starting model. It computes as `trainer` does."""
    search = dataclasses.replace(SearchOptions.of(recipe), frozen=trainer.backbone_is_frozen)
    blueprint = trainer.blueprint if recipe is trainer.recipe else recipe.blueprint(trainer.compute)
    return SplitDecoder(blueprint.bind, recipe, search, trainer.layout)


class Validator:
    def __init__(self, recipe: Recipe, trainer: Trainer, records: Sequence[Record], inputs: Inputs) -> None:
        """`inputs` are those of the `records`."""
        self._decoder = split_decoder(recipe, trainer)
        self._inputs = inputs
        self._ids = [record.id for record in records]
        self._split = scoring_tokenizer(captions_of(records))
        self._cider = CiderD([list(map(self._split, record.captions)) for record in records])

    def __call__(self, params: Params) -> Validation:
        found = self._decoder(params, self._inputs, len(self._ids))
        if None in found:
            warn(f"The model gives no finite scores for {found.count(None):,} validation images, which score 0.")
        captions = [caption or "" for caption in found]
        cider = self._cider.score(range(len(captions)), list(map(self._split, captions)))
        return Validation(self._ids, captions, 100 * cider)
