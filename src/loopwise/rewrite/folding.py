"""Infers every node, replaces those with constant results by constants, and inlines decided Ifs.

y = Reshape(x, Concat([1], Shape(w)))    =>    y = Reshape(x, [1, 64, 80])
"""

import math
from collections.abc import Iterable

from loopwise.frontends.onnx.standard_types import infer_from_schema
from loopwise.frontends.onnx.tensors import is_sparse
from loopwise.frontends.onnx.vendor import infer_by_expansion, recipe_of
from loopwise.graph import Editor, Graph, Node, Value, Weights, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel.small_weights import FEWEST_KEPT
from loopwise.ops import definition, evaluate_node, infer_node
from loopwise.ops.inference import nested_sizes
from loopwise.rewrite.blank_outputs import drop_blank_outputs
from loopwise.rewrite.dead_code import is_preserved, remove_unread
from loopwise.rewrite.empty_sizes import allow_for_empty_sizes

FILE_GROWTH = 4096  # The bytes that one rewrite may add to a model that is written out.
_LOOKAHEAD = 1 << 20  # How much larger than its operands a result may be, and still be looked at.
_LAYERS = frozenset(
    {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "RNN", "GRU", "LSTM", "Gather"}
)
_SCALING = frozenset({"Add", "Sub", "Mul"})
_QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})


def fold_constants(graph: Graph, growth: int, *, for_file: bool = False) -> None:
    """Fold each node whose results are at most `growth` bytes larger than its operands.

    `for_file` counts only the operands that the fold frees, so tied weights are not copied.
    """
    editor = Editor(graph)
    pending = graph.nodes()[::-1]
    unstored = []
    while pending:
        node = pending.pop()
        condition = node.input(0).array if node.op_type == "If" and node.schema else None
        if condition is not None and condition.size == 1 and not is_preserved(node):
            branch = node.get("then_branch" if condition.item() else "else_branch")
            if len(branch.outputs) == len(node.outputs) and not branch.inputs:
                pending += reversed(inline_node(editor, node, branch, node.captures))
                continue
        infer(node, for_file)
        for subgraph in node.subgraphs if node.attributes else ():
            if subgraph.fault is None:
                with nested_sizes(graph):
                    fold_constants(subgraph, growth, for_file=for_file)
        if not fold_node(editor, node, growth, for_file) and for_file and _is_computed(node):
            unstored.append(node)
    for region in _regions(unstored, growth):
        _fold_region(editor, region, growth)


def infer(node: Node, for_file: bool) -> None:
    """A file may hold standard operators that loopwise lacks. Their schemas give their types."""
    drop_blank_outputs(node)
    infer_node(node)
    if for_file and node.schema and not definition(node) and not node.subgraphs:
        infer_from_schema(node)
    if for_file and recipe_of(node):
        infer_by_expansion(node)
    if for_file:
        allow_for_empty_sizes(node)


def inline_node(editor: Editor, node: Node, body: Graph, arguments: list[Value]) -> list[Node]:
    """Replace `node` by a copy of `body`. Returns the new nodes, in order."""
    added, results = editor.inline(body, arguments, node.rank)
    editor.replace_node(node, results)
    return added


def nbytes(value: Value) -> float:
    shape = dims.static(value.shape)
    if shape is None or value.dtype is None:
        return math.inf
    return math.prod(shape) * value.dtype.itemsize


def is_owned(value: Value, node: Node) -> bool:
    """Whether `value` is a stored constant that goes away with `node`."""
    return _is_stored(value, node.graph) and all(reader is node for reader, _ in value.uses)


def release_weights(removed: Iterable[Node]) -> None:
    """Free the large constants that only `removed` held, while tables still refer to them."""
    for node in removed:
        for value in (*node.inputs, *node.outputs):
            is_unread = value and value.weights and not value.uses and nbytes(value) > _LOOKAHEAD
            if value and is_unread and (value.producer is node or is_owned(value, node)):
                value.weights = None


def _is_stored(value: Value, graph: Graph) -> bool:
    if value.weights is None or value.producer or value.name in graph.context.preserve:
        return False
    return value not in graph.captures and not is_sparse(value.weights)


def fold_node(editor: Editor, node: Node, growth: int, for_file: bool) -> bool:
    """Returns whether `node`, which is inferred, is gone."""
    is_known = _is_computed(node)
    if not is_known:
        for value in node.inputs:
            if value and not value.weights:
                return False
    if is_preserved(node) or (_must_stay(node) if for_file else _widens_weights(node)):
        return False
    operands = {value for value in node.inputs if value}
    size = sum(map(nbytes, node.outputs))
    if not is_known:
        if size > sum(map(nbytes, operands)) + (_LOOKAHEAD if for_file else growth):
            return False
        for value, array in zip(node.outputs, evaluate_node(node) or (), strict=False):
            value.weights = Weights.of(array)
        if not _is_computed(node):
            return False
    is_large = for_file and operands and size > growth
    if is_large and size > growth + sum(nbytes(v) for v in operands if is_owned(v, node)):
        return False
    _store(editor, node.outputs)
    editor.remove(node)
    release_weights([node])
    return True


def _is_computed(node: Node) -> bool:
    for value in node.outputs:
        if value.weights is None:
            return False
    return bool(node.outputs)


def _must_stay(node: Node) -> bool:
    """Runtimes pick integer kernels by the quantizers, and sparse data would be written dense."""
    if node.op_type in _QUANTIZERS:
        return True
    values = (*node.inputs, *node.outputs)
    return any(value and value.weights and is_sparse(value.weights) for value in values)


def _widens_weights(node: Node) -> bool:
    """Whether `node` casts narrow weights for a layer, whose native code does that as it reads."""
    if node.op_type != "Cast" or node.outputs[0].dtype != FLOAT32:
        return False
    weights = node.input(0).weights
    if weights is None or weights.dtype.itemsize > 2 or math.prod(weights.shape) < FEWEST_KEPT:
        return False
    return _reaches_only_layers(node)


def _reaches_only_layers(node: Node, depth: int = 8) -> bool:
    def passes_on(reader: Node) -> bool:
        op = definition(reader)
        is_light = reader.op_type in _SCALING or bool(op and op.moves_data)
        return is_light and depth > 0 and _reaches_only_layers(reader, depth - 1)

    def is_layer(reader: Node) -> bool:
        takes_data = not all(value is None or value.weights for value in reader.inputs)
        return takes_data and (reader.op_type in _LAYERS or bool(reader.subgraphs))

    return all(is_layer(r) or passes_on(r) for value in node.outputs for r in value.readers)


def _store(editor: Editor, values: Iterable[Value]) -> None:
    for value in values:
        assert value.weights is not None
        editor.replace(value, Value.constant(value.weights, value.name))


def _regions(nodes: list[Node], growth: int) -> list[list[Node]]:
    """Groups the nodes that share a result or a large constant."""
    left = dict.fromkeys(node for node in nodes if not is_preserved(node) and not _must_stay(node))
    seen: set[Value] = set()
    regions = []
    while left:
        region = [left.popitem()[0]]
        for node in region:
            for value in (*node.inputs, *node.outputs):
                if value and value not in seen and (value.producer or nbytes(value) > growth):
                    seen.add(value)
                    for other in (value.producer, *value.readers):
                        if other and other in left:
                            del left[other]
                            region.append(other)
        regions.append(region)
    return regions


def _fold_region(editor: Editor, region: list[Node], growth: int) -> None:
    """Nodes that are too dear one by one may be free together, as when they cut up one weight."""
    members = set(region)

    def leaves(value: Value) -> bool:
        return any(reader not in members for reader, _ in value.uses)

    results = [value for node in region for value in node.outputs if leaves(value)]
    operands = {value for node in region for value in node.inputs if value}
    freed = [value for value in operands if _is_stored(value, editor.graph) and not leaves(value)]
    if sum(map(nbytes, results)) <= sum(map(nbytes, freed)) + growth:
        _store(editor, results)
        remove_unread(editor, region)
