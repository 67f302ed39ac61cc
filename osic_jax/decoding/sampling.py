"""Ancestral sampling in one compiled loop."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from osic_jax.decoding.policy import Decoded, DecodingTask, ban


def _locate(weights: Float[Array, "K"], share: Float[Array, ""]) -> Int[Array, ""]:
    """The entry in which `share` of the total weight is reached. Rounding never picks one without weight."""
    reached = jnp.cumsum(weights)
    index = jnp.arange(len(weights))
    last = jnp.where(weights > 0, index, 0).max()
    return jnp.where((reached > share * reached[-1]) & (weights > 0), index, last).min()


def draw(logits: Float[Array, "V"], uniform: Float[Array, "2"]) -> Int[Array, ""]:
    """Picks a block of words by its probability, and then a word in it.

    That takes two random numbers, where `jax.random.categorical` takes one for every word.
    """
    block_size = math.isqrt(len(logits) - 1) + 1
    weights = jnp.pad(jnp.exp(logits - logits.max()), (0, -len(logits) % block_size)).reshape(-1, block_size)
    block = _locate(weights.sum(-1), uniform[0])
    return block * block_size + _locate(weights[block], uniform[1])


draw_rows = jax.vmap(jax.vmap(draw))  # Over images, and over each one's samples.


class _Samples(NamedTuple):
    position: Int[Array, ""]
    last: Int[Array, "B N"]
    tokens: Int[Array, "B N L"]
    log_probs: Float[Array, "B N"]
    ended: Bool[Array, "B N"]
    cache: Any


def sample(task: DecodingTask, keys: Key[Array, "B"]) -> Decoded:
    """N independent captions of each image, from that image's key."""
    step, cache, shape, special = task
    batch, samples, length = shape
    uniform = jax.vmap(lambda key: jax.random.uniform(key, (length, samples, 2)), out_axes=1)(keys)
    lineage = jnp.broadcast_to(jnp.arange(samples)[:, None], shape)

    def extend(state: _Samples) -> _Samples:
        logits, cache = step(state.cache, state.last, state.position, lineage)
        logits = ban(logits, state.position, special)
        words = draw_rows(logits, uniform[state.position])
        gains = jnp.take_along_axis(logits, words[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, axis=-1)
        words = jnp.where(state.ended, special.pad, words)
        return _Samples(
            position=state.position + 1,
            last=words,
            tokens=state.tokens.at[:, :, state.position].set(words),
            log_probs=state.log_probs + jnp.where(state.ended, 0, gains),
            ended=state.ended | (words == special.end),
            cache=cache,
        )

    start = _Samples(
        position=jnp.int32(0),
        last=jnp.full((batch, samples), special.start, jnp.int32),
        tokens=jnp.full(shape, special.pad, jnp.int32),
        log_probs=jnp.zeros((batch, samples), jnp.float32),
        ended=jnp.zeros((batch, samples), bool),
        cache=cache,
    )
    end = jax.lax.while_loop(lambda state: (state.position < length) & ~state.ended.all(), extend, start)
    return Decoded(end.tokens, end.log_probs)
