"""Lets a state that each step shifts by some frames slide along a buffer instead.

next = Concat(Slice(past, 1:), new)    =>    window, next = History(past, new)
"""

from typing import NamedTuple

from loopwise.graph import Editor, Graph, Node, Value, dims
from loopwise.graph.order import reaches
from loopwise.ops.emitter import Emitter
from loopwise.ops.operands import shape_of
from loopwise.ops.slicing import AxisCut, Slice
from loopwise.ops.streaming import with_stream_operators
from loopwise.rewrite.dead_code import remove_dead_code

_FEWEST_STEPS = 4  # That a state must span. A shorter one slides as often as it would be copied.


class _Shift(NamedTuple):
    axis: int
    new: Value


def slide_states(graph: Graph, states: list[Value]) -> dict[Value, int]:
    """`graph` makes one step, and its last outputs feed `states`. Gives the axes that slide."""
    for node in graph.nodes():
        if node.op_type == "Scan" and node.attributes.keys() == {"body", "num_scan_inputs"}:
            _inline_if_shifting(node)
    axes = {}
    for at, past in enumerate(states, len(graph.ports) - len(states)):
        if shift := _shift(past, graph.outputs[at]):
            graph.context.find_schema = with_stream_operators(graph.context).find_schema
            Editor(graph).set_input(graph.sink, at, _slide(Emitter(graph), past, *shift))
            axes[past] = shift.axis
    if axes:
        remove_dead_code(graph)
    return axes


def _inline_if_shifting(scan: Node) -> None:
    body, emit = scan.get("body"), Emitter(scan.graph)
    count = len(body.inputs) - scan.get("num_scan_inputs")
    operands = [x for x in scan.operands if x]
    is_single = all(x.shape and x.shape[0] == 1 for x in operands[count:])
    if is_single and any(map(_shift, body.inputs[:count], body.outputs)):
        frames = (emit.squeeze(x, 0) for x in operands[count:])
        results = emit.inline(body, [*operands[:count], *frames, *scan.captures])
        stacks = (emit.unsqueeze(y, 0) for y in results[count:])
        emit.editor.replace_node(scan, [*results[:count], *stacks])


def _cut(value: Value) -> tuple[Value, AxisCut] | None:
    node = value.producer
    if not node or node.op_type != "Slice" or dims.static(value.shape) is None:
        return None
    if any(x and not x.weights for x in node.inputs[1:]):
        return None
    shape = shape_of(node.input(0))
    cuts = [each for each in Slice.spans(node) if (each.length, each.step) != (shape[each.axis], 1)]
    return (node.input(0), cuts[0]) if len(cuts) == 1 and cuts[0].step == 1 else None


def _pair(value: Value) -> tuple[Value, _Shift] | None:
    node = value.producer
    if not node or node.op_type != "Concat" or len(node.inputs) != 2 or value.shape is None:
        return None
    return node.input(0), _Shift(node.get("axis") % len(value.shape), node.input(1))


def _shift(past: Value, feeder: Value) -> _Shift | None:
    """The frames that `feeder` adds to `past`, if it drops as many and does no more."""
    if dims.static(past.shape) is None or feeder.shape != past.shape:
        return None
    if cut := _cut(feeder):
        pair = _pair(cut[0])
        source = pair and pair[0]
    else:
        pair = _pair(feeder)
        cut = pair and _cut(pair[0])
        source = cut and cut[0]
    if not (pair and cut and source is past):
        return None
    (axis, new), frames = pair[1], shape_of(past)
    step = shape_of(new)[axis]
    if (cut[1].axis, cut[1].first) != (axis, step) or not isinstance(step, int):
        return None
    # The past can be read only through the window, which must wait for the new frames.
    is_recurrent = new is past or (new.producer and reaches(past.readers, [new.producer]))
    is_long = step > 0 and dims.at_most(_FEWEST_STEPS * step, frames[axis])
    return pair[1] if is_long and not is_recurrent else None


def _slide(emit: Emitter, past: Value, axis: int, new: Value) -> Value:
    frames, uses = shape_of(past)[axis], list(past.uses)
    window, latest = emit.add("History", [past, new], {"axis": axis, "frames": frames}, 2)
    before = emit.cut(window, 0, frames, axis)
    for reader, slot in uses:
        emit.editor.set_input(reader, slot, before)
    for joined in [node.outputs[0] for node in new.readers if node.op_type == "Concat"]:
        first, shift = _pair(joined) or (None, None)
        whole = first, AxisCut(axis, 0, frames, 1)
        source, span = (first and first is not before and _cut(first)) or whole
        is_tail = span.axis == axis and span.first + span.length == frames
        if shift == (axis, new) and source is before and is_tail:
            emit.editor.replace(joined, emit.cut(window, span.first, shape_of(window)[axis], axis))
    return latest
