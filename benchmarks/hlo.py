"""Counts what a program holds: the arithmetic in its jaxpr, and the kernels and bytes in its optimised HLO."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.extend.core

_BYTES = {"f64": 8, "s64": 8, "u64": 8, "f16": 2, "bf16": 2, "s16": 2, "u16": 2, "pred": 1, "u8": 1, "s8": 0}
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all"}
_FREE |= {"copy-done", "async-done", "fusion-done"}


class Instruction(NamedTuple):
    size: int
    kind: str
    operands: list[str]
    text: str


class Kernel(NamedTuple):
    name: str
    times: int
    moved: int  # Bytes read and written, each time.
    text: str


def flops(jaxpr: Any, words: int) -> float:
    """Of the matrix products. A loop of unknown length, which is decoding's, runs for `words` steps."""
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        inner = [flops(each, words) for each in jax.extend.core.jaxprs_in_params(equation.params)]
        repeats = words if name == "while" else equation.params.get("length", 1)
        repeats *= math.prod(equation.params["grid_mapping"].grid) if name == "pallas_call" else 1
        total += max(inner) if name == "cond" else repeats * sum(inner)
    return total


def _size(shape: str) -> int:
    """An s8 array is a library's workspace."""
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", shape)
    return sum(_BYTES.get(kind, 4) * math.prod(int(n) for n in sides.split(",") if n) for kind, sides in arrays)


def _fusion_bytes(size: int, body: dict[str, Instruction]) -> int:
    """An operand that is only sliced counts as the slices, and a buffer that is updated in place as the update."""
    updates = [each for each in body.values() if each.kind == "dynamic-update-slice"]
    moved = max(0, size - sum(each.size - body[each.operands[1]].size for each in updates))
    for name, parameter in body.items():
        if parameter.kind == "parameter":
            users = [each for each in body.values() if name in each.operands]
            users = [each for each in users if not (each in updates and each.operands[0] == name)]
            read = sum(each.size if each.kind in ("slice", "dynamic-slice") else parameter.size for each in users)
            moved += min(parameter.size, read)
    return moved


def kernels(hlo: str, words: int) -> list[Kernel]:
    """Those of one run. A conditional takes its longer branch, and a loop of unknown length runs for `words` steps."""
    bodies: dict[str, dict[str, Instruction]] = {}
    for line in hlo.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            body = bodies["ENTRY" if head[1] else head[2]] = {}
        elif found := re.match(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)", line):
            body[found[1]] = Instruction(_size(found[2]), found[3], re.findall(r"%([\w.-]+)", found[4]), line)

    def walk(body: dict[str, Instruction], times: int) -> Iterator[Kernel]:
        for name, (size, kind, operands, text) in body.items():
            listed = re.findall(r"(?:body|condition|calls|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)", text)
            called = [bodies[each] for each in re.findall(r"%([\w.-]+)", " ".join(listed))]
            if kind in ("while", "call", "async-start"):
                known = re.search(r'"n":"(\d+)"', text)
                for each in called:
                    yield from walk(each, times * (1 if kind != "while" else int(known[1]) if known else words))
            elif kind == "conditional":
                yield from max((list(walk(each, times)) for each in called), key=len)
            elif kind == "fusion":
                yield Kernel(name, times, _fusion_bytes(size, called[0]), text)
            elif kind == "fusion-start":  # Its own shape lists its operands too.
                yield Kernel(name, times, _fusion_bytes([*called[0].values()][-1].size, called[0]), text)
            elif kind not in _FREE:
                yield Kernel(name, times, size + sum(body[each].size for each in operands), text)

    return list(walk(bodies["ENTRY"], 1))
