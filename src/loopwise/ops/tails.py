"""Whether a model can tell a denormal result from zero.

Sigmoid and Softmax give zero for those where it cannot: denormal operands slow products down.

    MatMul(Softmax(scores), values)    cannot, unless the product goes on to a Log or the like
    Log(Gather(Softmax(scores), i))    can

The search follows the result until something swallows a difference of 1e-38. An operator that is
not listed here may magnify it.
"""

import math

import numpy as np

from loopwise.graph import Node, Value
from loopwise.ops.base import definition

_LEAST_VISIBLE = 2.0**-80  # A term of this size hides the difference in its rounding.
_GREATEST_GAIN = 2.0**24

# Each gives the same result for a denormal and for zero.
_SWALLOWING = frozenset(
    {"Exp", "Sigmoid", "Softmax", "LogSoftmax", "Softplus", "Cos", "Round", "Shape", "Size"}
    | {"IsNaN", "IsInf", "QuantizeLinear"}
)
_PRODUCTS = frozenset({"Mul", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"})
# Each leaves a tiny difference tiny.
_PASSING = _PRODUCTS | frozenset(
    {"Add", "Sub", "Sum", "Mean", "Neg", "Abs", "Min", "Max", "Clip", "Where", "Pad", "Dropout"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "HardSwish", "Mish", "Softsign"}
    | {"Tanh", "Sin", "Erf", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceSumSquare", "CumSum"}
    | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "DFT", "STFT", "Col2Im"}
    | {"GatherElements", "GatherND", "ScatterElements", "ScatterND", "DepthToSpace", "Trilu"}
    | {"RNN", "GRU", "LSTM", "History", "Edge", "Steady"}
)
_NORMALIZATIONS = frozenset(
    {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization"}
)
_COMPARISONS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


def tail_may_show(result: Value) -> bool:
    """Whether the denormal elements of `result` must be kept.

    They may leave the graph, or enter a loop or a branch, only after a product with data.
    """
    pending, seen = [(result, False)], set()
    while pending:
        value, is_weighted = step = pending.pop()
        if step in seen or value.dtype == np.float16:  # It rounds them to zero.
            continue
        seen.add(step)
        for node, slot in value.uses:
            if node is node.graph.sink or node.subgraphs:
                if not is_weighted:
                    return True
            elif not _swallows(node, slot):
                if not _passes(node, slot):
                    return True
                weighs = node.op_type in _PRODUCTS and not _is_scaling(node, slot)
                pending += [(output, is_weighted or weighs) for output in node.outputs]
    return False


def _other(node: Node, slot: int) -> Value:
    return node.input(1 - slot)


def _is_scaling(node: Node, slot: int) -> bool:
    return node.op_type == "Mul" and _other(node, slot).weights is not None


def _is_visible(value: Value | None, least: float = _LEAST_VISIBLE) -> bool:
    """Whether `value` is a constant with no element below `least` in size."""
    return bool(value and value.array is not None and (abs(value.array) >= least).all())


def _swallows(node: Node, slot: int) -> bool:
    kind = node.op_type
    if kind in ("Add", "Sub") or kind in _COMPARISONS:
        return _is_visible(_other(node, slot))
    if kind in ("Conv", "ConvTranspose", "Gemm"):
        return slot < 2 and node.get("beta", 1) == 1 and _is_visible(node.optional(2))
    if kind == "Clip" and slot == 0:
        low = node.optional(1)
        bound = node.get("min", -math.inf) if low is None or low.array is None else low.array.min()
        return bool(bound >= _LEAST_VISIBLE)
    return kind in _SWALLOWING


def _passes(node: Node, slot: int) -> bool:
    kind, op = node.op_type, definition(node)
    if kind == "Mul":
        return not _may_be_huge(_other(node, slot))
    if kind == "Div":
        return slot == 0 and _is_safe_divisor(node.input(1))
    if kind == "Pow":
        exponent = node.input(1).array
        return exponent is not None and bool((exponent >= 1).all())
    if kind == "Cast":
        return node.outputs[0].dtype != np.bool_
    if kind == "MaxPool":
        return not any(places.uses for places in node.outputs[1:])
    if kind in _NORMALIZATIONS:
        return bool(node.get("epsilon") * _GREATEST_GAIN**2 >= 1)
    return kind in _PASSING or bool(op and op.moves_data)


def _may_be_huge(factor: Value) -> bool:
    if factor.array is not None:
        return not (abs(factor.array) <= _GREATEST_GAIN).all()
    source = factor.producer
    if source and source.op_type in ("Reciprocal", "Div"):
        return not _is_safe_divisor(source.input(len(source.inputs) - 1))
    return bool(source and source.op_type == "Exp")


def _is_safe_divisor(value: Value) -> bool:
    """Whether `value` is a sizeable constant, a sum with an epsilon, or the root of such a sum."""
    source, least = value.producer, 1 / _GREATEST_GAIN
    if source and source.op_type == "Sqrt":
        source, least = source.input(0).producer, least * least
    terms = source.inputs if source and source.op_type == "Add" else [value]
    return any(_is_visible(term, least) for term in terms)
