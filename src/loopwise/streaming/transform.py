"""From a graph over all time to a graph over one chunk.

y = Conv(Pad(x, [2, 0]), w)    =>    window, next = History(past, x, frames=2)
                                     y = Conv(window, w)
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from loopwise.graph import Graph
from loopwise.options import Options
from loopwise.rewrite.cutting import cut
from loopwise.rewrite.specialize import apply_options
from loopwise.streaming.chunks import ChunkModel
from loopwise.streaming.denormals import may_flush_denormals
from loopwise.streaming.errors import StreamError
from loopwise.streaming.fixed_room import close_steps, pad_states
from loopwise.streaming.hops import slide_window
from loopwise.streaming.offline import Blocked, Use, catches_up, cut_offline
from loopwise.streaming.parts import StreamingPart, largest_part
from loopwise.streaming.preparation import freeze_structure, in_recent_opset
from loopwise.streaming.request import Request, close_shape, time_axes
from loopwise.streaming.steps import scan_over_steps, size_by_default

PASS_NAMES = ("catch_up",)


def to_chunks(graph: Graph, request: Request, options: Options, **use: bool) -> ChunkModel:
    """`graph` is used up. The keywords are the fields of `Use`."""
    return cut_prepared(prepared(graph, request, options), request, options, **use)


def prepared(graph: Graph, request: Request, options: Options) -> Graph:
    """`graph` itself, with the inputs that its stream will have."""
    graph = in_recent_opset(graph)
    apply_options(graph, options)
    states = [value for value in graph.inputs if value.name in (request.state or ())]
    # The default of a state is only its first value, so it must not be frozen.
    initial = {state: graph.defaults.pop(state) for state in states if state in graph.defaults}
    freeze_structure(graph)
    graph.defaults |= initial
    _require_free_names(graph)
    return graph


def cut_prepared(graph: Graph, request: Request, options: Options, **use: bool) -> ChunkModel:
    if request.state:
        for state in graph.inputs if request.capacity is None else ():
            if state.name in request.state:
                size_by_default(graph, state)
        return _over_steps(graph, request.state, request, options, Use(**use))
    axes = time_axes(graph, request.time)
    for value in graph.inputs:
        close_shape(value, axes.get(value.name), request.open_size)
    if request.hop is not None:
        may_lead = Use(**use).is_driven and catches_up(options)
        chunks = slide_window(graph, axes, int(request.hop), may_lead=may_lead)
        return replace(chunks, flushes_denormals=may_flush_denormals(graph))
    try:
        return cut_offline(graph, axes, request, options, Use(**use))
    except Blocked as blocked:
        names = {value.name for node in graph.members for value in node.outputs} - {""}
        attempt = partial(_cut_part, graph, axes, request.capacity, options)
        part = largest_part(blocked, names, attempt)
        raise blocked.error(*[part.advice(blocked.model.graph)] if part else []) from None


def _over_steps(
    step: Graph, pairs: Mapping[str, str], request: Request, options: Options, use: Use
) -> ChunkModel:
    growth = close_steps(step, pairs, request)
    graph = scan_over_steps(step, pad_states(step, pairs, growth) if growth.rates else pairs)
    try:
        chunks = cut_offline(graph, time_axes(graph, None), request, options, use)
    except Blocked as blocked:
        raise blocked.error() from None
    return replace(chunks, lengths=replace(chunks.lengths, capacity=growth.room or None))


def _cut_part(
    whole: Graph,
    axes: Mapping[str, int],
    capacity: int | None,
    options: Options,
    part: StreamingPart,
) -> ChunkModel:
    graph = whole.clone()
    cut(graph, part.inputs, part.outputs)
    names = {value.name for value in graph.inputs}
    axes = time_axes(graph, {name: at for name, at in (part.time or axes).items() if name in names})
    for value in graph.inputs:
        close_shape(value, axes.get(value.name), None)
    return cut_offline(graph, axes, Request(capacity=capacity), options, Use())


def _require_free_names(graph: Graph) -> None:
    names = {value.name for value in graph.inputs} | {port.name for port in graph.ports}
    for name in sorted(names):
        if name.startswith("stream.") or name.removesuffix(".valid") in names - {name}:
            raise StreamError(
                f'Cannot stream the model: it uses the name "{name}", which a streaming model '
                "needs for itself.\n  Start from the offline model, or rename it."
            )
