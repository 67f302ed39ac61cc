"""Linear maps in 8 bits, for inference. Weights are scaled by column and inputs by row, and sums are exact."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int8

_LARGEST = 127
_FINER = 2 * _LARGEST  # What rounding leaves is at most a half, so it fills the range again at this scale.


def _scaled(rows: Float[Array, "... K"]) -> tuple[Float[Array, "... K"], Float[Array, "... 1"]]:
    """Returns each row scaled into the range of int8, and what it was divided by."""
    scales = jnp.maximum(jnp.abs(rows).max(-1, keepdims=True), 1e-30) / _LARGEST
    return rows * (1 / scales), scales


def _as_int8(x: Float[Array, "..."]) -> Int8[Array, "..."]:
    return jnp.round(x).astype(jnp.int8)


@jax.jit
def quantise(kernel: Float[ArrayLike, "*Y K N"]) -> tuple[Int8[Array, "*Y N K"], Float[Array, "*Y N"]]:
    """Returns an `Int8Linear`'s `kernel` and `scales`. A stack of layers is widened one layer at a time."""
    if jnp.ndim(kernel) > 2:
        return jax.lax.map(quantise, kernel)
    scaled, scales = _scaled(jnp.asarray(kernel, jnp.float32).T)
    return _as_int8(scaled), scales[:, 0]


class Int8Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, has_outliers: bool) -> None:
        """If its inputs have outliers, 8 bits would round the rest to nothing. They then get a second 8 bits."""
        self.has_outliers = has_outliers
        self.kernel = nnx.Param(jnp.zeros((outputs, inputs), jnp.int8))  # The layout of the fastest kernel.
        self.scales = nnx.Param(jnp.ones(outputs))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def _product(self, rows: Int8[Array, "M K"]) -> Float[Array, "M N"]:
        sums = jnp.einsum("mk,nk->mn", rows, self.kernel[...], preferred_element_type=jnp.int32)
        return sums.astype(jnp.float32)

    def __call__(self, x: Float[Array, "... K"]) -> Float[Array, "... N"]:
        rows, row_scales = _scaled(x.reshape(-1, x.shape[-1]).astype(jnp.float32))
        if self.has_outliers:
            parts = jnp.concatenate([rows, (rows - jnp.round(rows)) * _FINER])
            coarse, fine = jnp.split(self._product(_as_int8(parts)), 2)
            y = coarse + fine / _FINER
        else:
            y = self._product(_as_int8(rows))
        y = (y * row_scales * self.scales[...]).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias[...]
