"""Packs drawn captions end to end on the device, and spares the decoder the padding after them.

A row has room for captions of the greatest length, and drawn ones take about half of that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from osic_jax.data.packing import Packed
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SpecialIds

_MEASURED_IMAGES = 500
_MARGINS = (1.15, 1.5)  # Over a row of the references' mean length.


def pack_drawn(tokens: Int[Array, "B N L"], weights: Float[Array, "B N"], special: SpecialIds) -> Packed:
    """Packs as `packing.pack` does, on the device, into rows of N * L."""
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[-1]), tokens.shape)
    inputs = jnp.where(positions == 0, special.start, jnp.roll(tokens, 1, -1))
    real = tokens != special.pad
    order = jnp.argsort(~real.reshape(len(tokens), -1), stable=True)
    columns = (inputs, positions * real, tokens, weights[..., None] * real)
    return Packed(*(jnp.take_along_axis(x.reshape(order.shape), order, 1) for x in columns))


def row_lengths(recipe: Recipe, references: Sequence[Sequence[str]]) -> list[int]:
    """Returns the lengths to compile for, from the shortest to one that holds any row."""
    config = recipe.config
    texts = [text for texts in references[:: max(1, len(references) // _MEASURED_IMAGES)] for text in texts]
    usual = config.scst.samples * np.mean([len(recipe.tokenizer.targets(t, config.data.max_words)) for t in texts])
    longest = config.scst.samples * recipe.max_tokens
    return sorted({longest, *(min(longest, round(margin * usual)) for margin in _MARGINS)})


def loss_on_shortest_rows(
    loss: Callable[..., Any], operands: tuple[Any, ...], rows: Packed, lengths: Sequence[int], special: SpecialIds
) -> tuple[Float[Array, ""], Any]:
    """Returns `loss(*operands, rows)`, a loss and metrics, on the first of `lengths` that holds every row.

    The first operand is a module, and the others are arrays.
    """
    if len(lengths) == 1:
        return loss(*operands, rows)
    graph, params, *rest = nnx.split(operands[0], nnx.Param, ...)
    inputs = (params, *operands[1:])

    def cut_to(length: int, inputs: Any) -> Any:
        module = nnx.merge(graph, inputs[0], *rest)
        return loss(module, *inputs[1:], jax.tree.map(lambda x: x[:, :length], rows))

    # Each branch takes its own gradient. Differentiating the switch would fill the others' residuals with zeros.
    branches = [jax.value_and_grad(functools.partial(cut_to, length), has_aux=True) for length in lengths]
    longest = jnp.sum(rows.targets != special.pad, axis=1).max()
    constants = jax.lax.stop_gradient(inputs)
    (value, metrics), gradients = jax.lax.switch((longest > jnp.array(lengths)).sum(), branches, constants)
    # This has the loss's value and its gradient.
    return value + optax.tree.vdot(gradients, optax.tree.sub(inputs, constants)), metrics
