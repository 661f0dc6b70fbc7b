"""Finds the values whose last bit can decide something: a Cast, a rounding, a comparison or a tie.

They must be computed the plain way, in which small integers add up exactly and equal operands give
equal results.
"""

from loopwise.graph import Graph, Node, Value
from loopwise.graph.types import BOOL
from loopwise.ops.base import definition

_STEPS = frozenset(
    {"Ceil", "Floor", "Hardmax", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"}
)
_BLIND = frozenset({"IsInf", "IsNaN", "Shape", "Size"})  # No last bit changes their results.


def decisive_values(graph: Graph) -> set[Value]:
    """The values, of subgraphs too, that lead to an operator whose result can jump."""
    found = {y for y, port in zip(graph.outputs, graph.ports, strict=True) if port.is_decisive}
    for node in reversed(graph.nodes()):
        inner = set[Value]().union(*map(decisive_values, node.subgraphs))
        is_decisive = inner or _jumps(node) or not found.isdisjoint(node.outputs)
        if is_decisive and node.op_type not in _BLIND:
            found.update(filter(_is_float, filter(None, node.inputs)))
            # Any part of a body may reach any other, in a later trip.
            bodies = (each for body in node.subgraphs for each in body.walk())
            found.update(v for body in bodies for each in body.members for v in each.outputs)
    return found


def is_indicator(value: Value) -> bool:
    """Whether it holds only zeros and ones. A product with it picks weights, and loses no bit."""
    while (node := value.producer) and (op := definition(node)):
        if not (op.moves_data or node.op_type in ("Pad", "Cast")):
            break
        value = node.input(0)
    return value.dtype == BOOL or (node is not None and node.op_type in ("Hardmax", "OneHot"))


def _jumps(node: Node) -> bool:
    """Whether the operator is a step, or makes integers or booleans of its operands."""
    is_discrete = any(value.uses and not _is_float(value) for value in node.outputs)
    return node.op_type in _STEPS or (is_discrete and not node.subgraphs)


def _is_float(value: Value) -> bool:
    return value.dtype is not None and value.dtype.kind == "f"
