"""All that a training step changes, and what a checkpoint holds of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from osic_jax.model.parameters import Params
from osic_jax.runs.migrations import LIVE_WEIGHTS
from osic_jax.training.optimiser import Optimiser

STARTING_WEIGHTS = "starting_weights"
_FIRST_LOSS_SCALE = 2.0**15
_STEPS_BEFORE_DOUBLING = 2000


class Counters(NamedTuple):
    step: Int[Array, ""]
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]
    finite_in_a_row: Int[Array, ""]
    loss_scale: Float[Array, ""]  # Keeps float16 gradients from underflowing.

    @classmethod
    def of(cls, stored: Mapping[str, float]) -> "Counters":
        values: dict[str, Any] = {name: np.int32(stored.get(name, 0)) for name in cls._fields}
        values["loss_scale"] = np.float32(stored.get("loss_scale", _FIRST_LOSS_SCALE))
        return cls(**values)

    def after(self, finite: Bool[Array, ""], scales_loss: bool) -> "Counters":
        """The loss scale halves at a step that isn't finite, and doubles after many that are."""
        finite_in_a_row = jnp.where(finite, self.finite_in_a_row + 1, 0)
        growth = jnp.where(finite, jnp.where(finite_in_a_row % _STEPS_BEFORE_DOUBLING == 0, 2, 1), 0.5)
        return Counters(
            step=self.step + 1,
            skipped=self.skipped + ~finite,
            skipped_in_a_row=jnp.where(finite, 0, self.skipped_in_a_row + 1),
            finite_in_a_row=finite_in_a_row,
            loss_scale=jnp.maximum(self.loss_scale * growth, 1) if scales_loss else self.loss_scale,
        )


class Frozen(NamedTuple):
    """The weights that a step reads and never changes."""

    params: Params  # Of the model that trains.
    models: dict[str, Params]  # Of each frozen model that the objective names.
    objective: Params | None = None  # The objective's own.


class TrainState(NamedTuple):
    params: Params  # Those that train, as the optimiser packs them. Frozen ones are kept outside.
    statistics: Params  # The model's state that no optimiser changes, such as a batch norm's.
    optimiser: optax.OptState
    average: Params  # The moving average of `params`. Empty without `train.average`.
    start: Params  # `params` as the run began. Empty unless `train.drift_penalty` or the objective needs them.
    counters: Counters
    totals: dict[str, Float[Array, ""]]  # Sums since the last line of the log. They stay on the device till then.

    def weights(self, optimiser: Optimiser) -> Params:
        """Returns the weights that are validated and saved as the model: the average, if there is one."""
        return optimiser.unpack(self.average or self.params) | self.statistics

    def stored_optimiser(self, optimiser: Optimiser) -> dict[str, Any]:
        """Returns what a resume needs besides `weights` and the counters."""
        live = {LIVE_WEIGHTS: optimiser.unpack(self.params)} if self.average else {}
        start = {STARTING_WEIGHTS: optimiser.unpack(self.start)} if self.start else {}
        return optimiser.moments_of(self.optimiser) | live | start


def totals_of(metrics: Sequence[str], stored: Mapping[str, float]) -> dict[str, Any]:
    return {name: np.float32(stored.get(name, 0)) for name in (*metrics, "updates", "gradient_norm")}
