"""All that the model is given of a batch of pictures. Loader workers import this, so it needs no JAX."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import ArrayLike, Bool, Float16, Int, UInt8


class ModelInput(NamedTuple):
    """It has either `pixels` or a frozen backbone's `features`. The other fields are for a language model."""

    pixels: UInt8[ArrayLike, "B S S 3"] | None = None
    features: Sequence[Float16[ArrayLike, "B h h c"]] | None = None
    token_mask: Bool[ArrayLike, "B T"] | None = None  # Which of a picture's tokens are read. None is all.
    prompt_ids: Int[ArrayLike, "B K"] | None = None  # Each row has `tokens.PICTURE` where its picture's tokens go.
    prompt_mask: Bool[ArrayLike, "B K"] | None = None  # False in the padding.
