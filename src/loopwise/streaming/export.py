"""Expands the operators of streaming into standard operators, and writes streaming ONNX."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopwise import recurrence
from loopwise.frontends.onnx.metadata import add_metadata
from loopwise.graph import Graph, Node, Port, Value
from loopwise.graph.types import BOOL, INT64
from loopwise.ops.emitter import Emitter
from loopwise.options import Options
from loopwise.rewrite import simplify as simplification
from loopwise.streaming.chunks import ChunkModel
from loopwise.streaming.emitter import ChunkEmitter, sizes, static_sizes
from loopwise.streaming.row_export import rest_when_done, with_rows
from loopwise.streaming.rows import OpenBatch
from loopwise.streaming.transform import PASS_NAMES


def standard_graph(graph: Graph) -> Graph:
    """A chunk graph that any runtime can run."""
    emit = ChunkEmitter(Graph(replace(graph.context, sizes=set()), graph.name))
    emit.take_inputs(graph)
    for node in graph.nodes():
        expand = _EXPANSIONS.get(node.op_type, ChunkEmitter.like)
        results = expand(emit, node, emit.operands_of(node))
        emit.copies.update(zip(node.outputs, results, strict=True))
    emit.graph.set_outputs(zip(map(emit.copy_of, graph.outputs), graph.ports, strict=True))
    return emit.graph


def whole_graph(chunks: ChunkModel) -> Graph:
    """One standard graph that is right for every chunk. An If chooses any opening."""
    general = standard_graph(chunks.general)
    if chunks.opening is None:
        return general
    emit = ChunkEmitter(Graph(general.context, general.name))
    emit.take_inputs(general)
    branches = {"then_branch": standard_graph(chunks.opening), "else_branch": general}
    # The branches share their weights by capturing them.
    tables = {value.weights: value for each in branches.values() for value in _tables(each)}
    captures = [*emit.graph.inputs, *(value.copy() for value in tables.values())]
    ports = general.ports
    for name, closed in branches.items():
        inner = Emitter(Graph(general.context, name))
        inner.graph.captures = [value.copy() for value in captures]
        results = inner.inline(closed, inner.graph.captures[: len(closed.inputs)])
        shared = {value.weights: value for value in inner.graph.captures}
        for value in _tables(inner.graph):
            inner.editor.replace(value, shared[value.weights])
        inner.graph.set_outputs((value, Port("")) for value in results)
        branches[name] = inner.graph
    is_first = emit("Equal", emit.graph.inputs[-len(chunks.states)], chunks.first)
    results = emit.add("If", [is_first, *captures], branches, len(ports), captured=len(captures))
    emit.graph.set_outputs(zip(results, ports, strict=True))
    return emit.graph


def _tables(graph: Graph) -> list[Value]:
    operands = dict.fromkeys(value for node in graph.nodes() for value in node.inputs)
    return [value for value in operands if value and value.weights and value.content is None]


def _history(emit: ChunkEmitter, node: Node, operands: Sequence[Value | None]) -> Sequence[Value]:
    axis = node.get("axis")
    window = emit("Concat", *operands, axis=axis)
    return window, emit.take(window, axis, sizes(node.input(1))[axis], node.get("frames"))


def _append(emit: ChunkEmitter, node: Node, operands: Sequence[Value | None]) -> Sequence[Value]:
    (cache, new, position), axis = operands, node.get("axis")
    assert cache is not None and new is not None
    # A call beyond the capacity must not fail, so that `stream.exact` can tell of it.
    frames = emit("Add", emit.numbers(0, sizes(new)[axis]), position)
    frames = emit.smaller(frames, static_sizes(cache)[axis] - 1)
    places = emit("Expand", emit.along(frames, axis, len(sizes(new))), emit.sizes(sizes(new)))
    return [emit("ScatterElements", cache, places, new, axis=axis)] * 2


def _edge(emit: ChunkEmitter, node: Node, operands: Sequence[Value | None]) -> Sequence[Value]:
    x, start, stop, fill = (*operands, None)[:4]
    assert x is not None
    axis, shape = node.get("axis"), static_sizes(x)
    frames = emit.constant(np.arange(shape[axis]), INT64)
    if fill is not None:
        tests = (("GreaterOrEqual", start), ("Less", stop))
        inside, *other = (emit(test, frames, bound) for test, bound in tests if bound)
        inside = emit("And", inside, *other) if other else inside
        return [emit.select(emit.along(inside, axis, len(shape)), x, fill)]
    last = stop and emit.affine(stop, offset=-1)
    for bound, nearer in ((start, emit.larger), (last, emit.smaller)):
        if bound is not None:
            reflects = node.get("mode") == "reflect"
            frames = nearer(
                frames, emit("Sub", emit.affine(bound, 2), frames) if reflects else bound
            )
    return [emit("Gather", x, emit.clamp(frames, 0, shape[axis] - 1), axis=axis)]


_EXPANSIONS = {"History": _history, "Append": _append, "Edge": _edge}


def _add_exactness(graph: Graph, chunks: ChunkModel) -> None:
    """Adds `stream.exact`. It needs no state but the counts of chunks and of frames."""
    emit, lengths = ChunkEmitter(graph), chunks.lengths
    outputs = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
    count, length = outputs["stream.next.0"], outputs["stream.next.1"]
    is_accepted = emit.constant(True, BOOL)
    for condition in lengths.conditions:
        holds = emit("GreaterOrEqual", emit.formula(condition, {lengths.symbol: length}), 0)
        is_accepted = emit("And", is_accepted, holds)
    may_go_on = emit("Equal", length, emit.affine(count, chunks.chunk))
    is_exact = emit("Or", is_accepted, may_go_on)
    if lengths.maximum is not None:
        is_exact = emit("And", is_exact, emit("LessOrEqual", length, lengths.maximum))
    graph.add_output(is_exact, Port("stream.exact"))


def streaming_graph(chunks: ChunkModel, options: Options, batch: OpenBatch | None = None) -> Graph:
    """The graph of the streaming ONNX model, simplified and with its metadata."""
    options.require_known_passes([*simplification.PASS_NAMES, *recurrence.PASS_NAMES, *PASS_NAMES])
    graph = whole_graph(chunks)
    if not chunks.lengths.is_any:
        _add_exactness(graph, chunks)
    if batch:
        rest_when_done(graph, chunks)
    graph.context.preserve = options.preserve
    recurrence.optimize_loops(graph, options)
    simplification.simplify(graph, options)
    if batch:
        graph = with_rows(graph, chunks, batch)
        simplification.simplify(graph, options)
    add_metadata(graph, _metadata(chunks) | (_batch_metadata(batch) if batch else {}))
    return graph


def _metadata(chunks: ChunkModel) -> dict[str, object]:
    lengths = chunks.lengths
    facts: dict[str, object] = {
        "stream.chunk": chunks.chunk,
        "stream.lengths": lengths,
        "stream.lengths.minimum": lengths.minimum,
        "stream.lengths.multiple": lengths.multiple,
        "stream.lengths.remainders": ",".join(map(str, lengths.remainders)),
    }
    if lengths.maximum is not None:
        facts["stream.lengths.maximum"] = lengths.maximum
    facts |= {f"stream.input.{name}.axis": axis for name, axis in chunks.inputs.items()}
    for name, output in chunks.outputs.items():
        facts[f"stream.output.{name}.axis"] = output.axis
        facts[f"stream.output.{name}.delay"] = output.delay
        facts[f"stream.output.{name}.frames"] = output.frames
    return facts


def _batch_metadata(batch: OpenBatch) -> dict[str, object]:
    facts: dict[str, object] = {
        f"stream.input.{x}.batch_axis": at for x, at in batch.inputs.items()
    }
    for name, rows in batch.outputs.items():
        facts[f"stream.output.{name}.batch_axis"] = rows.axis
        if rows.outer != 1:
            facts[f"stream.output.{name}.batch_repeats"] = rows.outer
    return facts
