"""All that the model is given of a batch of pictures. Loader workers import this, so it needs no JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float16, Int, UInt8


class ModelInput(NamedTuple):
    """It has either `pixels` or a frozen backbone's `features`. With a `tile_mask`, those have an axis of tiles."""

    pixels: UInt8[ArrayLike, "B *tiles S S 3"] | None = None
    features: Sequence[Float16[ArrayLike, "B *tiles h h c"]] | None = None
    tile_mask: Bool[ArrayLike, "B tiles"] | None = None  # A picture's own tiles come first, and then padding.
    prompt_ids: Int[ArrayLike, "B K"] | None = None  # For a language model. It has a `tokens.PICTURE` for each tile.
    prompt_mask: Bool[ArrayLike, "B K"] | None = None  # False in the padding, which comes last.


class Prompts(NamedTuple):
    """The prompts of a list of pictures, each different one held once."""

    ids: Int[np.ndarray, "prompts K"]
    lengths: Int[np.ndarray, "prompts"]
    rows: Int[np.ndarray, "pictures"]

    def of(self, pictures: Sequence[int]) -> tuple[Int[np.ndarray, "B K"], Bool[np.ndarray, "B K"]]:
        """Returns the `prompt_ids` and the `prompt_mask` of these pictures."""
        rows = self.rows[list(pictures)]
        return self.ids[rows], np.arange(self.ids.shape[1]) < self.lengths[rows, None]
