"""Which tokens of one text stand for which of another, by IBM Model 1 (Brown et al., 1993)."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_ROUNDS = 5
_NOTHING = -1  # In every source, for the targets that translate none of its tokens.


class Links(NamedTuple):
    sources: Int[np.ndarray, "links"]
    targets: Int[np.ndarray, "links"]
    counts: Float[np.ndarray, "links"]  # How often the target is expected to stand for the source.


def align(pairs: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Links:
    """Each pair is a source text and a target text that say much the same."""
    places = [(target, [*sources, _NOTHING]) for sources, targets in pairs for target in targets]
    # An entry for each source token that each place in a target text may stand for.
    place = np.repeat(np.arange(len(places)), [len(sources) for _, sources in places])
    source = np.array([source for _, sources in places for source in sources], int) - _NOTHING
    target = np.array([target for target, _ in places], int)[place]
    size = target.max(initial=0) + 1
    keys, link = np.unique(source * size + target, return_inverse=True)
    sources, targets = np.divmod(keys, size)

    probabilities = np.ones(len(keys))  # Of each link's target, given its source.
    for _ in range(_ROUNDS):
        shares = probabilities[link]
        counts = np.bincount(link, shares / np.bincount(place, shares)[place])
        probabilities = counts / np.bincount(sources, counts)[sources]
    real = sources > 0
    return Links(sources[real] + _NOTHING, targets[real], counts[real])
