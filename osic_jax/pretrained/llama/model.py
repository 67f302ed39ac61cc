"""Llama (Touvron et al., 2023) as a caption decoder: RMSNorm, rotary positions, grouped-query attention and SwiGLU.

It reads a prefix, which is the prompt with the picture's tokens inside it, and goes on with the caption. The prefix is
computed once an image. As in `model/decoder.py`, an image's captions, samples or beams lie along the query axis.

The layers' weights are stacked along a first axis and run by `scan`, so one layer is compiled however many there are.
Further axes: Y layers, G key/value heads.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from osic_jax.config.components import Options
from osic_jax.errors import OsicError
from osic_jax.model.decoder import lineage_mask, packed_mask
from osic_jax.model.inputs import ModelInput
from osic_jax.model.kernels.products import batched_product
from osic_jax.model.layers import MASKED, Compute, DropoutKey, attention_weights, linear, lora, split_heads
from osic_jax.model.parameters import PathFilter, Role
from osic_jax.text.tokens import PICTURE

# The backward pass keeps the linear maps' results, and computes the cheap steps between them again.
_KEPT = jax.checkpoint_policies.save_only_these_names("projected")
_MOST_LAYERS = 1000
_FLOAT16_ROOM = 2.0**15  # Its largest number is 65,504.


@dataclass(frozen=True)
class LlamaConfig:
    width: int
    hidden: int
    layers: int
    heads: int
    key_value_heads: int
    head_width: int
    epsilon: float
    rotary_base: float
    tied: bool  # The output layer is the table of tokens.
    # Llama 3's stretch of the slow rotations: its factor, low and high frequency factors, and first context length.
    rotary_scaling: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.layers > _MOST_LAYERS:
            raise OsicError(f"It has {self.layers:,} layers, and the limit is {_MOST_LAYERS:,}.")

    @property
    def frozen(self) -> PathFilter:
        return PathFilter(("decoder.*",), exclude=("decoder.connector.*", "*.lora.*"))

    @property
    def pretrained(self) -> PathFilter:
        return self.frozen

    @property
    def activations_per_token(self) -> int:
        return self.layers * (2 * self.hidden + 6 * self.width)

    def tile_marks(self, rows: int, columns: int) -> str | None:
        return None

    def build_embedding(
        self, sight: tuple[int, int], options: Options, lora_rank: int, compute: Compute, rngs: nnx.Rngs
    ) -> nnx.Module | None:
        return None

    def build(
        self, vocabulary_size: int, memory_width: int, lora_rank: int, compute: Compute, rngs: nnx.Rngs
    ) -> "Llama":
        return Llama(self, vocabulary_size, memory_width, lora_rank, compute, rngs=rngs)


class KeysValues(NamedTuple):
    keys: Float[Array, "... G K d"]
    values: Float[Array, "... G K d"]


class Prefix(NamedTuple):
    """The prompt with the picture inside it, as the layers have read it."""

    seen: KeysValues  # Each is [B, Y, G, K, d].
    present: Float[Array, "B K"]  # 0 for padding. A float, since a gradient is taken of the whole prefix.

    @property
    def lengths(self) -> Int[Array, "B 1"]:
        return jnp.sum(self.present > 0, axis=1, keepdims=True)

    def before(self, mask: Bool[Array, "B Q L"]) -> Bool[Array, "B Q K+L"]:
        """Returns a caption's mask, with the prefix's tokens ahead of it."""
        own = jnp.broadcast_to(self.present[:, None] > 0, (*mask.shape[:2], self.present.shape[1]))
        return jnp.concatenate([own, mask], axis=2)


def rotary_angles(config: LlamaConfig, positions: Int[Array, "B Q"]) -> Float[Array, "B 1 Q d/2"]:
    frequencies = config.rotary_base ** (-jnp.arange(0, config.head_width, 2) / config.head_width)
    if config.rotary_scaling:
        factor, low, high, context = config.rotary_scaling
        unchanged = jnp.clip((context * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
        frequencies *= unchanged + (1 - unchanged) / factor
    return positions[:, None, :, None] * frequencies


def rotate(x: Float[Array, "B H Q d"], angles: Float[Array, "B 1 Q d/2"]) -> Float[Array, "B H Q d"]:
    """Channel i pairs with channel i + d/2, as in transformers' files."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def grouped_attention(
    query: Float[Array, "B H Q d"], seen: KeysValues, mask: Bool[Array, "B Q K"]
) -> Float[Array, "B Q H*d"]:
    """The heads that share keys and values are folded into the query axis, so those are never repeated."""
    batch, heads, queries, width = query.shape
    groups = seen.keys.shape[1]
    mask = jnp.tile(jnp.where(mask, 0.0, MASKED), (1, heads // groups, 1))[:, None]
    weights = attention_weights(query.reshape(batch, groups, -1, width), seen.keys.mT, mask=mask)
    out = batched_product(weights, seen.values).reshape(query.shape)
    return out.swapaxes(1, 2).reshape(batch, queries, -1)


class RMSNorm(nnx.Module):
    def __init__(self, config: LlamaConfig) -> None:
        self.epsilon = config.epsilon
        self.scale = nnx.Param(jnp.ones(config.width))

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * self.scale[...]


def _row_scales(x: Float[Array, "M K"]) -> Float[Array, "M 1"]:
    """Returns what to divide each row by, so that it fills the range of float16."""
    return jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-30) / _FLOAT16_ROOM


@jax.custom_vjp
def float16_product(left: Float[Array, "M K"], right: Float[Array, "K N"]) -> Float[Array, "M N"]:
    """Multiplies in float16 and sums in float32. `left` and the result may be far outside the range of float16."""
    scales = _row_scales(left)
    factors = (left / scales).astype(jnp.float16), right.astype(jnp.float16)
    return jnp.dot(*factors, preferred_element_type=jnp.float32) * scales


def _float16_backward(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    left, right = factors
    scales = _row_scales(gradient.T).T  # Where activations are huge, their gradient is tiny.
    right_gradient = float16_product(left.T, gradient / scales) * scales
    return float16_product(gradient, right.T), right_gradient.astype(right.dtype)


float16_product.defvjp(lambda left, right: (float16_product(left, right), (left, right)), _float16_backward)


class Projection(nnx.Module):
    """A pretrained linear map, and LoRA's addition to it."""

    def __init__(self, inputs: int, outputs: int, lora_rank: int, compute: Compute, rngs: nnx.Rngs) -> None:
        self.dtype = compute.dtype
        self.linear = linear(inputs, outputs, compute, rngs, bias=False, pretrained=True, has_outliers=True)
        self.linear.kernel.set_metadata(widened_in_use=True)  # A layer at a time, and never the whole stack.
        self.lora = lora(inputs, outputs, lora_rank, compute, rngs)

    def __call__(self, x: Float[Array, "B Q c"]) -> Float[Array, "B Q D"]:
        y = self._project(x.reshape(-1, x.shape[-1]))
        return checkpoint_name(y, "projected").reshape(*x.shape[:-1], -1)

    def _project(self, rows: Float[Array, "M c"]) -> Float[Array, "M D"]:
        return self.linear(rows) if self.lora is None else self.linear(rows) + self.lora(rows)


class ResidualProjection(Projection):
    """Adds to the residual stream, where models that were trained in bfloat16 keep values too large for float16."""

    def _project(self, rows: Float[Array, "M c"]) -> Float[Array, "M D"]:
        if self.dtype != "float16":
            return super()._project(rows)
        rows = rows.astype(jnp.float32)
        y = float16_product(rows, self.linear.kernel[...])
        return y if self.lora is None else y + rows @ self.lora.lora_a[...] @ self.lora.lora_b[...]


class LlamaLayer(nnx.Module):
    def __init__(self, config: LlamaConfig, lora_rank: int, compute: Compute, rngs: nnx.Rngs) -> None:
        self.config = config
        all_heads = config.heads + 2 * config.key_value_heads
        self.attention_norm = RMSNorm(config)
        self.qkv = Projection(config.width, all_heads * config.head_width, lora_rank, compute, rngs)
        self.out = ResidualProjection(config.heads * config.head_width, config.width, lora_rank, compute, rngs)
        self.mlp_norm = RMSNorm(config)
        self.gate_and_up = Projection(config.width, 2 * config.hidden, lora_rank, compute, rngs)
        self.down = ResidualProjection(config.hidden, config.width, lora_rank, compute, rngs)

    def project(
        self, x: Float[Array, "B Q D"], angles: Float[Array, "B 1 Q d/2"]
    ) -> tuple[Float[Array, "B H Q d"], KeysValues]:
        heads, groups = self.config.heads, self.config.key_value_heads
        projected = split_heads(self.qkv(self.attention_norm(x)), heads + 2 * groups)
        query, keys, values = jnp.split(projected, [heads, heads + groups], axis=1)
        return rotate(query, angles), KeysValues(rotate(keys, angles), values)

    def __call__(
        self, x: Float[Array, "B Q D"], query: Float[Array, "B H Q d"], seen: KeysValues, mask: Bool[Array, "B Q K"]
    ) -> Float[Array, "B Q D"]:
        x += self.out(grouped_attention(query, seen, mask))
        gate, up = jnp.split(self.gate_and_up(self.mlp_norm(x)).astype(jnp.float32), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up)


def _joined(prefix: KeysValues, caption: KeysValues) -> KeysValues:
    return jax.tree.map(lambda first, second: jnp.concatenate([first, second], axis=2), prefix, caption)


def _spliced(
    words: Float[Array, "B K D"], memory: Float[Array, "B T D"], inputs: ModelInput
) -> tuple[Float[Array, "B L D"], Bool[Array, "B L"]]:
    """Returns the prompt with a tile's tokens in the place of each `PICTURE`, and which entries are no padding."""
    tiles = 1 if inputs.tile_mask is None else jnp.shape(inputs.tile_mask)[1]
    length, tokens = words.shape[1], memory.shape[1] // tiles
    places = jnp.arange(length + tiles * (tokens - 1))

    def splice(entries: Array, ids: Int[Array, "K"], mask: Bool[Array, "K"]) -> tuple[Array, Array]:
        is_tile = ids == PICTURE
        widths = mask * jnp.where(is_tile, tokens, 1)
        ends = widths.cumsum()
        word = jnp.minimum((ends <= places[:, None]).sum(1), length - 1)
        in_memory = is_tile.cumsum()[word] * tokens - (ends[word] - places)
        source = jnp.where(is_tile[word], length + in_memory, word)
        return jnp.take(entries, source, axis=0, mode="clip"), places < ends[-1]

    prompt = (jnp.asarray(inputs.prompt_ids), jnp.asarray(inputs.prompt_mask))
    return jax.vmap(splice)(jnp.concatenate([words, memory], axis=1), *prompt)


class Llama(nnx.Module):
    def __init__(
        self,
        config: LlamaConfig,
        vocabulary_size: int,
        memory_width: int | None,
        lora_rank: int = 0,
        compute: Compute = Compute(),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        """Without a `memory_width` there is no connector, and the memory is read as it is."""
        self.config = config
        self.dtype = compute.dtype
        self.connector = (
            None if memory_width is None else linear(memory_width, config.width, compute.without_int8(), rngs)
        )
        self.words = nnx.Param(
            jnp.zeros((vocabulary_size, config.width)), role=Role.TABLE, widened_in_use=not config.tied
        )
        keys = jax.random.split(rngs(), config.layers)
        self.layers = jax.vmap(lambda key: LlamaLayer(config, lora_rank, compute, nnx.Rngs(key)))(keys)
        self.norm = RMSNorm(config)
        options = {"bias": False, "pretrained": True, "has_outliers": True}
        self.output = None if config.tied else linear(config.width, vocabulary_size, compute, rngs, **options)

    def _embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... D"]:
        return jnp.take(self.words[...], tokens, axis=0).astype(jnp.float32)

    def _logits(self, x: Float[Array, "B Q D"]) -> Float[Array, "B Q V"]:
        rows = self.norm(x).reshape(-1, self.config.width).astype(self.dtype)
        logits = rows @ self.words[...].astype(self.dtype).T if self.output is None else self.output(rows)
        return logits.astype(jnp.float32).reshape(*x.shape[:-1], -1)

    def read(self, memory: Float[Array, "B T D"], inputs: ModelInput) -> Prefix:
        picture = memory if self.connector is None else self.connector(memory).astype(jnp.float32)
        x, present = _spliced(self._embed(jnp.maximum(jnp.asarray(inputs.prompt_ids), 0)), picture, inputs)
        angles = rotary_angles(self.config, present.cumsum(1) - 1)
        causal = jnp.tri(x.shape[1], dtype=bool) & present[:, None]

        def run(x: Float[Array, "B K D"], layer: LlamaLayer) -> tuple[Float[Array, "B K D"], KeysValues]:
            query, own = layer.project(x, angles)
            return layer(x, query, own, causal), own

        _, by_layer = jax.lax.scan(jax.checkpoint(run, policy=_KEPT, prevent_cse=False), x, self.layers)
        return Prefix(jax.tree.map(lambda x: x.swapaxes(0, 1), by_layer), present.astype(jnp.float32))

    def __call__(
        self, prefix: Prefix, tokens: Int[Array, "B P"], positions: Int[Array, "B P"], key: DropoutKey = None
    ) -> Float[Array, "B P V"]:
        """Teacher forcing over packed rows. `positions` starts again at 0 with each caption. There is no dropout."""
        angles = rotary_angles(self.config, prefix.lengths + positions)
        mask = prefix.before(packed_mask(positions))

        def run(x: Float[Array, "B P D"], at: tuple[LlamaLayer, KeysValues]) -> tuple[Float[Array, "B P D"], None]:
            layer, layer_prefix = at
            query, own = layer.project(x, angles)
            return layer(x, query, _joined(layer_prefix, own), mask), None

        by_layer = (self.layers, jax.tree.map(lambda x: x.swapaxes(0, 1), prefix.seen))
        x, _ = jax.lax.scan(jax.checkpoint(run, policy=_KEPT, prevent_cse=False), self._embed(tokens), by_layer)
        return self._logits(x)

    def empty_cache(self, prefix: Prefix, rows: int, length: int) -> KeysValues:
        """Returns a cache for N captions of L tokens an image."""
        return jax.tree.map(lambda x: jnp.zeros((*x.shape[:3], rows * length, x.shape[-1]), x.dtype), prefix.seen)

    def step(
        self,
        prefix: Prefix,
        cache: KeysValues,
        tokens: Int[Array, "B N"],
        position: Int[Array, ""],
        lineage: Int[Array, "B N L"],
    ) -> tuple[Float[Array, "B N V"], KeysValues]:
        """Reads one token in each of N rows. Row n's input at position l was given in row `lineage[b, n, l]`."""
        angles = rotary_angles(self.config, prefix.lengths + position)
        mask = prefix.before(lineage_mask(lineage, position))

        def run(
            so_far: tuple[Array, KeysValues], at: tuple[LlamaLayer, Array]
        ) -> tuple[tuple[Array, KeysValues], None]:
            x, cache = so_far
            layer, depth = at
            query, own = layer.project(x, angles)
            place = (0, depth, 0, position * tokens.shape[1], 0)
            cache = jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice(old, new[:, None], place), cache, own)
            seen = _joined(*jax.tree.map(lambda x: x[:, depth], (prefix.seen, cache)))
            return (layer(x, query, seen, mask), cache), None

        (x, cache), _ = jax.lax.scan(run, (self._embed(tokens), cache), (self.layers, jnp.arange(self.config.layers)))
        return self._logits(x), cache
