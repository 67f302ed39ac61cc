"""Sampled captions for a user: with a temperature, top-p (Holtzman et al., 2020), and beam search's guide."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from osic_jax.decoding.beam import Guide, best_allowed_words
from osic_jax.decoding.policy import BANNED, Decoded, DecodingTask, ban
from osic_jax.decoding.word_rules import WrittenText

_OUTSIDE_NUCLEUS = -1e4  # Above BANNED, so such a token is still taken if the guide forbids all of the nucleus.


class _Samples(NamedTuple):
    position: Int[Array, ""]
    last: Int[Array, "B N"]
    tokens: Int[Array, "B N L"]
    gains: Float[Array, "B N L"]
    ended: Bool[Array, "B N"]
    cache: Any
    written: WrittenText | None


def nucleus(
    logits: Float[Array, "B N V"], temperature: Float[ArrayLike, ""], top_p: Float[ArrayLike, ""]
) -> Float[Array, "B N V"]:
    """Logits of the fewest likeliest tokens whose probabilities, at that temperature, add up to `top_p`."""
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature
    ordered = -jnp.sort(-scaled, axis=-1)
    probabilities = jax.nn.softmax(ordered)
    is_needed = (probabilities.cumsum(-1) - probabilities < top_p) | jnp.equal(top_p, 1)
    least = jnp.where(is_needed, ordered, 0).min(-1, keepdims=True)
    kept = jnp.where(scaled >= least, scaled, scaled + _OUTSIDE_NUCLEUS)
    return jnp.where(logits > BANNED / 2, jnp.maximum(kept, BANNED / 4), BANNED)


def guided_sample(
    task: DecodingTask,
    keys: Key[Array, "B"],
    temperature: Float[ArrayLike, ""],
    top_p: Float[ArrayLike, ""],
    guide: Guide | None = None,
) -> tuple[Decoded, Float[Array, "B N L"]]:
    """N independent captions of each image, and each token's log-probability under the model as it is."""
    step, cache, shape, special = task
    batch, samples, length = shape
    lineage = jnp.broadcast_to(jnp.arange(samples)[:, None], shape)

    def extend(state: _Samples) -> _Samples:
        logits, cache = step(state.cache, state.last, state.position, lineage)
        logits = ban(logits, state.position, special)
        # The best token under Gumbel noise is a sample, and the best allowed one is a sample of the allowed.
        noise = jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, state.position), logits.shape[1:]))(keys)
        noisy = nucleus(logits, temperature, top_p) + noise
        words = noisy.argmax(-1)
        written = state.written
        is_certain = state.ended
        if guide and written:
            forced = state.position < guide.prefix_length
            is_certain |= forced
            _, allowed, after = best_allowed_words(noisy, 1, written, guide.rules, ~is_certain)
            words = jnp.where(forced, guide.prefix[state.position], allowed[..., 0])
            written = jax.tree.map(lambda old, new: jnp.where(forced, old, new[:, :, 0]), written, after)
        gains = jnp.take_along_axis(jax.nn.log_softmax(logits), words[..., None], -1)[..., 0]
        words = jnp.where(state.ended, special.pad, words)
        return _Samples(
            position=state.position + 1,
            last=words,
            tokens=state.tokens.at[:, :, state.position].set(words),
            gains=state.gains.at[:, :, state.position].set(jnp.where(is_certain, 0, gains)),
            ended=state.ended | (words == special.end),
            cache=cache,
            written=written,
        )

    start = _Samples(
        position=jnp.int32(0),
        last=jnp.full((batch, samples), special.start, jnp.int32),
        tokens=jnp.full(shape, special.pad, jnp.int32),
        gains=jnp.zeros(shape, jnp.float32),
        ended=jnp.zeros((batch, samples), bool),
        cache=cache,
        written=jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, samples, *x.shape)), guide and guide.written),
    )
    end = jax.lax.while_loop(lambda state: (state.position < length) & ~state.ended.all(), extend, start)
    return Decoded(end.tokens, end.gains.sum(-1)), end.gains
