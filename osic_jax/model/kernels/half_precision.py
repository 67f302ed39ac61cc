"""LayerNorm and attention's softmax for 16-bit activations. Each computes in float32, and keeps nothing in it.

Left to itself XLA stores their float32 insides for the backward pass, and fuses each with other neighbours. The
barriers prevent both, so every block of a stage runs the same few kernels, which are compiled once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float


def _sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Returns the gradient of a broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([axis for axis, size in enumerate(padded) if size == 1], jnp.float32).reshape(shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def layer_norm(
    x: Float[Array, "... D"], scale: Float[Array, "D"], bias: Float[Array, "D"], epsilon: float, dtype: Any
) -> Float[Array, "... D"]:
    return _norm_forward(x, scale, bias, epsilon, dtype)[0]


def _norm_forward(x: Array, scale: Array, bias: Array, epsilon: float, dtype: Any) -> tuple[Array, Any]:
    x = optimization_barrier(x)
    # One pass over x. It loses digits where the mean dwarfs the spread, but fewer than 16 bits have lost already.
    mean, square = x.mean(-1, jnp.float32), jnp.square(x.astype(jnp.float32)).mean(-1)
    mean, gain = optimization_barrier((mean, jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + epsilon)))
    y = (x - mean[..., None]) * gain[..., None]
    return optimization_barrier((y * scale + bias).astype(dtype)), (x, scale, mean, gain)


def _norm_backward(epsilon: float, dtype: Any, kept: Any, gradient: Array) -> tuple[Array, Array, Array]:
    (x, scale, mean, gain), gradient = optimization_barrier((kept, gradient))
    y = (x - mean[..., None]) * gain[..., None]
    gain = gain[..., None]
    dy = gradient * scale
    dx = gain * (dy - dy.mean(-1, keepdims=True) - y * (y * dy).mean(-1, keepdims=True))
    return dx.astype(x.dtype), _sum_to(gradient * y, scale.shape), _sum_to(gradient, scale.shape)


layer_norm.defvjp(_norm_forward, _norm_backward)


@jax.custom_vjp
def softmax(scores: Float[Array, "*B Q K"], bias: Float[Array, "*#B Q K"], mask: Float[Array, "*#B Q K"]) -> Array:
    """Returns the softmax of the sum of the three. `mask` gets no gradient."""
    total = scores.astype(jnp.float32) + (bias + mask)
    weights = jnp.exp(total - total.max(-1, keepdims=True))
    return optimization_barrier((weights * (1 / weights.sum(-1, keepdims=True))).astype(scores.dtype))


def _softmax_backward(kept: tuple[Array, Array], gradient: Array) -> tuple[Array, Array, None]:
    weights, bias = kept
    # Centring changes nothing where the weights sum to 1. It gives XLA the pattern that it makes one kernel of.
    wide = gradient.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    scores = weights * (centred - (weights * centred).sum(-1, keepdims=True))
    scores = optimization_barrier(scores.astype(weights.dtype))
    return scores, _sum_to(scores, bias.shape), None


softmax.defvjp(lambda scores, bias, mask: ((y := softmax(scores, bias, mask)), (y, bias)), _softmax_backward)
