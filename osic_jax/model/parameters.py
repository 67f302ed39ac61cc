"""The model as a pure function of one flat dictionary of arrays.

`jax.jit` dispatches on such a dictionary ten times as fast as `nnx.jit` does on a module, and its
names, such as `decoder.layers.0.mlp.up.kernel`, are what checkpoints store.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

Params = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _leaves(state: nnx.State, kind: Any = ...) -> dict[str, Any]:
    flat = nnx.to_flat_state(nnx.filter_state(state, nnx.All(kind, nnx.Not(nnx.RngState))))
    return {_name(path): leaf.get_value() for path, leaf in flat}


def parameters_of(module: nnx.Module) -> Params:
    """All that is stored of a module, trained or not, in float32."""
    return {name: value.astype(jnp.float32) for name, value in _leaves(nnx.state(module)).items()}


def statistics_of(module: nnx.Module, names: Collection[str]) -> Params:
    """State that is no `nnx.Param`, such as a batch norm's. A call may change it, and no optimiser does."""
    if not names:
        return {}
    return {name: jnp.float32(value) for name, value in _leaves(nnx.state(module)).items() if name in names}


class _OneKey(nnx.RngStream):
    """Folding a count into each key would be most of the time that tracing a model takes."""

    taken = 0

    def __call__(self) -> Array:
        self.taken += 1
        return self.key[...]


class Blueprint(Generic[Module]):
    """A module's structure without its weights. It is traced when first needed, and allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], Module]) -> None:
        self._build = build

    @cached_property
    def _traced(self) -> tuple[nnx.GraphDef[Module], nnx.State, int]:
        found: list[Any] = []

        def abstract() -> nnx.State:
            rngs = nnx.Rngs(0)
            rngs.default = stream = _OneKey(0, tag="default")  # type: ignore[attr-defined]
            graph, state = nnx.split(self._build(rngs))
            found.extend((graph, stream.taken))
            return state

        state = jax.eval_shape(abstract)
        return found[0], state, found[1]

    @cached_property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct(leaf.shape, jnp.float32) for name, leaf in _leaves(self._traced[1]).items()}

    @cached_property
    def untrained(self) -> frozenset[str]:
        return frozenset(_leaves(self._traced[1], nnx.Not(nnx.Param)))

    @property
    def keys_taken(self) -> int:
        return self._traced[2]

    def initialise(self, seed: int) -> Params:
        # On the host and not jitted: that compiles a small kernel for every shape, and none for the card.
        with jax.default_device("cpu" if "cpu" in (jax.config.jax_platforms or "cpu") else None):  # type: ignore[attr-defined]
            return parameters_of(self._build(nnx.Rngs(seed)))

    def bind(self, params: Mapping[str, Any]) -> Module:
        """The module with these weights. Parts that won't be called may be left out."""

        def value(name: str, like: jax.ShapeDtypeStruct) -> Any:
            if name in self.shapes:
                return params[name].astype(like.dtype) if name in params else like
            is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
            return jnp.broadcast_to(jax.random.key(0), like.shape) if is_key else jnp.zeros(like.shape, like.dtype)

        graph, state, _ = self._traced
        flat = {path: jax.tree.map(partial(value, _name(path)), leaf) for path, leaf in nnx.to_flat_state(state)}
        return nnx.merge(graph, nnx.from_flat_state(flat))
