"""Puts the model under the decoding loops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from osic_jax.config import Config
from osic_jax.decoding.beam import Guide, beam_search, guided_beam_search
from osic_jax.decoding.policy import Decoded, Problem
from osic_jax.devices import choose_precision, compiled
from osic_jax.inference.ensemble import Bound
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SpecialIds

Bind = Callable[[Any], OSIC | Bound]  # From weights to a model, or to an ensemble.


@dataclass(frozen=True)
class SearchOptions:
    beam_size: int
    max_tokens: int
    length_penalty: float
    frozen: bool  # The model learnt from float16 features, so it is given the same.
    special: SpecialIds

    @classmethod
    def of(cls, recipe: Recipe) -> "SearchOptions":
        config, decode = recipe.config, recipe.config.decode
        frozen = config.model.backbone.frozen
        return cls(decode.beam_size, recipe.max_tokens, decode.length_penalty, frozen, recipe.tokenizer.special)


def inference_compute(config: Config, device: Any) -> Compute:
    """On a card the precision is training's, so the two share a feature cache."""
    asked = config.decode.precision
    if asked == "auto" and device.platform != "cpu":
        asked = config.train.precision
    return Compute.on(device, choose_precision(asked, device))


def decoding_problem(
    decoder: DecoderLike, image: Any, special: SpecialIds, length: int, rows: int, temperature: float = 1.0
) -> Problem:
    def step(
        cache: Any, tokens: Int[Array, "B N"], position: Int[Array, ""], lineage: Int[Array, "B N L"]
    ) -> tuple[Float[Array, "B N V"], Any]:
        logits, cache = decoder.step(image, cache, tokens, position, lineage)
        return logits / temperature, cache

    shape = (jax.tree.leaves(image)[0].shape[0], rows, length)
    return Problem(step, decoder.empty_cache(image, rows * length), shape, special)


def _problem(model: Any, inputs: Array | list[Any], options: SearchOptions) -> Problem:
    if options.frozen and not isinstance(inputs, list):
        inputs = model.features(inputs)
    return decoding_problem(model.decoder, model.read(inputs), options.special, options.max_tokens, options.beam_size)


def make_search(bind: Bind, options: SearchOptions, sharding: Any = None) -> Any:
    """A compiled `search(params, pixels or features) -> Decoded`, whose result has `sharding`."""

    def search(params: Any, inputs: Array | list[Any]) -> Decoded:
        return beam_search(_problem(bind(params), inputs, options), options.length_penalty)

    return compiled(search, out_shardings=sharding)


def make_guided_search(bind: Bind, options: SearchOptions) -> Any:
    """A compiled `search(params, inputs, guide or None)`, which also gives each token's log-probability."""

    def search(params: Any, inputs: Array | list[Any], guide: Guide | None) -> tuple[Decoded, Float[Array, "B N L"]]:
        return guided_beam_search(_problem(bind(params), inputs, options), options.length_penalty, guide)

    return compiled(search)
