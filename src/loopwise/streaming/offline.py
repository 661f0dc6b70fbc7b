"""Cuts an offline model into chunks, or finds all that stands in the way."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from loopwise.errors import OptionError, quoted
from loopwise.graph import Graph, Node, Symbol, Value
from loopwise.options import Options
from loopwise.rewrite.simplify import simplify
from loopwise.streaming.chunks import ChunkModel, NewFrames, finish
from loopwise.streaming.clamping import clamps_to_pads
from loopwise.streaming.counting import read_values
from loopwise.streaming.denormals import may_flush_denormals
from loopwise.streaming.draft import Draft, Pace
from loopwise.streaming.errors import Refusal, StreamError, describe
from loopwise.streaming.flow import Flow
from loopwise.streaming.interpolation import recognise_interpolation
from loopwise.streaming.margins import margins_to_pads
from loopwise.streaming.pacing import is_as_prompt, paced_by_bursts
from loopwise.streaming.preparation import over_all_time
from loopwise.streaming.relative import recognise_skews
from loopwise.streaming.request import Request
from loopwise.streaming.sinks import split_joint_softmaxes
from loopwise.streaming.timeline import Band

_BLOCK_FRAMES = 128  # Of the slowest output. With so many, a product no longer waits for weights.
# Chunks that are far below this many multiply-adds leave vectors and pipelines empty.
_BLOCK_WORK, _LEAST_GAIN = 2_000_000, 16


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


class Use(NamedTuple):
    """What will run the chunks."""

    is_driven: bool = False  # It collects frames, and may cut them anywhere.
    is_native: bool = False  # Shapes may follow the frames that a cache holds.
    is_exported: bool = False  # Its calls take the chunk that was asked for, or any part of one.
    is_frugal: bool = False  # Memory counts for more than the speed of long pushes.


def cut_offline(
    graph: Graph, axes: Mapping[str, int], request: Request, options: Options, use: Use
) -> ChunkModel:
    """Raises `Blocked`. A table of relative positions limits the length only if it must."""
    model = Offline(graph, axes, request, options, extends_tables=options.as_of != 1)
    if not model.time.assumptions.tables:
        return model.in_chunks(use)
    if model.has_skews:
        with suppress(Blocked):
            return model.in_chunks(use)
    return Offline(graph, axes, request, options, extends_tables=False).in_chunks(use)


def catches_up(options: Options) -> bool:
    """Not `Options.runs`: to skip "all" passes must not change a stream's interface."""
    return "catch_up" not in options.skip and options.as_of != 1


class Offline:
    """A model over all time, with exporters' spellings rewritten into ones that stream."""

    def __init__(
        self,
        graph: Graph,
        axes: Mapping[str, int],
        request: Request,
        options: Options,
        extends_tables: bool,
    ) -> None:
        self.axes, self.catches_up = axes, catches_up(options)
        chunk, self.capacity = (n and int(n) for n in (request.chunk, request.capacity))
        graph, time = self.graph, self.time = over_all_time(graph, axes, chunk or 1, extends_tables)
        margins_to_pads(graph, time)
        clamps_to_pads(graph, time)
        simplify(graph, options, native=True, rules=[recognise_interpolation])
        split_joint_softmaxes(graph, time)
        self.flushes_denormals = may_flush_denormals(graph)
        self.has_skews = recognise_skews(graph, time)
        values = [value for node in graph.members for value in node.outputs]
        self.read = set(values) if options.as_of == 1 else read_values(graph)
        extents = {size for value in values for size in value.shape or ()}
        measure = time.stride if self.catches_up else time.period
        self.step = math.lcm(*map(measure, filter(time.is_told, extents)))
        self.chunk, self.is_asked = chunk or self.step, chunk is not None
        self.bands: dict[tuple[object, ...], Band] = {}

    def in_chunks(self, use: Use) -> ChunkModel:
        chunk, step = self.chunk, self.step
        # A model that cannot stream at all is refused for that, whatever the chunk.
        chunks, burst = self._cut(Pace(step if chunk % step else chunk, self.catches_up), use)
        if chunk % step:
            near = [n * step for n in range(max(chunk // step, 1), chunk // step + 3)][:2]
            raise OptionError(
                f"A chunk of {chunk} frames does not fit the model, whose strides repeat every "
                f"{step} frames.\n  Use a multiple of {step}, such as {near[0]} or {near[1]}."
            )
        grain = math.lcm(step, burst)
        if use.is_exported and chunk > step and not use.is_frugal:
            finest = self._cut(Pace(step, self.catches_up), use)[0]
            finest = finest if chunk % grain else self._paced(finest, grain, use)
            count = chunk // finest.chunk
            if is_as_prompt(finest, chunks):
                chunks = (
                    self._in_runs(finest, use, count, count) if count > 1 else finest
                ) or chunks
        elif use.is_driven:
            chunks = (
                chunks if use.is_exported and self.is_asked else self._paced(chunks, grain, use)
            )
            if use.is_native and (most := self._most_at_once(chunks, use)) > 1:
                chunks = self._in_runs(chunks, use, 1, most) or chunks
        return replace(chunks, flushes_denormals=self.flushes_denormals)

    def _paced(self, chunks: ChunkModel, grain: int, use: Use) -> ChunkModel:
        if not self.catches_up:
            return chunks
        return paced_by_bursts(chunks, grain, lambda pace: self._cut(pace, use)[0])

    def _most_at_once(self, chunks: ChunkModel, use: Use) -> int:
        most = _BLOCK_FRAMES // min(y.frames for y in chunks.outputs.values())
        if use.is_frugal or (self.is_asked and not self.capacity and not use.is_exported):
            return 1
        if self.capacity:
            return min(most, self.capacity)
        most = min(most, _BLOCK_WORK // max(chunks.multiply_adds, 1))
        return most if most >= _LEAST_GAIN else 1

    def _in_runs(self, one: ChunkModel, use: Use, usual: int, most: int) -> ChunkModel | None:
        """`one`, but its runs take many chunks at once. None if some operator cannot."""
        before = one.growing.chunks if one.growing else None
        pace = Pace(one.chunk, self.catches_up, one.first, one.lead, None, True, most)
        try:
            many = self._cut(pace, use, before)[0]
            pace = pace._replace(has_open_shapes=False, most_at_once=usual, always_most=True)
            steady = self._cut(pace, use, before)[0] if usual > 1 else one
        except Blocked:
            return None
        if not _states(one) == _states(many) == _states(steady):
            return None
        assert many.growing is not None
        has_masks = many.runs.settled or any(n.op_type == "Edge" for n in many.general.members)
        return replace(
            one,
            general=many.general,
            steady=steady.steady,
            running=many.steady if has_masks and not self.capacity else None,
            warmup=max(one.warmup, many.runs.settled * (usual > 1 or not self.capacity)),
            growing=many.growing._replace(runs=many.runs._replace(usual=usual)),
        )

    def _cut(self, pace: Pace, use: Use, before: Symbol | None = None) -> tuple[ChunkModel, int]:
        """Also gives the most input frames for which a mask holds its queries back together."""
        if self.capacity and pace.room is None:
            room = (self.capacity + pace.lead) // pace.chunk + 1
            pace = pace._replace(room=room, has_open_shapes=use.is_native)
        graph, draft = self.graph, Draft(self.graph.context, self.time, pace, before)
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
            return self._cut(pace._replace(first=draft.awaited), use, before)
        chunks = finish(draft, self.axes, results)
        if any(state.growth for state in chunks.states):
            chunks = replace(chunks, lengths=replace(chunks.lengths, capacity=self.capacity))
            if (needed := _chunks_until_the_end(chunks)) > (pace.room or 0):
                return self._cut(pace._replace(room=needed), use, before)
        burst = max((band.burst * pace.chunk // band.keys for band in flow.used_bands), default=1)
        return chunks, max(burst, 1)


def _states(chunks: ChunkModel) -> list[tuple[object, ...]]:
    return [state[1:] for state in chunks.states]


def _chunks_until_the_end(chunks: ChunkModel) -> int:
    """How many run for the longest input, until its last frame is out."""
    longest = chunks.lengths.capacity or 0
    return max(
        max(-(-(chunks.output_length(name, longest) + y.delay) // y.frames), chunks.first + 1)
        for name, y in chunks.outputs.items()
    )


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
