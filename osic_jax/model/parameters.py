"""The model as a pure function of one flat dictionary of arrays.

`jax.jit` dispatches on such a dictionary ten times as fast as `nnx.jit` does on a module, and its
names, such as `decoder.layers.0.mlp.up.kernel`, are what checkpoints store.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from osic_jax.model.kernels.int8 import quantise

Params = dict[str, Array]
Value = TypeVar("Value")
Module = TypeVar("Module", bound=nnx.Module)


@dataclass(frozen=True)
class PathFilter:
    """The paths that match a glob pattern of `include` and none of `exclude`. A `*` matches dots too."""

    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    def __contains__(self, path: str) -> bool:
        is_included = any(fnmatchcase(path, pattern) for pattern in self.include)
        return is_included and not any(fnmatchcase(path, pattern) for pattern in self.exclude)

    def select(self, params: Mapping[str, Value]) -> dict[str, Value]:
        return {path: value for path, value in params.items() if path in self}


BACKBONE = PathFilter(("backbone.*",))
HEAD = PathFilter(exclude=BACKBONE.include)


def as_backbone(weights: Mapping[str, Value]) -> dict[str, Value]:
    """Returns a backbone's own weights, under their paths in the whole model."""
    return {f"backbone.{path}": value for path, value in weights.items()}


class Role(Enum):
    """What a parameter is, which decides how it is optimised. A layer declares it: `nnx.Param(x, role=Role.TABLE)`."""

    MATRIX = auto()  # Of a linear map. It decays, and Muon can update it.
    ADAPTER = auto()  # A matrix of LoRA.
    TABLE = auto()  # A row for each token. It decays.
    VECTOR = auto()  # A bias, a gain or a position's embedding.
    STATISTIC = auto()  # State that a call may change and no optimiser does, such as a batch norm's.


def _role_of(attribute: str, variable: nnx.Variable) -> Role:
    """Flax's own layers declare theirs by convention: LoRA by its type, and a matrix as the layer's `kernel`."""
    if not isinstance(variable, nnx.Param):
        return Role.STATISTIC
    if isinstance(declared := variable.get_metadata().get("role"), Role):
        return declared
    if isinstance(variable, nnx.LoRAParam):
        return Role.ADAPTER
    return Role.MATRIX if attribute == "kernel" else Role.VECTOR


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _stored(state: nnx.State) -> Iterable[tuple[tuple[Any, ...], nnx.Variable]]:
    return nnx.to_flat_state(nnx.filter_state(state, nnx.Not(nnx.RngState)))


def _leaves(state: nnx.State) -> dict[str, Any]:
    return {_name(path): leaf.get_value() for path, leaf in _stored(state)}


def parameters_of(module: nnx.Module) -> Params:
    """Returns all that is stored of a module, trained or not, in float32."""
    return {name: value.astype(jnp.float32) for name, value in _leaves(nnx.state(module)).items()}


def statistics_of(module: nnx.Module, names: Collection[str]) -> Params:
    """Returns the present values of the statistics that have these names."""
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
    def roles(self) -> dict[str, Role]:
        return {_name(path): _role_of(path[-1], variable) for path, variable in _stored(self._traced[1])}

    def paths(self, role: Role) -> set[str]:
        return {path for path, found in self.roles.items() if found is role}

    def quantised(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the parameters with the kernels of any `Int8Linear` in 8 bits, and their scales beside them."""
        kernels = (path for path, like in _leaves(self._traced[1]).items() if like.dtype == jnp.int8)
        params = dict(params)
        for path in kernels:
            if path in params and params[path].dtype != jnp.int8:
                # One at a time: each call that waits in JAX's queue holds a copy of its kernel.
                kernel, scales = jax.block_until_ready(quantise(params[path]))
                params[path], params[path.removesuffix("kernel") + "scales"] = kernel, scales
        return params

    @property
    def keys_taken(self) -> int:
        return self._traced[2]

    def initialise(self, seed: int) -> Params:
        # On the host and not jitted: that compiles a small kernel for every shape, and none for the card.
        with jax.default_device("cpu" if "cpu" in (jax.config.jax_platforms or "cpu") else None):  # type: ignore[attr-defined]
            return parameters_of(self._build(nnx.Rngs(seed)))

    def bind(self, params: Mapping[str, Any]) -> Module:
        """Returns the module with these weights, of any float type. Parts that won't be called may be left out."""

        def value(name: str, variable: nnx.Variable, like: jax.ShapeDtypeStruct) -> Any:
            if name in params and name in self.shapes:
                keeps_type = variable.get_metadata().get("widened_in_use")
                return params[name] if keeps_type else params[name].astype(like.dtype)
            if name in self.shapes:
                return like
            is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
            return jnp.broadcast_to(jax.random.key(0), like.shape) if is_key else jnp.zeros(like.shape, like.dtype)

        graph, state, _ = self._traced
        flat = {path: jax.tree.map(partial(value, _name(path), leaf), leaf) for path, leaf in nnx.to_flat_state(state)}
        return nnx.merge(graph, nnx.from_flat_state(flat))
