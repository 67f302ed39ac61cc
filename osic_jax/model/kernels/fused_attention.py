"""Attention through our Pallas kernel, wherever that proves to work.

What a kernel accepts depends on the card, the libraries' versions and the shapes, and it raises where it doesn't.
So it is first tried on the device, forward and backward, against XLA's attention.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from osic_jax import console

_TOLERANCE = 0.05  # Relative. Far above 16-bit rounding, and far below a wrong or missing gradient.
_PALLAS_TOKENS, _PALLAS_WIDTH = 144, 32  # More would not fit in a multiprocessor's registers.


def _with_pallas(qkv: Array, heads: int, bias: Array | None, mask: np.ndarray | None) -> Array:
    # Imported late, so that a JAX without its back end fails the trial and nothing else.
    from osic_jax.model.kernels.window_attention import window_attention

    return window_attention(qkv, heads, bias, mask)


def _with_xla(qkv: Array, heads: int, bias: Array | None, mask: np.ndarray | None) -> Array:
    query, keys, values = jnp.unstack(qkv.reshape(*qkv.shape[:-1], 3, heads, -1), axis=-3)
    scores = jnp.einsum("...qhd,...khd->...hqk", query, keys, precision="highest") * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores + (0 if bias is None else bias) + (0 if mask is None else mask[:, None]))
    return jnp.einsum("...hqk,...khd->...qhd", weights, values, precision="highest").reshape(*qkv.shape[:-1], -1)


def _fault(shape: tuple[int, int, int], dtype: Any, has_bias: bool) -> str | None:
    rng = np.random.default_rng(0)
    tokens, heads, width = shape
    # Enough windows for Pallas to sum the bias's gradient both within a program and across programs.
    qkv, cotangent = (rng.standard_normal((4, 2, tokens, parts * heads * width), np.float32) for parts in (3, 1))
    bias = rng.standard_normal((heads, tokens, tokens), np.float32) if has_bias else None
    mask = np.float32(-100) * (rng.random((2, tokens, tokens)) < 0.25) if has_bias else None

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def both_passes(attend: Any, dtype: Any, qkv: Array, bias: Array | None, cotangent: Array) -> list[Array]:
        out, pull_back = jax.vjp(lambda x, bias: attend(x, heads, bias, mask), qkv.astype(dtype), bias)
        d_qkv, d_bias = pull_back(cotangent.astype(dtype))
        return [x.astype(jnp.float32) for x in jax.tree.leaves((out, jnp.split(d_qkv, 3, -1), d_bias))]

    try:
        found = jax.device_get(both_passes(_with_pallas, dtype, qkv, bias, cotangent))
    except Exception as error:  # Refusals come as several kinds of error, from JAX, XLA and Triton.
        return f"{type(error).__name__}: {error}".splitlines()[0][:200]
    expected = jax.device_get(both_passes(_with_xla, jnp.float32, qkv, bias, cotangent))
    close = (np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b) for a, b in zip(found, expected, strict=True))
    return None if all(close) else "its results are wrong on this device"


@functools.cache  # Said once, not for every block.
def _refuse(tokens: int, width: int, dtype: Any, reason: str) -> None:
    case = f"{tokens} tokens with heads of {width} in {np.dtype(dtype)}"
    console.warn(f"XLA's attention runs in place of the Pallas kernel for {case} ({reason})")


@functools.cache
def works(shape: tuple[int, int, int], dtype: Any, has_bias: bool) -> bool:
    """`shape` is (T, H, d). Warns of a refusal."""
    with ThreadPoolExecutor(1) as outside_the_trace:
        fault = outside_the_trace.submit(_fault, shape, dtype, has_bias).result()
    if fault:
        _refuse(shape[0], shape[2], dtype, fault)
    return not fault


def fused_attention(
    qkv: Float[Array, "B *W T 3*D"],
    heads: int,
    bias: Float[Array, "*#W H T T"] | None,
    mask: Float[np.ndarray, "W T T"] | None = None,
) -> Float[Array, "B *W T D"] | None:
    """Adds `bias` and the constant `mask` to the scores. Returns None where the kernel doesn't suit or work."""
    tokens, width = qkv.shape[-2], qkv.shape[-1] // 3 // heads
    fits = tokens <= _PALLAS_TOKENS and width == _PALLAS_WIDTH and qkv.dtype.itemsize == 2
    if not (fits and (bias is None or bias.ndim == 3)):
        limits = f"up to {_PALLAS_TOKENS} tokens with heads of {_PALLAS_WIDTH} in 16 bits, and one bias for all windows"
        _refuse(tokens, width, qkv.dtype, f"it takes {limits}")
        return None
    # Heads are independent, so two stand for any number, and a backbone's stages share one trial.
    if not works((tokens, 2, width), qkv.dtype, bias is not None or mask is not None):
        return None
    return _with_pallas(qkv, heads, bias, mask)
