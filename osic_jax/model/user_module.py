"""A user's own NNX module inside our model: an embedding, a refiner, or the base of the other kinds."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.config import blaming
from osic_jax.errors import OsicError
from osic_jax.model.layers import Key, plain_key
from osic_jax.model.patches import Patches, patch_tokens


class UserModule(nnx.Module):
    """Calls the module, and names it by `title` if it raises or gives other shapes than were promised."""

    def __init__(self, title: str, module: Any) -> None:
        if not isinstance(module, nnx.Module):
            raise OsicError(f"{title} must give an nnx.Module, not {type(module).__name__}.")
        # NNX takes a bare array for a constant while it is traced, and for state at other times.
        for _, part in list(nnx.iter_modules(module)):
            for name, value in list(vars(part).items()):
                if isinstance(value, jax.Array | np.ndarray):
                    setattr(part, name, nnx.data(nnx.Variable(jnp.asarray(value))))
        self.title = title
        self.module = module

    def for_evaluation(self) -> Any:
        """A copy in `eval()` mode. Whatever a call writes to it is lost, so it may be called within a compiled loop."""
        module = nnx.clone(self.module)
        module.eval()
        return module

    def call(self, key: Key, *inputs: Any, method: str = "__call__") -> Any:
        """`module(*inputs, key)`."""
        key = plain_key(key)
        module = self.for_evaluation() if key is None else self.module
        if key is not None:
            # Streams that it keeps, as nnx.Dropout does, aren't stored. They follow from the step's key.
            streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey))
            for number, stream in enumerate(streams):
                stream[...] = jax.random.fold_in(key, number)
        with blaming(self.title):
            return getattr(module, method)(*inputs, key)

    def checked(self, out: Any, x: Array, expected: Sequence[Any]) -> Any:
        if isinstance(out, list | tuple):
            found = [getattr(each, "shape", None) for each in out]
        else:
            found = getattr(out, "shape", out)
        if found != expected:
            raise OsicError(f"{self.title} gave {found} for an input of shape {x.shape}. It must give {expected}.")
        return out


class UserEmbedding(UserModule):
    def __init__(self, title: str, module: Any, width: int) -> None:
        super().__init__(title, module)
        self.width = width

    def __call__(
        self, sights: Sequence[Float[Array, "B h h c"]], key: Key = None, patches: Patches = None
    ) -> Float[Array, "B T D"]:
        out = self.call(key, [sight.astype(jnp.float32) for sight in sights])
        # The number of tokens is the module's to choose.
        tokens = out.shape[1] if getattr(out, "ndim", 0) == 3 else sights[-1].shape[1] ** 2
        out = self.checked(out, sights[-1], (len(sights[-1]), tokens, self.width))
        return patch_tokens(out, patches).astype(jnp.float32)


class UserRefiner(UserModule):
    def __call__(self, x: Float[Array, "B T D"], key: Key = None, kept: float = 1.0) -> Float[Array, "B T D"]:
        """It is always given every token, so `kept` is 1."""
        return self.checked(self.call(key, x), x, x.shape)
