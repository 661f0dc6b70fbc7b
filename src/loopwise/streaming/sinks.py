"""Takes apart a softmax over scores that a Concat has joined, as for attention sinks.

Softmax(Concat(a, b))[:T]    =>    Exp(a - peak) / (ReduceSum(Exp(a - peak)) + ... of b)

Behind the last key, `b` would wait for the end of the input. Apart, it does not.
"""

from contextlib import suppress
from functools import reduce
from itertools import accumulate

from loopwise.graph import Graph, Node, Value
from loopwise.ops import definition
from loopwise.ops.base import Undetermined
from loopwise.ops.emitter import Emitter
from loopwise.ops.normalization import Softmax
from loopwise.ops.operands import shape_of
from loopwise.ops.reduction import Reduction
from loopwise.ops.slicing import AxisCut, Slice, Split
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.lengths import TimeAxis


def split_joint_softmaxes(graph: Graph, time: TimeAxis) -> None:
    emit = Emitter(graph)
    for node in graph.nodes():
        if node.op_type == "Softmax" and node.schema:
            with suppress(Undetermined):
                _split(emit, node, time)
    remove_dead_code(graph)


def _split(emit: Emitter, node: Node, time: TimeAxis) -> None:
    axis, scores = Softmax.axes(node)[0], node.input(0)
    joint = _without_shift(scores, axis).producer
    if not joint or joint.op_type != "Concat" or len(time.axes_of(scores)) != 2:
        return
    if joint.get("axis") % len(shape_of(scores)) != axis or axis not in time.axes_of(scores):
        return
    parts = [part for part in joint.inputs if part and shape_of(part)[axis] != 0]
    lengths = [shape_of(part)[axis] for part in parts]
    firsts = accumulate(lengths[:-1], initial=0)
    places = [AxisCut(axis, *pair, 1) for pair in zip(firsts, lengths, strict=True)]
    readers = (reader for reader, _ in node.outputs[0].uses)
    taken = {value: cut for reader in readers for value, cut in _cuts(reader) if cut in places}
    if not taken:
        return
    peaks = (emit.with_axes("ReduceMax", part, [axis]) for part in parts)
    peak = reduce(emit.larger, peaks)
    powers = [emit("Exp", emit("Sub", part, peak)) for part in parts]
    sums = (emit.with_axes("ReduceSum", power, [axis]) for power in powers)
    total = reduce(lambda left, right: emit("Add", left, right), sums)
    for value, cut in taken.items():
        emit.editor.replace(value, emit("Div", powers[places.index(cut)], total))


def _without_shift(scores: Value, axis: int) -> Value:
    """A softmax subtracts the peak anyway."""
    if (node := scores.producer) and node.op_type == "Sub" and (peak := node.input(1).producer):
        op, x = definition(peak), node.input(0)
        is_peak = peak.op_type == "ReduceMax" and peak.input(0) is x and peak.get("keepdims")
        if is_peak and isinstance(op, Reduction) and op.axes(peak) == (axis,):
            return x
    return scores


def _cuts(reader: Node) -> list[tuple[Value, AxisCut]]:
    """What `reader` takes of its operand, where that is a range along one axis."""
    op = definition(reader)
    if isinstance(op, Split):
        return list(zip(reader.outputs, op.spans(reader), strict=True))
    if isinstance(op, Slice):
        shape = shape_of(reader.input(0))
        cuts = [cut for cut in op.spans(reader) if cut[1:] != (0, shape[cut.axis], 1)]
        return [(reader.outputs[0], cut) for cut in cuts if len(cuts) == 1]
    return []
