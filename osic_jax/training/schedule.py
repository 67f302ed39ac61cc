"""What happens at which step. Steps count updates made: the first update is made at step 0."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from osic_jax.config import Config
from osic_jax.config.keys import LARGEST
from osic_jax.config.sections import TrainOptions
from osic_jax.errors import OsicError


@dataclass(frozen=True)
class Schedule:
    options: TrainOptions
    steps_per_epoch: int
    unfreeze_step: int  # The backbone is frozen before it.

    @classmethod
    def of(cls, config: Config, images: int) -> "Schedule":
        train = config.train
        steps_per_epoch = images // config.train.batch_size
        for name in ("epochs", "warmup_epochs", "sampling_every"):
            if getattr(train, name) * steps_per_epoch > LARGEST:
                raise OsicError(f"train.{name}={getattr(train, name):,} comes to more than {LARGEST:,} steps.")
        frozen_epochs = train.epochs if config.model.backbone.frozen else train.frozen_epochs
        return cls(train, steps_per_epoch, frozen_epochs * steps_per_epoch)

    @property
    def warmup_steps(self) -> int:
        return self.options.warmup_steps or round(self.options.warmup_epochs * self.steps_per_epoch)

    @property
    def planned_steps(self) -> int:
        return self.options.epochs * self.steps_per_epoch

    @property
    def last_step(self) -> int:
        """`max_steps` cuts the schedule short, and doesn't squeeze it."""
        return min(self.planned_steps, self.options.max_steps or self.planned_steps)

    @property
    def ever_samples(self) -> bool:
        return self.options.sampling_increase > 0 and self.options.epochs > self.options.sampling_every

    def learning_rate(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        options = self.options
        peak = options.learning_rate
        warmup = optax.linear_schedule(0, 1, self.warmup_steps)(step + 1) if self.warmup_steps else 1
        if options.schedule == "cosine":
            cosine = optax.cosine_decay_schedule(peak, max(1, self.planned_steps - self.warmup_steps))
            return jnp.asarray(warmup * cosine(jnp.maximum(step - self.warmup_steps, 0)))
        drops = {n * self.steps_per_epoch: options.decay_factor for n in options.decay_after if n < options.epochs}
        return jnp.asarray(warmup * optax.piecewise_constant_schedule(peak, drops)(step))

    def sampling_probability(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        rises = jnp.floor_divide(step, self.steps_per_epoch * self.options.sampling_every)
        return jnp.minimum(self.options.sampling_increase * rises, 1)

    def average_decay(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        """Random first weights are forgotten quickly. A trained model's are worth staying near."""
        limit = 1 if self.options.init_from else (1 + step) / (10 + step)
        return jnp.minimum(self.options.average, limit)

    def validates_at(self, step: int) -> bool:
        def due(step: int) -> int:
            return step * self.options.validations_per_epoch // self.steps_per_epoch

        # CIDEr is blind to a style that all the references share, so it might prefer an average that hasn't learnt it.
        average = self.options.average
        is_mostly_the_start = self.options.init_from and average and step * (1 - average) < 2
        return step == self.last_step or (due(step) > due(step - 1) and not is_mostly_the_start)
