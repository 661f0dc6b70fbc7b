"""Checks that a node on a cycle treats each frame alone, with time on axis 0."""

from collections.abc import Callable, Collection

from loopwise.errors import ModelError
from loopwise.graph import Dim, Node, Value
from loopwise.ops import definition
from loopwise.ops.base import Undetermined
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.normalization import Softmax
from loopwise.ops.operands import int_list, rank_of, shape_of
from loopwise.ops.reduction import Cumulative, Reduction
from loopwise.ops.reshaping import Transpose
from loopwise.ops.slicing import Pad, Slice
from loopwise.recurrence.batching import PER_BATCH_MEMBER

_ALONG_AXIS = ("Split", "Concat", "Gather", "LayerNormalization", "ArgMax", "ArgMin")


def sequence_slots(node: Node, is_recurrent: Callable[[Value], bool], length: Dim) -> set[int]:
    """The operands of which `node` needs only the current frame."""
    recurrent = {slot for slot, value in enumerate(node.inputs) if value and is_recurrent(value)}
    try:
        slots = _slots(node, recurrent)
        sequences = [*node.outputs, *map(node.input, slots)]
        if recurrent <= slots and all(shape_of(value)[:1] == (length,) for value in sequences):
            return slots
    except Undetermined:
        pass
    raise ModelError(
        f"{node} is in a loop of {length} steps, but does not compute one frame at a time.\n  "
        f"It reads {', '.join(str(value) for value in node.inputs if value)}.\n  "
        "In a loop, time stays on axis 0 and only a delay may reach other frames."
    )


def _slots(node: Node, recurrent: set[int]) -> set[int]:
    rank = rank_of(node.outputs[0])
    broadcast = {
        slot
        for slot, value in enumerate(node.inputs)
        if value and rank_of(value) == rank > 0 and (slot in recurrent or shape_of(value)[0] != 1)
    }
    if isinstance(definition(node), Elementwise):
        return broadcast
    if node.op_type == "MatMul":
        ranks = [rank_of(node.input(slot)) for slot in (0, 1)]
        if ranks[1] <= 2:
            return {0} if ranks[0] > 1 else set()
        return broadcast if min(ranks) > 1 else set()
    if node.op_type == "Gemm":
        return set() if node.get("transA") else {0} | (broadcast & {2})
    if node.op_type == "Gather" and recurrent == {1}:
        return {1} if node.get("axis") % rank_of(node.input(0)) == 0 else set()
    if 0 in _axes_at_work(node):
        return set()
    return set(range(len(node.inputs))) if node.op_type == "Concat" else {0}


def _axes_at_work(node: Node) -> Collection[int]:
    """The axes of its first operand that `node` moves or mixes; axis 0 if that is not known."""
    op, rank = definition(node), rank_of(node.input(0))
    if node.op_type in ("Identity", "Reshape", "Flatten") or node.op_type in PER_BATCH_MEMBER:
        return (0,) if node.get("training_mode") else ()
    if node.op_type in _ALONG_AXIS:
        return (node.get("axis") % rank,)
    if node.op_type in ("Squeeze", "Unsqueeze"):
        larger = max(rank, rank_of(node.outputs[0]))
        return [axis % larger for axis in int_list(node, "axes", 1) or (0,)]
    if isinstance(op, Reduction | Softmax):
        return op.axes(node)
    if isinstance(op, Cumulative):
        return (op.axis(node),)
    if isinstance(op, Slice):
        return [span.axis for span in op.spans(node)]
    if isinstance(op, Pad):
        return [axis for axis, margin in enumerate(op.margins(node)) if margin != (0, 0)]
    if isinstance(op, Transpose):
        return [axis for axis, source in enumerate(op.perm(node)) if axis != source]
    return (0,)
