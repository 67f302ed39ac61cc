"""A prefix and a ban on repeated words, for a search whose tokens may be parts of words, or of characters.

A row's text is followed byte by byte, so a word is the same word however it was spelt in tokens. Case doesn't
count, and nor does punctuation, except in a word that has nothing else.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8, UInt32

from osic_jax.decoding.policy import BANNED

_HASH = np.uint32(16_777_619)  # FNV's prime. A collision only forbids a word that was allowed.


class Kind(enum.IntEnum):
    SPACE = 0
    LETTER = 1
    ALONE = 2  # A word by itself, as in Chinese.
    STOP = 3  # Punctuation that may follow a whole word.
    SIGN = 4


class Rules(NamedTuple):
    spellings: UInt8[Array, "V K"]  # Each token's UTF-8, then zeros.
    kinds: UInt8[Array, "C"]  # By code point. The last stands for all later ones.
    folded: UInt32[Array, "C"]  # The code point without its case.
    by_character: Bool[Array, ""]
    no_repeat: Int[Array, ""]  # So many words in a row may not come twice.


class WrittenText(NamedTuple):
    """One row's text so far."""

    words: UInt32[Array, "W"]  # Hashes of those that are finished.
    runs: Int[Array, "W"]  # How many words before each one equal those before the open word.
    finished: Int[Array, ""]
    word: UInt32[Array, ""]  # The open word's hash.
    kind: Int[Array, ""]  # The open word's: SPACE if there is none, and SIGN while it has only punctuation.
    whole: Bool[Array, ""]  # The open word may gain no more letters.
    code: UInt32[Array, ""]  # Of a character that lacks `missing` bytes.
    missing: Int[Array, ""]
    broken: Bool[Array, ""]  # The text breaks a rule.

    @classmethod
    def empty(cls, most_words: int) -> "WrittenText":
        code = np.uint32(0)
        count = np.int32(0)
        no = np.False_
        words = np.full(most_words, code)
        runs = np.full(most_words, count)
        fields: list[Any] = [words, runs, count, code, count, no, code, count, no]
        return cls(*fields)


class Guide(NamedTuple):
    """What every caption must start with, and the rules for the rest. It is all data, so one program serves."""

    prefix: Int[Array, "L"]  # Its first `prefix_length` tokens count.
    prefix_length: Int[Array, ""]
    written: WrittenText  # The prefix's text.
    rules: Rules

    def start(self, rows: tuple[int, int]) -> WrittenText:
        """Returns the prefix's text for each row of a search."""
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*rows, *x.shape)), self.written)


class Choices(NamedTuple):
    logits: Float[Array, "B N k"]
    tokens: Int[Array, "B N k"]
    written: WrittenText | None = None  # Each row's text, with each of these tokens added.


def _either(condition: Bool[Array, ""], one: WrittenText, other: WrittenText) -> WrittenText:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), one, other)


def _matches(text: WrittenText) -> Int[Array, "W"]:
    """Returns how many words up to each finished one equal those up to the open word."""
    same = (text.words == text.word) & (jnp.arange(len(text.words)) < text.finished) & (text.kind != Kind.SPACE)
    return jnp.where(same, text.runs + 1, 0)


def _finish_word(text: WrittenText, rules: Rules) -> WrittenText:
    matches = _matches(text)
    return text._replace(
        words=text.words.at[text.finished].set(text.word),
        runs=jnp.pad(matches[:-1], (1, 0)),
        finished=text.finished + 1,
        word=jnp.zeros_like(text.word),
        kind=jnp.zeros_like(text.kind),
        whole=jnp.zeros_like(text.whole),
        broken=text.broken | (matches.max() >= rules.no_repeat),
    )


def _add_character(text: WrittenText, rules: Rules) -> WrittenText:
    known = jnp.minimum(text.code, len(rules.kinds) - 1)
    kind = rules.kinds[known].astype(text.kind.dtype)
    folded = rules.folded[known] + (text.code - known)
    is_letter = (kind == Kind.LETTER) | (kind == Kind.ALONE)
    parts = (kind == Kind.SPACE) | (kind == Kind.ALONE) | (is_letter & (text.kind == Kind.ALONE))
    text = _either(parts & (text.kind != Kind.SPACE), _finish_word(text, rules), text)
    has_letters = (text.kind == Kind.LETTER) | (text.kind == Kind.ALONE)
    longer = text._replace(
        word=(jnp.where(is_letter & ~has_letters, 0, text.word) ^ folded) * _HASH,
        kind=jnp.where(is_letter, kind, Kind.SIGN),
    )
    text = _either(is_letter | ((kind != Kind.SPACE) & ~has_letters), longer, text)
    return text._replace(broken=text.broken | (text.whole & (kind != Kind.STOP)))


def _add_byte(text: WrittenText, byte: UInt32[Array, ""], rules: Rules) -> WrittenText:
    ones = jax.lax.clz(~byte << 24).astype(text.missing.dtype)  # Its leading ones: 0 for ASCII, 1 within a character.
    goes_on = ones == 1
    bits = byte & (jnp.uint32(0x7F) >> ones.astype(byte.dtype))
    text = text._replace(
        code=jnp.where(goes_on, text.code << 6 | bits, bits),
        missing=jnp.where(goes_on, text.missing - 1, jnp.maximum(ones - 1, 0)),
    )
    return _either(text.missing == 0, _add_character(text, rules), text)


def write(text: WrittenText, spelling: UInt8[Array, "K"], rules: Rules) -> WrittenText:
    """Returns the text with these bytes added. It is `broken` if it could not end there.

    That forbids "dog" + "s" where "dog" would repeat. If it did not, a row could be left with a word that it
    can only get out of by misspelling it.
    """

    def add(index: Int[Array, ""], text: WrittenText) -> WrittenText:
        return _add_byte(text, spelling[index].astype(jnp.uint32), rules)

    text = jax.lax.fori_loop(0, (spelling != 0).sum(), add, text)
    runs_on = text.whole & (text.missing > 0) & ~rules.by_character
    return text._replace(broken=text.broken | runs_on | (_matches(text).max() >= rules.no_repeat))


def best_tokens(logits: Float[Array, "B N V"], count: int) -> Choices:
    # On a CPU, XLA selects from a matrix but sorts anything of higher rank.
    values, tokens = jax.lax.top_k(logits.reshape(-1, logits.shape[-1]), count)
    shape = (*logits.shape[:2], count)
    return Choices(values.reshape(shape), tokens.reshape(shape))


def best_allowed_tokens(
    logits: Float[Array, "B N V"], count: int, written: WrittenText, rules: Rules, free: Bool[Array, "B N"]
) -> Choices:
    """Returns each row's best tokens that break no rule. Only the `free` rows are held to the rules.

    It bans those of the best that break one, until none does. Trying every token would cost far more.
    """
    image = jnp.arange(free.shape[0])[:, None, None]
    row = jnp.arange(free.shape[1])[:, None]
    write_each = jax.vmap(lambda text, token: write(text, rules.spellings[token], rules), (None, 0))

    def attempt(state: tuple[Array, Any, Array]) -> tuple[Float[Array, "B N V"], Choices, Bool[Array, ""]]:
        left = state[0]
        values, tokens, _ = best_tokens(left, count)
        after = jax.vmap(jax.vmap(write_each))(written, tokens)
        struck = after.broken & free[..., None] & (values > BANNED / 2)
        left = left.at[image, row, tokens].set(jnp.where(struck, BANNED, values))
        return left, Choices(values, tokens, after), struck.any()

    again = jnp.array(True)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, (logits, None, again))[1])
    return jax.lax.while_loop(lambda state: state[2], attempt, (logits, blank, again))[1]
