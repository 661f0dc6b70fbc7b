"""Brings a model into the form in which its layers are found and rewritten."""

from collections.abc import Collection, Mapping

from loopwise.frontends.onnx.metadata import raise_ir_version
from loopwise.graph import Editor, Graph, Symbol, Value
from loopwise.graph.types import FLOAT32
from loopwise.kernel.small_weights import FEWEST_KEPT
from loopwise.ops.emitter import elements
from loopwise.options import Options
from loopwise.rewrite.folding import infer
from loopwise.rewrite.opsets import any_size, inline_own_functions, raise_opset
from loopwise.rewrite.simplify import simplify
from loopwise.rewrite.specialize import fix_constants
from loopwise.rewrite.vendor import expand_vendor_operators
from loopwise.tools.quantize.layers import layers_of, nodes_within

# The first versions with int4, and with scales for blocks.
_OPSET, _IR_VERSION = 21, 10


def standardized(source: Graph, options: Options, fed: Collection[str]) -> Graph:
    """A copy in standard operators, with its weights folded as the compiler would fold them.

    Large weights that are listed among the inputs, and are not `fed`, become constants.
    """
    graph = source.clone()
    listed = (v for v in graph.defaults if v.dtype == FLOAT32 and elements(v) >= FEWEST_KEPT)
    fix_constants(graph, {v.name: graph.defaults[v].array for v in listed if v.name not in fed})
    expand_vendor_operators(graph)
    inline_own_functions(graph)
    raise_opset(graph, _OPSET)
    raise_ir_version(graph, _IR_VERSION)
    with any_size(graph):
        simplify(graph, options)
    for node in nodes_within(graph):
        for layer in layers_of(node):
            if (value := node.input(layer.slot)).producer:  # Such as a tied table, transposed.
                Editor(node.graph).set_input(
                    node, layer.slot, Value.constant(layer.weights, value.name)
                )
    return graph


def open_time(graph: Graph, time: Mapping[str, int]) -> None:
    """Lets the time axes take any length, as they do in a stream, and infers the shapes."""
    for value in graph.inputs:
        if value.shape and (axis := time.get(value.name)) is not None:
            size = value.shape[axis]
            size = Symbol("time") if isinstance(size, int) else size
            value.shape = (*value.shape[:axis], size, *value.shape[axis + 1 :])
    for node in graph.nodes():
        infer(node, for_file=True)
