"""Puts the model under the decoding loops."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from osic_jax.config import Config
from osic_jax.config.keys import SEED
from osic_jax.decoding.beam import Guide, beam_search, guided_beam_search
from osic_jax.decoding.nucleus import guided_sample
from osic_jax.decoding.policy import Decoded, DecodingTask
from osic_jax.devices import choose_precision, compiled
from osic_jax.errors import OsicError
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
        decode = recipe.config.decode
        frozen = recipe.config.model.backbone.frozen
        return cls(decode.beam_size, recipe.max_tokens, decode.length_penalty, frozen, recipe.tokenizer.special)


@dataclass(frozen=True)
class Sampling:
    """Draws captions in place of searching for the best. The same seed and pictures, in order, give the same ones."""

    temperature: float = 1.0  # Divides the logits.
    top_p: float = 1.0  # Each token is drawn from the fewest likeliest ones that have this much of the probability.
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise OsicError(f"The temperature must be above 0, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise OsicError(f"Top-p must be above 0 and at most 1, not {self.top_p}.")
        if not SEED.holds(self.seed):
            raise OsicError(f"The seed must be {SEED.text}, not {self.seed}.")


def inference_compute(config: Config, device: Any) -> Compute:
    """On a card the precision is training's, so the two share a feature cache."""
    asked = config.decode.precision
    if asked == "auto" and device.platform != "cpu":
        asked = config.train.precision
    return Compute.on(device, choose_precision(asked, device))


def decoding_task(
    decoder: DecoderLike, image: Any, special: SpecialIds, length: int, rows: int, temperature: float = 1.0
) -> DecodingTask:
    def step(
        cache: Any, tokens: Int[Array, "B N"], position: Int[Array, ""], lineage: Int[Array, "B N L"]
    ) -> tuple[Float[Array, "B N V"], Any]:
        logits, cache = decoder.step(image, cache, tokens, position, lineage)
        return logits / temperature, cache

    shape = (jax.tree.leaves(image)[0].shape[0], rows, length)
    return DecodingTask(step, decoder.empty_cache(image, rows, length), shape, special)


def _task(model: Any, inputs: Array | list[Any], options: SearchOptions) -> DecodingTask:
    if options.frozen and not isinstance(inputs, list):
        inputs = model.features(inputs)
    return decoding_task(model.decoder, model.read(inputs), options.special, options.max_tokens, options.beam_size)


def make_search(bind: Bind, options: SearchOptions, sharding: Any = None) -> Any:
    """A compiled `search(params, pixels or features) -> Decoded`, whose result has `sharding`."""

    def search(params: Any, inputs: Array | list[Any]) -> Decoded:
        return beam_search(_task(bind(params), inputs, options), options.length_penalty)

    return compiled(search, out_shardings=sharding)


def make_guided_search(bind: Bind, options: SearchOptions) -> Any:
    """A compiled `search(params, inputs, guide or None)`, which also gives each token's log-probability."""

    def search(params: Any, inputs: Array | list[Any], guide: Guide | None) -> tuple[Decoded, Float[Array, "B N L"]]:
        return guided_beam_search(_task(bind(params), inputs, options), options.length_penalty, guide)

    return compiled(search)


def make_guided_sampler(bind: Bind, options: SearchOptions) -> Any:
    """As `make_guided_search`, with each picture's number among all that were given, and a `Sampling`'s fields."""

    def draw(
        params: Any,
        inputs: Array | list[Any],
        guide: Guide | None,
        numbers: Int[Array, "B"],
        temperature: Float[Array, ""],
        top_p: Float[Array, ""],
        seed: Int[Array, ""],
    ) -> tuple[Decoded, Float[Array, "B N L"]]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)
        return guided_sample(_task(bind(params), inputs, options), keys, temperature, top_p, guide)

    return compiled(draw)
