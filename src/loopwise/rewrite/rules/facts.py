"""Questions that several rules ask, and terms that several build."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from loopwise.graph import Array, Node, Shape, Value, dims
from loopwise.graph.types import INT64
from loopwise.ops import OPERATORS
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.reshaping import Transpose
from loopwise.rewrite.dead_code import is_preserved
from loopwise.rewrite.folding import FILE_GROWTH, is_owned, nbytes
from loopwise.rewrite.patterns import Operator, Replacement, Term, op

ELEMENTWISE = Operator(tuple(name for name, o in OPERATORS.items() if isinstance(o, Elementwise)))
RESHAPES = op.Reshape | op.Flatten | op.Squeeze | op.Unsqueeze
_SELECTING = op.ReduceMax | op.ReduceMin | op.ReduceMean | op.ReduceSum
# Given the right shapes, each of these keeps all elements in their order.
MAY_RESHAPE = RESHAPES | op.Transpose | op.Expand | op.Gather | _SELECTING


def producer(value: Value | None, operator: Operator) -> Node | None:
    """The node that gives `value`, if it is of that kind and may be looked through."""
    node = value.producer if value else None
    if node is None or node.op_type not in operator.op_types or node.schema is None:
        return None
    return None if is_preserved(node) else node


def sole_producer(value: Value | None, operator: Operator) -> Node | None:
    """As `producer`, if `value` is read only once."""
    return producer(value, operator) if value and len(value.uses) == 1 else None


def scalar(value: Value | None) -> Any:
    """The number in a constant of one element, else None."""
    if value is None or value.weights is None or math.prod(value.weights.shape) != 1:
        return None
    return value.weights.array.item() if value.weights.dtype.kind in "biuf" else None


def editable(value: Value | None, node: Node) -> Array | None:
    """The elements of a constant operand, if `node` may have a changed copy of it."""
    if value is None or value.weights is None or value.name in node.context.preserve:
        return None
    return value.array if nbytes(value) <= FILE_GROWTH or is_owned(value, node) else None


def integers(items: Iterable[Any]) -> Array:
    return np.array(list(items), INT64)


def permutation(node: Node) -> tuple[int, ...] | None:
    return node.get("perm") if node.input(0).shape is None else Transpose.perm(node)


def is_reshape(node: Node) -> bool:
    """Whether a node of `MAY_RESHAPE` keeps all elements in their order."""
    if node.op_type in RESHAPES.op_types:
        return True
    before, after = node.input(0).shape, node.outputs[0].shape
    if before is None or after is None:
        return False
    if node.op_type == "Transpose":
        moved = [axis for axis in Transpose.perm(node) if before[axis] != 1]
        return moved == sorted(moved)
    if node.op_type == "Gather":
        size, indices = before[node.get("axis")], node.input(1).array
        if indices is None or indices.size != size:
            return False
        return np.array_equal(indices.reshape(-1), np.arange(indices.size))
    return without_ones(before) == without_ones(after)


def reshape_source(value: Value | None, *, sole: bool = False) -> Value | None:
    """What `value` is a reshaped form of."""
    node = (sole_producer if sole else producer)(value, MAY_RESHAPE)
    return node.input(0) if node and is_reshape(node) else None


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def reshaped(x: Replacement, before: Shape | None, after: Shape | None, opset: int) -> Any:
    """`x` in the shape `after`, by at most one node whose other operands are constant, or None."""
    if before is None or after is None:
        return None
    if before == after:
        return x
    longer, shorter = (after, before) if len(after) > len(before) else (before, after)
    axes = _added_ones(shorter, longer)
    if axes is not None:
        operator = op.Unsqueeze if longer is after else op.Squeeze
        return operator(x, integers(axes)) if opset >= 13 else operator(x, axes=axes)
    target = constant_target(before, after)
    return None if target is None else op.Reshape(x, integers(target))


def regrouped(x: Replacement, before: Shape, after: Shape, opset: int) -> Any:
    """As `reshaped`, but open sizes may move to other axes. For native code only.

    A 0 copies a size only from the same axis, so axes of 1 first make the ranks equal.
    """
    if direct := reshaped(x, before, after, opset):
        return direct
    rank, shorter = max(len(before), len(after)), min(len(before), len(after))
    at = next((axis for axis in range(shorter) if before[axis] != after[axis]), shorter)
    old, new = ((*s[:at], *[1] * (rank - len(s)), *s[at:]) for s in (before, after))
    target = [
        0 if a == b else b if isinstance(b, int) else -1 for a, b in zip(old, new, strict=True)
    ]
    if target.count(-1) > 1 or 0 in after:
        return None
    return reshaped(
        op.Reshape(reshaped(x, before, old, opset), integers(target)), new, after, opset
    )


def _added_ones(shorter: Shape, longer: Shape) -> tuple[int, ...] | None:
    axes: list[int] = []
    for axis, size in enumerate(longer):
        position = axis - len(axes)
        if position == len(shorter) or shorter[position] != size:
            if size != 1:
                return None
            axes.append(axis)
    return tuple(axes) if len(shorter) + len(axes) == len(longer) else None


def constant_target(before: Shape, after: Shape) -> list[int] | None:
    """A shape operand that holds for all sizes. A -1 has no meaning beside a size that may be 0."""
    target = [
        size if isinstance(size, int) and size else 0 if before[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(after)
    ]
    if -1 not in target:
        return target
    others = [size for size, entry in zip(after, target, strict=True) if entry != -1]
    is_determined = target.count(-1) == 1 and all(dims.at_most(1, size) for size in others)
    return target if is_determined else None


def sliced(x: Replacement, bounds: Sequence[tuple[int, int, int, int]], opset: int) -> Term | None:
    """A Slice, given its axis, start, end and step for each axis."""
    axes, starts, ends, steps = zip(*bounds, strict=True)
    is_dense = set(steps) == {1}
    if opset < 10:
        return op.Slice(x, starts=starts, ends=ends, axes=axes) if is_dense else None
    return op.Slice(x, *map(integers, (starts, ends, axes)), None if is_dense else integers(steps))
