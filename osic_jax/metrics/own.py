"""A user's own metrics: `measure(captions, references, images)` gives a float, or one for each image, by name."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from osic_jax.config import Component, blaming
from osic_jax.errors import OsicError
from osic_jax.metrics import SCORES
from osic_jax.metrics.paired import Tally


def load_own(names: Sequence[str]) -> dict[Component, Any]:
    return {component: component.load() for component in (Component("metric", name) for name in names)}


def measure_own(
    names: Sequence[str],
    captions: Sequence[str],
    references: Sequence[Sequence[str]],
    images: Sequence[Any],
    taken: Collection[str] = (),
) -> dict[str, dict[str, float | Tally | None]]:
    """Returns each metric's scores, with None for one that isn't finite."""
    taken = {*SCORES, *taken, "metrics"}
    gave = {}
    for component, measure in load_own(names).items():
        with blaming(str(component)):
            found = measure(list(captions), [list(texts) for texts in references], list(images))
        if not isinstance(found, Mapping) or not all(
            isinstance(name, str) and _is_score(value, len(captions)) for name, value in found.items()
        ):
            raise OsicError(
                f"{component} must give {{name: float}} or {{name: [a float for each image]}}, not {found!r:.100}."
            )
        if repeated := found.keys() & taken:
            raise OsicError(f"{component} gives {min(repeated)}, which is taken. Give it another name.")
        gave[component.name] = {name: _summed_up(value) for name, value in found.items()}
        taken = {*taken, *found}
    return gave


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _is_score(value: Any, images: int) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1
    return len(value) == images and all(map(_is_number, value)) if is_list else _is_number(value)


def _summed_up(value: Any) -> float | Tally | None:
    """Returns a metric's score. If it has a value for each image, that is the mean of the finite ones."""
    if _is_number(value):
        return float(value) if math.isfinite(value) else None
    values = np.array([float(each) for each in value])
    finite = np.isfinite(values)
    return Tally.of_ratio(np.where(finite, values, 0), finite.astype(float)) if finite.any() else None
