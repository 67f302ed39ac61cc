"""Batched beam search in one compiled loop. A finished caption keeps its place in the beam while it earns it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from osic_jax.decoding.guide import Guide, WrittenText, best_allowed_tokens, best_tokens
from osic_jax.decoding.policy import BANNED, Decoded, DecodingTask, ban


class _Beams(NamedTuple):
    position: Int[Array, ""]
    last: Int[Array, "B N"]
    tokens: Int[Array, "B N L"]
    token_log_probs: Float[Array, "B N L"]
    lineage: Int[Array, "B N L"]
    log_probs: Float[Array, "B N"]
    ended: Bool[Array, "B N"]
    cache: Any
    written: WrittenText | None


def beam_search(task: DecodingTask, length_penalty: float = 0.0, guide: Guide | None = None) -> Decoded:
    """Returns the N best captions of each image, ranked by log-probability / tokens ** `length_penalty`.

    A prefix is certain, so it adds neither to a caption's log-probability nor to its length. The rules only take
    captions away, and leave the others' probabilities as they were.
    """
    step, cache, shape, special = task
    batch, beams, length = shape
    image = jnp.arange(batch)[:, None]
    prefix_length = guide.prefix_length if guide else 0

    def extend(state: _Beams) -> _Beams:
        lineage = state.lineage.at[:, :, state.position].set(jnp.arange(beams))
        logits, cache = step(state.cache, state.last, state.position, lineage)
        logits = ban(logits, state.position, special)
        # Only a row's own N best words can be among its image's N best.
        choices = min(beams, logits.shape[-1])
        ended = state.ended[..., None]
        written = state.written
        if guide and written:
            forced = state.position < prefix_length
            values, words, after = best_allowed_tokens(logits, choices, written, guide.rules, ~state.ended & ~forced)
            words = jnp.where(forced, guide.prefix[state.position], words)
            settled = ended | forced
        else:
            values, words, after = best_tokens(logits, choices)
            settled = ended
        next_log_probs = values - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        next_log_probs = jnp.where(settled, jnp.where(jnp.arange(choices) == 0, 0, BANNED), next_log_probs)
        words = jnp.where(ended, special.pad, words)

        totals = state.log_probs[..., None] + next_log_probs
        lengths = (state.tokens != special.pad).sum(-1, keepdims=True) + ~ended - prefix_length
        _, best = jax.lax.top_k((totals / jnp.maximum(lengths, 1) ** length_penalty).reshape(batch, -1), beams)
        parent, choice = jnp.divmod(best, choices)
        last = words[image, parent, choice]
        chosen = next_log_probs[image, parent, choice]
        log_probs = totals[image, parent, choice]
        return _Beams(
            position=state.position + 1,
            last=last,
            tokens=state.tokens[image, parent].at[:, :, state.position].set(last),
            token_log_probs=state.token_log_probs[image, parent].at[:, :, state.position].set(chosen),
            lineage=lineage[image, parent],
            log_probs=log_probs,
            ended=state.ended[image, parent] | (last == special.end) | (log_probs < BANNED / 2),
            cache=cache,
            written=jax.tree.map(lambda old, new: jnp.where(forced, old, new[image, parent, choice]), written, after),
        )

    start = _Beams(
        position=jnp.int32(0),
        last=jnp.full((batch, beams), special.start, jnp.int32),
        tokens=jnp.full(shape, special.pad, jnp.int32),
        token_log_probs=jnp.zeros(shape, jnp.float32),
        lineage=jnp.zeros(shape, jnp.int32),
        # All rows start alike, so only the first may branch.
        log_probs=jnp.full((batch, beams), BANNED, jnp.float32).at[:, 0].set(0),
        ended=jnp.zeros((batch, beams), bool),
        cache=cache,
        written=guide.start((batch, beams)) if guide else None,
    )
    end = jax.lax.while_loop(lambda state: (state.position < length) & ~state.ended.all(), extend, start)
    return Decoded(end.tokens, end.log_probs, end.token_log_probs)
