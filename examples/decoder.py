"""A decoder in the Transformer's place: an LSTM that attends to the picture before each word.

    osic --config cpu_xe --config.data.path=FOLDER \\
        --config.model.decoder.name=examples.decoder:AttentionLSTM --config.model.decoder.options.dropout=0.3
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

State = tuple[Float[Array, "B D"], Float[Array, "B D"]]  # The LSTM's cell and its output.


class AttentionLSTM(nnx.Module):
    def __init__(self, vocabulary_size: int, width: int, *, rngs: nnx.Rngs, dropout: float = 0.1) -> None:
        self.embed = nnx.Embed(vocabulary_size, width, rngs=rngs)
        self.query = nnx.Linear(width, width, rngs=rngs)
        self.lstm = nnx.OptimizedLSTMCell(2 * width, width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout)
        self.out = nnx.Linear(width, vocabulary_size, rngs=rngs)

    def advance(self, memory: Float[Array, "B T D"], state: State, tokens: Int[Array, "B"]) -> tuple[State, Array]:
        scores = jnp.einsum("bd,btd->bt", self.query(state[1]), memory) * memory.shape[-1] ** -0.5
        context = jnp.einsum("bt,btd->bd", jax.nn.softmax(scores), memory)
        return self.lstm(state, jnp.concatenate([self.embed(tokens), context], axis=-1))

    def __call__(
        self, memory: Float[Array, "B T D"], tokens: Int[Array, "B L"], key: Array | None
    ) -> Float[Array, "B L V"]:
        """The logits at each position are for the next token. This method alone is enough to train and to decode."""
        start = self.empty_cache(memory, tokens.shape[1])
        _, outputs = jax.lax.scan(lambda state, column: self.advance(memory, state, column), start, tokens.T)
        return self.out(self.dropout(outputs.swapaxes(0, 1), deterministic=key is None, rngs=key))

    # With these two, decoding doesn't read the whole caption again at each word.

    def empty_cache(self, memory: Float[Array, "B T D"], length: int) -> State:
        zeros = jnp.zeros_like(memory[:, 0])
        return zeros, zeros

    def step(
        self, memory: Float[Array, "B T D"], cache: State, tokens: Int[Array, "B"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "B V"], State]:
        cache, output = self.advance(memory, cache, tokens)
        return self.out(output), cache
