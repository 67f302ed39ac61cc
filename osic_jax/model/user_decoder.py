"""Makes a user's `module(memory, tokens, key)` a decoder that training and decoding can use.

That call takes one caption a row, so each image's memory is repeated for its captions, and decoding runs it on the
whole caption so far at every word. A module may spare that work with `packed`, and with `empty_cache` and `step`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from osic_jax.config import blaming
from osic_jax.errors import OsicError
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import Key
from osic_jax.model.user_module import UserModule


class UserDecoder(UserModule):
    def __init__(self, title: str, module: Any, vocabulary_size: int) -> None:
        super().__init__(title, module)
        self.vocabulary_size = vocabulary_size

    def read(self, memory: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return memory

    def _logits(self, out: Any, tokens: Int[Array, "..."]) -> Float[Array, "... V"]:
        return self.checked(out, tokens, (*tokens.shape, self.vocabulary_size)).astype(jnp.float32)

    def _by_row(self, memory: Float[Array, "B T D"], tokens: Int[Array, "B N L"], key: Key) -> Float[Array, "B N L V"]:
        _, rows, length = tokens.shape
        flat = tokens.reshape(-1, length)
        return self._logits(self.call(key, memory.repeat(rows, axis=0), flat), flat).reshape(*tokens.shape, -1)

    def __call__(
        self,
        memory: Float[Array, "B T D"],
        tokens: Int[Array, "B P"],
        positions: Int[Array, "B P"],
        key: Key = None,
        *,
        unpacked: tuple[int, int],
    ) -> Float[Array, "B P V"]:
        """`unpacked` is N and L: the most captions in a row, and the most tokens in a caption."""
        if hasattr(self.module, "packed"):
            return self._logits(self.call(key, memory, tokens, positions, method="packed"), tokens)
        image = jnp.arange(len(tokens))[:, None]
        # Each token of the padding counts as a caption too. Those past N are dropped, and read the last one's logits.
        caption = jnp.cumsum(positions == 0, axis=1) - 1
        rows = jnp.zeros((len(tokens), *unpacked), tokens.dtype).at[image, caption, positions].set(tokens, mode="drop")
        return self._by_row(memory, rows, key).at[image, caption, positions].get(mode="clip")

    def require_causal(self, memory_shape: tuple[int, ...]) -> None:
        """One that reads ahead would copy its targets, with a low loss and useless captions."""
        memory = jax.random.normal(jax.random.key(0), (1, *memory_shape))
        first, last = 0, self.vocabulary_size - 1
        tokens = jnp.array([[[last, last, first], [last, last, last]]])
        one, other = self._by_row(memory, tokens, None)[0, :, :-1]
        if not jnp.allclose(one, other, rtol=1e-3, atol=1e-4):
            raise OsicError(f"{self.title} is not causal: its logits change with the tokens that come after them.")

    def empty_cache(self, memory: Float[Array, "B T D"], rows: int, length: int) -> Any:
        """The module's own, with a row for each caption, or else room for the tokens so far."""
        if not hasattr(self.module, "step"):
            return jnp.zeros((len(memory) * rows, length), jnp.int32)
        with blaming(self.title):
            return self.for_evaluation().empty_cache(memory.repeat(rows, axis=0), length)

    def step(
        self,
        memory: Float[Array, "B T D"],
        cache: Any,
        tokens: Int[Array, "B N"],
        position: Int[Array, ""],
        lineage: Int[Array, "B N L"],
    ) -> tuple[Float[Array, "B N V"], Any]:
        batch, rows, length = lineage.shape
        parents = lineage[:, :, jnp.maximum(position - 1, 0)] + rows * jnp.arange(batch)[:, None]
        with blaming(self.title):
            cache = jax.tree.map(lambda x: x[parents.ravel()], cache)
            if hasattr(self.module, "step"):
                out, cache = self.for_evaluation().step(memory.repeat(rows, axis=0), cache, tokens.ravel(), position)
                return self._logits(out, tokens.ravel()).reshape(batch, rows, -1), cache
        cache = cache.at[:, position].set(tokens.ravel())
        return self._by_row(memory, cache.reshape(batch, rows, length), None)[:, :, position], cache


def teacher_forced(
    decoder: DecoderLike,
    image: Any,
    tokens: Int[Array, "B P"],
    positions: Int[Array, "B P"],
    key: Key,
    unpacked: tuple[int, int],
) -> Float[Array, "B P V"]:
    """Any decoder's logits for packed rows, none of which has more captions or longer ones than `unpacked` says."""
    if isinstance(decoder, UserDecoder):
        return decoder(image, tokens, positions, key, unpacked=unpacked)
    return decoder(image, tokens, positions, key)  # type: ignore[operator]
