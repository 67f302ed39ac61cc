"""The optimiser: one optax chain, the layout in which it keeps the weights, and its state as checkpoints hold it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from osic_jax.config.sections import TrainOptions
from osic_jax.model.parameters import BACKBONE, HEAD, Params, Role

# By group: Adam's count, mu and nu, or Muon's count and mu. Each of mu and nu has an array for each parameter.
Moments = dict[str, dict[str, Any]]

_GROUPS = ("backbone", "head", "matrices")
_STORED_FIELDS = ("count", "mu", "nu")
_ADAM_STEP_SIZE = 0.2  # Its usual root mean square. Muon's is scaled to it, so that the two share a learning rate.


def global_norm(gradients: Params) -> Float[Array, ""]:
    """Sums arrays of one shape together, in one kernel. optax's takes a kernel or two for each array."""
    by_shape: dict[tuple[int, ...], Array] = {}
    for gradient in gradients.values():
        by_shape[gradient.shape] = by_shape.get(gradient.shape, 0) + jnp.square(gradient)
    return jnp.sqrt(sum(squares.sum() for squares in by_shape.values()))


def _muon() -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) steps along each matrix's momentum, made orthogonal."""

    def dimensions(gradients: Params) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), gradients)

    def like_adams(step: Any, _: Any) -> Array:
        return step * _ADAM_STEP_SIZE * max(step.shape[-2:]) ** 0.5

    return optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=dimensions), optax.stateless_with_tree_map(like_adams)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _split(whole: Array, sizes: tuple[int, ...]) -> list[Array]:
    """The offsets are hidden from XLA. Compiled in, they would make each block's kernels differ from the next one's."""
    starts = (jax.lax.optimization_barrier(jnp.uint32(start)) for start in np.cumsum((0, *sizes[:-1])))
    return [jax.lax.dynamic_slice_in_dim(whole, start, size) for start, size in zip(starts, sizes, strict=True)]


_split.defvjp(lambda whole, sizes: (_split(whole, sizes), None), lambda _, __, pieces: (jnp.concatenate(pieces),))


class _Bundles:
    """Keeps the biases, gains and other small arrays end to end in two vectors.

    They are two thirds of a model's arrays, and each would cost a GPU kernels of its own.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._members = {"backbone.vectors": BACKBONE.select(shapes), "vectors": HEAD.select(shapes)}

    def pack(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Packs on the host. `arrays` has all of a bundle's members, or none."""
        packed = dict(arrays)
        for bundle, members in self._members.items():
            if pieces := [np.ravel(packed.pop(path)) for path in members if path in packed]:
                packed[bundle] = np.concatenate(pieces)
        return packed

    def unpack(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Unpacks within a program, or else on the host."""
        unpacked = dict(arrays)
        for bundle, members in self._members.items():
            if bundle in unpacked:
                whole = unpacked.pop(bundle)
                sizes = tuple(math.prod(shape) for shape in members.values())
                is_traced = isinstance(whole, jax.core.Tracer)
                pieces: Any = _split(whole, sizes) if is_traced else np.split(np.array(whole), np.cumsum(sizes)[:-1])
                unpacked |= {path: x.reshape(shape) for (path, shape), x in zip(members.items(), pieces, strict=True)}
        return unpacked


class Optimiser:
    """AdamW or Muon, with clipping. It works on weights that `pack` has laid out, and `unpack` gives the model's."""

    def __init__(self, options: TrainOptions, trained: Mapping[str, Any], roles: Mapping[str, Role]) -> None:
        """`trained` holds the shapes of the parameters that train."""
        self._options = options
        self._decayed = {path for path in trained if roles[path] is not Role.VECTOR}
        self._matrices = {path for path in trained if roles[path] in (Role.MATRIX, Role.ADAPTER)}
        bundles = _Bundles({path: like.shape for path, like in trained.items() if path not in self._decayed})
        self.pack = bundles.pack
        self.unpack = bundles.unpack

    def _group_of(self, path: str) -> str:
        if path in BACKBONE:
            return "backbone"
        return "matrices" if self._options.optimiser == "muon" and path in self._matrices else "head"

    def chain(self, params: Params, rate: Float[ArrayLike, ""], norm: Float[ArrayLike, ""]) -> Any:
        """Returns the update for a gradient of that `norm`. The rate is no part of the state."""
        options = self._options
        groups = {path: self._group_of(path) for path in params}
        scalings = {"backbone": optax.scale_by_adam(), "head": optax.scale_by_adam(), "matrices": _muon()}
        return optax.chain(
            optax.scale(options.clip_norm / jnp.maximum(norm, options.clip_norm) if options.clip_norm else 1),
            optax.partition({group: scalings[group] for group in groups.values()}, groups),
            optax.add_decayed_weights(options.weight_decay, {path: path in self._decayed for path in params}),
            optax.masked(optax.scale(options.backbone_rate_scale), {path: path in BACKBONE for path in params}),
            optax.scale_by_learning_rate(rate),
        )

    def state_from(self, params: Params, stored: Mapping[str, Any]) -> optax.OptState:
        """Builds the state on the host. Moments that are not `stored`, as of a backbone that was frozen, are 0."""
        moments = _with_each_moment(self.pack, {group: stored[group] for group in _GROUPS if group in stored})

        def fill(path: jax.tree_util.KeyPath, fresh: Any) -> Any:
            group, field, parameter = _place_of(path)
            stored_fields = moments.get(group, {})
            if parameter is None:
                return stored_fields.get(field, np.asarray(fresh))
            return stored_fields.get(field, {}).get(parameter, np.zeros(params[parameter].shape, np.float32))

        # With the real shapes, `init` would compile a program for each, and take the device's memory.
        stand_ins: Any = dict.fromkeys(params, np.zeros((1, 1), np.float32))
        return jax.tree.map_with_path(fill, self.chain(params, rate=0.0, norm=0.0).init(stand_ins))

    def moments_of(self, state: optax.OptState) -> Moments:
        """Returns the state under our own names, so that a checkpoint doesn't depend on how optax nests it."""
        moments: Moments = {}
        for path, array in jax.tree.leaves_with_path(state):
            group, field, parameter = _place_of(path)
            if parameter:
                moments.setdefault(group, {}).setdefault(field, {})[parameter] = array
            elif field in _STORED_FIELDS:
                moments.setdefault(group, {})[field] = array
        return _with_each_moment(self.unpack, moments)


def _place_of(path: jax.tree_util.KeyPath) -> tuple[str, str, str | None]:
    """Returns the group, the field and the parameter, if any, that an array of optax's state belongs to."""
    group, *parameter = (str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey))
    field = [key.name for key in path if isinstance(key, jax.tree_util.GetAttrKey)][-1]
    return group, field, parameter[0] if parameter else None


def _with_each_moment(change: Callable[[Params], Params], moments: Moments) -> Moments:
    return {
        group: {field: value if field == "count" else change(value) for field, value in fields.items()}
        for group, fields in moments.items()
    }
