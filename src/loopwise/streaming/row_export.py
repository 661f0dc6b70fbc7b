"""Gives a streaming graph of one row the interface of an open batch."""

from loopwise.graph import Graph, Node, Port, Value
from loopwise.kernel.views import replaced
from loopwise.ops.control import Conditional
from loopwise.ops.operands import shape_of
from loopwise.streaming.chunks import ChunkModel
from loopwise.streaming.emitter import ChunkEmitter
from loopwise.streaming.lengths import BatchSize
from loopwise.streaming.row_forms import RowWriter
from loopwise.streaming.row_places import Rows
from loopwise.streaming.rows import OpenBatch

_CLOCKS = 2  # The first states count chunks and frames.


def with_rows(one: Graph, chunks: ChunkModel, batch: OpenBatch) -> Graph:
    """The streaming graph of many rows, from that of `one`."""
    graph = Graph(one.context, one.name)
    rows = RowWriter(graph, BatchSize(batch.name))
    for x in one.inputs:
        _receive(rows, x, batch)
    graph.defaults = {rows.of(x): weights for x, weights in one.defaults.items()}
    for node in one.nodes():
        if chunks.opening and node.op_type == "If" and rows.varies(node.input(0)):
            _open_some(rows, node)
        else:
            rows.write([node])
    for y, port in zip(one.outputs, one.ports, strict=True):
        graph.add_output(_given_out(rows, y, port.name, batch), Port(port.name))
    return graph


def rest_when_done(graph: Graph, chunks: ChunkModel) -> None:
    """Stops the model's own counters. An idle row must not run off a table, and fail the call."""
    emit = ChunkEmitter(graph)
    places = {port.name: at for at, port in enumerate(graph.ports)}
    done, states = graph.outputs[places["stream.done"]], graph.inputs[-len(chunks.states) :]
    for index, (old, state) in enumerate(zip(states, chunks.states, strict=True)):
        if index >= _CLOCKS and state.axis is None and state.dtype.kind in "iu":
            at = places[f"stream.next.{index}"]
            emit.editor.set_input(graph.sink, at, emit.select(done, old, graph.outputs[at]))


def _has_own_batch(name: str, value: Value) -> bool:
    """Whether a state starts with an axis of one element, whose place the rows can take."""
    return name.startswith(("stream.state.", "stream.next.")) and shape_of(value)[:1] == (1,)


def _receive(rows: RowWriter, x: Value, batch: OpenBatch) -> None:
    emit, axis = rows.emit, 0 if _has_own_batch(x.name, x) else batch.inputs.get(x.name)
    if axis is not None:
        given = Value(x.name, x.dtype, replaced(shape_of(x), axis, rows.count))
        emit.measure([given])
        rows.take(x, emit.unsqueeze(emit.move_axis(given, axis, 0), axis + 1), True)
    elif x.name.startswith("stream."):
        rows.take(x, given := Value(x.name, x.dtype, (rows.count, *shape_of(x))), True)
    else:
        rows.take(x, given := x.copy(), False)
    emit.graph.inputs.append(given)


def _given_out(rows: RowWriter, y: Value, name: str, batch: OpenBatch) -> Value:
    emit, stack, shape = rows.emit, rows.stack(y), shape_of(y)
    place = Rows(0) if _has_own_batch(name, y) else batch.outputs.get(name)
    if place is None:
        return stack
    axis, outer = place.axis, place.outer or 1
    if shape[axis] == 1:
        return emit.move_axis(emit.squeeze(stack, axis + 1), 0, axis)
    parts = emit.reshape(stack, (0, *replaced(shape, axis, outer, shape[axis] // outer)))
    return emit.reshape(emit.move_axis(parts, 0, axis + 1), replaced(shape, axis, -1))


def _open_some(rows: RowWriter, choice: Node) -> None:
    """All rows take the general path. The few that catch up in this call are then done again."""
    opening, general = Conditional.branches(choice)
    for capture, value in zip(general.captures, choice.captures, strict=True):
        rows.take(capture, rows.of(value), rows.varies(value))
    rows.write(general.nodes())
    usual = [rows.stack(y) for y in general.outputs]
    results = rows.for_some(rows.of(choice.input(0)), opening, choice.captures, usual)
    for y, result in zip(choice.outputs, results, strict=True):
        rows.take(y, result, True)
