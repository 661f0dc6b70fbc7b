"""Finds the inputs whose values, not only their shapes, the compiler must know."""

from collections.abc import Collection

from loopwise.graph import Graph, Node, Value, dims
from loopwise.graph.types import BOOL
from loopwise.ops import definition
from loopwise.ops.elementwise import Elementwise


def deciding_inputs(graph: Graph, aside: Collection[Node] = ()) -> dict[str, Node]:
    """Inputs that reach a shape or an axis through nothing but index arithmetic, and where."""
    outer: dict[Value, Value] = {}
    needed_by: dict[Value, Node] = {}
    for each in graph.walk():
        for node in each.members:
            op = None if node in aside else definition(node)
            needed_by.update((v, node) for v in (op.static_values(node) if op else ()) if v)
            for subgraph in node.subgraphs:
                outer.update(zip(subgraph.captures, node.captures, strict=True))
    pending = list(needed_by)
    while pending:
        value = pending.pop()
        sources = [outer.get(value)]
        op = definition(value.producer) if value.producer else None
        if value.producer and op and (op.moves_data or isinstance(op, Elementwise)):
            sources = value.producer.inputs
        for source in sources:
            if source and source not in needed_by:
                needed_by[source] = needed_by[value]
                pending.append(source)
    return {value.name: needed_by[value] for value in graph.inputs if value in needed_by}


def model_switches(graph: Graph) -> dict[str, Node]:
    """The input that chooses between two whole models of open size, if any, with their If.

    Such are a decoder's first step and its later ones. Each side is best compiled on its own: one
    would else wait for a stage that only reads the switch, and be compiled for the other's sizes.
    """
    choices = {value.producer for value in graph.outputs}
    node = choices.pop() if len(choices) == 1 else None
    if node is None or node.op_type != "If":
        return {}
    switch = node.input(0)
    is_switch = switch in graph.inputs and switch.dtype == BOOL and switch not in graph.defaults
    is_open = any(dims.static(value.shape) is None for value in graph.inputs)
    return {switch.name: node} if is_switch and is_open else {}
