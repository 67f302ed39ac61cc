"""An ONNX graph under construction, in which the batch size is a symbol."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

_OPSET, _IR_VERSION = 18, 8  # Old enough for most runtimes.

Shape = Sequence[Any]  # Of integers, and of JAX's symbolic multiples of the batch size.


class Untranslatable(Exception):
    pass


@dataclass(frozen=True)
class Value:
    """A tensor in a graph, with the shape and type that JAX gave it."""

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype

    def declaration(self) -> ValueInfoProto:
        shape = [size if isinstance(size, int) else str(size) for size in self.shape]
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


class Graph:
    def __init__(self, graph_input: Value) -> None:
        """The first axis of the one input is the batch."""
        self._input = graph_input
        self._names = (f"v{i}" for i in itertools.count())
        self._outer: list[NodeProto] = []
        self._nodes = self._outer
        self._constants: dict[str, np.ndarray] = {}
        self._known: dict[Any, str] = {}
        self._batch = self.op("Shape", graph_input.name, end=1)

    def new_name(self) -> str:
        return next(self._names)

    def ops(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """Adds an operator that has `count` outputs."""
        outputs = [self.new_name() for _ in range(count)]
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def constant(self, content: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(content, dtype)
        name = self.new_name()
        if array.size <= 8:  # Shapes, axes and scalars come again and again.
            name = self._known.setdefault((array.dtype, array.shape, array.tobytes()), name)
        self._constants[name] = array
        return name

    def sizes(self, shape: Shape) -> str:
        """`shape` as a tensor. One that depends on the batch is computed once, outside any loop."""
        if all(isinstance(size, int | np.integer) for size in shape):
            return self.constant(shape)
        if (key := tuple(map(str, shape))) not in self._known:
            batch = self._input.shape[0]
            factors = [0 if isinstance(size, int | np.integer) else size // batch for size in shape]
            rest = [size - factor * batch for size, factor in zip(shape, factors, strict=True)]
            if not all(isinstance(number, int | np.integer) for number in factors + rest):
                raise Untranslatable(f"the shape {tuple(shape)}")
            inner = self._nodes
            self._nodes = self._outer
            self._known[key] = self.op("Add", self.op("Mul", self._batch, self.constant(factors)), self.constant(rest))
            self._nodes = inner
        return self._known[key]

    def reshape(self, name: str, shape: Shape) -> str:
        if name in self._constants:
            return self.constant(self._constants[name].reshape(shape), self._constants[name].dtype)
        free = [size if isinstance(size, int | np.integer) else -1 for size in shape]
        return self.op("Reshape", name, self.sizes(shape if free.count(-1) > 1 else free))

    def transpose(self, name: str, axes: Sequence[int]) -> str:
        return name if list(axes) == sorted(axes) else self.op("Transpose", name, perm=list(map(int, axes)))

    def cast(self, name: str, dtype: Any) -> str:
        return self.op("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def begin_body(self) -> list[NodeProto]:
        """Operators go into a loop's body from now on. Give the result to `end_body`."""
        around = self._nodes
        self._nodes = []
        return around

    def end_body(self, around: list[NodeProto], inputs: Sequence[Value], outputs: Sequence[Value]) -> GraphProto:
        body = self._finished(self.new_name(), inputs, {self.new_name(): value for value in outputs})
        self._nodes = around
        return body

    def _finished(self, name: str, inputs: Sequence[Value], outputs: dict[str, Value]) -> GraphProto:
        nodes = [*self._nodes, *(helper.make_node("Identity", [value.name], [new]) for new, value in outputs.items())]
        results = [Value(new, value.shape, value.dtype).declaration() for new, value in outputs.items()]
        return helper.make_graph(nodes, name, [value.declaration() for value in inputs], results)

    def model(self, outputs: dict[str, Value]) -> ModelProto:
        graph = self._finished("osic", [self._input], outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        needed = _read_by(graph.node)
        model.graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in self._constants.items() if name in needed
        )
        return model


def _read_by(nodes: Sequence[NodeProto]) -> set[str]:
    names = {name for node in nodes for name in node.input}
    return names.union(*(_read_by(each.g.node) for node in nodes for each in node.attribute if each.HasField("g")))
