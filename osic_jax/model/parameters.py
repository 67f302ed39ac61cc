"""The model as a pure function of one flat dictionary of arrays.

`jax.jit` dispatches on such a dictionary ten times as fast as `nnx.jit` does on a module, and its
names, such as `decoder.layers.0.mlp.up.kernel`, are what checkpoints store.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import jax
from flax import nnx
from jaxtyping import Array

Params = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)

BACKBONE = "backbone."


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def parameters_of(module: nnx.Module) -> Params:
    return {_name(path): leaf.get_value() for path, leaf in nnx.to_flat_state(nnx.state(module))}


def split_backbone(params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backbone's entries, and the rest."""
    backbone = {name: value for name, value in params.items() if name.startswith(BACKBONE)}
    return backbone, {name: value for name, value in params.items() if name not in backbone}


class _OneKey(nnx.RngStream):
    def __call__(self) -> Array:
        return self.key[...]


def _rngs_for_shapes() -> nnx.Rngs:
    """Counting the keys that it hands out would be most of the time that tracing a model takes."""
    rngs = nnx.Rngs(0)
    rngs.default = _OneKey(0, tag="default")  # type: ignore[attr-defined]
    return rngs


class Blueprint(Generic[Module]):
    """A module's structure without its weights. Making one allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], Module]) -> None:
        self._build = build
        abstract = nnx.eval_shape(lambda: build(_rngs_for_shapes()))
        self._graph, state = nnx.split(abstract)
        self._paths = {_name(path): path for path, _ in nnx.to_flat_state(state)}
        self.shapes = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in parameters_of(abstract).items()
        }

    def initialise(self, seed: int, given: Mapping[str, Any] | None = None) -> Params:
        """Random weights, apart from those `given`."""
        # Not jitted: that would compile a kernel for every array, where this does for every shape.
        return {**parameters_of(self._build(nnx.Rngs(seed))), **(given or {})}

    def bind(self, params: Mapping[str, Any]) -> Module:
        """The module with these weights. Parts that won't be called may be left out."""
        flat = {path: nnx.Param(params.get(name, self.shapes[name])) for name, path in self._paths.items()}
        return nnx.merge(self._graph, nnx.from_flat_state(flat))
