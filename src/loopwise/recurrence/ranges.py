"""Counts at run time the elements of a Range whose length no formula of sizes gives.

y = Range(0.0, Ceil(T / 8), 1.0)    =>    n = the count;  y = 0.0 + Range(0, n, 1) * 1.0

A stage can then end at `n`, which is a size. Real numbers would be compiled in one by one.
"""

from loopwise.graph import Graph, Node
from loopwise.graph.types import FLOAT64, INT64
from loopwise.ops.emitter import Emitter
from loopwise.ops.generators import COUNTS
from loopwise.recurrence.stages import find_cut


def can_count(node: Node, root: Graph) -> bool:
    """A stage cannot end inside a body."""
    return node.op_type == "Range" and node.schema is not None and node.graph is root


def count_ranges(graph: Graph) -> None:
    emit, (later, _) = Emitter(graph), find_cut(graph)
    # A Range that waits for a later node may have a formula once that one's size is known.
    firsts = [node for node in later if later.keys().isdisjoint(node.predecessors())]
    for node in (node for node in firsts if can_count(node, graph)):
        result = node.outputs[0]
        assert result.dtype is not None
        if result.dtype.kind == "f" or node.input(2).weights is None:
            wide = FLOAT64 if result.dtype.kind == "f" else INT64
            start, limit, step = (emit.reshape(node.input(slot), ()) for slot in range(3))
            count = emit("Range", start, limit, step, **{COUNTS: str(node)})
            places = emit.cast(emit("Range", 0, count, 1), wide)
            offsets = emit("Mul", places, emit.cast(step, wide))
            numbers = emit("Add", emit.cast(start, wide), offsets)
            emit.editor.replace_node(node, [emit.cast(numbers, result.dtype)])
