"""Expands functions into their bodies, and finds the operators that cannot be compiled."""

from loopwise import limits
from loopwise.errors import ModelError, UnsupportedError
from loopwise.frontends.onnx.functions import function_body, has_function_body
from loopwise.frontends.onnx.own_functions import has_own_function
from loopwise.frontends.onnx.partition import TYPE_ATTRIBUTES
from loopwise.frontends.onnx.reference import reference_knows
from loopwise.graph import Editor, Graph, Node, Value, Weights
from loopwise.graph.types import CODE_OF_DTYPE, DTYPE_OF_CODE, STORED_BITS
from loopwise.ops import definition, infer_node
from loopwise.ops.lowering import rare_type_message
from loopwise.rewrite.folding import inline_node


class NeedsReference(UnsupportedError):
    """The model runs only with reference stages, which streams do not have."""


def expand_functions(graph: Graph) -> None:
    """Replace each node that has no definition of ours, but is a function, by its body."""
    if all(_is_lowered(node) for each in graph.walk() for node in each.members):
        return
    editor = Editor(graph)
    pending = graph.nodes()[::-1]
    while pending:
        node = pending.pop()
        body = None if _is_lowered(node) else function_body(node)
        if body is None:
            _infer_and_descend(node)
            continue
        limits.NODES.check("With its calls expanded, the model", len(graph.members))
        arguments = [value for value in node.operands if value]
        has_unknown_result = any(value.uses for value in node.outputs[len(body.outputs) :])
        if len(arguments) != len(body.inputs) or has_unknown_result:
            raise ModelError(f"{node} has more inputs or outputs than the function that it calls.")
        pending += reversed(inline_node(editor, node, body, arguments))


def _is_lowered(node: Node) -> bool:
    return definition(node) is not None and not has_own_function(node)


def _infer_and_descend(node: Node) -> None:
    """Some bodies depend on the types of their operands, so inference keeps pace."""
    infer_node(node)
    if node.attributes and node.subgraphs:
        for subgraph in node.subgraphs:
            if subgraph.fault is None:
                expand_functions(subgraph)
        infer_node(node)


def has_native_form(node: Node) -> bool:
    return definition(node) is not None or has_function_body(node)


def require_supported(graph: Graph) -> None:
    """Call after `expand_functions`, which leaves functions only in branches that cannot run."""
    lacking: dict[str, list[Node]] = {}
    for each in graph.walk():
        for node in each.members:
            if not _is_lowered(node) and not (each.fault and has_function_body(node)):
                lacking.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), []).append(node)
    unknown = {name: nodes for name, nodes in lacking.items() if not _reference_knows(nodes[0])}
    if unknown:
        raise UnsupportedError(_listing(unknown))
    if lacking:
        raise NeedsReference(_listing(lacking))
    for value in graph.inputs:
        if value.dtype not in CODE_OF_DTYPE:
            raise NeedsReference(rare_type_message(value, "the model's input"))
    for each in graph.walk():
        for node in (*each.members, each.sink):
            if rare := _rare_value(node):
                raise NeedsReference(rare_type_message(rare, node))


def _reference_knows(node: Node) -> bool:
    return reference_knows(node.domain, node.op_type, node.context.opsets.get(node.domain, 1))


def _rare_value(node: Node) -> Value | None:
    """A value that is declared to be of a type without native code."""
    for name, item in node.attributes.items():
        if isinstance(item, Weights) and item.dtype not in CODE_OF_DTYPE:
            return node.outputs[0]
        is_code = name in TYPE_ATTRIBUTES and item
        if name.startswith("value_string") or (is_code and item not in DTYPE_OF_CODE):
            return node.outputs[0]
    for slot, value in enumerate(node.inputs):
        is_rare = value and value.dtype is not None and value.dtype not in CODE_OF_DTYPE
        if value and is_rare and not (_is_stored_small(value) and _widens(node, slot)):
            return value
    return None


def _is_stored_small(value: Value) -> bool:
    return value.weights is not None and value.weights.dtype.name in STORED_BITS


def _widens(node: Node, slot: int) -> bool:
    """Whether `node`, or each reader in its subgraphs, only converts this operand."""
    if (place := slot - len(node.operands)) >= 0:
        return all(_widens(*use) for each in node.subgraphs for use in each.captures[place].uses)
    if node.op_type == "DequantizeLinear":
        return slot != 1 or bool(node.get("output_dtype"))  # The result has the scale's type.
    return node.op_type == "Cast"


def _listing(operators: dict[str, list[Node]]) -> str:
    lines = [
        f"  {name}: {nodes[0]}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
        for name, nodes in operators.items()
    ]
    return (
        "\n".join(["The model uses operators that loopwise cannot compile:", *lines])
        + "\n  Export the model without them, or cut it before and after them."
    )
