"""Operators that carry a state forwards through time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from loopwise.graph import Node, Value
from loopwise.graph.types import FLOAT64, INT64
from loopwise.kernel.views import replaced
from loopwise.ops import definition
from loopwise.ops.loops import Scan, ScanParts
from loopwise.ops.operands import shape_of
from loopwise.ops.recurrent import Recurrent
from loopwise.ops.reduction import Cumulative
from loopwise.streaming.emitter import sizes, static_sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.framewise import framewise
from loopwise.streaming.timeline import Span, Timeline, Window, aligned, at_first
from loopwise.streaming.tracks import Track, guarded, is_zero, padded, stored, windowed

Values: TypeAlias = Sequence[Value]
# From a span and the states before it, to the sequences over it and the states after it.
Step: TypeAlias = Callable[[Span, Values], tuple[Values, Values]]


def recur(
    flow: Flow, node: Node, line: Timeline, initial: Values, step: Step, axes: Sequence[int]
) -> list[Track]:
    """The sequences of a recurrence, which have time on `axes`.

    Frame 0 may fall inside a chunk. The general path then runs the chunk in two parts, and the
    initial state goes in between them. The steady path runs it whole.
    """
    draft, emit, delay = flow.draft, flow.emit, flow.draft.due(line)
    draft.require_ends()
    opening = draft.opening(line, delay)
    heads: Values = ()
    if at_first(opening.stop) > 0:
        heads, initial = step(opening.between(0, opening.stop), initial)
    carries = [draft.carry(str(node), value.dtype, sizes(value)) for value in initial]
    block, states = draft.block(line, delay), [carry.now for carry in carries]
    sequences, finals = step(block, states)
    if not (heads and draft.first) and (delay > 0 or not all(map(is_zero, initial))):
        chunk, early = divmod(max(delay, 0), line.frames)
        firsts, middle = step(Span(block.start, early), states) if early else ((), states)
        begun = [draft.in_chunk(chunk, *pair) for pair in zip(initial, middle, strict=True)]
        parts, ends = step(block.between(block.start + early, block.stop), begun)
        if early:
            parts = list(map(emit.concat, zip(firsts, parts, strict=True), axes))
        sequences = [draft.steady(*pair) for pair in zip(parts, sequences, strict=True)]
        finals = [draft.steady(*pair) for pair in zip(ends, finals, strict=True)]
    for carry, first, final in zip(carries, initial, finals, strict=True):
        carry.next = draft.at_opening(first, final) if draft.first else final

    def track(at: int, axis: int) -> Track:
        early = None
        if heads:
            early = emit.window(heads[at], axis, opening.start, opening.size)
        elif opening.size:
            early = emit.zeros(
                replaced(sizes(sequences[at]), axis, opening.size), sequences[at].dtype
            )
        return stored(draft, sequences[at], axis, replace(line, delay=delay, uniform=False), early)

    return [track(at, axis) for at, axis in enumerate(axes)]


@streams(Recurrent)
def recurrent_layer(flow: Flow, node: Node) -> Sequence[Track]:
    op, axis, x = definition(node), node.get("layout", 0), node.input(0)
    assert isinstance(op, Recurrent)
    if x not in flow.tracks or axis not in flow.tracks[x].lines or any(op.directions(node)):
        return framewise(flow, node)
    source, lengths = flow.plain(node), node.optional(4)
    if lengths and lengths.known is not None:
        if not all(node.context.equal(n, shape_of(x)[axis]) for n in lengths.known.flat):
            raise Refusal(f"stops at the lengths in {lengths}", "Export it without `sequence_lens`")
        lengths = None
    ends = lengths and flow.fixed(lengths)
    weights, peepholes = (
        [value and flow.fixed(value) for value in map(node.optional, slots)]
        for slots in ((1, 2, 3), range(7, len(node.inputs)))
    )
    shape = [flow.time.fix(shape_of(x)[1 - axis]), static_sizes(node.input(2))[2]]
    zeros = flow.emit.constant(np.zeros([*shape[:axis], 1, *shape[axis:]]), x.dtype)
    initial = [flow.fixed(v) if v else zeros for v in map(node.optional, range(5, 5 + op.states))]

    def step(span: Span, states: Values) -> tuple[Values, Values]:
        operands = [source.read(span), *weights, None, *states, *peepholes]
        results = flow.emit.add(node.op_type, operands, node.attributes, 1 + len(states))
        return results[:1], results[1:]

    (track,) = recur(flow, node, source.line, initial, step, [axis])
    return [_silent_from(flow, track, ends) if ends else track]


def _silent_from(flow: Flow, track: Track, lengths: Value) -> Track:
    """The results of a recurrent layer, with zeros from the length of each row on."""
    emit, rank = flow.emit, len(track.type.shape or ())
    ends = emit.along(emit.cast(lengths, INT64), 0 if track.axis else 2, rank)

    def read(span: Span) -> Value:
        frames = emit.along(flow.draft.positions(track.line, span), track.axis, rank)
        zero = emit.constant(0, track.type.dtype)
        return emit.select(emit("Less", frames, ends), track.read(span), zero)

    return Track(track.type, track.lines, read, [track])


@streams(Cumulative)
def running_total(flow: Flow, node: Node) -> Sequence[Track]:
    """The total is kept in float64, so that a long stream does not stop adding."""
    emit, axis, x = flow.emit, Cumulative.axis(node), node.input(0)
    if axis not in flow.tracks[x].lines or node.get("reverse"):
        return framewise(flow, node)
    source, is_sum = flow.plain(node), node.op_type == "CumSum"
    wide = FLOAT64 if x.dtype is not None and x.dtype.kind == "f" else x.dtype
    initial = emit.full(source.shape(Span(0, 1)), int(not is_sum), wide)
    is_shifted = node.get("exclusive") and flow.draft.catches_up

    def step(span: Span, states: Values) -> tuple[Values, Values]:
        own = emit(node.op_type, emit.cast(source.read(span), wide), axis)
        totals = emit("Add" if is_sum else "Mul", own, states[0])
        final = emit.take(totals, axis, span.size - 1, 1)
        if node.get("exclusive") and not is_shifted:
            totals = emit.take(emit("Concat", states[0], totals, axis=axis), axis, 0, span.size)
        return [emit.cast(totals, x.dtype)], [final]

    (totals,) = recur(flow, node, source.line, [initial], step, [axis])
    if is_shifted:  # Each total is then known a frame sooner.
        totals = padded(flow.draft, totals, int(not is_sum), True, False)
        totals = windowed(flow.draft, totals, Window(before=1), totals.type, source.line.length)
    return [totals]


@streams(Scan)
def scan(flow: Flow, node: Node) -> Sequence[Track | None]:
    body, given, sequences, reads, writes = ScanParts.of(node)
    count, sources = len(given), []
    if any(way.is_backward for way in (*reads, *writes)):
        raise Refusal("runs backwards, so it starts with the last frame", "Scan forwards")
    for slot, (x, way) in enumerate(zip(sequences, reads, strict=True), count):
        if x not in flow.tracks or flow.plain(node, slot).axis != way.axis % len(shape_of(x)):
            raise Refusal(f"steps through an axis of {x} that is not time", "Scan along time")
        is_index = x.dtype is not None and x.dtype.kind in "iu"
        sources.append(guarded(flow.draft, flow.tracks[x], 0) if is_index else flow.tracks[x])
    captures = flow.rest(node, len(node.operands))
    # A state that the body only hands on, as Keras does the length, may start as anything.
    initial = [
        flow.emit.zeros(sizes(x), x.dtype)
        if x in flow.of_length and [*state.uses] == [(body.sink, slot)]
        else flow.fixed(x)
        for slot, (x, state) in enumerate(zip(given, body.inputs, strict=False))
    ]

    def step(span: Span, states: Values) -> tuple[Values, Values]:
        values = flow.emit.like(node, [*states, *(x.read(span) for x in sources), *captures])
        return values[count:], values[:count]

    line = aligned([source.line for source in sources])
    results = zip(node.outputs[count:], writes, strict=True)
    axes = [way.axis % len(shape_of(value)) for value, way in results]
    return [*[None] * count, *recur(flow, node, line, initial, step, axes)]
