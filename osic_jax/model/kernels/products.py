"""Matrix products in the forms for which XLA's CPU backend has fast kernels.

It has one for a batched product only if the left factor is not transposed, and a plain gradient has one that is.
So there the smaller factor is transposed into an array of its own.
"""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float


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
    return optimization_barrier(x.astype(jnp.bfloat16))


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
    return _product_in_float32(gradient, right.T), _product_in_float32(optimization_barrier(left.T), gradient)


bfloat16_product.defvjp(_bfloat16_forward, _bfloat16_backward)
