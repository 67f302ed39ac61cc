"""What an objective is given, and what it supplies."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from osic_jax.config import Component, blaming
from osic_jax.data.pipeline import EncodedCaptions
from osic_jax.data.records import Record
from osic_jax.devices import DeviceMesh
from osic_jax.errors import OsicError
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.inputs import ModelInput
from osic_jax.model.layers import Compute, PartKey
from osic_jax.model.osic import OSIC, Encoded
from osic_jax.runs.recipe import Recipe
from osic_jax.training.schedule import Schedule

Metrics = dict[str, Float[Array, ""]]


@dataclass(frozen=True)
class TrainingTask:
    """What is trained, on what and where."""

    recipe: Recipe  # Its backbone is marked as frozen whenever none of that trains.
    records: Sequence[Record]  # The training split.
    schedule: Schedule
    mesh: DeviceMesh
    compute: Compute
    frozen_models: Mapping[str, Recipe] = field(default_factory=dict)  # Those that the objective names.


class MicroBatch(NamedTuple):
    images: Int[Array, "B"]  # Indices into the task's records.
    inputs: ModelInput
    captions: Any  # The references as `Packed`, if the objective has `references`.
    frozen_models: dict[str, tuple[OSIC, ModelInput]]  # Each with its own input for the same pictures.
    step: Int[Array, ""]
    key: PartKey
    parts: int  # Micro-batches in the batch.
    mean_tokens: Float[Array, ""] | float  # Of their references. Dividing by it has every token count the same.
    start: OSIC | None = None  # The model as the run began, if the objective `needs_start`.
    weights: Any = None  # The objective's own `weights`.

    def image_keys(self) -> Key[Array, "B"]:
        """Returns a key for each image, from its place in the whole batch, however that is divided."""
        places = self.key.part * len(self.images) + jnp.arange(len(self.images))
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key.key, places)


class Rollout(NamedTuple):
    """The captions that the model drew. No gradient flows through any of it."""

    tokens: Int[Array, "B N L"]
    log_probs: Float[Array, "B N"]  # As they were drawn.
    advantages: Float[Array, "B N"]
    metrics: Metrics


@dataclass(frozen=True)
class Outputs:
    """Of one micro-batch. An image's captions lie end to end in its row: the references, or in SCST the samples."""

    memory: Float[Array, "B T D"]
    logits: Float[Array, "B P V"]
    inputs: Int[Array, "B P"]
    targets: Int[Array, "B P"]
    weights: Float[Array, "B P"]  # 1 for a token, and 0 for padding.
    positions: Int[Array, "B P"]  # From 0 in each caption.

    def __getitem__(self, name: str) -> Array:
        return getattr(self, name)


class Objective(abc.ABC):
    """The step calls `read`, `rollout` and `loss` in turn, for each micro-batch."""

    metrics: tuple[str, ...]  # What is logged: "loss" among them, and first the one to show.
    model_options: ClassVar[tuple[str, ...]] = ()  # Its options that each name a MODEL, to be loaded frozen.
    references: EncodedCaptions | None = None  # Set it to get each batch's captions.
    needs_start = False  # Set it to get the model as the run began. Only the weights that train are held twice.
    weights: Mapping[str, Any] = MappingProxyType({})  # Arrays of its own, which are put on the devices once.
    failure: Exception | None = None  # Of the part of a step that runs on the host. Such a step learns nothing.
    unpacked: tuple[int, int]  # The most captions in an image's row, and the most tokens in a caption.
    row_length: int  # The most tokens in such a row.
    judged_by = "cider"  # What picks the best checkpoint under `train.select_by=auto`: see `selection.py`.

    def __init__(self, task: TrainingTask) -> None:
        self.task = task
        self.config = task.recipe.config
        self.special = task.recipe.tokenizer.special
        self._extra_loss: Callable[[Outputs], Any] | None = None
        options = self.config.train
        self._extra_component = Component("extra loss", options.extra_loss, options.extra_loss_options)
        if options.extra_loss:
            self._extra_loss = self._extra_component.make()
            self.metrics = (*self.metrics, "extra_loss")

    @abc.abstractmethod
    def read(self, model: OSIC, batch: MicroBatch) -> Encoded:
        """Calls `model.read`, with the noise that this objective trains with."""

    def rollout(self, decoder: DecoderLike, encoded: Encoded, batch: MicroBatch) -> Rollout | None:
        """Draws and rewards captions, if the loss needs any."""
        return None

    @abc.abstractmethod
    def loss(self, model: OSIC, encoded: Encoded, batch: MicroBatch, rollout: Any) -> tuple[Float[Array, ""], Metrics]:
        """Returns the loss and a value for each of `metrics`. The step averages them over the micro-batches."""

    def with_extra_loss(self, loss: Float[Array, ""], outputs: Outputs) -> tuple[Float[Array, ""], Metrics]:
        """Adds the user's `train.extra_loss`, if there is one."""
        if self._extra_loss is None:
            return loss, {"loss": loss}
        with blaming(str(self._extra_component)):
            term = jnp.asarray(self._extra_loss(outputs), jnp.float32)
        if term.shape:
            raise OsicError(f"{self._extra_component} gave shape {term.shape}, and must give a scalar.")
        return loss + term, {"loss": loss + term, "extra_loss": term}
