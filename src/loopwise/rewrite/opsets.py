"""Raises a whole model to a later opset."""

from collections.abc import Iterator
from contextlib import contextmanager

from loopwise.errors import ModelError
from loopwise.frontends.onnx.functions import function_body
from loopwise.frontends.onnx.metadata import drop_functions
from loopwise.frontends.onnx.upgrades_to_13 import TO_OPSET_13
from loopwise.frontends.onnx.upgrades_to_21 import TO_OPSET_21
from loopwise.graph import Editor, Graph
from loopwise.ops.operands import unknown_shape
from loopwise.rewrite.folding import infer, inline_node


def raise_opset(graph: Graph, opset: int) -> None:
    """`opset` is 13, or 21 to 24, among which no operator changes its meaning."""
    if "" not in graph.context.opsets:
        graph.context.opsets = {**graph.context.opsets, "": max(opset, 18)}
    for upgrades in (TO_OPSET_13, TO_OPSET_21):
        goal = opset if upgrades is TO_OPSET_21 else upgrades.opset
        if graph.context.opset < goal and upgrades.opset <= opset:
            inline_own_functions(graph)
            with any_size(graph):
                for node in graph.nodes():
                    infer(node, for_file=True)
            upgrades.apply(graph, goal)


def inline_own_functions(graph: Graph) -> None:
    """Their bodies are in the old opset too."""
    _inline_calls(graph)
    drop_functions(graph)


def _inline_calls(graph: Graph) -> None:
    editor, pending = Editor(graph), graph.nodes()
    while pending:
        node = pending.pop()
        body = None if node.schema else function_body(node)
        if body is None:
            for subgraph in node.subgraphs:
                _inline_calls(subgraph)
            continue
        arguments = [value for value in node.operands if value]
        if len(arguments) != len(body.inputs) or len(node.outputs) > len(body.outputs):
            raise ModelError(f"{node} has more inputs or outputs than the function that it calls.")
        pending += inline_node(editor, node, body, arguments)


@contextmanager
def any_size(graph: Graph) -> Iterator[None]:
    """Leave the inputs only their ranks meanwhile. Any axis may turn out to be time."""
    declared = [value.shape for value in graph.inputs]
    for value in graph.inputs:
        value.shape = value.shape and unknown_shape(len(value.shape))
    yield
    graph.context.sizes.clear()
    for value, shape in zip(graph.inputs, declared, strict=True):
        value.shape = shape
