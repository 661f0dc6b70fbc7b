"""Attention under a mask. Scores are computed for new queries and the keys in their band only."""

import math
from collections.abc import Sequence
from dataclasses import replace

from loopwise.graph import Node, Value, dims
from loopwise.graph.types import BOOL
from loopwise.ops.framing import Trilu
from loopwise.ops.matmul import MatMul
from loopwise.ops.normalization import Softmax
from loopwise.streaming.emitter import sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.framewise import Operands, framewise
from loopwise.streaming.masks import find_band
from loopwise.streaming.timeline import Band, Span, Timeline
from loopwise.streaming.tracks import Track


def _real_keys(flow: Flow, x: Value, axis: int, line: Timeline, keys: Span, fill: float) -> Value:
    ends = flow.draft.start_in(line, keys), flow.draft.stop_in(line, keys)
    return flow.emit("Edge", x, *ends, flow.emit.constant(fill, x.dtype), axis=axis)


def _seen(flow: Flow, band: Band, keys: Timeline, queries: Span) -> Span:
    near = band.sources(queries)
    return flow.draft.from_the_start(keys, near) if band.is_unlimited else near


def _require_plain(flow: Flow, node: Node, *lines: Timeline) -> None:
    flow.draft.require_ends()
    if len(lines) != 2 or any(line.outer > 1 for line in lines):
        raise Refusal(
            f"attends where time shares an axis, or has more than two in {node.input(0)}",
            "Give the queries and the keys one axis each",
        )


@streams("Softmax")
def softmax(flow: Flow, node: Node) -> Sequence[Track]:
    scores, axis = flow.tracks[node.input(0)], Softmax.axes(node)[0]
    if len(scores.lines) == 1 or axis not in scores.lines:
        return framewise(flow, node)
    _require_plain(flow, node, *scores.lines.values())
    band = find_band(flow, node.input(0), axis, -math.inf)
    keys = flow.draft.certain(scores.lines[axis])

    def read(*spans: Span) -> Value:
        queries, given = spans if axis == max(scores.lines) else spans[::-1]
        needed = _seen(flow, band, keys, queries)
        first = needed.start
        if band.is_unlimited:  # Both spans may start a few frames before the first.
            first -= flow.draft.number_of(keys, needed)
        if not (dims.at_most(given.start, first) and dims.at_most(needed.stop, given.stop)):
            raise Refusal(
                f"reads {node.outputs[0]} other than along its band",
                "Use the weights of attention only to sum values",
            )
        real = _real_keys(flow, scores.read(*spans), axis, keys, given, -math.inf)
        return flow.emit.like(node, [real])[0]

    return [Track(scores.type, {**scores.lines, axis: keys}, read, [scores])]


def _identity(node: Node) -> float | None:
    """A term that changes nothing. The extremes of truth values are "all" and "any"."""
    if node.op_type not in ("ReduceMax", "ReduceMin"):
        return 0
    x = node.input(0)
    x = x.producer.input(0) if x.producer and x.producer.op_type == "Cast" else x
    if BOOL in (x.dtype, node.input(0).dtype):
        return int(node.op_type == "ReduceMin")
    dtype = node.input(0).dtype
    return (
        -math.inf
        if node.op_type == "ReduceMax" and dtype is not None and dtype.kind == "f"
        else None
    )


@streams(MatMul, "Einsum", "ReduceSum", "ReduceMax", "ReduceMin")
def over_keys(flow: Flow, node: Node) -> Sequence[Track]:
    """A sum or an extreme over time streams if nothing outside a band can change it."""
    operands = Operands(flow, node)
    summed = operands.mixed()
    pairwise = [(slot, axis) for slot, axis in summed if len(operands.tracks[slot].lines) > 1]
    if len(pairwise) != 1 or (nothing := _identity(node)) is None:
        return framewise(flow, node)
    (slot, axis), lines = pairwise[0], operands.lines()
    _require_plain(flow, node, *lines.values())
    key = operands.label(slot, axis)
    (query,) = set(lines) - {key}
    if query not in operands.labels.results[0]:
        raise operands.refusal()
    band = find_band(flow, node.input(slot), axis, nothing)
    keys = flow.draft.certain(lines[key])

    def read(span: Span) -> Value:
        seen = _seen(flow, band, keys, span)
        factors = operands.read(lines, {query: span, key: seen})
        for at, along in summed:
            factor = factors[at]
            assert isinstance(factor, Value)
            factors[at] = _real_keys(flow, factor, along, keys, seen, nothing)
        return flow.emit.like(node, factors)[0]

    own = {list(operands.labels.results[0]).index(query): band.follow(lines[query], keys)}
    return [Track(node.outputs[0].type, own, read, list(operands.tracks.values()))]


@streams(Trilu)
def triangle(flow: Flow, node: Node) -> Sequence[Track]:
    source, emit = flow.tracks[node.input(0)], flow.emit
    rank = len(source.type.shape or ())
    if max(source.lines) < rank - 2:
        return framewise(flow, node)
    if list(source.lines) != [rank - 2, rank - 1]:
        raise Refusal("has time on only one side of its matrices", "Compare positions from Range")
    _require_plain(flow, node, *source.lines.values())
    (offset,) = flow.rest(node) or [None]
    lines = {axis: replace(line, uniform=False) for axis, line in source.lines.items()}

    def read(*spans: Span) -> Value:
        rows, columns = map(flow.draft.positions, lines.values(), spans)
        above = emit("Sub", columns, emit.reshape(rows, (*sizes(rows), 1)))
        test = "GreaterOrEqual" if node.get("upper") else "LessOrEqual"
        x = source.read(*spans)
        return emit.select(emit(test, above, offset or 0), x, emit.constant(0, x.dtype))

    return [Track(source.type, lines, read, [source])]
