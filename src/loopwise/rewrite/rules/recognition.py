"""Formulas that have an operator of their own. In an opset that lacks it, nothing changes."""

import math

import numpy as np

from loopwise.graph import Node, Value, dims
from loopwise.graph.types import FLOAT32
from loopwise.ops.base import Undetermined
from loopwise.ops.operands import int_list
from loopwise.rewrite.folding import FILE_GROWTH
from loopwise.rewrite.patterns import Term, like, op
from loopwise.rewrite.rule import rule
from loopwise.rewrite.rules.facts import scalar


def _products(a: object, b: object, c: object) -> list[Term]:
    return [op.Mul(op.Mul(a, b), c), op.Mul(op.Mul(a, c), b), op.Mul(op.Mul(b, c), a)]


def _squares(x: object) -> list[Term]:
    return [op.Pow(x, 2), op.Mul(x, x)]


def _is_single(x: Value) -> bool:
    """Runtimes do not have these operators for every type."""
    return x.dtype is not None and x.dtype == FLOAT32


_ERFS = [op.Erf(op.Div("x", math.sqrt(2))), op.Erf(op.Mul("x", math.sqrt(0.5)))]
_TANHS = [
    op.Tanh(op.Mul(op.Add(op.Mul(cube, 0.044715), "x"), math.sqrt(2 / math.pi)))
    for cube in (op.Pow("x", 3), op.Mul(op.Mul("x", "x"), "x"))
]


@rule(*(form for curve in _ERFS for form in _products(op.Add(curve, 1), "x", 0.5)))
def recognise_gelu(x: Value) -> Term | None:
    """x / 2 * (1 + erf(x / sqrt(2)))."""
    return op.Gelu(x) if _is_single(x) else None


@rule(*(form for curve in _TANHS for form in _products(op.Add(curve, 1), "x", 0.5)))
def recognise_tanh_gelu(x: Value) -> Term | None:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    return op.Gelu(x, approximate="tanh") if _is_single(x) else None


@rule(op.Mul(op.Tanh(op.Softplus("x")), "x"))
def recognise_mish(x: Value) -> Term | None:
    """x * tanh(softplus(x))."""
    return op.Mish(x) if _is_single(x) else None


@rule(
    op.Mul(op.HardSigmoid("x", alpha=float(np.float32(1 / 6)), beta=0.5), "x"),
    op.Div(op.Mul(op.Clip(op.Add("x", 3), 0, 6), "x"), 6),
    op.Mul(op.Div(op.Clip(op.Add("x", 3), 0, 6), 6), "x"),
)
def recognise_hard_swish(x: Value) -> Term | None:
    """x * clip(x + 3, 0, 6) / 6."""
    return op.HardSwish(x) if _is_single(x) else None


def _first_axis(mean: Node) -> int | None:
    """Counted from the end, if a mean is over all axes from there on, and keeps them."""
    rank = mean.input(0).rank
    try:
        axes = int_list(mean, "axes", 1)
    except Undetermined:
        return None
    if not rank or not axes or not mean.get("keepdims"):
        return None
    is_trailing = sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank))
    return -len(axes) if is_trailing else None


def _normalized(x: object) -> list[Term]:
    """`x` over the root of its mean square."""
    roots = [
        op.Sqrt(op.Add(op.ReduceMean(square, ..., bind="spread"), "epsilon"))
        for square in _squares(x)
    ]
    return [
        form
        for root in roots
        for form in (op.Div(x, root), op.Mul(op.Reciprocal(root), x), op.Mul(op.Div(1, root), x))
    ]


def _normalization(name: str, x: Value, spread: Node, epsilon: Value) -> Term | None:
    axis, number = _first_axis(spread), scalar(epsilon)
    if axis is None or number is None or not x.shape or not _is_single(x):
        return None
    sizes = dims.static(x.shape[axis:])
    if not sizes or not 0 < math.prod(sizes) <= 16 * FILE_GROWTH:
        return None
    return op(name)(x, np.ones(sizes, FLOAT32), axis=axis, epsilon=number)


@rule(*_normalized(op.Sub("x", op.ReduceMean("x", ..., bind="mean"))))
def recognise_layer_norm(x: Value, mean: Node, spread: Node, epsilon: Value) -> Term | None:
    """(x - mean) / sqrt(variance + epsilon), over the last axes."""
    if _first_axis(mean) != _first_axis(spread):
        return None
    return _normalization("LayerNormalization", x, spread, epsilon)


@rule(*_normalized("x"))
def recognise_rms_norm(x: Value, spread: Node, epsilon: Value) -> Term | None:
    """x / sqrt(mean(x ** 2) + epsilon), over the last axes."""
    return _normalization("RMSNormalization", x, spread, epsilon)


@rule(
    op.Mul((op.LayerNormalization | op.RMSNormalization)("x", "gain", ..., bind="norm"), "term"),
    op.Add(op.LayerNormalization("x", "gain", ..., bind="norm"), "term"),
)
def fold_into_norm(node: Node, norm: Node, x: Value, gain: Value, term: Value) -> Term | None:
    """A normalization with a gain of one, or with no bias, takes the one that follows it."""
    if norm.optional(2) or len(norm.outputs) > 1 or x.shape is None or not _is_single(x):
        return None
    if not _is_single(gain) or not gain.shape == term.shape == x.shape[norm.get("axis") :]:
        return None
    if node.op_type == "Add":
        return like(norm, x, gain, term)
    return like(norm, x, term) if gain.array is not None and (gain.array == 1).all() else None
