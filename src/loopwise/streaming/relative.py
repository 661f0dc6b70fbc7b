"""Relative positions as Transformer-XL has them, and after it most Conformers.

The model scores each query against a window of 2T - 1 rows of a table, and then skews the result
by padding and reshaping it. Neither step streams, but together they only look up distances:

y = Skew(MatMul(q, f(table[c - T + 1 : c + T])))    =>    y[i, j] = q[i] . f(table)[c + j - i]
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from loopwise.graph import Dim, Graph, Node, Shape, Value, dims
from loopwise.ops import definition
from loopwise.ops.base import Undetermined
from loopwise.ops.emitter import Emitter
from loopwise.ops.labels import axis_labels
from loopwise.ops.operands import fixed, rank_of, shape_of
from loopwise.ops.reshaping import Reshaping
from loopwise.ops.slicing import Pad, Slice
from loopwise.recurrence.form import count_to
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming import enclosures as e
from loopwise.streaming.emitter import sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow
from loopwise.streaming.framewise import Operands
from loopwise.streaming.lengths import TimeAxis
from loopwise.streaming.positions import Prover
from loopwise.streaming.timeline import Span
from loopwise.streaming.tracks import Track

_BY_DISTANCE = "...id,...dij->...ij"
_FURTHEST = 1 << 30  # From the start of a chunk to a frame that it reads.


def skews_to_lookups(graph: Graph, time: TimeAxis) -> None:
    emit = Emitter(graph)
    for node in graph.nodes():
        if node.op_type == "Slice" and node.schema:
            with suppress(Undetermined, Refusal):
                _Skew(emit, time).rewrite(node.outputs[0])
    if emit.added:
        remove_dead_code(graph)


def _expect(condition: object) -> None:
    if not condition:
        raise Undetermined


def _producer(value: Value, *op_types: str) -> Node:
    node = value.producer
    if node is None or not node.schema or (op_types and node.op_type not in op_types):
        raise Undetermined
    return node


class _Skew:
    """Each method raises `Undetermined` where the graph is not what it looks for."""

    def __init__(self, emit: Emitter, time: TimeAxis) -> None:
        self.emit, self.time = emit, time

    def _shape(self, value: Value) -> Shape:
        return tuple(map(self.time.eventual, shape_of(value)))

    def _cut(self, value: Value, axis: int) -> tuple[Value, Dim]:
        """What `value` is a run of along `axis`, and where that starts."""
        node = _producer(value, "Slice")
        spans = Slice.spans(node)
        old, new = (self._shape(each) for each in (node.input(0), value))
        _expect(old[:axis] + old[axis + 1 :] == new[:axis] + new[axis + 1 :])
        _expect(all(span.step == 1 for span in spans))
        first = next((span.first for span in spans if span.axis == axis), 0)
        return node.input(0), self.time.eventual(first)

    def rewrite(self, result: Value) -> None:
        emit, shape = self.emit, self._shape(result)
        _expect(len(shape) > 1 and shape[-1] == shape[-2] and self.time.mentions(shape[-1]))
        lead, length, last = shape[:-2], shape[-1], len(shape) - 1
        wide, first = self._cut(result, last)
        _expect((self._shape(wide)[-1], first) == (2 * length - 1, 0))
        tall, first = self._cut(_producer(wide, "Reshape").input(0), last - 1)
        _expect((self._shape(tall), first) == ((*lead, 2 * length, length), 1))
        product = _producer(self._unpadded(_producer(tall, "Reshape").input(0)), "MatMul")
        _expect(self._shape(product.outputs[0]) == (*lead, length, 2 * length - 1))
        queries, window = product.input(0), product.input(1)
        _expect(queries.rank == window.rank == len(shape))
        table, first = self._whole_table(window)
        centre = fixed(first + length - 1)
        frames = count_to(emit, emit("Gather", emit("Shape", queries), -2))
        distances = emit("Sub", frames, emit.unsqueeze(frames, 1))
        rows = emit("Gather", table, emit("Add", distances, centre), axis=-1)
        emit.editor.replace(result, emit("Einsum", queries, rows, equation=_BY_DISTANCE))

    def _unpadded(self, value: Value) -> Value:
        """What has been given one more column, at the front. The skew drops that column."""
        node, shape = _producer(value, "Pad", "Concat"), self._shape(value)
        x = node.input(0 if node.op_type == "Pad" else len(node.inputs) - 1)
        _expect(self._shape(x) == (*shape[:-1], shape[-1] - 1))
        if node.op_type == "Pad":
            _expect([*Pad.margins(node)] == [(0, 0)] * (len(shape) - 1) + [(1, 0)])
        return x

    def _whole_table(self, window: Value) -> tuple[Value, Dim]:
        """`window` as it would be for all rows of its table, and the row at which it starts."""
        chain = []
        while (node := _producer(window)).op_type != "Slice":
            window = next((x for x in node.inputs if x and not x.weights), window)
            chain.append((node, window, self._kept_axis(node, window)))
        _expect(len(axes := self.time.axes_of(window)) == 1)
        table, first = self._cut(window, axes[0])
        _expect(table.weights is not None)
        rows = shape_of(table)[axes[0]]
        for node, window, axis in reversed(chain):
            if isinstance(definition(node), Reshaping):
                shape = shape_of(node.outputs[0])
                table = self.emit.reshape(table, (*shape[:axis], rows, *shape[axis + 1 :]))
            else:
                table = self.emit.like(node, [table if x is window else x for x in node.inputs])[0]
        return table, first

    def _kept_axis(self, node: Node, x: Value) -> int:
        """The time axis of the result of a node that treats each row of `x` alone."""
        _expect(len(node.outputs) == node.inputs.count(x) == 1)
        y = node.outputs[0]
        old, new = (self.time.axes_of(value) for value in (x, y))
        _expect(len(old) == len(new) == 1 and self._shape(x)[old[0]] == self._shape(y)[new[0]])
        if isinstance(definition(node), Reshaping):
            _expect(dims.product(shape_of(x)[: old[0]]) == dims.product(shape_of(y)[: new[0]]))
            return new[0]
        labels = axis_labels(node)
        if not labels or not all(each.weights for each in node.inputs if each and each is not x):
            raise Undetermined
        _expect(old[0] in labels.axes_with(node.inputs.index(x), labels.results[0][new[0]]))
        return new[0]


def _is_steady(flow: Flow, indices: Value) -> bool:
    """Whether every chunk has the same `indices`, which are then constants."""
    track, first = flow.tracks[indices], Span(0, 1, opening=True)
    anywhere = e.between(-_FURTHEST, _FURTHEST, is_whole=True)
    places = tuple(e.add(e.position(0, line.frames), anywhere) for line in track.lines.values())
    found = Prover(flow).enclose(indices, places)
    return found.is_flat and found.period == 1 and track.read(first, first).weights is not None


def by_distance(flow: Flow, node: Node) -> Sequence[Track] | None:
    """Scores a chunk against only the rows that it can reach, in one matrix product."""
    lookup = node.input(1).producer if node.get("equation") == _BY_DISTANCE else None
    if lookup is None or lookup.op_type != "Gather" or lookup.get("axis") != -1:
        return None
    queries, indices = flow.tracks.get(node.input(0)), flow.tracks.get(lookup.input(1))
    if not queries or not indices or [*queries.lines] != [rank_of(node.input(0)) - 2]:
        return None
    if (
        len(indices.lines) != 2
        or lookup.input(1).rank != 2
        or not _is_steady(flow, lookup.input(1))
    ):
        return None
    table, lines, emit = flow.fixed(lookup.input(0)), Operands(flow, node).lines(), flow.emit

    def read(*spans: Span) -> Value:
        picks = indices.read(*(span._replace(opening=True) for span in spans)).array
        assert picks is not None
        count = sizes(table)[-1]
        picks = np.clip(picks, -count, count - 1) % count
        low, high = int(picks.min()), int(picks.max())
        rows = emit.take(table, rank_of(table) - 1, low, high + 1 - low)
        scores = emit("MatMul", queries.read(spans[0]), rows)
        picks = np.broadcast_to(picks - low, track.shape(*spans))
        return emit("GatherElements", scores, picks, axis=-1)

    axes = range(rank_of(node.outputs[0]))[-2:]
    own = dict(zip(axes, (lines["i"], lines["j"]), strict=True))
    track = Track(node.outputs[0].type, own, read, [queries])
    return [track]
