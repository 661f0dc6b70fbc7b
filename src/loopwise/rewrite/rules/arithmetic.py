"""Elementwise rewrites that are exact for every input, NaN and signed zero included."""

import math

import numpy as np

from loopwise.graph import DType, Node, Value
from loopwise.graph.types import CODE_OF_DTYPE
from loopwise.rewrite.patterns import Term, like, op
from loopwise.rewrite.rule import Outcome, rule
from loopwise.rewrite.rules.facts import producer, scalar

_BROADCASTING = (op.Add | op.Sub | op.Mul | op.Div | op.Pow | op.Where | op.And | op.Or) | (
    op.Equal | op.Less | op.Greater | op.LessOrEqual | op.GreaterOrEqual
)


@rule(op.Cast(op.Cast("x", to="first", bind="inner"), to="second"), shared=True, native=True)
def merge_casts(node: Node, inner: Node, x: Value) -> Outcome:
    """A cast that loses nothing need not come before another."""
    source, between, target = x.dtype, inner.outputs[0].dtype, node.outputs[0].dtype
    if source is None or between is None or target is None or source not in CODE_OF_DTYPE:
        return None
    if not _holds_all(between, source):
        return None
    if source == target:
        return x
    # An integer that is out of range wraps around, but the same number as a float does not.
    wraps = source.kind in "iu" and between.kind == "f" and target.kind in "iu"
    return None if wraps else like(node, x)


def _holds_all(wide: DType, narrow: DType) -> bool:
    if narrow.kind in "iu" and wide.kind == "f":
        return wide.itemsize > narrow.itemsize
    return bool(np.can_cast(narrow, wide, "safe"))


@rule(
    *(op(name)(op(name)("x", bind="inner")) for name in ("Relu", "Abs", "Floor", "Ceil", "Round")),
    shared=True,
    native=True,
)
def drop_repeat(inner: Node) -> Value:
    """These operators leave their own results as they are."""
    return inner.outputs[0]


def _limits(node: Node) -> tuple[float, float] | None:
    if node.op_type == "Relu":
        return 0.0, math.inf
    if node.version < 11:
        return node.get("min"), node.get("max")
    low, high = node.optional(1), node.optional(2)
    limits = (scalar(low) if low else -math.inf, scalar(high) if high else math.inf)
    return None if None in limits or not limits[0] <= limits[1] else limits


@rule((op.Clip | op.Relu)((op.Clip | op.Relu)("x", ..., bind="inner"), ...), native=True)
def merge_clips(node: Node, inner: Node, x: Value) -> Term | None:
    """Two ranges that overlap clamp as their intersection does."""
    first, second = _limits(inner), _limits(node)
    if first is None or second is None or x.dtype is None or x.dtype.kind != "f":
        return None
    low, high = max(first[0], second[0]), min(first[1], second[1])
    if not low < high or len({math.copysign(1, n) for n in (*first, *second) if n == 0}) > 1:
        return None
    if node.context.opset < 11:
        return op.Clip(x, min=low, max=high)
    # A bound that is left out is the largest finite number to some runtimes, and none to others.
    clips = [each for each in (inner, node) if each.op_type == "Clip"]
    bounds = [
        None if math.isinf(n) and not all(c.optional(slot) for c in clips) else np.array(n, x.dtype)
        for slot, n in ((1, low), (2, high))
    ]
    return op.Clip(x, *bounds)


@rule(op.Add(op.Add("x", "a"), "b"), op.Mul(op.Mul("x", "a"), "b"))
def merge_integer_constants(node: Node, x: Value, a: Value, b: Value) -> Term | None:
    """Integer sums and products can be regrouped. Those of floats would round differently."""
    if a.dtype is None or a.dtype.kind not in "iu" or None in (scalar(a), scalar(b)) or x.weights:
        return None
    return like(node, x, op(node.op_type)(a, b))


@rule(op.Where(op.Not("condition"), "a", "b"), shared=True, native=True)
def swap_negated_choice(condition: Value, a: Value, b: Value) -> Term:
    """Choosing by the opposite is choosing the other."""
    return op.Where(condition, b, a)


@rule(_BROADCASTING)
def drop_expand_before_broadcast(node: Node) -> Term | None:
    """An operator broadcasts by itself, if another operand has the sizes that Expand adds."""
    for slot, value in enumerate(node.inputs):
        expand = producer(value, op.Expand)
        result = node.outputs[0].shape
        if expand is None or result is None or expand.input(0).shape is None:
            continue
        operands = [*node.inputs[:slot], expand.input(0), *node.inputs[slot + 1 :]]
        shapes = [operand.shape[::-1] for operand in operands if operand and operand.shape]
        axes = enumerate(result[::-1])
        if all(any(shape[at : at + 1] == (size,) for shape in shapes) for at, size in axes):
            return like(node, *operands)
    return None
