"""Replaces the operators that ONNX Runtime's tools write, and so leaves a standard model.

y = FusedConv<activation="Relu">(x, w)    =>    y = Relu(Conv(x, w))
"""

from collections.abc import Iterator

from loopwise.errors import UnsupportedError
from loopwise.frontends.onnx.vendor import RECIPES, expand, recipe_of
from loopwise.graph import Graph
from loopwise.rewrite.folding import infer
from loopwise.rewrite.opsets import any_size, inline_own_functions, raise_opset

_BLOCKED = "com.microsoft.nchwc"


def expand_vendor_operators(graph: Graph) -> None:
    if any(key in RECIPES for key in _in_functions(graph)):
        inline_own_functions(graph)
    foreign = [node for each in graph.walk() for node in each.members if not node.schema]
    if blocked := next((node for node in foreign if node.domain == _BLOCKED), None):
        raise UnsupportedError(
            f"Cannot compile {blocked}, of the domain {_BLOCKED}: ONNX Runtime has rearranged "
            "its weights for the processor that saved the file, and the file does not say how.\n  "
            "Use the original model, or save it with graph_optimization_level=ORT_ENABLE_EXTENDED."
        )
    if opsets := [recipe.opset for recipe in map(recipe_of, foreign) if recipe]:
        raise_opset(graph, max(opsets))
        with any_size(graph):
            _expand(graph)


def _in_functions(graph: Graph) -> Iterator[tuple[str, str]]:
    """The operators outside the standard that the model's own functions use."""
    model = graph.context.origin
    pending = [node for function in model.functions for node in function.node] if model else []
    while pending:
        node = pending.pop()
        pending += (inner for attribute in node.attribute for inner in attribute.g.node)
        if not graph.context.schema(node.op_type, node.domain):
            yield node.domain, node.op_type


def _expand(graph: Graph) -> None:
    """Inference keeps pace, since an expansion depends on the types of its operands."""
    for node in graph.nodes():
        if recipe_of(node):
            expand(node)
            continue
        infer(node, for_file=True)
        if node.attributes and node.subgraphs:
            for subgraph in node.subgraphs:
                if subgraph.fault is None:
                    _expand(subgraph)
            infer(node, for_file=True)
