"""Whether a picture is like those that a model learnt from, by its frozen backbone's features.

The mean features of the training pictures lie near a subspace of a few directions. A picture's distance is the sine of
its angle to that subspace, and is measured against the distances of training pictures that were left out of the fit.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

FEWEST_PICTURES, MOST_PICTURES = 40, 2000  # To fit a subspace to.
UNFAMILIAR = 0.5  # A familiarity below this.
_DIRECTIONS = 96
_FOLDS = 5
_MOST_SUBSPACES = 8


def summarise(sight: Any) -> Any:
    """From the last sight, [B, h, h, c] in NumPy or JAX, to one vector for each picture."""
    return sight.astype("float32").mean((1, 2))


def _unit(summaries: Float[np.ndarray, "*n c"]) -> Float[np.ndarray, "*n c"]:
    return summaries / np.maximum(np.linalg.norm(summaries, axis=-1, keepdims=True), 1e-12)


def _directions(units: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "k c"]:
    count = max(1, min(_DIRECTIONS, len(units) // 4, units.shape[1] // 2))
    return np.linalg.eigh(units.T @ units)[1][:, -count:].T.astype(np.float16)


def _distances(units: Float[np.ndarray, "*n c"], directions: Float[np.ndarray, "k c"]) -> Float[np.ndarray, "*n"]:
    return np.linalg.norm(units - units @ directions.T @ directions, axis=-1)


class _Subspace(NamedTuple):
    directions: Float[np.ndarray, "k c"]
    usual: float  # The median distance of a training picture,
    far: float  # and the 95th percentile.


class Familiar(NamedTuple):
    """It has a subspace for the model's own training pictures, and one for those of each model that it came from."""

    subspaces: Sequence[_Subspace] = ()

    def including(self, summaries: Float[np.ndarray, "n c"]) -> "Familiar":
        units = _unit(summaries)
        fold = np.arange(len(units)) % _FOLDS
        left_out = [_distances(units[fold == n], _directions(units[fold != n])) for n in range(_FOLDS)]
        usual, far = np.quantile(np.concatenate(left_out), [0.5, 0.95]).tolist()
        first, later = self.subspaces[:1], self.subspaces[1:]
        return Familiar([*first, *later[2 - _MOST_SUBSPACES :], _Subspace(_directions(units), usual, far)])

    def familiarity(self, summary: Float[np.ndarray, "c"]) -> float:
        """Returns 1 up to the distance `far`. From there it falls to 0, over a length of `far` - `usual`."""
        beyond = (
            (_distances(_unit(summary), directions) - far) / max(far - usual, 1e-3)
            for directions, usual, far in self.subspaces
        )
        return float(np.clip(1 - min(beyond), 0, 1))

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"usual": usual, "far": far, "directions": base64.b64encode(directions.astype("<f2").tobytes()).decode()}
            for directions, usual, far in self.subspaces
        ]

    @classmethod
    def from_json(cls, stored: Sequence[Mapping[str, Any]], channels: int) -> "Familiar":
        def subspace(each: Mapping[str, Any]) -> _Subspace:
            directions = np.frombuffer(base64.b64decode(each["directions"]), "<f2").reshape(-1, channels)
            return _Subspace(directions, float(each["usual"]), float(each["far"]))

        return cls(list(map(subspace, stored)))
