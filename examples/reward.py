"""A reward for self-critical training: CIDEr-D, less a penalty for each pair of words that a caption repeats.

osic --config cpu_scst --config.scst.reward=examples.reward:without_repeats --config.scst.options.fine=0.5
"""

import itertools
from collections.abc import Callable

from osic_jax import CiderD
from osic_jax.data.text import tokenize


def without_repeats(references: list[list[str]], fine: float = 0.2) -> Callable[[list[int], list[str]], list[float]]:
    """`references[i]` holds the captions of training image i."""
    # Without the end token, captions learn to stop in mid-phrase.
    cider = CiderD([[tokenize(text) for text in texts] for texts in references], end_token=True)

    def reward(images: list[int], captions: list[str]) -> list[float]:
        words = [tokenize(caption) for caption in captions]
        pairs = [list(itertools.pairwise(each)) for each in words]
        return [
            score - fine * (len(p) - len(set(p))) for score, p in zip(cider.score(images, words), pairs, strict=True)
        ]

    return reward
