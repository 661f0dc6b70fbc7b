"""Computes in integers the lengths that a model rounds from floats, so that shapes can follow them.

n = Ceil(Add(Div(Cast(length), 4.0), 1.0))    =>    n = Cast((length + 7) // 4)

Floats round at most one quotient here, which for lengths below 2**23 never crosses an integer.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from loopwise.graph import Graph, Node, Value
from loopwise.graph.types import FLOAT32, FLOAT64, INT64
from loopwise.ops import infer_node
from loopwise.ops.emitter import Emitter

_FINEST = 1 << 8  # The largest denominator of a constant. That of 0.1 is 2**27.


class _Ratio(NamedTuple):
    """`scale * length + offset`, for a `length` that inference knows."""

    length: Value
    scale: Fraction
    offset: Fraction
    is_exact: bool  # No quotient has been rounded on the way.


def round_lengths_in_integers(graph: Graph) -> bool:
    """Returns whether anything changed. The graph is inferred, and stays so."""
    emit, has_changed = Emitter(graph), False
    ratios: dict[Value, _Ratio] = {}
    for node in graph.nodes():
        if has_changed:
            infer_node(node)
        if not node.schema or len(node.outputs) != 1 or not node.optional(0):
            continue
        result, ratio = node.outputs[0], ratios.get(node.input(0))
        is_integer = result.dtype is not None and result.dtype.kind == "i"
        if result.known is not None:
            if result.dtype in (FLOAT32, FLOAT64):
                ratios[result] = _Ratio(result, Fraction(1), Fraction(0), True)
        elif ratio and (
            node.op_type in ("Floor", "Ceil") or (node.op_type == "Cast" and is_integer)
        ):
            whole = _rounded(emit, node, ratio)
            emit.editor.replace(result, whole)
            if not is_integer:
                ratios[whole] = _Ratio(whole, Fraction(1), Fraction(0), True)
            has_changed = True
        elif result.dtype in (FLOAT32, FLOAT64) and (ratio := _combined(node, ratios)):
            ratios[result] = ratio
    return has_changed


def _combined(node: Node, ratios: dict[Value, _Ratio]) -> _Ratio | None:
    """The result of arithmetic on a ratio and a constant."""
    if node.op_type in ("Cast", "Identity"):
        return ratios.get(node.input(0))
    if node.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    slot = int(node.input(0) not in ratios)
    x, constant = ratios.get(node.input(slot)), node.input(1 - slot).array
    if x is None or constant is None or constant.size != 1 or not np.isfinite(constant).all():
        return None
    number = Fraction(constant.item())
    if number.denominator > _FINEST or node.outputs[0].shape != x.length.shape:
        return None
    if node.op_type == "Add" or (node.op_type, slot) == ("Sub", 0):
        return x._replace(offset=x.offset + (number if node.op_type == "Add" else -number))
    if node.op_type == "Sub":
        return x._replace(scale=-x.scale, offset=number - x.offset)
    if not x.is_exact or (node.op_type == "Div" and (slot or not number)):
        return None
    factor = number if node.op_type == "Mul" else 1 / number
    is_exact = factor.denominator.bit_count() == 1
    return _Ratio(x.length, x.scale * factor, x.offset * factor, is_exact)


def _rounded(emit: Emitter, node: Node, x: _Ratio) -> Value:
    denominator = math.lcm(x.scale.denominator, x.offset.denominator)
    offset = int(x.offset * denominator) + (denominator - 1) * (node.op_type == "Ceil")
    whole = emit.affine(emit.cast(x.length, INT64), int(x.scale * denominator), offset)
    if node.op_type != "Cast":  # Div rounds towards zero, as only Cast does.
        whole = emit("Sub", whole, emit("Mod", whole, denominator))
    return emit.cast(emit("Div", whole, denominator), node.outputs[0].dtype)
