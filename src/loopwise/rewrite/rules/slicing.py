"""Parts that are cut out and joined again."""

from itertools import accumulate
from typing import Any, NamedTuple

from loopwise.graph import Node, Shape, Value, dims
from loopwise.ops.base import Undetermined
from loopwise.ops.indexing import ScatterND
from loopwise.ops.operands import int_list
from loopwise.ops.slicing import Slice, Split
from loopwise.rewrite.dead_code import is_preserved
from loopwise.rewrite.folding import FILE_GROWTH, nbytes
from loopwise.rewrite.patterns import Term, like, op
from loopwise.rewrite.rule import Outcome, rule
from loopwise.rewrite.rules.facts import (
    integers,
    producer,
    reshape_source,
    reshaped,
    scalar,
    sliced,
    sole_producer,
)

_MOST_PARTS = 64  # Keeps the work for each node bounded on long chains and wide fans.


class _Slab(NamedTuple):
    """Consecutive positions along one axis of a static size."""

    axis: int
    start: int
    stop: int


def _range_read(node: Node, slot: int = 0) -> _Slab | None:
    """What a Slice, a Gather of one index or one result of a Split takes from its input."""
    shape = node.input(0).shape
    if shape is None:
        return None
    if node.op_type == "Gather":
        axis, index = node.get("axis") % len(shape), scalar(node.input(1))
        size = shape[axis]
        if index is None or not isinstance(size, int) or not -size <= index < size:
            return None
        return _Slab(axis, index % size, index % size + 1)
    try:
        spans = [Split.spans(node)[slot]] if node.op_type == "Split" else Slice.spans(node)
    except Undetermined:
        return None
    spans = [span for span in spans if span.step != 1 or span.length != shape[span.axis]]
    if len(spans) != 1 or spans[0].step != 1:
        return None
    numbers = dims.static((spans[0].first, spans[0].length, shape[spans[0].axis]))
    return _Slab(spans[0].axis, numbers[0], sum(numbers[:2])) if numbers and numbers[1] else None


def _cut(x: Value, part: _Slab, opset: int) -> Any:
    if x.shape and (part.start, part.stop) == (0, x.shape[part.axis]):
        return x
    return sliced(x, [(*part, 1)], opset)


def _bounds(node: Node) -> dict[int, tuple[int, int, int]] | None:
    """The start, end and step that a Slice gives for each axis, as it gives them."""
    rank = node.input(0).rank
    try:
        names = ("starts", "ends", "axes", "steps")
        starts, ends, axes, steps = (int_list(node, n, slot) for slot, n in enumerate(names, 1))
    except Undetermined:
        return None
    if not rank or not starts or not ends:
        return None
    rows = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    return {axis % rank: (start, end, step) for axis, start, end, step in rows}


@rule(op.Slice(op.Slice("x", ..., bind="inner"), ...), shared=True, native=True)
def merge_slices(node: Node, inner: Node, x: Value) -> Term | None:
    """A part of a part is a part."""
    first, second = _bounds(inner), _bounds(node)
    if first is None or second is None:
        return None
    merged = first | second
    for outer in Slice.spans(node):
        for span in Slice.spans(inner):
            if span.axis == outer.axis:
                numbers = dims.static((span.first + outer.first * span.step, outer.length))
                step = span.step * outer.step
                if numbers is None or min(span.step, outer.step) < 0 or step >> 31:
                    return None
                merged[span.axis] = (numbers[0], numbers[0] + numbers[1] * step, step)
    return sliced(x, [(axis, *merged[axis]) for axis in sorted(merged)], node.context.opset)


@rule((op.Slice | op.Gather)(op.Concat(..., bind="concat"), ...), shared=True, native=True)
def read_through_concat(node: Node, concat: Node) -> Outcome:
    """What lies within one of the joined parts is read from that part."""
    read = _range_read(node)
    if read is None or len(concat.inputs) > _MOST_PARTS:
        return None
    parts = [value for value in concat.inputs if value]
    sizes = dims.static(part.shape[read.axis] for part in parts if part.shape)
    if not sizes or concat.get("axis") % len(parts[0].shape or [0]) != read.axis:
        return None
    for part, size, offset in zip(parts, sizes, accumulate(sizes, initial=0), strict=False):
        if offset <= read.start and read.stop <= offset + size:
            inside = _Slab(read.axis, read.start - offset, read.stop - offset)
            if node.op_type == "Gather":
                return like(node, part, integers([inside.start]).reshape(node.input(1).shape))
            result: Outcome = _cut(part, inside, node.context.opset)
            return result
    return None


@rule(op.Concat, native=True)
def merge_concats(node: Node) -> Term | None:
    """Joins along one axis are one join, and empty parts add nothing."""
    rank, parts = node.outputs[0].rank, []
    if not rank:
        return None
    axis = node.get("axis") % rank
    for value in node.inputs:
        inner = sole_producer(value, op.Concat)
        is_nested = inner and inner.get("axis") % rank == axis and len(inner.inputs) < _MOST_PARTS
        if inner and is_nested and not inner.outputs[0].weights:
            parts += inner.inputs
        elif value and (value.shape is None or value.shape[axis] != 0):
            parts.append(value)
    return like(node, *parts) if parts and parts != node.inputs else None


@rule(op.Concat, native=True)
def rejoin_parts(node: Node) -> Outcome:
    """Neighbouring parts of one tensor, joined in their order, are one part or the whole."""
    rank, source, whole = node.outputs[0].rank, None, None
    for value in node.inputs:
        cut = producer(value, op.Slice | op.Split)
        if not rank or not value or cut is None or len(cut.outputs) > _MOST_PARTS:
            return None
        part = _range_read(cut, cut.outputs.index(value))
        if part is None or part.axis != node.get("axis") % rank:
            return None
        if whole and (cut.input(0) is not source or part.start != whole.stop):
            return None
        source, whole = cut.input(0), part._replace(start=(whole or part).start)
    result: Outcome = _cut(source, whole, node.context.opset) if source and whole else None
    return result


@rule(op.Slice)
def slices_to_split(node: Node) -> Outcome:
    """Slices that share out one axis among them are one Split."""
    x = node.input(0)
    first = _range_read(node) if 1 < len(x.uses) <= _MOST_PARTS else None
    if first is None or first.start or x.shape is None or x.weights:
        return None
    by_start = {}
    for reader, slot in x.uses:
        if reader.op_type == "Slice" and reader.schema and not slot and not is_preserved(reader):
            part = _range_read(reader)
            if part and part.axis == first.axis:
                by_start[part.start] = (part, reader.outputs[0])
    parts = [(first, node.outputs[0])]
    while parts[-1][0].stop in by_start:
        parts.append(by_start[parts[-1][0].stop])
    if len(parts) < 2 or parts[-1][0].stop != x.shape[first.axis]:
        return None
    lengths = [part.stop - part.start for part, _ in parts]
    if node.context.opset >= 13:
        split = op.Split(x, integers(lengths), axis=first.axis)
    else:
        split = op.Split(x, split=lengths, axis=first.axis)
    return dict(zip((value for _, value in parts), split.results(len(parts)), strict=True))


def _range_written(node: Node) -> _Slab | None:
    """The slab that a ScatterND overwrites in order: exporters spell `x[:, 2:6] = y` this way."""
    shape = node.input(0).shape
    box = None if shape is None else ScatterND.box(node, shape)
    if shape is None or box is None:
        return None
    axes = [axis for axis, size in enumerate(box[1]) if size != shape[axis]] or [0]
    numbers = dims.static((box[0][axes[0]], box[1][axes[0]], shape[axes[0]]))
    return _Slab(axes[0], numbers[0], sum(numbers[:2])) if numbers and len(axes) == 1 else None


@rule((op.Slice | op.Gather)(op.ScatterND("x", ..., bind="scatter"), ...), shared=True)
def read_past_scatter(node: Node) -> Term | None:
    """What an update leaves alone is read from before the update."""
    read, x = _range_read(node), node.input(0)
    for _ in range(_MOST_PARTS if read else 0):
        scatter = producer(x, op.ScatterND)
        written = scatter and _range_written(scatter)
        if not (scatter and read and written and written.axis == read.axis):
            break
        if written.start < read.stop and read.start < written.stop:
            break
        x = scatter.input(0)
    # Past the limit, going on would cost time that grows with the length of the chain.
    else:
        return None
    return None if x is node.input(0) else like(node, x, *node.inputs[1:])


@rule(op.ScatterND)
def scatters_to_concat(node: Node) -> Term | None:
    """Updates of slabs along one axis are a Concat of them and of what lies between."""
    if any(reader.op_type == "ScatterND" and not slot for reader, slot in node.outputs[0].uses):
        return None
    slabs: dict[_Slab, Node] = {}
    step: Node | None = node
    while step and (slab := _range_written(step)) and slab not in slabs:
        if slabs and slab.axis != next(iter(slabs)).axis:
            break
        slabs[slab], x = step, step.input(0)
        step = sole_producer(x, op.ScatterND)
    if not slabs:
        return None
    shape: Shape = x.shape or ()
    axis, opset = next(iter(slabs)).axis, node.context.opset
    (size,) = dims.static([shape[axis]]) or (0,)
    parts, position, added = [], 0, 1
    for slab in [*sorted(slabs), _Slab(axis, size, size)]:
        if slab.start < position:
            return None
        if slab.start > position:
            parts.append(_cut(x, _Slab(axis, position, slab.start), opset))
            added += 1
        if slab in slabs:
            update = slabs[slab].input(2)
            wanted = (*shape[:axis], slab.stop - slab.start, *shape[axis + 1 :])
            parts.append(reshaped(update, update.shape, wanted, opset))
            added += parts[-1] is not update and not reshape_source(update, sole=True)
        position = slab.stop
    indices = sum(nbytes(each.input(1)) for each in slabs.values())
    if any(part is None for part in parts) or (added > len(slabs) and indices <= FILE_GROWTH):
        return None
    return op.Concat(*parts, axis=axis)
