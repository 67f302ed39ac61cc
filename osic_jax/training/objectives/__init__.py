"""The stages of training. A new one subclasses `Objective`, and is listed here and in the config's `STAGES`."""

from osic_jax.training.objectives.base import Objective
from osic_jax.training.objectives.scst import SelfCritical
from osic_jax.training.objectives.xe import CrossEntropy

__all__ = ["OBJECTIVES", "Objective"]

OBJECTIVES: dict[str, type[Objective]] = {"xe": CrossEntropy, "scst": SelfCritical}
