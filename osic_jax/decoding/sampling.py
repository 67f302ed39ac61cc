"""Sampling in one compiled loop, whose rule for drawing a token is a function.

Training draws from the model's own distribution. A user's samples add a temperature, top-p (Holtzman et al., 2020)
and a guide.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from osic_jax.decoding.guide import Guide, WrittenText, best_allowed_tokens
from osic_jax.decoding.policy import BANNED, Decoded, DecodingTask, ban

_OUTSIDE_NUCLEUS = -1e4  # Above BANNED, so such a token is still taken if the guide forbids all of the nucleus.


class _Samples(NamedTuple):
    position: Int[Array, ""]
    last: Int[Array, "B N"]
    tokens: Int[Array, "B N L"]
    token_log_probs: Float[Array, "B N L"]
    ended: Bool[Array, "B N"]
    cache: Any
    written: WrittenText | None  # With a guide, each row's text so far.


# rule(logits, samples so far) -> (each row's next token, and with a guide its text with that token).
Rule = Callable[[Float[Array, "B N V"], _Samples], tuple[Int[Array, "B N"], WrittenText | None]]


def _sample_by(rule: Rule, task: DecodingTask, guide: Guide | None = None) -> Decoded:
    """Returns N independent captions of each image. Their log-probabilities are the model's, whatever the rule."""
    step, cache, shape, special = task
    batch, samples, length = shape
    lineage = jnp.broadcast_to(jnp.arange(samples)[:, None], shape)

    def extend(state: _Samples) -> _Samples:
        logits, cache = step(state.cache, state.last, state.position, lineage)
        logits = ban(logits, state.position, special)
        tokens, written = rule(logits, state)
        log_probs = jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, axis=-1)
        if guide:
            forced = state.position < guide.prefix_length
            tokens = jnp.where(forced, guide.prefix[state.position], tokens)
            log_probs = jnp.where(forced, 0, log_probs)
            written = jax.tree.map(lambda old, new: jnp.where(forced, old, new), state.written, written)
        tokens = jnp.where(state.ended, special.pad, tokens)
        return _Samples(
            position=state.position + 1,
            last=tokens,
            tokens=state.tokens.at[:, :, state.position].set(tokens),
            token_log_probs=state.token_log_probs.at[:, :, state.position].set(jnp.where(state.ended, 0, log_probs)),
            ended=state.ended | (tokens == special.end),
            cache=cache,
            written=written,
        )

    start = _Samples(
        position=jnp.int32(0),
        last=jnp.full((batch, samples), special.start, jnp.int32),
        tokens=jnp.full(shape, special.pad, jnp.int32),
        token_log_probs=jnp.zeros(shape, jnp.float32),
        ended=jnp.zeros((batch, samples), bool),
        cache=cache,
        written=guide.start((batch, samples)) if guide else None,
    )
    end = jax.lax.while_loop(lambda state: (state.position < length) & ~state.ended.all(), extend, start)
    return Decoded(end.tokens, end.token_log_probs.sum(-1), end.token_log_probs)


def _locate(weights: Float[Array, "K"], share: Float[Array, ""]) -> Int[Array, ""]:
    """Returns the entry where `share` of the total weight is reached. Rounding never picks one without weight."""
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


def sample(task: DecodingTask, keys: Key[Array, "B"]) -> Decoded:
    """Draws N captions of each image from the model's distribution, with that image's key."""
    _, samples, length = task.shape
    uniform = jax.vmap(lambda key: jax.random.uniform(key, (length, samples, 2)), out_axes=1)(keys)
    return _sample_by(lambda logits, state: (draw_rows(logits, uniform[state.position]), None), task)


def nucleus(
    logits: Float[Array, "B N V"], temperature: Float[ArrayLike, ""], top_p: Float[ArrayLike, ""]
) -> Float[Array, "B N V"]:
    """Keeps the fewest likeliest tokens whose probabilities, at that temperature, add up to `top_p`."""
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature
    ordered = -jnp.sort(-scaled, axis=-1)
    probabilities = jax.nn.softmax(ordered)
    is_needed = (probabilities.cumsum(-1) - probabilities < top_p) | jnp.equal(top_p, 1)
    least = jnp.where(is_needed, ordered, 0).min(-1, keepdims=True)
    kept = jnp.where(scaled >= least, scaled, scaled + _OUTSIDE_NUCLEUS)
    return jnp.where(logits > BANNED / 2, jnp.maximum(kept, BANNED / 4), BANNED)


def sample_nucleus(
    task: DecodingTask,
    keys: Key[Array, "B"],
    temperature: Float[ArrayLike, ""],
    top_p: Float[ArrayLike, ""],
    guide: Guide | None = None,
) -> Decoded:
    """Draws as `sample` does, from the tokens of the `nucleus` that the guide allows."""

    def rule(logits: Float[Array, "B N V"], state: _Samples) -> tuple[Int[Array, "B N"], WrittenText | None]:
        # The best token under Gumbel noise is a sample, and the best allowed one is a sample of the allowed.
        noise = jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, state.position), logits.shape[1:]))(keys)
        noisy = nucleus(logits, temperature, top_p) + noise
        if not (guide and state.written):
            return noisy.argmax(-1), None
        free = ~state.ended & (state.position >= guide.prefix_length)
        best = jax.tree.map(lambda x: x[:, :, 0], best_allowed_tokens(noisy, 1, state.written, guide.rules, free))
        return best.tokens, best.written

    return _sample_by(rule, task, guide)
