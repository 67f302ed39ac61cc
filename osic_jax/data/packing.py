"""An image's captions, end to end in one row. Rows come in a few lengths, since each length compiles anew."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from osic_jax.text.tokens import SpecialIds


class Packed(NamedTuple):
    inputs: Int[ArrayLike, "*B P"]
    positions: Int[ArrayLike, "*B P"]  # From 0 in each caption.
    targets: Int[ArrayLike, "*B P"]
    weights: Float[ArrayLike, "*B P"]  # Of each target in the loss; 0 in the padding.


def pack(
    captions: Int[np.ndarray, "B N L"],
    length: int,
    weights: Float[np.ndarray, "B N"] | None = None,
    special: SpecialIds = SpecialIds(),
) -> Packed:
    """`captions` holds the tokens to predict, padded. Each row must fit in `length`."""
    image, caption, position = np.nonzero(captions != special.pad)
    column = np.arange(len(image)) - np.searchsorted(image, image)
    inputs = np.where(position == 0, special.start, captions[image, caption, position - 1])
    weight = np.ones(len(image)) if weights is None else weights[image, caption]

    def rows(values: np.ndarray, padding: float, dtype: type = np.int32) -> np.ndarray:
        out: np.ndarray = np.full((len(captions), length), padding, dtype)
        out[image, column] = values
        return out

    targets = captions[image, caption, position]
    return Packed(rows(inputs, special.pad), rows(position, 0), rows(targets, special.pad), rows(weight, 0, np.float32))


def choose_buckets(row_lengths: Int[np.ndarray, "images"], batch_size: int, frozen: bool, slack: int = 0) -> list[int]:
    """Lengths that hold the longest row of certain shares of all batches, and one that holds any.

    A length within `slack` of that last one isn't worth a program.
    """
    # Beside a trained backbone padding costs little, and another compilation costs much.
    shares = (0.5, 0.9) if frozen else (0.9,)
    # A batch's longest row is below the q-th quantile with probability q ** batch_size.
    quantiles = np.quantile(row_lengths, [share ** (1 / batch_size) for share in (*shares, 1)])
    *shorter, longest = sorted({int(-(-quantile // 8) * 8) for quantile in quantiles})
    return [*(length for length in shorter if longest - length > slack), longest]
