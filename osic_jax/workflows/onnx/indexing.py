"""JAX's primitives that read or write parts of an array, as ONNX operators. `operators.py` says what a rule is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from osic_jax.workflows.onnx.graph import Graph, Shape, Untranslatable, Value


def iota(graph: Graph, shape: Shape, axis: int, dtype: Any) -> str:
    count = graph.op("Range", graph.constant(0), graph.reshape(graph.sizes([shape[axis]]), []), graph.constant(1))
    along = graph.reshape(graph.cast(count, dtype), [size if i == axis else 1 for i, size in enumerate(shape)])
    return graph.op("Expand", along, graph.sizes(shape))


def _clamped(graph: Graph, starts: str, most: Shape) -> str:
    return graph.op("Min", graph.op("Max", graph.cast(starts, np.int64), graph.constant(0)), graph.sizes(most))


def _window(graph: Graph, x: Value, starts: str, axes: Sequence[int], shape: Shape) -> str:
    starts = _clamped(graph, starts, [x.shape[axis] - shape[axis] for axis in axes])
    ends = graph.op("Add", starts, graph.sizes([shape[axis] for axis in axes]))
    return graph.op("Slice", x.name, starts, ends, graph.constant(axes))


def dynamic_slice(graph: Graph, out: Any, x: Value, *starts: Value, **_: Any) -> str:
    joined = graph.op("Concat", *(graph.reshape(start.name, [1]) for start in starts), axis=0)
    return _window(graph, x, joined, range(len(starts)), out.shape)


def dynamic_update_slice(graph: Graph, out: Any, x: Value, update: Value, *starts: Value) -> str:
    axes = [axis for axis, size in enumerate(x.shape) if size != update.shape[axis]]
    if not axes:
        return update.name
    if len(axes) > 1:
        raise Untranslatable("dynamic_update_slice along several axes")
    (axis,) = axes
    along = graph.constant(axes)
    start = _clamped(graph, starts[axis].name, [x.shape[axis] - update.shape[axis]])
    end = graph.op("Add", start, graph.sizes([update.shape[axis]]))
    before = graph.op("Slice", x.name, graph.constant([0]), start, along)
    after = graph.op("Slice", x.name, end, graph.sizes([x.shape[axis]]), along)
    return graph.op("Concat", before, update.name, after, axis=axis)


def _places(graph: Graph, x: Value, indices: Value, axes: Sequence[int], batching: Sequence[int], mode: Any) -> str:
    """Indices as GatherND and ScatterND take them: a batching axis is indexed by its own position.

    Where JAX would fill in or drop what is out of bounds, the runtime raises an error.
    """
    if mode == GatherScatterMode.CLIP:
        places = _clamped(graph, indices.name, [x.shape[axis] - 1 for axis in axes])
    else:
        places = graph.cast(indices.name, np.int64)
    positions = [iota(graph, (*indices.shape[:-1], 1), axis, np.int64) for axis in batching]
    return graph.op("Concat", *positions, places, axis=-1) if positions else places


def _others(axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def gather(
    graph: Graph, out: Any, x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Shape, mode: Any, **_: Any
) -> str:
    offsets, collapsed, axes, x_batching, batching = dimension_numbers
    if len(indices.shape) == 1 and sorted(axes) == _not_whole(x, slice_sizes, axes):
        return graph.reshape(_window(graph, x, indices.name, axes, slice_sizes), out.shape)
    first = [*x_batching, *axes]
    if sorted(axes) != list(collapsed) or sorted(first) != _not_whole(x, slice_sizes, first):
        raise Untranslatable("a gather of windows")
    rows = graph.transpose(x.name, first + _others(first, len(x.shape)))
    found = graph.op("GatherND", rows, _places(graph, x, indices, axes, batching, mode))
    return graph.transpose(found, np.argsort([*_others(offsets, len(out.shape)), *offsets]).tolist())


def _not_whole(x: Value, window: Shape, indexed: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if axis in indexed or size != window[axis]]


def scatter(
    graph: Graph, out: Any, x: Value, indices: Value, updates: Value, *, dimension_numbers: Any, mode: Any, **_: Any
) -> str:
    window, inserted, axes, x_batching, batching = dimension_numbers
    first = [*x_batching, *axes]
    rest = _others(first, len(x.shape))
    if sorted(axes) != list(inserted) or [updates.shape[i] for i in window] != [x.shape[i] for i in rest]:
        raise Untranslatable("a scatter of windows")
    rows = graph.transpose(updates.name, [*_others(window, len(updates.shape)), *window])
    places = _places(graph, x, indices, axes, batching, mode)
    written = graph.op("ScatterND", graph.transpose(x.name, first + rest), places, rows)
    return graph.transpose(written, np.argsort(first + rest).tolist())
