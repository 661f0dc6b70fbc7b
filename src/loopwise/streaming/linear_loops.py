"""Bounds how much a loop that is linear in its state, such as an IIR filter, magnifies that state.

Its coefficients have both signs, so bounds on magnitudes cannot show that it is stable. The powers
of its matrix can.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from loopwise.graph import Array, Graph, Node, Value, dims
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.ops import definition

_MOST_ELEMENTS = 512  # Of the state. The body is evaluated once for each.


class _NotLinear(Exception):
    """The next state is no fixed linear function of the state."""


def largest_response(loop: Node, states: Sequence[tuple[Value, Value]], steps: float) -> float:
    """The most that a change of 1 in the state becomes within `steps`, or infinity if unknown.

    `states` pairs each state input of the body with the output that replaces it.
    """
    body: Graph = loop.get("body")
    shapes = [dims.static(old.shape) for old, _ in states]
    counts = [math.inf if shape is None else math.prod(shape) for shape in shapes]
    if not 0 < sum(counts) <= _MOST_ELEMENTS:
        return math.inf
    captured = dict(zip(body.captures, loop.captures, strict=True))
    nodes, rows = _ancestors(body, [new for _, new in states]), []
    with np.errstate(all="ignore"):
        for unit in np.eye(int(sum(counts))):
            parts = np.split(unit, np.cumsum(counts, dtype=int)[:-1])
            changes = {
                old: part.reshape(s or ()).astype(old.dtype)
                for (old, _), part, s in zip(states, parts, shapes, strict=True)
            }
            try:
                _carry(nodes, changes, captured)
                after = [changes.get(new, _zeros(old)).ravel() for old, new in states]
            except _NotLinear:
                return math.inf
            rows.append(np.concatenate(after))
        # Any power is a product of distinct repeated squares.
        power, response = np.array(rows, float).T, 1.0
        for _ in range(math.ceil(math.log2(steps))):
            response *= max(float(np.abs(power).sum(1).max(initial=0)), 1)
            power = power @ power
    return math.inf if math.isnan(response) else response


def _ancestors(body: Graph, values: Sequence[Value]) -> list[Node]:
    needed: set[Value | None] = set(values)
    for node in reversed(body.nodes()):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    return [node for node in body.nodes() if not needed.isdisjoint(node.outputs)]


def _zeros(value: Value) -> Array:
    if (shape := dims.static(value.shape)) is None:
        raise _NotLinear
    return np.zeros(shape, value.dtype)


def _carry(
    nodes: Sequence[Node], changes: dict[Value, Array], captured: Mapping[Value, Value]
) -> None:
    """Adds to `changes` the change of each value that depends on those in it."""
    for node in nodes:
        moved = [value in changes for value in node.inputs]
        if not any(moved):
            continue
        op = definition(node)
        is_sum = node.op_type in ("Add", "Sub", "Sum", "Neg", "Concat")
        is_product = node.op_type in ("Mul", "MatMul") and sum(moved) == 1
        is_rearranged = op and (op.moves_data or node.op_type == "Div") and not any(moved[1:])
        if (
            op is None
            or node.outputs[0].dtype not in (FLOAT32, FLOAT64)
            or not (is_sum or is_product or is_rearranged)
        ):
            raise _NotLinear
        operands = []
        for value in node.inputs:
            if value is None or value in changes or is_sum:
                operands.append(value and (changes[value] if value in changes else _zeros(value)))
            elif (array := captured.get(value, value).array) is None:
                raise _NotLinear
            else:
                operands.append(array)
        if (results := op.evaluate(node, *operands)) is None:
            raise _NotLinear
        listed = results if isinstance(results, list) else [results]
        for value, result in zip(node.outputs, listed, strict=True):
            changes[value] = np.asarray(result, value.dtype)
