"""Attention within short windows, as one GPU kernel for each pass. Other platforms interpret the same code.

A program takes one head of a whole window straight from the projection's output, so scores never reach memory.
This is Pallas's Triton back end. JAX 0.12 deprecates it, but in JAX 0.10 its successor serves no card before Hopper.
Axes: N windows of the whole batch, P tokens with padding, R runs of windows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

Ref = Any
_QUERY, _KEYS, _VALUES = np.arange(3, dtype=np.int32)  # The interpreter of JAX 0.10 fails on plain integers.
_PADDING = -1e30  # The bias of a token past the window's end. Finite, so that a row of them gives no NaN.
_MULTIPROCESSORS = 132  # An H100's.


def _tiles(tokens: int, largest: int) -> list[pl.Slice]:
    """Triton's tiles are powers of two from 16 up, so 144 is 128 + 16, and 49 is padded to 64."""
    return [pl.Slice(at, min(largest, max(16, pl.next_power_of_2(tokens - at)))) for at in range(0, tokens, largest)]


def _real(tokens: int, tile: pl.Slice) -> Array | None:
    return None if tile.start + tile.size <= tokens else jnp.arange(tile.size)[:, None] < tokens - tile.start


def _load(tokens: int, ref: Ref, window: Array, tile: pl.Slice, *part: Any) -> Float[Array, "tile d"]:
    real = _real(tokens, tile)
    return triton.load(ref.at[window, tile, *part], mask=real, other=None if real is None else 0)


def _store(tokens: int, value: Float[Array, "tile d"], ref: Ref, window: Array, tile: pl.Slice, *part: Any) -> None:
    triton.store(ref.at[window, tile, *part], value.astype(ref.dtype), mask=_real(tokens, tile))


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(right.dtype), right, precision="default", preferred_element_type=jnp.float32)


def _exp(x: Array) -> Array:
    return jnp.exp2(x * math.log2(math.e))  # One instruction, where Triton's `exp` is a routine.


def _scores(query: Array, keys: Array, bias: Ref, mask: Ref, window: Array, row: pl.Slice, column: pl.Slice) -> Array:
    scores = _dot(query, keys.T) * query.shape[-1] ** -0.5 + bias[row, column]
    return scores if mask is None else scores + mask[jax.lax.rem(window, mask.shape[0]), row, column]


def _forward_kernel(tokens: int, qkv: Ref, bias: Ref, mask: Ref, out: Ref, log_sums: Ref) -> None:
    load, store = functools.partial(_load, tokens), functools.partial(_store, tokens)
    window = pl.program_id(1)
    columns = _tiles(bias.shape[0], 128)
    keys, values = ([load(qkv, window, column, part) for column in columns] for part in (_KEYS, _VALUES))
    for row in _tiles(bias.shape[0], 64):
        query = load(qkv, window, row, _QUERY)
        scores = [_scores(query, k, bias, mask, window, row, c) for k, c in zip(keys, columns, strict=True)]
        peak = functools.reduce(jnp.maximum, [tile.max(1) for tile in scores])
        weights = [_exp(tile - peak[:, None]) for tile in scores]
        total = functools.reduce(jnp.add, [tile.sum(1) for tile in weights])
        store(functools.reduce(jnp.add, map(_dot, weights, values)) * (1 / total)[:, None], out, window, row)
        log_sums[window, row] = peak + jnp.log(total)


def _backward_kernel(
    tokens: int, qkv: Ref, bias: Ref, mask: Ref, out: Ref, log_sums: Ref, d_out: Ref, d_qkv: Ref, d_bias: Ref
) -> None:
    """A program takes a run of windows in turn, and sums their share of the bias's gradient in its registers."""
    load, store = functools.partial(_load, tokens), functools.partial(_store, tokens)
    padded = bias.shape[0]
    scale = qkv.shape[-1] ** -0.5
    # The sums of a long window take a third of the registers, so its keys come in narrower tiles.
    rows, columns = _tiles(padded, 128), _tiles(padded, 32 if padded > 64 else 64)

    def add_window(window: Array, sums: list[list[Array]]) -> list[list[Array]]:
        query = [load(qkv, window, row, _QUERY) for row in rows]
        d_rows = [load(d_out, window, row) for row in rows]
        mean = [(load(out, window, r).astype(jnp.float32) * d).sum(1) for r, d in zip(rows, d_rows, strict=True)]
        d_query = [jnp.zeros(tile.shape) for tile in query]
        for j, column in enumerate(columns):
            keys, values = load(qkv, window, column, _KEYS), load(qkv, window, column, _VALUES)
            d_keys = d_values = jnp.zeros(keys.shape)
            for i, row in enumerate(rows):
                scores = _scores(query[i], keys, bias, mask, window, row, column)
                weights = _exp(scores - log_sums[window, row][:, None])
                d_scores = weights * (_dot(d_rows[i], values.T) - mean[i][:, None])
                sums[i][j] += d_scores
                d_query[i] += _dot(d_scores, keys)
                d_keys += _dot(d_scores.astype(keys.dtype).T, query[i])
                d_values += _dot(weights.astype(keys.dtype).T, d_rows[i])
            store(d_keys * scale, d_qkv, window, column, _KEYS)
            store(d_values, d_qkv, window, column, _VALUES)
        for row, tile in zip(rows, d_query, strict=True):
            store(tile * scale, d_qkv, window, row, _QUERY)
        return sums

    run = pl.program_id(1)
    first, last = (jax.lax.div(edge * qkv.shape[0], d_bias.shape[0]) for edge in (run, run + 1))
    sums = jax.lax.fori_loop(first, last, add_window, [[jnp.zeros((r.size, c.size)) for c in columns] for r in rows])
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            d_bias[run, row, column] = sums[i][j]


def _launch(kernel: Callable, programs: int, warps: int, axes: str, inputs: tuple, outputs: tuple) -> tuple:
    """Runs so many programs for each head. `axes` names each array's axes: a program sees its own H, and T padded."""
    tokens = inputs[0].shape[1]
    heads, padded, _ = inputs[1].shape

    def block(names: str, array: Any) -> pl.BlockSpec:
        shape = [{"H": None, "T": padded}.get(name, size) for name, size in zip(names, array.shape, strict=True)]
        return pl.BlockSpec(shape, lambda head, _: tuple(head if name == "H" else 0 for name in names))

    blocks = [None if x is None else block(names, x) for names, x in zip(axes.split(), inputs + outputs, strict=True)]
    call = functools.partial(
        pl.pallas_call,
        functools.partial(kernel, tokens),
        outputs,
        grid=(heads, programs),
        in_specs=blocks[: len(inputs)],
        out_specs=blocks[len(inputs) :],
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
    )
    return jax.lax.platform_dependent(*inputs, cuda=call(), default=call(interpret=True))


@jax.jit  # So that blocks of one shape are traced once.
def _forward(qkv: Array, bias: Array, mask: Array | None) -> tuple[Array, tuple]:
    out = jax.ShapeDtypeStruct(qkv.shape[:2] + qkv.shape[3:], qkv.dtype)
    log_sums = jax.ShapeDtypeStruct((len(qkv), *bias.shape[:2]), jnp.float32)
    results = _launch(_forward_kernel, len(qkv), 4, "NT3Hd HPP WPP NTHd NHP", (qkv, bias, mask), (out, log_sums))
    return results[0], (qkv, bias, mask, *results)


@jax.jit
def _backward(kept: tuple, d_out: Array) -> tuple[Array, Array, None]:
    qkv, bias, *_ = kept
    # Each run writes a sum of its own, so there are as few as fill the card. Eight warps take a whole multiprocessor.
    warps = 8 if qkv.shape[1] > 64 else 4
    runs = max(1, min(len(qkv) // 4, _MULTIPROCESSORS * 8 // warps // len(bias)))
    outputs = jax.ShapeDtypeStruct(qkv.shape, qkv.dtype), jax.ShapeDtypeStruct((runs, *bias.shape), jnp.float32)
    axes = "NT3Hd HPP WPP NTHd NHP NTHd NT3Hd RHPP"
    d_qkv, d_bias = _launch(_backward_kernel, runs, warps, axes, (*kept, d_out), outputs)
    return d_qkv, d_bias.sum(0), None


@jax.custom_vjp
def _attend(
    qkv: Float[Array, "N T 3 H d"], bias: Float[Array, "H P P"], mask: Float[Any, "W P P"] | None
) -> Float[Array, "N T H d"]:
    return _forward(qkv, bias, mask)[0]


_attend.defvjp(_forward, _backward)


def window_attention(
    qkv: Float[Array, "B *W T 3*D"],
    heads: int,
    bias: Float[Array, "H T T"] | None,
    mask: Float[np.ndarray, "W T T"] | None,
) -> Float[Array, "B *W T D"]:
    """`mask` is added to the scores like `bias`, but rounded to bfloat16, which holds 0 and -100 exactly."""
    *rows, tokens, channels = qkv.shape
    padding = (0, sum(int(tile.size) for tile in _tiles(tokens, 128)) - tokens)
    bias = jnp.zeros((heads, tokens, tokens)) if bias is None else bias.astype(jnp.float32)
    bias = jnp.pad(bias, ((0, 0), padding, padding), constant_values=_PADDING)
    mask = None if mask is None else np.pad(mask, ((0, 0), padding, padding)).astype(jnp.bfloat16)
    return _attend(qkv.reshape(-1, tokens, 3, heads, channels // 3 // heads), bias, mask).reshape(*rows, tokens, -1)
