"""Operators that shift, pad, join or regroup frames, and those that number them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopwise.graph import Node, Value, dims
from loopwise.graph.types import FLOAT64, INT64
from loopwise.ops import slicing
from loopwise.ops.generators import Range
from loopwise.ops.operands import shape_of
from loopwise.ops.reshaping import Reshaping
from loopwise.streaming.emitter import sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.framewise import framewise
from loopwise.streaming.timeline import Span, Window, constant_count
from loopwise.streaming.tracks import (
    Track,
    first_frames,
    look_up,
    mirrored,
    padded,
    prefixed,
    read_window,
    suffixed,
    windowed,
)


@streams(slicing.Slice)
def cut(flow: Flow, node: Node) -> Sequence[Track | Value]:
    cuts = slicing.Slice.spans(node)
    return [_head(flow, node, cuts) or _cut(flow, node.input(0), cuts, node.outputs[0])]


def _head(flow: Flow, node: Node, cuts: Sequence[slicing.AxisCut]) -> Value | None:
    """The result of a Slice that takes only some of the first frames."""
    source, time = flow.tracks.get(node.input(0)), flow.time
    if not source or len(source.lines) > 1 or not flow.draft.catches_up:
        return None
    for axis, first, length, step in cuts:
        if axis == source.axis and step > 0 and not time.rate(first) and not time.rate(length):
            count = time.fix(first) + (time.fix(length) - 1) * step + 1
            if count > 0 and all(x is None or x.weights for x in node.inputs[1:]):
                frames = first_frames(flow.draft, flow.plain(node), count)
                return flow.emit.like(node, [frames, *flow.rest(node)])[0]
    return None


@streams(slicing.Split)
def split(flow: Flow, node: Node) -> Sequence[Track | None]:
    x, spans = node.input(0), slicing.Split.spans(node)
    if x in flow.tracks and spans[0].axis not in flow.tracks[x].lines:
        return framewise(flow, node)
    parts = zip(spans, node.outputs, strict=True)
    return [_cut(flow, x, [span], part) if part.uses else None for span, part in parts]


def _cut(flow: Flow, x: Value, cuts: Sequence[slicing.AxisCut], result: Value) -> Track:
    """A part of a track, or as much of a table as there are frames."""
    time, emit, source = flow.time, flow.emit, flow.tracks.get(x)
    table, given = None if source else flow.fixed(x), source.lines if source else {}
    lines, windows, others = dict(given), {}, []
    for axis, first, length, step in cuts:
        if (first, length, step) == (0, shape_of(x)[axis], 1):
            continue
        if axis not in lines and not time.mentions(first) and not time.mentions(length):
            others.append((axis, time.fix(first), time.fix(length), step))
            continue
        if table is not None and step == 1 and time.rate(first) < 0:
            windows[axis], lines[axis] = Window(), replace(flow.timeline(length), origin=first)
            continue
        if step < 0 or time.rate(first):
            raise Refusal(
                f"takes frames of {x} counted back from its end",
                "Give out every frame, and keep the last. To pad with them, use Pad",
            )
        windows[axis] = window = Window(stride=step, before=-time.fix(first, length))
        if axis not in lines and not time.mentions(shape_of(x)[axis]):
            lines[axis] = flow.timeline(length)
        elif axis in lines and time.rate(length) * step == time.rate(shape_of(x)[axis]):
            lines[axis] = window.follow(lines[axis], length)
        else:
            raise Refusal(
                f"takes {length} frames of {x}, which do not move along with time",
                "Keep every frame, or every n-th, but for a fixed number at either end",
            )
        if lines[axis].outer > 1:
            raise Refusal(f"cuts {x} where time shares an axis", "Give time an axis of its own")

    def read(*spans: Span) -> Value:
        wanted = dict(zip(track.lines, spans, strict=True))
        inputs = (windows.get(axis, Window()).sources(wanted[axis])[0] for axis in given)
        value = source.read(*inputs) if source else table
        assert value is not None
        for axis, window in windows.items():
            if axis in given:
                value = emit.take(value, axis, 0, wanted[axis].size, window.stride)
            else:
                positions = flow.draft.positions(lines[axis], wanted[axis])
                places = emit.affine(positions, window.stride, -window.before)
                value = look_up(flow.draft, value, axis, places)
        for axis, first, length, step in others:
            stop = first + length * step
            stop = stop if stop >= 0 else -constant_count(sizes(value)[axis]) - 1
            value = emit("Slice", value, [first], [stop], [axis], [step])
        return value

    sources = [source] if source else []
    is_view = bool(windows) or all(each.is_view for each in sources)
    track = Track(result.type, lines, read, sources, is_view=is_view)
    return track


@streams(slicing.Pad)
def pad(flow: Flow, node: Node) -> Sequence[Track]:
    x, result, time = node.input(0), node.outputs[0], flow.time
    if x not in flow.tracks or len(flow.tracks[x].lines) > 1:
        raise Refusal(f"pads {x} by an amount that the final length decides", "Pad by a constant")
    source, margins, mode = flow.tracks[x], slicing.Pad.margins(node), node.get("mode")
    given = node.optional(2)
    fill = flow.emit.reshape(flow.fixed(given), ()) if given else None
    before, after = margins[source.axis]
    margins[source.axis] = (0, 0)
    if (
        any(time.mentions(dim) for pair in margins for dim in pair)
        or time.rate(before)
        or time.rate(after)
    ):
        raise Refusal(f"pads {x} by an amount that grows with its length", "Pad by a constant")
    if (before, after) != (0, 0):
        source, lead, tail = flow.plain(node), time.fix(before), time.largest(after)
        if mode == "constant":
            source = padded(flow.draft, source, fill or 0, lead > 0, tail > 0)
        elif mode == "wrap" and max(lead, tail) > 0:
            raise Refusal(f"pads one end of {x} with the other", "Pad in another mode")
        else:
            if mode == "reflect":
                time.assumptions.add(source.line.length - dims.maximum(before, after) - 1)
            source = mirrored(flow.draft, source, mode, lead, tail)
        length = shape_of(result)[source.axis]
        source = windowed(flow.draft, source, Window(before=lead), x.type, length)
    pads = [time.fix(pair[end]) for end in (0, 1) for pair in margins]

    def read(span: Span) -> Value:
        frames = source.read(span)
        return flow.emit("Pad", frames, pads, fill, mode=mode) if any(pads) else frames

    return [Track(result.type, source.lines, read, [source], is_view=source.is_view)]


@streams(slicing.Concat)
def concatenate(flow: Flow, node: Node) -> Sequence[Track]:
    parts, result = [value for value in node.inputs if value], node.outputs[0]
    axis = node.get("axis") % len(shape_of(result))
    timed = [at for at, x in enumerate(parts) if x in flow.tracks and axis in flow.tracks[x].lines]
    if not timed:
        return framewise(flow, node)
    if len(timed) > 1:
        raise Refusal(
            f"puts {parts[timed[1]]} after the last frame of {parts[timed[0]]}",
            "Join them along another axis",
        )
    track, length = flow.plain(node, timed[0]), shape_of(parts[timed[0]])[axis]
    for at in (*range(timed[0] + 1, len(parts)), *reversed(range(timed[0]))):
        part = flow.fixed(parts[at])
        length += sizes(part)[axis]
        if sizes(part)[axis] and at > timed[0]:
            track = suffixed(flow.draft, track, part, length)
        elif sizes(part)[axis]:
            track = prefixed(flow.draft, part, track, length)
    return [track]


@streams(Reshaping)
def reshape(flow: Flow, node: Node) -> Sequence[Track]:
    """Frames may be split or merged, and time may come to share an axis with what precedes it."""
    x, result = node.input(0), node.outputs[0]
    if x not in flow.tracks:
        raise Refusal(f"shapes {x} by the final length of the input")
    source, old, new = flow.tracks[x], shape_of(x), shape_of(result)
    leading = [dims.product(old[:axis]) * line.outer for axis, line in source.lines.items()]
    axes = (
        flow.time.axes_of(result)
        or [
            axis
            for axis, size in enumerate(new)
            if (dims.product(new[:axis]), size) == (leading[0], old[min(source.lines)])
        ][:1]
    )
    if len(axes) != len(source.lines):
        raise Refusal(
            f"turns {x} into {result.type}, where time no longer has its axis",
            "Export the model with a dynamic time axis",
        )
    if len(axes) > 1:
        return [_regroup_around(flow, node, source, axes)]
    (axis,) = axes
    products = leading[0], dims.product(new[:axis]), dims.product(old[source.axis + 1 :])
    ahead, new_ahead, inner, new_inner = map(
        flow.time.fix, (*products, dims.product(new[axis + 1 :]))
    )
    if not new_ahead * new_inner * inner or ahead % new_ahead:
        raise Refusal(
            f"cuts {x} into parts whose borders the final length decides",
            "Put the axis that grows with time before those of a fixed size",
        )
    common, outer = math.gcd(inner, new_inner), ahead // new_ahead
    window = Window(new_inner // common, new_inner // common, burst=inner // common)
    if flow.draft.catches_up and source.line.outer == 1 and min(window.burst, window.stride) > 1:
        needs = [-(-(frame + 1) * new_inner // inner) for frame in range(window.burst)]
        window = window._replace(needs=needs)
    line = window.follow(source.line, source.line.length * window.burst // window.stride)
    # The parts of one frame may differ from each other, and so may sequences that share an axis.
    line = replace(line, outer=outer, uniform=source.line.uniform and window.burst == outer == 1)

    def read(span: Span) -> Value:
        frames, skipped = read_window(flow.draft, source, window, span)
        count = window.sources(span)[0].size // window.stride * window.burst
        if count != span.size:
            rows = flow.emit.reshape(frames, (ahead, count, new_inner))
            frames = flow.emit.take(rows, 1, skipped, span.size)
        return flow.emit.reshape(frames, track.shape(span))

    track = Track(result.type, {axis: line}, read, [source], is_view=source.is_view)
    return [track]


def _regroup_around(flow: Flow, node: Node, source: Track, axes: Sequence[int]) -> Track:
    """With two time axes, only the others may be regrouped."""
    old, new = shape_of(node.input(0)), shape_of(node.outputs[0])
    for before, after in zip(source.lines, axes, strict=True):
        pairs = (old[before], new[after]), (dims.product(old[:before]), dims.product(new[:after]))
        if not all(node.context.equal(*pair) for pair in pairs):
            raise Refusal(f"regroups the two time axes of {node.input(0)}")
    track: Track = Track(
        node.outputs[0].type,
        dict(zip(axes, source.lines.values(), strict=True)),
        lambda *spans: flow.emit.reshape(source.read(*spans), track.shape(*spans)),
        [source],
    )
    return track


@streams(Range)
def number_frames(flow: Flow, node: Node) -> Sequence[Track]:
    emit, result = flow.emit, node.outputs[0]
    line = flow.timeline(shape_of(result)[0])
    wide = FLOAT64 if result.dtype is not None and result.dtype.kind == "f" else INT64
    first, step = node.input(0), emit.cast(emit.reshape(flow.fixed(node.input(2)), ()), wide)
    if first.known is not None and step.array is not None and abs(step.array) == 1:
        line = replace(line, origin=first.known.item() * int(step.array))
        first = Value.constant(np.zeros((), wide))
    start = emit.cast(emit.reshape(flow.fixed(first), ()), wide)

    def read(span: Span) -> Value:
        numbers = emit.cast(flow.draft.positions(line, span), wide)
        if step.array != 1:
            numbers = emit("Mul", numbers, step)
        return emit.cast(numbers if start.array == 0 else emit("Add", numbers, start), result.dtype)

    return [Track(result.type, {0: line}, read)]
