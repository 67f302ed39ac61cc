"""A further term of the loss: the z-loss, which keeps the logits from drifting, as they can in 16 bits.

osic --config cpu_xe --config.data.path=FOLDER \\
    --config.train.extra_loss=examples.extra_loss:z_loss --config.train.extra_loss_options.weight=1e-3
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float


def z_loss(weight: float = 1e-4) -> Callable[[Any], Float[Array, ""]]:
    def term(outputs: Any) -> Float[Array, ""]:
        """`outputs.weights` is 1 for a token and 0 for padding."""
        squared = jax.nn.logsumexp(outputs.logits, axis=-1) ** 2
        return weight * (squared * outputs.weights).sum() / outputs.weights.sum()

    return term
