"""Cuts an offline model into chunks, or finds all that stands in the way."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from loopwise.errors import OptionError, quoted
from loopwise.graph import Graph, Node, Value
from loopwise.options import Options
from loopwise.rewrite.simplify import simplify
from loopwise.streaming.chunks import ChunkModel, NewFrames, finish
from loopwise.streaming.counting import read_values
from loopwise.streaming.denormals import may_flush_denormals
from loopwise.streaming.draft import Draft, Pace
from loopwise.streaming.errors import Refusal, StreamError, describe
from loopwise.streaming.flow import Flow
from loopwise.streaming.interpolation import recognise_interpolation
from loopwise.streaming.margins import margins_to_pads
from loopwise.streaming.pacing import paced_by_bursts
from loopwise.streaming.preparation import over_all_time
from loopwise.streaming.relative import recognise_skews
from loopwise.streaming.timeline import Band


class Blocked(Exception):
    """What keeps a model from streaming."""

    def __init__(self, model: "Offline", nodes: dict[Node, Refusal], outputs: list[str]) -> None:
        self.model, self.nodes, self.outputs = model, nodes, outputs

    def error(self, *advice: str) -> StreamError:
        lines = [
            f'Cannot stream the model along "{self.model.time.symbol}".',
            *describe(self.nodes),
        ]
        graph = self.model.graph
        types = {port.name: y.type for port, y in zip(graph.ports, graph.outputs, strict=True)}
        for first in self.outputs[:1]:
            lines.append(
                f'The output "{first}" ({types[first]}) has no one axis along which its frames '
                "follow each other."
            )
            lines += [f"The same holds for {quoted(self.outputs[1:])}."] * (len(self.outputs) > 1)
            lines.append("Choose the others with `outputs`, or give time an axis.")
        return StreamError("\n  ".join([*lines, *advice]))


def cut_offline(
    graph: Graph, axes: Mapping[str, int], chunk: int | None, options: Options, is_driven: bool
) -> ChunkModel:
    """Raises `Blocked`. A table of relative positions limits the length only if it must."""
    model = Offline(graph, axes, chunk, options, extends_tables=options.as_of != 1)
    if not model.time.assumptions.tables:
        return model.in_chunks(is_driven)
    if model.has_skews:
        with suppress(Blocked):
            return model.in_chunks(is_driven)
    return Offline(graph, axes, chunk, options, extends_tables=False).in_chunks(is_driven)


def catches_up(options: Options) -> bool:
    """Not `Options.runs`: to skip "all" passes must not change a stream's interface."""
    return "catch_up" not in options.skip and options.as_of != 1


class Offline:
    """A model over all time, with exporters' spellings rewritten into ones that stream."""

    def __init__(
        self,
        graph: Graph,
        axes: Mapping[str, int],
        chunk: int | None,
        options: Options,
        extends_tables: bool,
    ) -> None:
        self.axes, self.catches_up = axes, catches_up(options)
        graph, time = self.graph, self.time = over_all_time(graph, axes, chunk or 1, extends_tables)
        margins_to_pads(graph, time)
        simplify(graph, options, native=True, rules=[recognise_interpolation])
        self.flushes_denormals = may_flush_denormals(graph)
        self.has_skews = recognise_skews(graph, time)
        values = [value for node in graph.members for value in node.outputs]
        self.read = set(values) if options.as_of == 1 else read_values(graph)
        extents = {size for value in values for size in value.shape or ()}
        measure = time.stride if self.catches_up else time.period
        self.step = math.lcm(*map(measure, filter(time.is_told, extents)))
        self.chunk = chunk or self.step
        self.bands: dict[tuple[object, ...], Band] = {}

    def in_chunks(self, is_driven: bool) -> ChunkModel:
        chunk, step = self.chunk, self.step
        # A model that cannot stream at all is refused for that, whatever the chunk.
        chunks, burst = self._cut(Pace(step if chunk % step else chunk, self.catches_up))
        if chunk % step:
            near = [n * step for n in range(max(chunk // step, 1), chunk // step + 3)][:2]
            raise OptionError(
                f"A chunk of {chunk} frames does not fit the model, whose strides repeat every "
                f"{step} frames.\n  Use a multiple of {step}, such as {near[0]} or {near[1]}."
            )
        if is_driven and self.catches_up:
            chunks = paced_by_bursts(chunks, math.lcm(step, burst), lambda pace: self._cut(pace)[0])
        return replace(chunks, flushes_denormals=self.flushes_denormals)

    def _cut(self, pace: Pace) -> tuple[ChunkModel, int]:
        """Also gives the most input frames for which a mask holds its queries back together."""
        graph, draft = self.graph, Draft(self.graph.context, self.time, pace)
        draft.graph.name = graph.name
        flow = Flow(draft, self.bands)
        flow.receive(graph, self.axes)
        for node in graph.nodes():
            if not self.read.isdisjoint(node.outputs):
                flow.survey(node)
        results, timeless = {}, []
        for port, value in zip(graph.ports, graph.outputs, strict=True):
            if frames := _new_frames(flow, value):
                results[port.name] = frames
            elif value not in flow.spoiled:
                timeless.append(port.name)
        if flow.refusals or timeless:
            raise Blocked(self, flow.refusals, timeless)
        if draft.awaited > draft.first:
            return self._cut(pace._replace(first=draft.awaited))
        burst = max((band.burst * pace.chunk // band.keys for band in flow.used_bands), default=1)
        return finish(draft, self.axes, results), max(burst, 1)


def _new_frames(flow: Flow, value: Value) -> NewFrames | None:
    track = flow.tracks.get(value)
    if track is None or len(track.lines) > 1 or track.line.outer > 1:
        return None
    try:
        return NewFrames.of(flow.draft, track)
    except Refusal as refusal:  # Reading a frame is the first use of some rules.
        assert value.producer is not None
        flow.refuse(value.producer, refusal)
        return None
