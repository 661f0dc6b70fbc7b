"""A fixed-window model, slid along its input.

A node whose frames do not depend on where the window lies is shared: it streams, and each of its
frames is computed once. Any other node, and all that follows it, runs again for each window.
"""

from collections.abc import Mapping
from contextlib import suppress

from loopwise.errors import OptionError
from loopwise.graph import Graph, Node, Symbol, Value, dims
from loopwise.ops.operands import shape_of
from loopwise.streaming.chunks import ChunkModel, NewFrames, finish
from loopwise.streaming.draft import Draft, Pace
from loopwise.streaming.emitter import static_sizes
from loopwise.streaming.errors import Refusal, StreamError
from loopwise.streaming.flow import Flow
from loopwise.streaming.lengths import TimeAxis
from loopwise.streaming.preparation import settle
from loopwise.streaming.timeline import Span, Timeline, Window


def slide_window(graph: Graph, axes: Mapping[str, int], hop: int, *, may_lead: bool) -> ChunkModel:
    """With `may_lead`, the first chunk is short, so that each one ends where a window does."""
    timed = [value for value in graph.inputs if value.name in axes]
    width, *others = {shape_of(value)[axes[value.name]] for value in timed}
    if others or not isinstance(width, int) or not width:
        raise OptionError(
            f"`hop` needs one fixed window, but the model takes {', '.join(map(str, timed))}.\n  "
            "Give the window's length in `shapes`, or use `chunk` for an offline model."
        )
    settle(graph)
    time = TimeAxis(Symbol("time"), hop * width)
    draft = Draft(graph.context, time, Pace(hop, False, lead=-width % hop * may_lead))
    flow = Flow(draft, {})
    flow.receive(graph, axes)
    count = (time.symbol - width) // hop + 1
    windows = Window(width, hop).follow(Timeline(hop, time.symbol, draft.lead), count)
    late = windows.delay or 0
    emit = draft.emit

    def whole(value: Value) -> Value:
        """`value` as it is in the latest complete window."""
        if value not in flow.tracks:
            return emit.copy_of(value)
        track = flow.tracks[value]
        return track.read(Span(-late * track.line.frames, time.at_example(track.line.length)))

    draft.has_ends = False
    redone: set[Value] = set()
    for node in graph.nodes():
        if not (redone.isdisjoint(node.inputs) and _share(flow, node)):
            redone.update(node.outputs)
            results = emit.like(node, [value and whole(value) for value in node.inputs])
            emit.copies.update(zip(node.outputs, results, strict=True))
    outputs = {}
    for port, value in zip(graph.ports, graph.outputs, strict=True):
        if dims.static(value.shape) is None:
            raise StreamError(
                f'Cannot slide the model: the shape of "{port.name}" depends on the data, or on an '
                "operator that loopwise does not know.\n  Cut the model before that operator."
            )
        if static_sizes(value)[:1] == (0,):
            raise StreamError(
                f'Cannot slide the model: "{port.name}" has no rows to join.\n  Remove that output.'
            )
        block = emit.reshape(whole(value), static_sizes(value) or (1,))
        rows = static_sizes(block)[0]
        outputs[port.name] = NewFrames(block, 0, Timeline(rows, count * rows, late * rows))
    return finish(draft, axes, outputs)


def _share(flow: Flow, node: Node) -> bool:
    with suppress(Refusal):
        flow.visit(node)
        tracks = [flow.tracks[value] for value in node.outputs if value in flow.tracks]
        # Where windows do not overlap, a stream would compute frames that none of them needs.
        if tracks and all(
            len(track.lines) == 1 and dims.at_most(track.line.frames, track.line.length)
            for track in tracks
        ):
            return True
    for value in node.outputs:
        flow.tracks.pop(value, None)
    return all(value in flow.emit.copies for value in node.outputs)
