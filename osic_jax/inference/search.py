"""Puts the model under the decoding loops."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Float, Int

from osic_jax.config import Config
from osic_jax.config.keys import SEED
from osic_jax.console import warn
from osic_jax.decoding.beam import beam_search
from osic_jax.decoding.guide import Guide
from osic_jax.decoding.policy import Decoded, DecodingTask
from osic_jax.decoding.sampling import sample_nucleus
from osic_jax.devices import choose_precision, compiled
from osic_jax.errors import OsicError
from osic_jax.inference.ensemble import EnsembleModel
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.inputs import ModelInput
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC, Encoded
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SpecialIds

Bind = Callable[[Any], OSIC | EnsembleModel]  # From weights to a model, or to an ensemble.
Inspect = Callable[[Any, Encoded, Decoded], Any]  # Of a model and what it made of a batch.


@dataclass(frozen=True)
class SearchOptions:
    beam_size: int
    max_tokens: int
    length_penalty: float
    special: SpecialIds

    @classmethod
    def of(cls, recipe: Recipe) -> "SearchOptions":
        decode = recipe.config.decode
        return cls(decode.beam_size, recipe.max_tokens, decode.length_penalty, recipe.tokenizer.special)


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


class Draws(NamedTuple):
    """A `Sampling` for one batch. It is data, so one compiled program serves every setting."""

    numbers: Int[ArrayLike, "B"]  # Each picture's place among all that were given.
    temperature: Float[ArrayLike, ""]
    top_p: Float[ArrayLike, ""]
    seed: Int[ArrayLike, ""]


@functools.cache  # So that it warns once.
def int8_compute(device: Any) -> Compute:
    if device.platform != "cpu":
        warn("int8 is made for a CPU. On a GPU we have not timed it, and float16 is probably faster.")
    elif jax.version.__version_info__ < (0, 12):
        warn(
            f"Under jax {jax.__version__}, int8 is slower than float32 on a CPU. It needs jax 0.12, which needs "
            "Python 3.12 or newer: install osic-jax again under such a Python."
        )
    return Compute(int8=True)


def inference_compute(config: Config, device: Any) -> Compute:
    """Returns how to compute captions. On a GPU `auto` is training's precision, so they share a feature cache."""
    asked = config.decode.precision
    if asked == "int8":
        return int8_compute(device)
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


def make_search(bind: Bind, options: SearchOptions, sharding: Any = None, inspect: Inspect | None = None) -> Any:
    """Returns a compiled `search(params, inputs) -> Decoded`, whose result has `sharding`.

    It also takes a `guide`. It is beam search, unless it is given `draws`. With `inspect`, it returns what that
    makes of the search too.
    """

    def search(
        params: Any, inputs: ModelInput | list[ModelInput], guide: Guide | None = None, draws: Draws | None = None
    ) -> Any:
        model: Any = bind(params)
        encoded = model.read(inputs)
        task = decoding_task(model.decoder, encoded.context, options.special, options.max_tokens, options.beam_size)
        if draws is None:
            decoded = beam_search(task, options.length_penalty, guide)
        else:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(draws.seed), draws.numbers)
            decoded = sample_nucleus(task, keys, draws.temperature, draws.top_p, guide)
        return (decoded, inspect(model, encoded, decoded)) if inspect else decoded

    return compiled(search, out_shardings=sharding)
