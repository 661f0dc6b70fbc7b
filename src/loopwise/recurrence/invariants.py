"""Computes before a loop what is the same at every step.

Loop { y = x @ Transpose(w) }    =>    t = Transpose(w); Loop { y = x @ t }
"""

from loopwise.graph import Dim, Editor, Graph, Node, Value, dims
from loopwise.graph.core import Twins, copy_node
from loopwise.ops import definition
from loopwise.ops.elementwise import Division, Elementwise
from loopwise.ops.emitter import Emitter
from loopwise.ops.indexing import regular_positions
from loopwise.recurrence.form import add_capture, drop_unused
from loopwise.rewrite.dead_code import with_nested

_CHECK_THEIR_DATA = ("Gather", "Scatter", "TensorScatter", "ReverseSequence", "MaxUnpool")
_FINE_WHEN_EMPTY = frozenset({"Transpose", "Unsqueeze", "Identity", "Shape", "Slice", "MatMul"})


def hoist_invariants(emit: Emitter, body: Graph, captures: list[Value], steps: Dim | None) -> bool:
    """Move invariants out of `body`, which runs `steps` times if known. Says if there were any."""
    editor, outer = Editor(body), Twins(zip(body.captures, captures, strict=True))
    invariant, inputs = set(body.captures), set(body.inputs)
    has_moved = False
    for node in body.nodes():
        if not all((op := definition(each)) and op.pure for each in with_nested(node)):
            continue
        if all(_is_spelled(emit, value) for value in node.outputs):
            results = [_spell(emit, value) for value in node.outputs]
        elif all(
            value in invariant or (value.weights and not value.producer and value not in inputs)
            for value in node.inputs
            if value
        ) and (_cannot_fail(node) or (steps is not None and emit.context.at_most(1, steps))):
            results = emit.insert(copy_node(node, emit.graph, outer))
        else:
            continue
        has_moved |= node.op_type != "Constant"
        for old, new in zip(node.outputs, results, strict=True):
            inner = add_capture(body, captures, new)
            outer[inner] = new
            invariant.add(inner)
            editor.replace(old, inner)
        editor.remove(node)
    drop_unused(body, captures)
    return has_moved


def _is_spelled(emit: Emitter, value: Value) -> bool:
    """Whether inference knows the elements, as it does the shape of a frame."""
    if value.known is None:
        return value.weights is not None
    return value.dtype == "int64" and value.known.ndim < 2 and emit.can_spell(value.known.flat)


def _spell(emit: Emitter, value: Value) -> Value:
    if value.known is None:
        assert value.weights is not None
        return Value.constant(value.weights, value.name)
    vector = emit.sizes(value.known.reshape(-1).tolist())
    return vector if value.known.ndim else emit.squeeze(vector, 0)


def _cannot_fail(node: Node) -> bool:
    """Whether `node` may run even though its loop takes no step."""
    op = definition(node)
    if isinstance(op, Division):
        divisor = node.input(1)
        is_real = divisor.dtype is not None and divisor.dtype.kind == "f"
        return is_real or (divisor.array is not None and bool(divisor.array.all()))
    if isinstance(op, Elementwise) or node.op_type in _FINE_WHEN_EMPTY:
        return True
    if node.op_type == "Gather":
        shape, indices = node.input(0).shape, node.input(1).array
        if shape is None or indices is None:
            return False
        return regular_positions(node, indices, shape[node.get("axis")]) is not None
    if node.subgraphs or node.op_type.startswith(_CHECK_THEIR_DATA):
        return False
    # With every size fixed, inference has already checked the node.
    values = (*node.inputs, *node.outputs)
    return all(dims.static(value.shape) is not None for value in values if value)
