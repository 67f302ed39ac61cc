"""Picks rematerialisation and micro-batches from the device's memory. Neither changes the update."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from osic_jax.errors import OsicError
from osic_jax.model.inputs import ModelInput
from osic_jax.model.osic import OSIC, OSICConfig
from osic_jax.model.parameters import HEAD, Blueprint
from osic_jax.runs.recipe import Recipe

_TRACED_BATCH = 4096  # So large that the weights among a backward pass's inputs don't count.
_LEFT_BY_REMAT = 0.3  # Of the activations: each block's input, and all of the largest block's.
_SMALLEST_GOOD_PART = 4  # Below so many images a card idles, and recomputing costs less.
_USABLE = 0.9  # The rest is for fragments, library workspaces and the batches in waiting.


class Plan(NamedTuple):
    remat: bool
    micro_batches: int
    estimate: float  # Bytes on each device.


class Sizes(NamedTuple):
    """In bytes. The last two are what the backward pass keeps for an image."""

    state: float
    gradients: float
    encoder: float
    decoder: float


def size_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_fits_memory(shapes: Mapping[str, tuple[int, ...]], trained: Mapping[str, Any], memory: float) -> None:
    """`memory` is that of all devices. A weight that trains has a gradient and two moments beside it."""
    count = sum(map(math.prod, shapes.values()))
    least = 4 * count + 3 * size_of(HEAD.select(trained))
    if least > 2 * memory:  # Twice, to refuse only what no setting could save.
        raise OsicError(
            f"This model has {count / 1e9:,.1f} billion parameters, and training it takes at least "
            f"{least / 1e9:,.0f} GB. Lower --config.model.width, model.hidden or model.decoder.layers."
        )


def encoder_bytes(blueprint: Blueprint[OSIC], recipe: Recipe, trained: Mapping[str, Any], prompt: str = "") -> float:
    """Returns what the backward pass keeps for an image. It is traced, so it holds for a user's components too."""

    def pull_back(params: dict[str, Any], rest: dict[str, Any], inputs: ModelInput) -> Any:
        key = jax.random.key(0)
        return jax.vjp(lambda params: blueprint.bind(rest | params).read(inputs, key).context, params)[1]

    inputs = recipe.abstract_input(_TRACED_BATCH, prompt)
    return size_of(jax.eval_shape(pull_back, dict(trained), blueprint.shapes, inputs)) / _TRACED_BATCH


def decoder_bytes(model: OSICConfig, tokens: int) -> float:
    if model.language_model:
        layers = model.language_model.activations_per_token
    else:
        attention = 2 * model.heads * (tokens + model.backbone.sights[-1][0] ** 2)
        layers = model.decoder_layers * (2 * model.hidden + 16 * model.width + attention)
    return 4 * tokens * (3 * model.vocabulary_size + layers)


def choose_plan(asked: tuple[bool | None, int | None], images: int, sizes: Sizes, memory: float) -> Plan:
    """Returns the quickest plan that fits, or else the smallest. `images` is a device's share of the batch."""
    remat, parts = asked

    def plan(remat: bool, parts: int) -> Plan:
        activations = images // parts * (sizes.encoder * (_LEFT_BY_REMAT if remat else 1) + sizes.decoder)
        return Plan(remat, parts, sizes.state + sizes.gradients * (2 if parts > 1 else 1) + activations)

    counts = [parts] if parts else [count for count in range(1, images + 1) if images % count == 0]
    plans = [plan(each, count) for each in ((False, True) if remat is None else (remat,)) for count in counts]
    plans.sort(key=lambda plan: plan.micro_batches > max(1, images // _SMALLEST_GOOD_PART))
    fitting = (plan for plan in plans if plan.estimate <= _USABLE * memory)
    return next(fitting, min(plans, key=lambda plan: plan.estimate))
