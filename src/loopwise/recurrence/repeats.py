"""Finds the loop that TorchScript writes for `repeat_interleave`, and gathers instead.

for i: ys.append(x[i] repeated counts[i] times);  y = Concat(ys)    =>    y = Gather(x, sources)

The body is judged by the shapes that it gives for any count, not by its spelling.
"""

from contextlib import suppress

import numpy as np

from loopwise.errors import ModelError
from loopwise.graph import Graph, Node, Shape, Symbol, Value, dims
from loopwise.graph.types import INT64
from loopwise.kernel.views import replaced
from loopwise.ops import definition, infer_graph
from loopwise.ops.emitter import Emitter
from loopwise.ops.inference import nested_sizes
from loopwise.ops.loops import LoopParts
from loopwise.ops.reshaping import Reshaping
from loopwise.recurrence.form import has_preserved


def gather_repeats(emit: Emitter, concat: Node) -> Value | None:
    """The result of a ConcatFromSequence, if its list holds each frame of a tensor many times."""
    loop = _made_by(concat.input(0), "Loop")
    if loop is None or concat.get("new_axis") or len(loop.outputs) != 1 or has_preserved(loop):
        return None
    limit, go, initial = loop.optional(0), loop.optional(1), LoopParts.of(loop).initial
    if not (limit and initial and _made_by(initial[0], "SequenceEmpty")) or not _is_true(go):
        return None
    splits = [split for value in loop.captures if (split := _split_into_frames(value))]
    for counts, frames in (splits, splits[::-1]) if len(splits) == 2 else ():
        x, times = frames.input(0), counts.input(0)
        if not x.shape or times.rank != 1 or times.dtype != INT64 or limit.content is None:
            continue
        axis = frames.get("axis") % len(x.shape)
        is_whole = limit.content.reshape(-1).tolist() == [x.shape[axis]]
        is_along = concat.get("axis") in (axis, axis - len(x.shape))
        if is_whole and is_along and _repeats_a_frame(loop, counts, frames, axis):
            sources = _sources(emit, times, emit.reshape(limit, (1,)), loop.name)
            return emit("Gather", x, sources, axis=axis)
    return None


def _made_by(value: Value | None, op_type: str) -> Node | None:
    node = value.producer if value else None
    return node if node and node.op_type == op_type and node.schema else None


def _is_true(value: Value | None) -> bool:
    return value is None or (value.array is not None and bool(value.array.all()))


def _split_into_frames(value: Value) -> Node | None:
    split = _made_by(value, "SplitToSequence")
    if split is None or (sizes := split.optional(1)) is None or sizes.rank != 1:
        return None
    filler = _made_by(sizes, "ConstantOfShape")
    ones = filler.get("value") if filler else sizes.weights
    return split if ones and (ones.array == 1).all() else None


def _repeats_a_frame(loop: Node, counts: Node, frames: Node, axis: int) -> bool:
    body: Graph = loop.get("body").clone(loop.context)
    x, count = frames.input(0), Symbol("count")
    shape = replaced(x.shape or (), axis, 1)
    taken = []
    for split in (counts, frames):
        readers = body.captures[loop.captures.index(split.outputs[0])].readers
        if [(r.op_type, r.optional(1)) for r in readers] != [("SequenceAt", body.inputs[0])]:
            return False
        taken.append(readers[0].outputs[0])
    taken[0].dtype, taken[0].shape, taken[0].known = INT64, (1,), np.array([count], object)
    taken[1].dtype, taken[1].shape = x.dtype, shape
    insert = _made_by(body.outputs[1], "SequenceInsert")
    if insert is None or insert.input(0) is not body.inputs[2] or insert.optional(2):
        return False
    with nested_sizes(body), suppress(ModelError):
        infer_graph(body)
        expand = _made_by(_before_reshapes(insert.input(1)), "Expand")
        return (
            expand is not None
            and (_before_reshapes(body.outputs[0]) is body.inputs[1] or _is_true(body.outputs[0]))
            and _before_reshapes(expand.input(0)) is taken[1]
            and insert.input(1).shape == replaced(shape, axis, count)
            and _rows_before(expand, count) == dims.product(shape[:axis])
        )
    return False


def _before_reshapes(value: Value) -> Value:
    while value.producer and isinstance(definition(value.producer), Reshaping):
        value = value.producer.input(0)
    return value


def _rows_before(expand: Node, count: Symbol) -> dims.Dim | None:
    """The product of the sizes before the one axis that `expand` stretches to `count`."""
    old, new = expand.input(0).shape, expand.outputs[0].shape
    if old is None or new is None or count not in new:
        return None
    padded: Shape = (1,) * (len(new) - len(old)) + old
    at = new.index(count)
    return dims.product(new[:at]) if replaced(new, at, 1) == padded else None


def _sources(emit: Emitter, counts: Value, length: Value, name: str) -> Value:
    """For counts 2, 0, 3 it gives 0, 0, 2, 2, 2. A negative count is an index out of range."""
    counts = emit("Reshape", counts, length)
    is_used, total = emit("Greater", counts, 0), emit.with_axes("ReduceSum", counts, [0])

    def scattered(values: Value, places: Value, size: Value) -> Value:
        """Zeros, with each used value in its place. The others go to one more place at the end."""
        spare = emit("Where", emit("Less", counts, 0), emit("Add", size, 1), size)
        operands = emit("Expand", 0, emit("Add", size, 1)), emit("Where", is_used, places, spare)
        return emit.add("ScatterElements", [*operands, values], {}, name=name)[0]

    ones, frames = emit.cast(is_used, INT64), emit("Range", 0, emit.squeeze(length, 0), 1)
    used_frames = scattered(frames, emit("CumSum", ones, 0, exclusive=1), length)
    starts = scattered(ones, emit("CumSum", counts, 0, exclusive=1), total)
    ranks = emit("Sub", emit("CumSum", emit("Slice", starts, [0], total), 0), 1)
    return emit("Gather", used_frames, ranks)
