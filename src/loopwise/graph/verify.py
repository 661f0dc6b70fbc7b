"""Checks the invariants of a graph. A failure is a fault in a pass, not in the user's model."""

from loopwise.errors import EditError
from loopwise.graph.core import Graph, Node


def verify(root: Graph) -> None:
    for graph in root.walk():
        sources = {*graph.inputs, *graph.captures}
        if len(graph.outputs) != len(graph.ports):
            raise EditError(f'Graph "{graph.name}" has lost an output.')
        for node in (*graph.members, graph.sink):
            _verify_node(graph, node)
            for value in node.inputs:
                if value and not (value.producer or value.weights or value in sources):
                    raise EditError(f"{node} reads {value}, which nothing defines.")
        for value in (*sources, *(result for node in graph.members for result in node.outputs)):
            for reader, slot in value.uses:
                is_member = reader in graph.members or reader is graph.sink
                if not is_member or reader.inputs[slot] is not value:
                    raise EditError(f"{value} lists {reader} as a reader, which it is not.")


def _verify_node(graph: Graph, node: Node) -> None:
    if node.graph is not graph or any(value.producer is not node for value in node.outputs):
        raise EditError(f"{node} is not linked to its graph and its results.")
    for slot, value in enumerate(node.inputs):
        if value and (node, slot) not in value.uses:
            raise EditError(f"{node} reads {value}, but is not listed among its uses.")
        if value and value.producer and value.producer not in graph.members:
            raise EditError(f"{node} reads from {value.producer}, which is not in its graph.")
    for producer in node.predecessors():
        if producer.rank >= node.rank:
            raise EditError(f"{node} is ordered before {producer}, which it reads from.")
    for subgraph in node.subgraphs:
        if len(subgraph.captures) != node.captured:
            raise EditError(f"{node} and its subgraph disagree on what is captured.")
