"""Scores the validation split, by our own tokenizer and scorer, so that training needs no Java."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from osic_jax.console import warn
from osic_jax.data.packing import Packed
from osic_jax.data.pipeline import EncodedCaptions, Inputs
from osic_jax.data.records import Record, captions_of
from osic_jax.devices import compiled
from osic_jax.inference.search import SearchOptions
from osic_jax.inference.split_decoder import SplitDecoder, map_split
from osic_jax.metrics.cider import CiderD
from osic_jax.model.inputs import ModelInput
from osic_jax.model.parameters import Params
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.validations import Validation
from osic_jax.text.scripts import scoring_tokenizer
from osic_jax.training.objectives.xe import cross_entropy
from osic_jax.training.rewards import Rewards
from osic_jax.training.selection import Form
from osic_jax.training.trainer import Trainer

_LOST = 1e4  # The loss of an image that has no finite one. It is stored as JSON, which has no infinity.


class Validator:
    """For the trainer's model, or for its starting model if that has other tokens. It computes as `trainer` does."""

    def __init__(self, recipe: Recipe, trainer: Trainer, records: Sequence[Record], judged_by: str) -> None:
        self._recipe = recipe = recipe.with_frozen_backbone() if trainer.backbone_is_frozen else recipe
        self._mesh = mesh = trainer.mesh
        is_the_trainers = recipe.model == trainer.recipe.model
        self._blueprint = trainer.blueprint if is_the_trainers else recipe.blueprint(trainer.compute)
        self.decoder = SplitDecoder(self._blueprint.bind, recipe, SearchOptions.of(recipe), mesh)
        self._ids = [record.id for record in records]
        self._judged_by = judged_by
        self._split = scoring_tokenizer(captions_of(records))
        self._cider = CiderD([list(map(self._split, record.captions)) for record in records])
        self._form = Form(captions_of(trainer.task.records)) if judged_by == "form" else None
        if judged_by == "reward":
            self._rewards = Rewards(recipe.config.scst, records, recipe.tokenizer, mesh)
        if judged_by == "loss":
            max_words = trainer.recipe.config.data.max_words
            self._references = EncodedCaptions(records, recipe.tokenizer, max_words)
            # The trainer's tokens, so that a starting model with others is measured in the same unit.
            self._token_counts = EncodedCaptions(records, trainer.recipe.tokenizer, max_words).row_lengths
            self._summed_losses = compiled(self._sum_losses, out_shardings=mesh.whole)

    def __call__(self, params: Params, inputs: Inputs) -> Validation:
        """`inputs` are those of the records."""
        images = range(len(self._ids))
        tokens, is_finite = self.decoder.tokens(params, inputs, images)
        if not is_finite.all():
            warn(f"The model gives no finite scores for {(~is_finite).sum():,} validation images, which score 0.")
        captions = [self._recipe.caption(row) if finite else "" for row, finite in zip(tokens, is_finite, strict=True)]
        by_image = {"CIDEr": 100 * self._cider.score(images, list(map(self._split, captions)))}
        if self._judged_by == "reward":
            earned = self._rewards.outside_step(np.array(images), tokens[:, None])
            by_image["reward"] = np.array(earned.total[:, 0], float)
        if self._judged_by == "loss":
            load = functools.partial(_with_references, inputs, self._references)
            program = functools.partial(self._summed_losses, params)
            sums = map_split(program, load, images, self._recipe.config.train.batch_size, self._mesh, workers=0)
            by_image["loss"] = np.nan_to_num(sums / self._token_counts, nan=_LOST, posinf=_LOST)
        return Validation(self._ids, captions, by_image, self._form.missing_from(captions) if self._form else ())

    def _sum_losses(self, params: Params, batch: tuple[ModelInput, Any]) -> Float[Array, "B"]:
        """Returns the cross-entropy of each image's references, without label smoothing."""
        inputs, rows = batch
        model = self._blueprint.bind(params)
        logits = model.logits(model.read(inputs), rows.inputs, rows.positions, unpacked=self._references.unpacked)
        return jnp.sum(rows.weights * cross_entropy(logits, rows.targets), axis=1)


def _with_references(inputs: Inputs, references: EncodedCaptions, images: list[int]) -> tuple[ModelInput, Packed]:
    return inputs.load(images), references.packed(np.array(images), references.buckets[-1])
