"""JAX's primitives as ONNX operators.

A rule takes the graph, the shape and type of the primitive's first result, its operands and its parameters.
It gives the name of the result, or a list of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from osic_jax.workflows.onnx import indexing
from osic_jax.workflows.onnx.graph import Graph, Untranslatable, Value

Rule = Callable[..., str | list[str]]

_DIRECT = {
    "abs": "Abs", "add": "Add", "cos": "Cos", "div": "Div", "eq": "Equal", "erf": "Erf", "exp": "Exp", "floor": "Floor",
    "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "log": "Log", "logistic": "Sigmoid", "lt": "Less",
    "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "pow": "Pow", "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt",
    "sub": "Sub", "tanh": "Tanh",
}  # fmt: skip


def _direct(kind: str, **attributes: Any) -> Rule:
    return lambda graph, out, *operands, **_: graph.op(kind, *(x.name for x in operands), **attributes)


def _logical(kind: str) -> Rule:
    return lambda graph, out, *operands: _direct(kind if out.dtype == bool else f"Bitwise{kind}")(graph, out, *operands)


def _reduction(kind: str) -> Rule:
    def rule(graph: Graph, out: Any, x: Value, *, axes: Sequence[int], **_: Any) -> str:
        numbers = graph.cast(x.name, np.int32) if x.dtype == bool else x.name
        reduced = graph.op(kind, numbers, graph.constant(axes), keepdims=0, noop_with_empty_axes=1)
        return graph.cast(reduced, bool) if x.dtype == bool else reduced

    return rule


def _unchanged(graph: Graph, out: Any, *operands: Value, **_: Any) -> list[str]:
    return [x.name for x in operands]


def _reshape(graph: Graph, out: Any, x: Value, *, dimensions: Sequence[int] | None, **_: Any) -> str:
    return graph.reshape(graph.transpose(x.name, dimensions or ()), out.shape)


def _broadcast(graph: Graph, out: Any, x: Value, *, broadcast_dimensions: Sequence[int], **_: Any) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(out.shape)))
    aligned = x.name if shape == x.shape else graph.reshape(x.name, shape)
    return aligned if shape == out.shape else graph.op("Expand", aligned, graph.sizes(out.shape))


def _select(graph: Graph, out: Any, which: Value, *cases: Value) -> str:
    if which.dtype != bool:
        raise Untranslatable("select_n by an integer")
    if out.dtype != bool:
        return graph.op("Where", which.name, cases[1].name, cases[0].name)
    return graph.cast(graph.op("Where", which.name, *(graph.cast(x.name, np.int32) for x in cases[::-1])), bool)


def _slice(graph: Graph, out: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> str:
    bounds = (start_indices, limit_indices, range(len(x.shape)), strides or [1] * len(x.shape))
    return graph.op("Slice", x.name, *map(graph.sizes, bounds))


def _split(graph: Graph, out: Any, x: Value, *, sizes: Sequence[int], axis: int) -> list[str]:
    return graph.ops("Split", len(sizes), x.name, graph.sizes(sizes), axis=axis)


def _stack(graph: Graph, out: Any, *operands: Value, axis: int) -> str:
    parts = (graph.op("Unsqueeze", x.name, graph.constant([axis])) for x in operands)
    return graph.op("Concat", *parts, axis=axis)


def _top_k(graph: Graph, out: Any, x: Value, *, k: int, axis: int, **_: Any) -> list[str]:
    values, indices = graph.ops("TopK", 2, x.name, graph.constant([k]), axis=axis)
    return [values, graph.cast(indices, np.int32)]


def _dot(graph: Graph, out: Any, left: Value, right: Value, *, dimension_numbers: Any, **_: Any) -> str:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers

    def matrices(x: Value, batch: Sequence[int], summed: Sequence[int], order: int) -> tuple[str, tuple[Any, ...]]:
        free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
        groups = [*([axis] for axis in batch), *[free, summed][::order]]
        moved = graph.transpose(x.name, [axis for group in groups for axis in group])
        shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
        return moved if len(free) == len(summed) == 1 else graph.reshape(moved, shape), shape

    a, rows = matrices(left, left_batch, left_summed, 1)
    b, columns = matrices(right, right_batch, right_summed, -1)
    product = graph.op("MatMul", a, b)
    return product if (*rows[:-1], columns[-1]) == out.shape else graph.reshape(product, out.shape)


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in padding]


def _convolution(graph: Graph, out: Any, x: Value, kernel: Value, *, dimension_numbers: Any, **options: Any) -> str:
    if set(options["lhs_dilation"]) != {1} or options["batch_group_count"] != 1:
        raise Untranslatable("a transposed convolution")
    x_axes, kernel_axes, out_axes = dimension_numbers
    result = graph.op(
        "Conv",
        graph.transpose(x.name, x_axes),
        graph.transpose(kernel.name, kernel_axes),
        strides=options["window_strides"],
        pads=_pads(options["padding"]),
        dilations=options["rhs_dilation"],
        group=options["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(out_axes).tolist())


def _max_pool(graph: Graph, out: Any, x: Value, *, window_dimensions: Any, window_strides: Any, **options: Any) -> str:
    plain = {*options["base_dilation"], *options["window_dilation"], *window_dimensions[::3], *window_strides[::3]}
    if len(x.shape) != 4 or plain != {1}:
        raise Untranslatable("a max pool that is not over an image's height and width")
    grid = {"kernel_shape": window_dimensions[1:3], "strides": window_strides[1:3]}
    pooled = graph.op("MaxPool", graph.transpose(x.name, (0, 3, 1, 2)), pads=_pads(options["padding"][1:3]), **grid)
    return graph.transpose(pooled, (0, 2, 3, 1))


RULES: dict[str, Rule] = {
    **{name: _direct(kind) for name, kind in _DIRECT.items()},
    **{kind.lower(): _logical(kind) for kind in ("And", "Or", "Not", "Xor")},
    **dict.fromkeys(("copy", "optimization_barrier", "stop_gradient"), _unchanged),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, out, *parts, dimension: _direct("Concat", axis=dimension)(graph, out, *parts),
    "conv_general_dilated": _convolution,
    "convert_element_type": lambda graph, out, x, **_: (
        x.name if x.dtype == out.dtype else graph.cast(x.name, out.dtype)
    ),
    "dim_as_value": lambda graph, out, dim: graph.cast(graph.reshape(graph.sizes([dim]), []), out.dtype),
    "dot_general": _dot,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "integer_pow": lambda graph, out, x, y: graph.op("Pow", x.name, graph.constant(y, x.dtype)),
    "iota": lambda graph, out, dimension, **_: indexing.iota(graph, out.shape, dimension, out.dtype),
    "is_finite": lambda graph, out, x: graph.op("Less", graph.op("Abs", x.name), graph.constant(np.inf, x.dtype)),
    "ne": lambda graph, out, x, y: graph.op("Not", graph.op("Equal", x.name, y.name)),
    "reduce_and": _reduction("ReduceMin"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_window_max": _max_pool,
    "rem": _direct("Mod", fmod=1),
    "reshape": _reshape,
    "rsqrt": lambda graph, out, x, **_: graph.op("Reciprocal", graph.op("Sqrt", x.name)),
    "scatter": indexing.scatter,
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda graph, out, x: graph.op("Mul", x.name, x.name),
    "squeeze": lambda graph, out, x, **_: graph.reshape(x.name, out.shape),
    "stack": _stack,
    "top_k": _top_k,
    "transpose": lambda graph, out, x, permutation: graph.transpose(x.name, permutation),
}
