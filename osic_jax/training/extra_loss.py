"""A term of a user's own, which is added to either stage's loss."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from osic_jax.config import Component, blaming
from osic_jax.config.sections import TrainOptions
from osic_jax.errors import OsicError


@dataclass(frozen=True)
class Outputs:
    """Of one micro-batch. An image's captions lie end to end in its row: the references, or in SCST the samples."""

    memory: Float[Array, "B T D"]
    logits: Float[Array, "B P V"]
    targets: Int[Array, "B P"]
    weights: Float[Array, "B P"]  # 1 for a token, and 0 for padding.
    positions: Int[Array, "B P"]  # From 0 in each caption.

    def __getitem__(self, name: str) -> Array:
        return getattr(self, name)


class ExtraLoss:
    def __init__(self, options: TrainOptions) -> None:
        self._component = Component("extra loss", options.extra_loss, options.extra_loss_options)
        self._term = self._component.make()

    def __call__(self, outputs: Outputs) -> Float[Array, ""]:
        with blaming(str(self._component)):
            value = jnp.asarray(self._term(outputs), jnp.float32)
        if value.shape:
            raise OsicError(f"{self._component} gave shape {value.shape}, and must give a scalar.")
        return value
