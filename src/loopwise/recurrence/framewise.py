"""Checks that a node on a cycle treats each frame alone, with time on axis 0."""

from collections.abc import Callable

from loopwise.errors import ModelError
from loopwise.graph import Dim, Node, Value
from loopwise.ops import definition
from loopwise.ops.labels import axis_labels


def sequence_slots(node: Node, is_recurrent: Callable[[Value], bool], length: Dim) -> set[int]:
    """The operands of which `node` needs only the current frame."""
    recurrent = {slot for slot, value in enumerate(node.inputs) if value and is_recurrent(value)}
    slots = _slots_with_time(node, recurrent)
    sequences = [*node.outputs, *map(node.input, slots)]
    if recurrent <= slots and all((value.shape or ())[:1] == (length,) for value in sequences):
        return slots
    raise ModelError(
        f"{node} is in a loop of {length} steps, but does not compute one frame at a time.\n  "
        f"It reads {', '.join(str(value) for value in node.inputs if value)}.\n  "
        "In a loop, time stays on axis 0 and only a delay may reach other frames."
    )


def _slots_with_time(node: Node, recurrent: set[int]) -> set[int]:
    """The operands whose axis 0 becomes that of the results. Empty if `node` cannot take steps."""
    op, labels = definition(node), axis_labels(node)
    if not op or not op.pure or not labels or not labels.results[0]:
        return set()
    time = labels.results[0][0]
    # The loop's writer gives a Reshape its new shape, but no other operator.
    if time is None or (labels.sized_by is not None and node.op_type != "Reshape"):
        return set()
    slots = set()
    for slot, value in enumerate(node.inputs):
        axes = labels.axes_with(slot, time)
        if value is None or not axes:
            continue
        is_broadcast = all((value.shape or ())[axis] == 1 for axis in axes) and not op.moves_data
        if slot in recurrent or not is_broadcast:
            if axes != [0]:
                return set()
            slots.add(slot)
    return slots
