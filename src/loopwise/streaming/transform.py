"""From a graph over all time to a graph over one chunk.

y = Conv(Pad(x, [2, 0]), w)    =>    window, next = History(past, x, frames=2)
                                     y = Conv(window, w)
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from loopwise.errors import OptionError
from loopwise.graph import Graph, Value
from loopwise.options import Options
from loopwise.rewrite.simplify import simplify
from loopwise.rewrite.specialize import apply_options
from loopwise.streaming.chunks import ChunkModel, NewFrames, finish
from loopwise.streaming.denormals import may_flush_denormals
from loopwise.streaming.draft import Draft, Pace
from loopwise.streaming.errors import Refusal, StreamError
from loopwise.streaming.flow import Flow
from loopwise.streaming.hops import slide_window
from loopwise.streaming.interpolation import recognise_interpolation
from loopwise.streaming.lengths import TimeAxis
from loopwise.streaming.margins import margins_to_pads
from loopwise.streaming.preparation import freeze_structure, in_recent_opset, over_all_time
from loopwise.streaming.relative import skews_to_lookups
from loopwise.streaming.request import Request, close_shape, time_axes
from loopwise.streaming.steps import scan_over_steps, size_by_default

PASS_NAMES = ("catch_up",)


def to_chunks(
    graph: Graph, request: Request, options: Options, *, is_driven: bool = False
) -> ChunkModel:
    """`graph` is used up. If `is_driven`, its caller collects frames, and may cut them anywhere."""
    graph = in_recent_opset(graph)
    apply_options(graph, options)
    states = [value for value in graph.inputs if value.name in (request.state or ())]
    for state in states:
        size_by_default(graph, state)
    # The default of a state is only its first value, so it must not be frozen.
    initial = {state: graph.defaults.pop(state) for state in states if state in graph.defaults}
    freeze_structure(graph)
    graph.defaults |= initial
    _require_free_names(graph)
    axes = {} if request.state else time_axes(graph, request.time)
    for value in graph.inputs:
        close_shape(value, axes.get(value.name), request.open_size)
    # Not `runs`: that "all" passes are skipped must not change the interface.
    catches_up = "catch_up" not in options.skip and options.as_of != 1
    if request.hop is not None:
        chunks = slide_window(graph, axes, int(request.hop), may_lead=is_driven and catches_up)
        return replace(chunks, flushes_denormals=may_flush_denormals(graph))
    if request.state:
        graph = scan_over_steps(graph, request.state)
        axes = time_axes(graph, None)
    graph, time = over_all_time(graph, axes, int(request.chunk or 1))
    margins_to_pads(graph, time)
    simplify(graph, options, native=True, rules=[recognise_interpolation])
    skews_to_lookups(graph, time)
    step = math.lcm(
        *map(time.period, {dim for value in _values(graph) for dim in value.shape or ()})
    )
    chunk = int(request.chunk or step)
    # A model that cannot stream at all is refused for that, whatever the chunk.
    chunks = _cut_into_chunks(graph, axes, time, Pace(step if chunk % step else chunk, catches_up))
    if chunk % step:
        near = [n * step for n in range(max(chunk // step, 1), chunk // step + 3)][:2]
        raise OptionError(
            f"A chunk of {chunk} frames does not fit the model, whose strides repeat every "
            f"{step} frames.\n  Use a multiple of {step}, such as {near[0]} or {near[1]}."
        )
    return replace(chunks, flushes_denormals=may_flush_denormals(graph))


def _values(graph: Graph) -> list[Value]:
    return [value for node in graph.members for value in node.outputs]


def _require_free_names(graph: Graph) -> None:
    names = {value.name for value in graph.inputs} | {port.name for port in graph.ports}
    for name in sorted(names):
        if name.startswith("stream.") or name.removesuffix(".valid") in names - {name}:
            raise StreamError(
                f'Cannot stream the model: it uses the name "{name}", which a streaming model '
                "needs for itself.\n  Start from the offline model, or rename it."
            )


def _cut_into_chunks(
    graph: Graph, axes: Mapping[str, int], time: TimeAxis, pace: Pace
) -> ChunkModel:
    heading = f'Cannot stream the model along "{time.symbol}".'
    draft = Draft(graph.context, time, pace)
    draft.graph.name = graph.name
    flow = Flow(draft)
    flow.receive(graph, axes)
    for node in graph.nodes():
        try:
            flow.visit(node)
        except Refusal as refusal:
            raise refusal.about(node, heading) from None
    results = {}
    for port, value in zip(graph.ports, graph.outputs, strict=True):
        track = flow.tracks.get(value)
        if track is None or len(track.lines) > 1 or track.line.outer > 1:
            raise StreamError(
                f'{heading}\n  The output "{port.name}" ({value.type}) has no one axis along which '
                "its frames follow each other.\n  Remove it from the outputs, or give time an axis."
            )
        results[port.name] = NewFrames.of(draft, track)
    if draft.awaited > draft.first:
        return _cut_into_chunks(graph, axes, time, pace._replace(first=draft.awaited))
    return finish(draft, axes, results)
