"""Removes nodes whose results nothing reads, and captures that no subgraph reads."""

from collections.abc import Iterable

from loopwise.graph import Editor, Graph, Node


def remove_dead_code(graph: Graph, *, keep_custom: bool = False) -> None:
    """With `keep_custom`, operators outside the standard stay: they may have side effects."""
    editor = Editor(graph)
    for node in reversed(graph.nodes()):
        if _is_dead(node, keep_custom):
            editor.remove(node)
        elif node.attributes:
            for subgraph in node.subgraphs:
                remove_dead_code(subgraph, keep_custom=keep_custom)
            drop_unread_captures(editor, node)
    preserve = graph.context.preserve
    graph.spare = [value for value in graph.spare if value.uses or value.name in preserve]


def remove_unread(editor: Editor, nodes: Iterable[Node]) -> list[Node]:
    """Remove those of `nodes` that an edit left dead, then whatever only they read."""
    pending, removed = list(nodes), []
    while pending:
        node = pending.pop()
        if node in editor.graph.members and _is_dead(node, keep_custom=True):
            editor.remove(node)
            removed.append(node)
            pending.extend(node.predecessors())
    return removed


def drop_unread_captures(editor: Editor, node: Node) -> None:
    if node.captured:
        groups = zip(*(subgraph.captures for subgraph in node.subgraphs), strict=True)
        read = [at for at, group in enumerate(groups) if any(value.uses for value in group)]
        if len(read) < node.captured:
            editor.keep_captures(node, read)


def _is_dead(node: Node, keep_custom: bool) -> bool:
    for value in node.outputs:
        if value.uses:
            return False
    if keep_custom and any(each.schema is None for each in with_nested(node)):
        return False
    return not is_preserved(node)


def with_nested(node: Node) -> list[Node]:
    """`node`, and the nodes of its subgraphs at any depth."""
    if not node.attributes:
        return [node]
    return [node, *(n for body in node.subgraphs for each in body.walk() for n in each.members)]


def is_preserved(node: Node) -> bool:
    """Whether `preserve` names the node, one of its results, or something inside it."""
    preserve = node.context.preserve
    return bool(preserve) and any(
        each.name in preserve
        or any(value.name in preserve for value in each.outputs)
        or any(value.name in preserve for body in each.subgraphs for value in body.spare)
        for each in with_nested(node)
    )
