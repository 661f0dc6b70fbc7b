"""Delay: the one operator through which a graph may have a cycle. It is not part of ONNX."""

from loopwise.graph import Graph, Node, Value
from loopwise.graph.core import DELAY
from loopwise.ops.base import Op, Types, operator
from loopwise.ops.operands import require, require_broadcast_to, shape_of


@operator()
class Delay(Op):
    """`y[t] = x[t - steps]` along axis 0, or `x[t + steps]` if the direction is "future".

    The initial state, zero if left out, broadcasts to the `steps` frames beyond the edge.
    `recurrence` replaces every Delay before a graph is written or lowered.
    """

    def infer(self, node: Node) -> Types:
        x, initial, steps = node.input(0), node.optional(1), node.get("steps")
        require(isinstance(steps, int) and steps > 0, f"it needs 1 or more steps, not {steps!r}")
        require(node.get("direction") in ("past", "future"), "it reads neither past nor future")
        require(not initial or initial.dtype == x.dtype, "its initial state has another type")
        require_broadcast_to(node, initial, (steps, *shape_of(x, at_least=1)[1:]))
        return x.type


def make_delay(
    graph: Graph, x: Value, initial: Value | None, steps: int, direction: str, name: str = ""
) -> Node:
    """A Delay that is not yet a member of `graph`. `x` may get its producer later."""
    attributes = {"steps": steps, "direction": direction}
    node = Node(graph, "Delay", [x, initial], [Value()], attributes, name, "loopwise")
    node.schema = DELAY
    return node
