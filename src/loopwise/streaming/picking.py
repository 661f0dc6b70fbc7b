"""Indices that move along with time. Exporters spell `unfold` and `y[..., :2] = x` with them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopwise.graph import Array, Node, Value
from loopwise.ops.base import AxisLabels
from loopwise.ops.indexing import Gather
from loopwise.ops.operands import shape_of
from loopwise.streaming.enclosures import position
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.framewise import Operands, framewise
from loopwise.streaming.positions import Prover, first_cycle
from loopwise.streaming.timeline import Band, Span, Window
from loopwise.streaming.tracks import Track, first_frames


@streams(Gather)
def pick(flow: Flow, node: Node) -> Sequence[Track | Value]:
    source, indices = (flow.tracks.get(node.input(slot)) for slot in range(2))
    axis = node.get("axis") % (node.input(0).rank or 1)
    places = node.input(1).array
    if source and [*source.lines] == [axis] and places is not None and flow.draft.catches_up:
        count = int(places.max(initial=-1)) + 1
        if count and places.min() >= 0 and flow.time.assumptions.add(source.line.length - count):
            return flow.emit.like(node, [first_frames(flow.draft, flow.plain(node), count), places])
    if not source or not indices or axis not in source.lines:
        return framewise(flow, node)
    source, indices = flow.plain(node), flow.plain(node, 1)
    frames, step = indices.line.frames, source.line.frames
    pattern = repeating(flow, node.input(1), step)
    if pattern is None:
        return framewise(flow, node)
    rows = pattern.reshape(frames, -1)
    band = Band(rows.min(1).tolist(), rows.max(1).tolist(), step)

    def read(span: Span) -> Value:
        seen = band.sources(span)
        (first, skipped), emit = Window(burst=frames).sources(span), flow.emit
        starts = emit.numbers(first.start * step - seen.start, first.size, step)
        picks = emit("Add", emit.along(starts, 0, pattern.ndim + 1), pattern)
        picks = emit.reshape(picks, (first.size * frames, *pattern.shape[1:]))
        picks = emit.move_axis(emit.take(picks, 0, skipped, span.size), 0, indices.axis)
        return emit.like(node, [source.read(seen), picks])[0]

    line = band.follow(replace(indices.line, delay=None), source.line)
    return [Track(node.outputs[0].type, {axis + indices.axis: line}, read, [source], is_view=True)]


def repeating(flow: Flow, value: Value, step: int) -> Array | None:
    """The indices of chunk 0 with time first, if those of each next chunk are `step` higher."""
    if value not in flow.tracks:
        return None
    track, prover = flow.tracks[value], Prover(flow)
    frames = track.line.frames

    def period_from(chunk: int) -> int:
        indices = prover.enclose(value, (position(chunk * frames, frames),))
        return indices.period if indices.drift == step else 0

    count = first_cycle(period_from, 0, frames)
    picks = None if count is None else track.read(Span(0, count * frames, opening=True)).array
    if count is None or picks is None or not picks.size:
        return None
    chunks = np.split(np.moveaxis(picks.astype(np.int64), track.axis, 0), count)
    is_regular = all(np.array_equal(each - at * step, chunks[0]) for at, each in enumerate(chunks))
    return chunks[0] if is_regular and chunks[0].min() >= 0 else None


def assign(flow: Flow, node: Node) -> Sequence[Track]:
    """The result of a ScatterND, if it writes each frame from that frame of the updates."""
    if node.op_type != "ScatterND" or not all(x in flow.tracks for x in node.inputs):
        return []
    data, indices, updates = (flow.plain(node, slot) for slot in range(3))
    if indices.axis != updates.axis or not _counts_frames(flow, node.input(1), data.axis):
        return []
    result = range(len(shape_of(node.input(0))))
    others = [*[None] * indices.axis, data.axis]
    operands = Operands(flow, node, AxisLabels([result, others, others], [result]))
    lines, emit = operands.lines(), flow.emit

    def read(span: Span) -> Value:
        # Time is counted from the start of the span, as it is in the first frames.
        places = indices.read(Span(0, span.size, opening=True))
        return emit.like(node, [data.read(span), places, updates.read(span)])[0]

    return [Track(node.outputs[0].type, {data.axis: lines[data.axis]}, read, [data, updates])]


def _counts_frames(flow: Flow, indices: Value, column: int) -> bool:
    """Whether one column of `indices` is the frame's number, and the others never change."""
    join, track, prover = indices.producer, flow.tracks[indices], Prover(flow)
    last = len(shape_of(indices)) - 1
    if join is None or join.op_type != "Concat" or join.get("axis") not in (-1, last):
        return False
    parts, frame = [part for part in join.inputs if part], position(0, track.line.frames)
    if track.axis == last or len(parts) != shape_of(indices)[last] or column >= len(parts):
        return False
    found = [prover.enclose(part, (frame,)) for part in parts if part in flow.tracks]
    if len(found) != len(parts) or found.pop(column) != frame:
        return False
    if not all(each.is_flat and each.period == 1 for each in found):
        return False
    first = track.read(Span(0, track.line.frames, opening=True)).array
    if first is None:
        return False
    frames = np.moveaxis(np.delete(first, column, -1), track.axis, 0)
    return bool((frames == frames[:1]).all())
