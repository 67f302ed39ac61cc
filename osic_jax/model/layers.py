"""Parts that the backbones, the refiner and the decoder share.

Axes, everywhere: B images, T visual tokens, D model width, N captions an image, L words, P packed
words, V vocabulary, H heads, d head width. A `key` of None means evaluation: no dropout.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from osic_jax.model.kernels import half_precision
from osic_jax.model.kernels.fused_attention import fused_attention
from osic_jax.model.kernels.int8 import Int8Linear
from osic_jax.model.kernels.normalise import softmax
from osic_jax.model.kernels.products import batched_product, bfloat16_product


class PartKey(NamedTuple):
    """The key of a whole batch, and which of its equal parts is at hand. Each part gets its rows of one mask."""

    key: PRNGKeyArray
    part: Int[Array, ""] | int


DropoutKey = PRNGKeyArray | PartKey | None
MASKED = -1e9  # Finite, so that a row with nothing to attend to gives no NaN.


@dataclass(frozen=True)
class Compute:
    """How to compute. One checkpoint serves every setting."""

    dtype: str = "float32"  # Of products and activations. Parameters, and the sums in norms and softmax, stay float32.
    remat: bool = False  # Recompute each backbone block in the backward pass.
    pallas: bool = False  # The backbone's attention runs in our own kernel.
    bfloat16_products: bool = False  # For a CPU: the linear layers round their factors, and the rest stays float32.
    int8: bool = False  # For inference: the pretrained linear layers, whose weights `Blueprint.quantised` converts.

    @classmethod
    def on(cls, device: Any, precision: str) -> "Compute":
        """A CPU widens every 16-bit activation before it works on it, so there only the products gain."""
        if device.platform == "cpu" and precision == "bfloat16":
            return cls(bfloat16_products=True)
        return cls(precision)

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else "bfloat16" if self.bfloat16_products else self.dtype

    def without_int8(self) -> "Compute":
        return replace(self, int8=False)


class Linear(nnx.Linear):
    def __call__(self, x: Float[Array, "... c"]) -> Float[Array, "... D"]:  # type: ignore[override]
        # As a matrix: otherwise XLA's CPU backend copies the gradient to transpose it.
        return super().__call__(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


class BFloat16Linear(nnx.Linear):
    def __call__(self, x: Float[Array, "... c"]) -> Float[Array, "... D"]:  # type: ignore[override]
        y = bfloat16_product(x.reshape(-1, x.shape[-1]).astype(jnp.float32), self.kernel[...].astype(jnp.float32))
        y = y.reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias[...]


# Jitted, so that building a model traces it once for each shape.
_xavier = jax.jit(nnx.initializers.xavier_uniform(), static_argnums=(1, 2))


def linear(
    inputs: int,
    outputs: int,
    compute: Compute,
    rngs: nnx.Rngs,
    bias: bool = True,
    pretrained: bool = False,
    has_outliers: bool = False,
) -> nnx.Linear | Int8Linear:
    """A `pretrained` one is spared drawing weights that will be replaced. `has_outliers` is said of its inputs."""
    if compute.int8:
        return Int8Linear(inputs, outputs, bias, has_outliers)
    start = nnx.initializers.zeros if pretrained else _xavier
    layer = BFloat16Linear if compute.bfloat16_products else Linear
    return layer(inputs, outputs, use_bias=bias, dtype=compute.dtype, kernel_init=start, rngs=rngs)


def lora(inputs: int, outputs: int, rank: int, compute: Compute, rngs: nnx.Rngs) -> nnx.LoRA | None:
    """Returns a low-rank term to add to a frozen linear map (Hu et al., 2022). It starts at zero."""
    return nnx.LoRA(inputs, rank, outputs, dtype=compute.dtype, rngs=rngs) if rank else None


def split(key: DropoutKey, count: int) -> Sequence[DropoutKey]:
    if isinstance(key, PartKey):
        return [PartKey(each, key.part) for each in jax.random.split(key.key, count)]
    return [None] * count if key is None else list(jax.random.split(key, count))


def plain_key(key: DropoutKey) -> PRNGKeyArray | None:
    return jax.random.fold_in(*key) if isinstance(key, PartKey) else key


def _scramble(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def kept(shape: tuple[int, ...], rate: float | Float[Array, ""], key: PRNGKeyArray | PartKey) -> Bool[Array, "*shape"]:
    """Dropout's mask: a keyed hash of each element's index. The first axis is the batch's.

    That fuses with its neighbours, where `jax.random` spends twenty rounds and a buffer on every mask.
    """
    key, part = key if isinstance(key, PartKey) else (key, 0)
    first, second = jax.random.key_data(key)[:2]
    size = math.prod(shape)
    index = jnp.arange(size, dtype=jnp.uint32).reshape(shape) + (first + jnp.uint32(part) * jnp.uint32(size))
    return _scramble(_scramble(index) ^ second) >= jnp.uint32(rate * 2.0**32)


def dropout(x: Float[Array, "..."], rate: float, key: DropoutKey) -> Float[Array, "..."]:
    return x if key is None or rate == 0 else jnp.where(kept(x.shape, rate, key), x / (1 - rate), 0).astype(x.dtype)


def split_heads(x: Float[Array, "*B T D"], heads: int) -> Float[Array, "*B H T d"]:
    return x.reshape(*x.shape[:-1], heads, -1).swapaxes(-2, -3)


def attention_weights(
    query: Float[Array, "*B H Q d"],
    keys: Float[Array, "*B H d K"],
    bias: Float[Array, "*#B #H Q K"] | None = None,
    mask: Float[ArrayLike, "*#B #H Q K"] | None = None,
) -> Float[Array, "*B H Q K"]:
    """`bias` and `mask` are both added to the scores. Only `bias` is learnt."""
    scores = batched_product(query * query.shape[-1] ** -0.5, keys)
    if scores.dtype != jnp.float32:
        return half_precision.softmax(scores, *(jnp.float32(0 if x is None else x) for x in (bias, mask)))
    added = [x for x in (bias, mask) if x is not None]
    return softmax(scores + functools.reduce(jnp.add, added) if added else scores)


def attend(
    query: Float[Array, "*B H Q d"],
    keys: Float[Array, "*B H d K"],
    values: Float[Array, "*B H K d"],
    *,
    bias: Float[Array, "*#B #H Q K"] | None = None,
    mask: Float[ArrayLike, "*#B #H Q K"] | None = None,
) -> Float[Array, "*B Q D"]:
    """Scaled dot-product attention, with the heads joined again."""
    out = batched_product(attention_weights(query, keys, bias, mask), values).swapaxes(-2, -3)
    return out.reshape(*out.shape[:-2], -1)


class SelfAttention(nnx.Module):
    def __init__(self, width: int, heads: int, compute: Compute, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.pallas = compute.pallas
        self.qkv = linear(width, 3 * width, compute, rngs)
        self.out = linear(width, width, compute, rngs)

    def project(
        self, x: Float[Array, "*B T D"]
    ) -> tuple[Float[Array, "*B H T d"], Float[Array, "*B H d T"], Float[Array, "*B H T d"]]:
        query, keys, values = (split_heads(part, self.heads) for part in jnp.split(self.qkv(x), 3, axis=-1))
        return query, keys.mT, values

    def __call__(
        self,
        x: Float[Array, "B *W T D"],
        bias: Float[Array, "H T T"] | None = None,
        mask: Float[np.ndarray, "W T T"] | None = None,
    ) -> Float[Array, "B *W T D"]:
        """`mask` is a constant that is added to each window's scores."""
        fused = fused_attention(self.qkv(x), self.heads, bias, mask) if self.pallas else None
        if fused is None:
            fused = attend(*self.project(x), bias=bias, mask=None if mask is None else mask[:, None])
        return self.out(fused)


@jax.checkpoint  # Computing it again is cheaper than keeping its parts.
def exact_gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


class FeedForward(nnx.Module):
    def __init__(
        self, width: int, hidden: int, activation: Callable[[Array], Array], compute: Compute, rngs: nnx.Rngs
    ) -> None:
        self.activation = activation
        self.up = linear(width, hidden, compute, rngs)
        self.down = linear(hidden, width, compute, rngs)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return self.down(self.activation(self.up(x)))


def fold(x: Float[Array, "B h w c"], size: int) -> Float[Array, "B h/size w/size size*size*c"]:
    """Moves each square patch into the channel axis, row by row."""
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height // size, size, width // size, size, -1).swapaxes(2, 3)
    return x.reshape(batch, height // size, width // size, -1)


def average_pool(x: Float[Array, "B h w c"], grid: int) -> Float[Array, "B grid grid c"]:
    batch, height, width, channels = x.shape
    return x.reshape(batch, grid, height // grid, grid, width // grid, channels).mean((2, 4))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_block(graph: Any, remat: bool, state: nnx.State, *args: Any) -> Array:
    def call(state: nnx.State, *args: Any) -> Array:
        return nnx.merge(graph, state)(*args)

    return (jax.checkpoint(call) if remat else call)(state, *args)


def run_block(block: nnx.Module, compute: Compute, *args: Any) -> Array:
    """Calls a backbone block, rematerialised if asked. Blocks that are alike are traced and differentiated once."""
    graph, state = nnx.split(block)
    return _call_block(graph, compute.remat, state, *args)
