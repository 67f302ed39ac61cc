"""LayerNorm and softmax with their derivatives written out.

Differentiated step by step, each keeps several arrays of its input's size and sums over them. These keep one.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.model.kernels import half_precision


@jax.custom_jvp
def softmax(scores: Float[Array, "... K"]) -> Float[Array, "... K"]:
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights * (1 / weights.sum(-1, keepdims=True))


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = softmax(*primals)
    (dx,) = tangents
    return y, y * (dx - (y * dx).sum(-1, keepdims=True))


def _standardise_and_gain(x: Array, axis: int, epsilon: float) -> tuple[Array, Array]:
    # Two passes, since one loses digits on pretrained activations, which have large means.
    centred = x - x.mean(axis, keepdims=True)
    gain = jax.lax.rsqrt(jnp.square(centred).mean(axis, keepdims=True) + epsilon)
    return centred * gain, gain


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _standardise(x: Array, axis: int, epsilon: float) -> Array:
    return _standardise_and_gain(x, axis, epsilon)[0]


@_standardise.defjvp
def _standardise_jvp(axis: int, epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, gain = _standardise_and_gain(*primals, axis, epsilon)
    (dx,) = tangents
    return y, gain * (dx - dx.mean(axis, keepdims=True) - y * (y * dx).mean(axis, keepdims=True))


class LayerNorm(nnx.Module):
    """Normalises along `axis` in float32, then scales and shifts each channel."""

    def __init__(self, width: int, epsilon: float = 1e-5, axis: int = -1, first_scale: float = 1.0) -> None:
        self.epsilon = epsilon
        self.axis = axis
        self.scale = nnx.Param(jnp.full(width, first_scale, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Float[Array, "... D"], dtype: str = "float32") -> Float[Array, "... D"]:
        if dtype != "float32" and self.axis == -1:
            return half_precision.layer_norm(x, self.scale[...], self.bias[...], self.epsilon, dtype)
        return _standardise(x.astype(jnp.float32), self.axis, self.epsilon) * self.scale[...] + self.bias[...]
