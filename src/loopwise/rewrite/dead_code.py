"""Removes nodes whose results nothing reads."""

from loopwise.graph import Editor, Graph, Node


def remove_dead_code(graph: Graph) -> None:
    editor = Editor(graph)
    for node in reversed(graph.nodes()):
        if not any(value.uses for value in node.outputs) and not is_preserved(node):
            editor.remove(node)
        elif node.attributes:
            for subgraph in node.subgraphs:
                remove_dead_code(subgraph)
    preserve = graph.context.preserve
    graph.spare = [value for value in graph.spare if value.uses or value.name in preserve]


def is_preserved(node: Node) -> bool:
    preserve = node.context.preserve
    return bool(preserve) and (
        node.name in preserve or any(v.name in preserve for v in node.outputs)
    )
