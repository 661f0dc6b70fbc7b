"""Finds the inputs whose values, not only their shapes, the compiler must know."""

from loopwise.graph import Graph, Value
from loopwise.ops import definition
from loopwise.ops.elementwise import Elementwise


def deciding_inputs(graph: Graph) -> set[str]:
    """Inputs that reach a shape or an axis through nothing but index arithmetic."""
    outer: dict[Value, Value] = {}
    pending: list[Value] = []
    for each in graph.walk():
        for node in each.members:
            op = definition(node)
            pending += [value for value in op.static_values(node) if value] if op else []
            for subgraph in node.subgraphs:
                outer.update(zip(subgraph.captures, node.captures, strict=True))
    seen = set(pending)
    while pending:
        value = pending.pop()
        sources = [outer.get(value)]
        op = definition(value.producer) if value.producer else None
        if value.producer and op and (op.moves_data or isinstance(op, Elementwise)):
            sources = value.producer.inputs
        pending += [source for source in sources if source and source not in seen]
        seen.update(source for source in sources if source)
    return {value.name for value in graph.inputs if value in seen}
