"""Batched beam search in one compiled loop. A finished caption keeps its place in the beam while it earns it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from osic_jax.decoding.policy import BANNED, Decoded, DecodingTask, ban
from osic_jax.decoding.word_rules import Rules, WrittenText, write


class Guide(NamedTuple):
    """What every caption must start with, and the rules for the rest. It is all data, so one program serves."""

    prefix: Int[Array, "L"]  # Its first `prefix_length` tokens count.
    prefix_length: Int[Array, ""]
    written: WrittenText  # Of the prefix.
    rules: Rules


class _Beams(NamedTuple):
    position: Int[Array, ""]
    last: Int[Array, "B N"]
    tokens: Int[Array, "B N L"]
    gains: Float[Array, "B N L"]
    lineage: Int[Array, "B N L"]
    log_probs: Float[Array, "B N"]
    ended: Bool[Array, "B N"]
    cache: Any
    written: WrittenText | None


class _Choices(NamedTuple):
    logits: Float[Array, "B N k"]
    words: Int[Array, "B N k"]
    written: WrittenText | None = None


def _best_words(logits: Float[Array, "B N V"], count: int) -> _Choices:
    # On a CPU, XLA selects from a matrix but sorts anything of higher rank.
    values, words = jax.lax.top_k(logits.reshape(-1, logits.shape[-1]), count)
    shape = (*logits.shape[:2], count)
    return _Choices(values.reshape(shape), words.reshape(shape))


def best_allowed_words(
    logits: Float[Array, "B N V"], count: int, written: WrittenText, rules: Rules, free: Bool[Array, "B N"]
) -> _Choices:
    """Strikes out those of the best that break a rule, until none does. Trying every token would cost far more."""
    image = jnp.arange(free.shape[0])[:, None, None]
    row = jnp.arange(free.shape[1])[:, None]
    write_each = jax.vmap(lambda text, token: write(text, rules.spellings[token], rules), (None, 0))

    def attempt(state: tuple[Array, Any, Array]) -> tuple[Float[Array, "B N V"], _Choices, Bool[Array, ""]]:
        left = state[0]
        values, words, _ = _best_words(left, count)
        after = jax.vmap(jax.vmap(write_each))(written, words)
        struck = after.broken & free[..., None] & (values > BANNED / 2)
        left = left.at[image, row, words].set(jnp.where(struck, BANNED, values))
        return left, _Choices(values, words, after), struck.any()

    again = jnp.array(True)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, (logits, None, again))[1])
    return jax.lax.while_loop(lambda state: state[2], attempt, (logits, blank, again))[1]


def beam_search(task: DecodingTask, length_penalty: float = 0.0) -> Decoded:
    """The N best captions of each image, best first.

    Captions are ranked by log-probability / tokens ** `length_penalty`.
    """
    return guided_beam_search(task, length_penalty)[0]


def guided_beam_search(
    task: DecodingTask, length_penalty: float = 0.0, guide: Guide | None = None
) -> tuple[Decoded, Float[Array, "B N L"]]:
    """As `beam_search`, with each token's log-probability.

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
            values, words, after = best_allowed_words(logits, choices, written, guide.rules, ~state.ended & ~forced)
            words = jnp.where(forced, guide.prefix[state.position], words)
            settled = ended | forced
        else:
            values, words, after = _best_words(logits, choices)
            settled = ended
        gains = values - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        gains = jnp.where(settled, jnp.where(jnp.arange(choices) == 0, 0, BANNED), gains)
        words = jnp.where(ended, special.pad, words)

        totals = state.log_probs[..., None] + gains
        lengths = (state.tokens != special.pad).sum(-1, keepdims=True) + ~ended - prefix_length
        _, best = jax.lax.top_k((totals / jnp.maximum(lengths, 1) ** length_penalty).reshape(batch, -1), beams)
        parent, choice = jnp.divmod(best, choices)
        last = words[image, parent, choice]
        log_probs = totals[image, parent, choice]
        return _Beams(
            position=state.position + 1,
            last=last,
            tokens=state.tokens[image, parent].at[:, :, state.position].set(last),
            gains=state.gains[image, parent].at[:, :, state.position].set(gains[image, parent, choice]),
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
        gains=jnp.zeros(shape, jnp.float32),
        lineage=jnp.zeros(shape, jnp.int32),
        # All rows start alike, so only the first may branch.
        log_probs=jnp.full((batch, beams), BANNED, jnp.float32).at[:, 0].set(0),
        ended=jnp.zeros((batch, beams), bool),
        cache=cache,
        written=jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, beams, *x.shape)), guide and guide.written),
    )
    end = jax.lax.while_loop(lambda state: (state.position < length) & ~state.ended.all(), extend, start)
    return Decoded(end.tokens, end.log_probs), end.gains
