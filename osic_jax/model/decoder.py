"""A pre-norm Transformer decoder with sinusoidal positions and tied word embeddings.

It departs from the usual code only in the work it skips:
- The memory's keys and values are projected once an image. All of an image's captions, samples or
  beams lie along the query axis, so the memory is never repeated.
- In training an image's captions are packed end to end in one row.
- The key/value cache is never reordered. Each beam reads its ancestors' entries through a mask.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from osic_jax.model.inputs import ModelInput
from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.kernels.products import bfloat16_product
from osic_jax.model.layers import (
    MASKED,
    Compute,
    DropoutKey,
    FeedForward,
    SelfAttention,
    attend,
    attention_weights,
    dropout,
    linear,
    split,
    split_heads,
)
from osic_jax.model.parameters import Role

KeysValues = tuple[Float[Array, "B H d K"], Float[Array, "B H K d"]]


class DecoderLike(Protocol):
    """What decoding asks of a decoder; training calls `teacher_forced`. `Decoder` says what each argument is."""

    def read(self, memory: Float[Array, "B T D"], inputs: ModelInput) -> Any: ...

    def empty_cache(self, image: Any, rows: int, length: int) -> Any: ...

    def step(
        self, image: Any, cache: Any, tokens: Int[Array, "B N"], position: Int[Array, ""], lineage: Int[Array, "B N L"]
    ) -> tuple[Float[Array, "B N V"], Any]: ...


def sinusoids(positions: Int[Array, "*shape"], width: int) -> Float[Array, "*shape D"]:
    angles = positions[..., None] * 10_000 ** (-jnp.arange(0, width, 2) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def packed_mask(positions: Int[Array, "B P"]) -> Bool[Array, "B P P"]:
    """In a packed row, a token sees itself and those before it in its own caption."""
    index = jnp.arange(positions.shape[1])
    caption_start = index - positions
    return (index <= index[:, None]) & (index >= caption_start[:, :, None])


def lineage_mask(lineage: Int[Array, "B N L"], position: Int[Array, ""]) -> Bool[Array, "B N L*N"]:
    """A row sees the entries that its ancestors wrote into a cache that holds N entries for each position."""
    batch, rows, length = lineage.shape
    mask = (lineage[..., None] == jnp.arange(rows)) & (jnp.arange(length)[:, None] <= position)
    return mask.reshape(batch, rows, length * rows)


class DecoderLayer(nnx.Module):
    def __init__(self, width: int, heads: int, hidden: int, rate: float, compute: Compute, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.rate = rate
        self.dtype = compute.dtype
        self.self_norm = LayerNorm(width)
        self.self_attention = SelfAttention(width, heads, compute, rngs)
        self.cross_norm = LayerNorm(width)
        self.cross_query = linear(width, width, compute, rngs)
        self.cross_keys = linear(width, width, compute, rngs)
        self.cross_values = linear(width, width, compute, rngs)
        self.cross_out = linear(width, width, compute, rngs)
        self.mlp_norm = LayerNorm(width)
        self.mlp = FeedForward(width, hidden, jax.nn.relu, compute, rngs)

    def read(self, memory: Float[Array, "B T D"]) -> KeysValues:
        keys, values = self.cross_keys(memory), self.cross_values(memory)
        return split_heads(keys, self.heads).mT, split_heads(values, self.heads)

    def __call__(
        self,
        x: Float[Array, "B Q D"],
        image: KeysValues,
        mask: Bool[Array, "B 1 Q K"],
        key: DropoutKey = None,
        cache: KeysValues | None = None,
        offset: Int[Array, ""] | int = 0,
    ) -> tuple[Float[Array, "B Q D"], KeysValues, Float[Array, "B H Q d"]]:
        """Also returns its keys and values, which go into `cache` at `offset`, and its queries of the image."""
        first, second, third = split(key, 3)
        query, keys, values = self.self_attention.project(self.self_norm(x, self.dtype))
        if cache is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, offset, axis=3)
            values = jax.lax.dynamic_update_slice_in_dim(cache[1], values, offset, axis=2)
        attended = attend(query, keys, values, mask=jnp.where(mask, 0.0, MASKED))
        x += dropout(self.self_attention.out(attended), self.rate, first)
        query = split_heads(self.cross_query(self.cross_norm(x, self.dtype)), self.heads)
        x += dropout(self.cross_out(attend(query, *image)), self.rate, second)
        return x + dropout(self.mlp(self.mlp_norm(x, self.dtype)), self.rate, third), (keys, values), query


class Decoder(nnx.Module):
    def __init__(
        self,
        vocabulary_size: int,
        width: int,
        heads: int,
        hidden: int,
        layers: int,
        dropout: float = 0.0,
        compute: Compute = Compute(),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.width = width
        self.rate = dropout
        self.compute = compute
        self.words = nnx.Param(width**-0.5 * rngs.normal((vocabulary_size, width)), role=Role.TABLE)
        self.word_bias = nnx.Param(jnp.zeros(vocabulary_size))
        self.layers = nnx.List([DecoderLayer(width, heads, hidden, dropout, compute, rngs) for _ in range(layers)])
        self.norm = LayerNorm(width)

    def read(self, memory: Float[Array, "B T D"], inputs: ModelInput | None = None) -> list[KeysValues]:
        """Returns each layer's cross-attention keys and values. Only a language model reads the input's prompt."""
        return [layer.read(memory) for layer in self.layers]

    def _embed(self, tokens: Int[Array, "B Q"], positions: Int[Array, "..."]) -> Float[Array, "B Q D"]:
        return jnp.take(self.words[...], tokens, axis=0) * self.width**0.5 + sinusoids(positions, self.width)

    def _logits(self, x: Float[Array, "B Q D"]) -> Float[Array, "B Q V"]:
        dtype = self.compute.dtype
        rows = self.norm(x, dtype).reshape(-1, self.width)
        if self.compute.bfloat16_products:
            logits = bfloat16_product(rows, self.words[...].T)
        else:
            logits = jnp.einsum("qd,vd->qv", rows, self.words[...].astype(dtype))
        return (logits.astype(jnp.float32) + self.word_bias[...]).reshape(*x.shape[:-1], -1)

    def _teacher_forced(
        self, image: Sequence[KeysValues], tokens: Int[Array, "B P"], positions: Int[Array, "B P"], key: DropoutKey
    ) -> tuple[Float[Array, "B P D"], list[Float[Array, "B H P d"]]]:
        mask = packed_mask(positions)
        first, *keys = split(key, 1 + len(self.layers))
        x = dropout(self._embed(tokens, positions), self.rate, first)
        queries = []
        for layer, layer_image, layer_key in zip(self.layers, image, keys, strict=True):
            x, _, query = layer(x, layer_image, mask[:, None], layer_key)
            queries.append(query)
        return x, queries

    def __call__(
        self,
        image: Sequence[KeysValues],
        tokens: Int[Array, "B P"],
        positions: Int[Array, "B P"],
        key: DropoutKey = None,
    ) -> Float[Array, "B P V"]:
        """Teacher forcing over packed rows. `positions` starts again at 0 with each caption."""
        return self._logits(self._teacher_forced(image, tokens, positions, key)[0])

    def attention_maps(
        self, image: Sequence[KeysValues], tokens: Int[Array, "B P"], positions: Int[Array, "B P"]
    ) -> Float[Array, "B P T"]:
        """Returns the attention that predicts each next word. It is of the last layer, which lies best on objects."""
        _, queries = self._teacher_forced(image, tokens, positions, None)
        return attention_weights(queries[-1], image[-1][0]).mean(1)

    def empty_cache(self, image: Sequence[KeysValues], rows: int, length: int) -> list[KeysValues]:
        """Returns a cache for N captions of L words an image."""
        values = image[0][1]
        empty = jnp.zeros((*values.shape[:2], rows * length, values.shape[3]), values.dtype)
        return [(empty.mT, empty) for _ in self.layers]

    def step(
        self,
        image: Sequence[KeysValues],
        cache: Sequence[KeysValues],
        tokens: Int[Array, "B N"],
        position: Int[Array, ""],
        lineage: Int[Array, "B N L"],
    ) -> tuple[Float[Array, "B N V"], list[KeysValues]]:
        """Reads one word in each of N rows. Row n's input at position l was given in row `lineage[b, n, l]`."""
        rows = lineage.shape[1]
        mask = lineage_mask(lineage, position)[:, None]
        x = self._embed(tokens, position)
        updated = []
        for layer, layer_image, layer_cache in zip(self.layers, image, cache, strict=True):
            x, layer_cache, _ = layer(x, layer_image, mask, cache=layer_cache, offset=position * rows)
            updated.append(layer_cache)
        return self._logits(x), updated
