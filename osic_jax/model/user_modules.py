"""A user's own NNX module inside our model: an embedding, a refiner or a decoder."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from osic_jax.config import blaming
from osic_jax.errors import OsicError
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.inputs import ModelInput
from osic_jax.model.layers import DropoutKey, plain_key
from osic_jax.model.patches import Patches, patch_tokens


class UserModule(nnx.Module):
    """Calls the module, and names it by `title` if it raises or gives other shapes than were promised."""

    def __init__(self, title: str, module: Any) -> None:
        if not isinstance(module, nnx.Module):
            raise OsicError(f"{title} must give an nnx.Module, not {type(module).__name__}.")
        # NNX takes a bare array for a constant while it is traced, and for state at other times.
        for _, part in list(nnx.iter_modules(module)):
            for name, value in list(vars(part).items()):
                if isinstance(value, jax.Array | np.ndarray):
                    setattr(part, name, nnx.data(nnx.Variable(jnp.asarray(value))))
        self.title = title
        self.module = module

    def for_evaluation(self) -> Any:
        """Returns a copy in `eval()` mode. What a call writes to it is lost, so it may run in a compiled loop."""
        module = nnx.clone(self.module)
        module.eval()
        return module

    def call(self, key: DropoutKey, *inputs: Any, method: str = "__call__") -> Any:
        """`module(*inputs, key)`."""
        key = plain_key(key)
        module = self.for_evaluation() if key is None else self.module
        if key is not None:
            # Streams that it keeps, as nnx.Dropout does, aren't stored. They follow from the step's key.
            streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey))
            for number, stream in enumerate(streams):
                stream[...] = jax.random.fold_in(key, number)
        with blaming(self.title):
            return getattr(module, method)(*inputs, key)

    def checked(self, out: Any, x: Array, expected: Sequence[Any]) -> Any:
        if isinstance(out, list | tuple):
            found = [getattr(each, "shape", None) for each in out]
        else:
            found = getattr(out, "shape", out)
        if found != expected:
            raise OsicError(f"{self.title} gave {found} for an input of shape {x.shape}. It must give {expected}.")
        return out


class UserEmbedding(UserModule):
    def __init__(self, title: str, module: Any, width: int) -> None:
        super().__init__(title, module)
        self.width = width

    def __call__(
        self, sights: Sequence[Float[Array, "B h h c"]], key: DropoutKey = None, patches: Patches = None
    ) -> Float[Array, "B T D"]:
        out = self.call(key, [sight.astype(jnp.float32) for sight in sights])
        # The number of tokens is the module's to choose.
        tokens = out.shape[1] if getattr(out, "ndim", 0) == 3 else sights[-1].shape[1] ** 2
        out = self.checked(out, sights[-1], (len(sights[-1]), tokens, self.width))
        return patch_tokens(out, patches).astype(jnp.float32)


class UserRefiner(UserModule):
    def __call__(self, x: Float[Array, "B T D"], key: DropoutKey = None, kept: float = 1.0) -> Float[Array, "B T D"]:
        """It is always given every token, so `kept` is 1."""
        return self.checked(self.call(key, x), x, x.shape)


class UserDecoder(UserModule):
    """Makes a user's `module(memory, tokens, key)` a decoder that training and decoding can use.

    That call takes one caption a row, so each image's memory is repeated for its captions, and decoding runs it on the
    whole caption so far at every word. A module may spare that work with `packed`, and with `empty_cache` and `step`.
    """

    def __init__(self, title: str, module: Any, vocabulary_size: int) -> None:
        super().__init__(title, module)
        self.vocabulary_size = vocabulary_size

    def read(self, memory: Float[Array, "B T D"], inputs: ModelInput) -> Float[Array, "B T D"]:
        return memory

    def _logits(self, out: Any, tokens: Int[Array, "..."]) -> Float[Array, "... V"]:
        return self.checked(out, tokens, (*tokens.shape, self.vocabulary_size)).astype(jnp.float32)

    def _by_row(
        self, memory: Float[Array, "B T D"], tokens: Int[Array, "B N L"], key: DropoutKey
    ) -> Float[Array, "B N L V"]:
        _, rows, length = tokens.shape
        flat = tokens.reshape(-1, length)
        return self._logits(self.call(key, memory.repeat(rows, axis=0), flat), flat).reshape(*tokens.shape, -1)

    def __call__(
        self,
        memory: Float[Array, "B T D"],
        tokens: Int[Array, "B P"],
        positions: Int[Array, "B P"],
        key: DropoutKey = None,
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
        """Returns the module's own cache, with a row for each caption, or else room for the tokens so far."""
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
    key: DropoutKey,
    unpacked: tuple[int, int],
) -> Float[Array, "B P V"]:
    """Returns any decoder's logits for packed rows, which have no more captions or tokens than `unpacked` says."""
    if isinstance(decoder, UserDecoder):
        return decoder(image, tokens, positions, key, unpacked=unpacked)
    return decoder(image, tokens, positions, key)  # type: ignore[operator]
