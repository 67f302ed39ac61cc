"""Matrix products in the forms for which XLA's CPU backend has fast kernels.

Those kernels take no transposed factor, and a plain gradient has one. So a barrier makes the transpose an array of
its own.
"""

import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

_STRIP = 32  # Columns: one cache line of bfloat16.


@jax.custom_vjp
def batched_product(left: Float[Array, "*B M K"], right: Float[Array, "*B K N"]) -> Float[Array, "*B M N"]:
    return left @ right


def _on_a_cpu(left: Array, gradient: Array) -> Array:
    if left.size <= gradient.size:
        return optimization_barrier(left.mT) @ gradient
    return optimization_barrier(optimization_barrier(gradient.mT) @ left).mT


def _backward(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    left, right = factors
    return gradient @ right.mT, jax.lax.platform_dependent(left, gradient, cpu=_on_a_cpu, default=lambda a, b: a.mT @ b)


batched_product.defvjp(lambda left, right: (left @ right, (left, right)), _backward)


def _rounded(x: Array) -> Array:
    """Rounds into rows. A vector has only one layout, so XLA can't leave a transposed matrix in columns."""
    return optimization_barrier(x.astype(jnp.bfloat16).ravel()).reshape(x.shape)


def _transposed(x: Float[Array, "M K"]) -> Float[Array, "K M"]:
    """Transposes in narrow strips, which fit the cache. On a wide matrix that is several times as fast."""
    rows, columns = x.shape
    strips = _rounded(x.reshape(rows, -1, math.gcd(columns, _STRIP)).swapaxes(0, 1))
    return _rounded(strips.mT).reshape(columns, rows)


def _product_in_float32(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


@jax.custom_vjp
def bfloat16_product(left: Float[Array, "M K"], right: Float[Array, "K N"]) -> Float[Array, "M N"]:
    """Rounds float32 factors to bfloat16 and sums in float32, in the gradient too. A CPU's matrix unit does that."""
    return _bfloat16_forward(left, right)[0]


def _bfloat16_forward(left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    factors = (_rounded(left), _rounded(right))
    return _product_in_float32(*factors), factors


def _bfloat16_backward(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    left, right = factors
    gradient = _rounded(gradient)
    return _product_in_float32(gradient, _transposed(right)), _product_in_float32(_transposed(left), gradient)


bfloat16_product.defvjp(_bfloat16_forward, _bfloat16_backward)
