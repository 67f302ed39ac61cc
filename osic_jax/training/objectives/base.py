"""What an objective is given, and what it supplies."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from osic_jax.data.pipeline import Batch, TrainingBatches
from osic_jax.devices import Layout
from osic_jax.model.layers import Compute, PartKey
from osic_jax.model.osic import OSIC
from osic_jax.runs.recipe import Recipe
from osic_jax.training.extra_loss import ExtraLoss, Outputs
from osic_jax.training.schedule import Schedule

Metrics = dict[str, Float[Array, ""]]


class MicroBatch(NamedTuple):
    images: Int[Array, "B"]  # Indices into the training split.
    inputs: Any  # Pixels, or a frozen backbone's features.
    captions: Any  # Packed, if the objective asked for them.
    step: Int[Array, ""]
    whole: Batch

    @classmethod
    def of(cls, batch: Batch, part: Int[Array, ""] | int, step: Int[Array, ""]) -> "MicroBatch":
        images, inputs, captions = jax.tree.map(lambda x: x[part], (batch.images, batch.inputs, batch.captions))
        return cls(images, inputs, captions, step, batch)


def image_keys(key: PartKey, images: int) -> Key[Array, "B"]:
    """One for each image of a micro-batch, from its place in the whole batch, however that is divided."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key.key, key.part * images + jnp.arange(images))


class Objective(abc.ABC):
    metrics: tuple[str, ...]  # What is logged: "loss" among them, and first the one to show.

    def __init__(
        self,
        recipe: Recipe,
        references: Sequence[Sequence[str]],
        schedule: Schedule,
        layout: Layout,
        compute: Compute,
        backbone_is_frozen: bool,
    ) -> None:
        """`references` holds each training image's captions, as written."""
        self.config = recipe.config
        self.special = recipe.tokenizer.special
        self.max_tokens = recipe.max_tokens
        self.schedule = schedule
        self._extra_loss = ExtraLoss(self.config.train) if self.config.train.extra_loss else None
        if self._extra_loss:
            self.metrics = (*self.metrics, "extra_loss")

    @abc.abstractmethod
    def loss(self, model: OSIC, batch: MicroBatch, key: PartKey) -> tuple[Float[Array, ""], Metrics]:
        """The loss, and a value for each of `metrics`. The step takes the mean of each over the micro-batches."""

    @abc.abstractmethod
    def row_length(self) -> int:
        """The most tokens that the decoder is given for an image."""

    def batches(self, images: TrainingBatches) -> TrainingBatches:
        """Adds what it needs to batches of images alone."""
        return images

    @property
    def failure(self) -> Exception | None:
        """What went wrong in the part of a step that runs on the host. Such a step learns nothing."""
        return None

    def with_extra_loss(self, loss: Float[Array, ""], outputs: Outputs) -> tuple[Float[Array, ""], Metrics]:
        if self._extra_loss is None:
            return loss, {"loss": loss}
        term = self._extra_loss(outputs)
        return loss + term, {"loss": loss + term, "extra_loss": term}
