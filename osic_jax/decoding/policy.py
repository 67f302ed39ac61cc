"""What beam search and sampling share: the step function, and the tokens that are never produced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from osic_jax.text.tokens import SpecialIds

BANNED = -1e9  # Finite, so that zero times it is zero.

# step(cache, tokens, position, lineage) -> (logits, cache). `tokens` are the inputs at `position`.
# Row n's input at an earlier position l was given in row lineage[b, n, l], so no cache is ever reordered.
Step = Callable[[Any, Int[Array, "B N"], Int[Array, ""], Int[Array, "B N L"]], tuple[Float[Array, "B N V"], Any]]


class Decoded(NamedTuple):
    tokens: Int[Array, "B N L"]  # Words, then END, then PAD. A caption of L words has no END.
    log_probs: Float[Array, "B N"]
    token_log_probs: Float[Array, "B N L"]  # 0 for a prefix and for padding.


class DecodingTask(NamedTuple):
    step: Step
    cache: Any
    shape: tuple[int, int, int]  # B, N, L
    special: SpecialIds


def ban(
    logits: Float[Array, "*rows V"], position: Int[Array, "*#rows"] | int, special: SpecialIds
) -> Float[Array, "*rows V"]:
    """Rules out the banned tokens, and an end before the first word.

    Whatever learns from decoded captions must score them through this too, or its gradient belongs to
    another distribution than the one they came from.
    """
    token = np.arange(logits.shape[-1])
    too_early = (jnp.asarray(position)[..., None] == 0) & (token == special.end)
    return jnp.where(too_early | np.isin(token, special.banned), BANNED, logits)
