"""What training minimises: a built-in objective by name, or a user's own subclass of `Objective`."""

from osic_jax.config import Component, blaming, is_code
from osic_jax.config.sections import TrainOptions
from osic_jax.errors import OsicError
from osic_jax.training.objectives.base import Objective, TrainingTask
from osic_jax.training.objectives.scst import SelfCritical
from osic_jax.training.objectives.xe import CrossEntropy

_BUILT_IN: dict[str, type[Objective]] = {"xe": CrossEntropy, "scst": SelfCritical}


def _class_of(options: TrainOptions) -> type[Objective]:
    if not is_code(options.objective):
        return _BUILT_IN[options.objective]
    component = Component("objective", options.objective)
    found = component.load()
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise OsicError(f"{component} must be a subclass of osic_jax.Objective, such as osic_jax.CrossEntropy.")
    return found


def frozen_model_names(options: TrainOptions) -> dict[str, str]:
    """Returns the MODEL that each of the objective's `model_options` names."""
    given = dict(options.objective_options)
    wanted = _class_of(options).model_options
    for name in wanted:
        if not isinstance(given.get(name), str):
            raise OsicError(f"{options.objective} needs --config.train.objective_options.{name}=MODEL.")
    return {name: given[name] for name in wanted}


def make_objective(task: TrainingTask) -> Objective:
    options = task.recipe.config.train
    if not is_code(options.objective):
        return _BUILT_IN[options.objective](task)
    with blaming(f"The objective {options.objective}"):
        return _class_of(options)(task, **dict(options.objective_options))
