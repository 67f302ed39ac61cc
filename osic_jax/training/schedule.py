"""What happens at which step. Steps count updates made: the first update is made at step 0."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from osic_jax.config import Values


@dataclass(frozen=True)
class Schedule:
    steps_per_epoch: int
    epochs: int
    max_steps: int
    peak_rate: float
    warmup_steps: int
    kind: str
    decay_after: tuple[int, ...]
    decay_factor: float
    frozen_epochs: int | None  # None is for good.
    sampling_increase: float
    sampling_every: int
    validations_per_epoch: int

    @classmethod
    def of(cls, values: Values, images: int) -> "Schedule":
        steps_per_epoch = images // values["train.batch_size"]
        return cls(
            steps_per_epoch=steps_per_epoch,
            epochs=values["train.epochs"],
            max_steps=values["train.max_steps"],
            peak_rate=values["train.learning_rate"],
            warmup_steps=values["train.warmup_steps"] or round(values["train.warmup_epochs"] * steps_per_epoch),
            kind=values["train.schedule"],
            decay_after=values["train.decay_after"],
            decay_factor=values["train.decay_factor"],
            frozen_epochs=None if values["model.backbone.frozen"] else values["train.frozen_epochs"],
            sampling_increase=values["train.sampling_increase"],
            sampling_every=values["train.sampling_every"],
            validations_per_epoch=values["train.validations_per_epoch"],
        )

    @property
    def planned_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def last_step(self) -> int:
        """`max_steps` cuts the schedule short, and doesn't squeeze it."""
        return min(self.planned_steps, self.max_steps or self.planned_steps)

    @property
    def thaw_step(self) -> int:
        """The backbone is frozen before this step."""
        frozen_epochs = self.epochs if self.frozen_epochs is None else self.frozen_epochs
        return frozen_epochs * self.steps_per_epoch

    @property
    def ever_samples(self) -> bool:
        return self.sampling_increase > 0 and self.epochs > self.sampling_every

    def learning_rate(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        warmup = optax.linear_schedule(0, 1, self.warmup_steps)(step + 1) if self.warmup_steps else 1
        if self.kind == "cosine":
            cosine = optax.cosine_decay_schedule(self.peak_rate, max(1, self.planned_steps - self.warmup_steps))
            return jnp.asarray(warmup * cosine(jnp.maximum(step - self.warmup_steps, 0)))
        drops = {epoch * self.steps_per_epoch: self.decay_factor for epoch in self.decay_after}
        return jnp.asarray(warmup * optax.piecewise_constant_schedule(self.peak_rate, drops)(step))

    def sampling_probability(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        rises = jnp.floor_divide(step, self.steps_per_epoch * self.sampling_every)
        return jnp.minimum(self.sampling_increase * rises, 1)

    def validates_at(self, step: int) -> bool:
        def due(step: int) -> int:
            return step * self.validations_per_epoch // self.steps_per_epoch

        return step == self.last_step or due(step) > due(step - 1)
