"""Infers every node, replaces those with constant results by constants, and inlines decided Ifs.

y = Reshape(x, Concat([1], Shape(w)))    =>    y = Reshape(x, [1, 64, 80])
"""

import math

from loopwise.graph import Editor, Graph, Node, Value, Weights, dims
from loopwise.ops import evaluate_node, infer_node
from loopwise.rewrite.dead_code import is_preserved


def fold_constants(graph: Graph, growth: int) -> None:
    """Fold each node whose results are at most `growth` bytes larger than its operands."""
    editor = Editor(graph)
    pending = graph.nodes()[::-1]
    while pending:
        node = pending.pop()
        condition = node.input(0).array if node.op_type == "If" and node.schema else None
        if condition is not None and condition.size == 1 and not is_preserved(node):
            branch = node.get("then_branch" if condition.item() else "else_branch")
            if len(branch.outputs) == len(node.outputs) and not branch.inputs:
                pending += reversed(inline_node(editor, node, branch, node.captures))
                continue
        infer_node(node)
        for subgraph in node.subgraphs if node.attributes else ():
            if subgraph.fault is None:
                fold_constants(subgraph, growth)
        _fold_node(editor, node, growth)


def inline_node(editor: Editor, node: Node, body: Graph, arguments: list[Value]) -> list[Node]:
    """Replace `node` by a copy of `body`. Returns the new nodes, in order."""
    added, results = editor.inline(body, arguments)
    for old, new in zip(node.outputs, results, strict=False):
        editor.replace(old, new)
    editor.remove(node)
    return added


def _nbytes(value: Value) -> float:
    shape = dims.static(value.shape)
    return (
        math.inf
        if shape is None or value.dtype is None
        else math.prod(shape) * value.dtype.itemsize
    )


def _fold_node(editor: Editor, node: Node, growth: int) -> None:
    if is_preserved(node):
        return
    results = [value.weights for value in node.outputs]
    if None in results and all(value is None or value.weights for value in node.inputs):
        operands = {value for value in node.inputs if value}
        if sum(map(_nbytes, node.outputs)) <= sum(map(_nbytes, operands)) + growth:
            results = [Weights.of(array) for array in evaluate_node(node) or ()]
    if results and None not in results:
        for value, weights in zip(node.outputs, results, strict=True):
            assert weights is not None
            editor.replace(value, Value.constant(weights, value.name))
        editor.remove(node)
