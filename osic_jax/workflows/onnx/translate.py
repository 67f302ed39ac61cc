"""From a jitted JAX function to an ONNX model, by way of its jaxpr. No model is described a second time.

jax2onnx would do this, but it requires an orbax older than 0.12, which we can't run with.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal
from onnx import ModelProto

from osic_jax.workflows.onnx.graph import Graph, Untranslatable, Value
from osic_jax.workflows.onnx.operators import RULES

# The primitives that only call a function, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def _constant(graph: Graph, content: Any, like: Any) -> Value:
    if not isinstance(like.dtype, np.dtype):
        raise Untranslatable("a random key")
    return Value(graph.constant(content, like.dtype), like.shape, like.dtype)


def _loop(graph: Graph, operands: Sequence[Value], params: dict[str, Any]) -> list[str]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(state: Sequence[Value]) -> Value:
        return _call(graph, params["cond_jaxpr"], [*operands[:first], *state])[0]

    start = [goes_on(operands[second:]), *operands[second:]]
    around = graph.begin_body()
    inputs = [Value(graph.new_name(), x.shape, x.dtype) for x in [Value("", (), np.dtype(np.int64)), *start]]
    state = _call(graph, params["body_jaxpr"], [*operands[first:second], *inputs[2:]])
    body = graph.end_body(around, inputs, [goes_on(state), *state])
    return graph.ops("Loop", len(state), "", *(x.name for x in start), body=body)


def _apply(graph: Graph, equation: Any, operands: Sequence[Value]) -> list[str]:
    name = equation.primitive.name
    if name in _CALLS:
        return [result.name for result in _call(graph, equation.params[_CALLS[name]], operands)]
    if name == "while":
        return _loop(graph, operands, equation.params)
    if name not in RULES:
        raise Untranslatable(f"JAX's primitive `{name}`")
    results = RULES[name](graph, equation.outvars[0].aval, *operands, **equation.params)
    return [results] if isinstance(results, str) else results


def _needed(jaxpr: Jaxpr) -> list[Any]:
    """Returns the equations that a result depends on. Dropout's keys, for one, are made and never used."""
    wanted = set(map(id, jaxpr.outvars))
    equations = []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            equations.append(equation)
            wanted.update(map(id, equation.invars))
    return equations[::-1]


def _call(graph: Graph, function: Any, operands: Sequence[Value]) -> list[Value]:
    jaxpr: Jaxpr = getattr(function, "jaxpr", function)  # Only some come closed over their constants.
    constants = zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True)
    values = {variable: _constant(graph, content, variable.aval) for variable, content in constants}
    values.update(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> Value:
        return _constant(graph, atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in _needed(jaxpr):
        names = _apply(graph, equation, list(map(read, equation.invars)))
        results: Any = zip(equation.outvars, names, strict=True)
        values.update({variable: Value(name, variable.aval.shape, variable.aval.dtype) for variable, name in results})
    return list(map(read, jaxpr.outvars))


def translate(jitted: Any, weights: Any, name: str, row: jax.ShapeDtypeStruct) -> ModelProto:
    """`jitted(weights, batch)` gives a named tuple, whose fields become the outputs.

    The input is called `name`, and holds any number of `row`s. Raises `Untranslatable`.
    """
    graph_input = Value(name, (*jax.export.symbolic_shape("batch"), *row.shape), row.dtype)
    traced = jitted.trace(weights, jax.ShapeDtypeStruct(graph_input.shape, graph_input.dtype))
    graph = Graph(graph_input)
    results = _call(graph, traced.jaxpr, [*(_constant(graph, x, x) for x in jax.tree.leaves(weights)), graph_input])
    return graph.model(dict(zip(traced.out_info._fields, results, strict=True)))
