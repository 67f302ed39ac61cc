"""Whether two systems differ by more than the choice of images explains: the paired bootstrap (Koehn, 2004)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_INTERVAL_RESAMPLES = 2000
_DRAWN_AT_ONCE = 1 << 21  # Images. It bounds memory.


class Tally(NamedTuple):
    """A score, with what it takes to compute it for any other choice of the same images.

    BLEU and METEOR are not means over images: `formula` gives them from the sums of the images' `counts`.
    """

    score: float
    counts: Float[np.ndarray, "n k"]
    formula: Callable[[Float[np.ndarray, "*sets k"]], Float[np.ndarray, "*sets"]]

    @classmethod
    def of_mean(cls, values: Float[np.ndarray, "n"]) -> "Tally":
        return cls(float(values.mean()), values[:, None], lambda sums: sums[..., 0] / len(values))

    @classmethod
    def of_ratio(cls, numerators: Float[np.ndarray, "n"], denominators: Float[np.ndarray, "n"]) -> "Tally":
        """Tallies the ratio of the two sums, which is 0 where the second is."""

        def ratio(sums: Float[np.ndarray, "*sets 2"]) -> Float[np.ndarray, "*sets"]:
            return sums[..., 0] / np.where(sums[..., 1] > 0, sums[..., 1], 1)

        counts = np.stack([numerators, denominators], axis=1).astype(float)
        return cls(float(ratio(counts.sum(0))), counts, ratio)

    def resampled(self, resamples: int) -> Float[np.ndarray, "resamples"]:
        """Returns the score of each resample of the images. The draws are seeded, and the same for every tally."""
        rng = np.random.default_rng(0)
        images = len(self.counts)
        step = max(1, _DRAWN_AT_ONCE // images)
        sizes = (min(step, resamples - start) for start in range(0, resamples, step))
        return np.concatenate([self.formula(_times_drawn(rng, size, images) @ self.counts) for size in sizes])

    def interval(self) -> list[float]:
        """Returns the 95% interval."""
        return np.percentile(self.resampled(_INTERVAL_RESAMPLES), [2.5, 97.5]).tolist()


class Difference(NamedTuple):
    difference: float
    low: float  # With `high`, the 95% interval.
    high: float
    p: float  # Two-sided.


def paired_difference(ours: Tally, theirs: Tally, resamples: int = 10_000) -> Difference:
    """Returns a paired bootstrap's difference. Both tallies have the same images in the same order."""
    differences = (ours.resampled(resamples) - theirs.resampled(resamples)).round(9)  # Rounding must not break a tie.
    low, high = np.percentile(differences, [2.5, 97.5]).tolist()
    beyond_zero = int(min((differences <= 0).sum(), (differences >= 0).sum()))
    return Difference(ours.score - theirs.score, low, high, min(1.0, 2 * (beyond_zero + 1) / (resamples + 1)))


def _times_drawn(rng: np.random.Generator, sets: int, images: int) -> Float[np.ndarray, "sets images"]:
    drawn = rng.integers(images, size=(sets, images)) + images * np.arange(sets)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)
