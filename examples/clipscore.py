"""A metric that looks at the pictures: CLIPScore's formula, on SigLIP's embeddings.

    osic eval --model RUN --metrics examples.clipscore:clipscore

SigLIP's cosines are not CLIP's, so these scores don't compare with published ones. `--metrics match` gives those.
"""

from collections.abc import Sequence

import numpy as np

from osic_jax import ImageSource
from osic_jax.metrics.match import open_matcher

MODEL = "google/siglip-base-patch16-224"
PROMPT, WEIGHT = "A photo depicts ", 2.5  # Hessel et al., 2021.


def clipscore(captions: list[str], references: list[list[str]], images: Sequence[ImageSource]) -> dict[str, np.ndarray]:
    matcher = open_matcher(MODEL)
    cosines = (matcher.texts([PROMPT + caption for caption in captions]) * matcher.pictures(images)).sum(-1)
    return {"CLIPScore (SigLIP)": 100 * WEIGHT * np.maximum(cosines, 0)}
