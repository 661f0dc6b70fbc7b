"""Rewrites the rounding of sizes in an exported program, as exact arithmetic on integers.

The exporter divides in float32, takes no ceiling of an integer, and rounds `//` towards zero.
"""

import math
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def round_exactly(graph: Any) -> None:
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            exact = _exact(graph, node)
        if exact is not None:
            node.replace_all_uses_with(exact)
            graph.erase_node(node)


def _exact(graph: Any, node: Any) -> Any:
    def call(function: Any, *operands: Any) -> Any:
        made = graph.call_function(function, operands)
        made.meta["val"] = function(*map(_value, operands))
        return made

    def floored(a: Any, b: Any) -> Any:
        if not statically_known_true(_value(a) >= 0):
            a = call(operator.sub, a, call(operator.mod, a, b))
        return call(operator.floordiv, a, b)

    if node.target is operator.floordiv and all(map(_is_integer, node.args)):
        return floored(*node.args)
    if node.target not in (math.ceil, math.floor, math.trunc):
        return None
    if _is_integer(x := node.args[0]):
        return x
    if x.target is not operator.truediv or not all(map(_is_integer, x.args)):
        return None
    a, b = x.args
    if not isinstance(b, int) or b <= 0:
        return None
    if node.target is math.trunc:
        return floored(a, b) if statically_known_true(_value(a) >= 0) else None
    return floored(call(operator.add, a, b - 1) if node.target is math.ceil else a, b)


def _value(operand: Any) -> Any:
    return operand.meta["val"] if isinstance(operand, torch.fx.Node) else operand


def _is_integer(operand: Any) -> bool:
    return isinstance(_value(operand), int | torch.SymInt)
