"""Relative positions as Transformer-XL has them, and after it most Conformers.

The model scores each query against a window of about 2T positions, which moves with the length. It
then skews the scores, by padding and reshaping or by indexes. Neither step streams, but together
they only look up distances:

y[i, j] = scores[i, j - i + T - 1] = q[i] . table[c - (T - 1) + j - i + T - 1]

However the skew is spelled, following one element back through it shows that it is one.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np

from loopwise.graph import Dim, Graph, Node, Symbol, Value, dims
from loopwise.kernel.tensors import Position
from loopwise.kernel.views import replaced
from loopwise.ops.base import Undetermined
from loopwise.ops.emitter import Emitter
from loopwise.ops.operands import rank_of, shape_of
from loopwise.ops.streaming import with_stream_operators
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.counting import LengthEmitter, read_values
from loopwise.streaming.emitter import sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.formulas import Formulas, moves_data
from loopwise.streaming.lengths import TimeAxis
from loopwise.streaming.timeline import Span
from loopwise.streaming.tracks import Track


def recognise_skews(graph: Graph, time: TimeAxis) -> bool:
    """Returns whether there were any."""
    graph.context = with_stream_operators(graph.context)
    emit, read = LengthEmitter(graph, time), read_values(graph)
    shortest, formulas = cache(time.shortest), cache(partial(Formulas, time))
    for node in filter(moves_data, graph.nodes()):
        for value in read.intersection(node.outputs):
            if sides := _square_sides(time, value):
                own = formulas(shortest(*sides))
                _ = _rewrite(emit, own, value, False) or _rewrite(emit, own, value, True)
    remove_dead_code(graph)
    return bool(emit.added)


def _square_sides(time: TimeAxis, value: Value) -> list[Dim]:
    """The sizes of the two time axes of `value`, if it has two that grow alike."""
    sides = [shape_of(value)[axis] for axis in time.axes_of(value)]
    with suppress(Refusal):
        if len(sides) == 2 and time.is_sized(value) and time.rate(sides[0]) == time.rate(sides[1]):
            return sides
    return []


def _rewrite(emit: LengthEmitter, formulas: Formulas, result: Value, is_causal: bool) -> bool:
    """If `is_causal`, it need only be a skew for the keys up to each query."""
    time, at = emit.time, formulas.axes_of(result)
    rows, columns = time.axes_of(result)
    query, key = at[rows], at[columns]
    if not isinstance(query, Symbol) or not isinstance(key, Symbol):
        return False
    at = replaced(at, columns, key := Symbol("key", query + 1) if is_causal else key)
    for scores, place in reversed(list(_sources(formulas, result, at))):
        axes = time.axes_of(scores)
        if len(axes) != 2 or query not in (place[axis] for axis in axes):
            continue
        axes.sort(key=lambda axis: place[axis] != query)
        offset = place[axes[1]] - key + query
        is_by_distance = dims.symbols(offset) <= {formulas.surplus}
        if is_by_distance and _rest(scores, place, axes) == _rest(result, at, [rows, columns]):
            skew = {"offset": formulas.outward(offset), "keys": shape_of(result)[columns]}
            skewed = emit("Skew", _time_last(emit, scores, axes), **skew, is_causal=is_causal)
            order = _order(result, [rows, columns])
            sized = [*(shape_of(result)[axis] for axis in order[:-2]), *shape_of(skewed)[-2:]]
            if sized != list(shape_of(skewed)):
                shape = emit.concat([emit.reshape(emit.size(size), [1]) for size in sized])
                skewed = emit("Reshape", skewed, shape)
            emit.editor.replace(result, emit.transpose(skewed, np.argsort(order).tolist()))
            return True
    return False


def _sources(formulas: Formulas, value: Value, at: Position) -> Iterator[tuple[Value, Position]]:
    with suppress(Undetermined):
        while True:
            value, at = formulas.source(value, at)
            yield value, at


def _order(value: Value, timed: Sequence[int]) -> list[int]:
    return [*(axis for axis in range(rank_of(value)) if axis not in timed), *timed]


def _time_last(emit: Emitter, value: Value, timed: Sequence[int]) -> Value:
    return emit.transpose(value, _order(value, timed))


def _rest(value: Value, at: Position, timed: Sequence[int]) -> tuple[Dim, Dim]:
    """The place of an element among all those with the same two frames, and their number."""
    others = _order(value, timed)[:-2]
    shape = tuple(shape_of(value)[axis] for axis in others)
    return dims.flat_index((at[axis] for axis in others), shape), dims.product(shape)


@streams("Skew")
def by_distance(flow: Flow, node: Node) -> Sequence[Track]:
    """Scores a chunk against only the distances that it can reach."""
    emit, scores, keys = flow.emit, flow.tracks[node.input(0)], flow.timeline(node.get("keys"))
    (axis, queries), (_, window) = scores.lines.items()
    centre = node.get("offset") + window.origin
    is_alike = queries.frames == keys.frames and queries.outer == window.outer == 1
    if not isinstance(centre, int) or window.delay is not None or not is_alike:
        raise Refusal(
            f"shifts each row of {node.input(0)} by an amount that the final length decides",
            "Take relative positions from the centre of a table, or from a Range that ends at 0",
        )
    flow.may_look_ahead &= not node.get("is_causal")

    def read(rows: Span, columns: Span) -> Value:
        count = rows.size + columns.size - 1
        wide = scores.read(rows, Span(centre + columns.start - rows.stop + 1, count, opening=True))
        starts = emit("Mul", emit.numbers(0, rows.size), emit.scalar(count - 1))
        picks = emit("Add", emit.along(starts, 0, 2), emit.numbers(rows.size - 1, columns.size))
        flat = emit.reshape(wide, (*sizes(wide)[:axis], rows.size * count))
        return emit("Gather", flat, picks, axis=axis)

    return [Track(node.outputs[0].type, {axis: queries, axis + 1: keys}, read, [scores])]
