"""Operators whose result at a time depends only on their operands at that time."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from loopwise.graph import Dim, Node, Value
from loopwise.graph.types import INT64
from loopwise.ops import definition
from loopwise.ops.base import AxisLabels, Op
from loopwise.ops.elementwise import Division
from loopwise.ops.emitter import Operand
from loopwise.ops.labels import axis_labels
from loopwise.ops.operands import shape_of
from loopwise.streaming.emitter import sizes, static_sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams, unknown_operator
from loopwise.streaming.timeline import Span, Timeline, aligned, constant_count
from loopwise.streaming.tracks import Track, guarded

_LOOKING_UP = {"Gather", "GatherND"}
_INDEXING = {*_LOOKING_UP, "GatherElements", "ScatterElements"}


def _is_unbounded(indices: Track) -> bool:
    """Whether they are distances, which a chunk also computes where no real pair has them."""
    return len(indices.lines) > 1 or indices.line.origin != 0


class Operands:
    """The operands of a node, lined up in time by the labels of their axes."""

    def __init__(self, flow: Flow, node: Node, labels: AxisLabels | None = None) -> None:
        labels = labels or axis_labels(node)
        if labels is None:
            raise unknown_operator()
        self.flow, self.node, self.labels = flow, node, labels
        self.tracks = {
            slot: self._safe(slot, flow.tracks[value])
            for slot, value in enumerate(node.inputs)
            if value in flow.tracks
        }

    @cached_property
    def fixed(self) -> dict[int, Value]:
        return {
            slot: self.flow.fixed(value)
            for slot, value in enumerate(self.node.inputs)
            if value and slot not in self.tracks and slot != self.labels.sized_by
        }

    def _safe(self, slot: int, track: Track) -> Track:
        """What lies beyond the ends must not be taken for an index or an integer divisor."""
        divides = isinstance(definition(self.node), Division)
        is_integer = track.type.dtype is not None and track.type.dtype.kind in "iu"
        if slot == 1 and is_integer and (divides or self.node.op_type in _INDEXING):
            if not _is_unbounded(track):
                return guarded(self.flow.draft, track, int(divides))
            if self.node.op_type not in _LOOKING_UP:
                raise Refusal("divides or indexes by integers that have two time axes")
        return track

    def label(self, slot: int, axis: int) -> Hashable:
        return next(iter(self.labels.of_operand(slot)[axis:]), None)

    def mixed(self) -> list[tuple[int, int]]:
        """The slots and time axes that the operator works along."""
        kept = set(self.labels.results[0]) - {None}
        timed = ((slot, axis) for slot, track in self.tracks.items() for axis in track.lines)
        return [place for place in timed if self.label(*place) not in kept]

    def refusal(self) -> Refusal:
        slot, axis = self.mixed()[0]
        return Refusal(
            f"{self.labels.action} {self.node.input(slot)} over axis {axis}, which is time,\n  "
            "so its result can depend on the last frame",
            self.labels.remedy,
        )

    def lines(self) -> dict[Hashable, Timeline]:
        """Refuses operands that do not line up, or that need the final length."""
        found: dict[Hashable, list[Timeline]] = {}
        _ = self.fixed
        for slot, track in self.tracks.items():
            for axis, line in track.lines.items():
                found.setdefault(self.label(slot, axis), []).append(line)
        result = self.node.outputs[0]
        own = dict(zip(self.labels.results[0], shape_of(result), strict=True))
        for label, lines in found.items():
            lengths = [line.length * line.outer for line in lines]
            if len(set(map(self.flow.time.at_example, [*lengths, own.get(label, lengths[0])]))) > 1:
                raise Refusal("spreads one frame over all the others")
            self._require_unchanging(label)
        for axis in self.flow.time.axes_of(result):
            made = replace(self.flow.timeline(shape_of(result)[axis]), uniform=True)
            found.setdefault(self.labels.results[0][axis], [made])
        return {label: aligned(lines) for label, lines in found.items()}

    def _require_unchanging(self, label: Hashable) -> None:
        for slot, value in enumerate(self.node.inputs):
            timed = self.tracks[slot].lines if slot in self.tracks else ()
            for axis, size in enumerate((value and value.shape) or ()):
                if size != 1 and axis not in timed and self.label(slot, axis) == label is not None:
                    raise Refusal(
                        f"pairs time with {value}, which is made for {size} frames",
                        "Export the model with a dynamic time axis",
                    )

    def read(
        self, lines: Mapping[Hashable, Timeline], spans: Mapping[Hashable, Span]
    ) -> list[Operand]:
        operands: list[Operand] = [self.fixed.get(slot) for slot in range(len(self.node.inputs))]
        for slot, track in self.tracks.items():
            own = []
            for axis, line in track.lines.items():
                label = self.label(slot, axis)
                span, copies = spans[label], lines[label].outer // line.outer
                own.append(span._replace(size=span.size * copies))
            operands[slot] = track.read(*own)
        return operands

    def compute(self, operands: list[Operand], shape: Sequence[Dim]) -> Sequence[Value]:
        node, emit = self.node, self.flow.emit
        if self.labels.sized_by is not None:
            if node.op_type == "Tile" and isinstance(operands[0], Value):
                shape = [new // old for old, new in zip(sizes(operands[0]), shape, strict=True)]
            operands[self.labels.sized_by] = emit.sizes(shape)
        elif node.op_type in _LOOKING_UP and 1 in self.tracks and _is_unbounded(self.tracks[1]):
            table, indices = operands
            assert isinstance(table, Value) and isinstance(indices, Value)
            size = np.array(static_sizes(table))
            if node.op_type == "Gather":
                size = size[[node.get("axis")]].reshape(())
            else:
                size = size[node.get("batch_dims", 0) :][: constant_count(sizes(indices)[-1])]
            operands[1] = emit.clamp(emit.cast(indices, INT64), np.array(-size), np.array(size - 1))
        return emit.like(node, operands)


@streams(Op, "RMSNormalization")
def framewise(flow: Flow, node: Node) -> list[Track]:
    operands = Operands(flow, node)
    if operands.mixed():
        raise operands.refusal()
    lines, op = operands.lines(), definition(node)
    sources = list(operands.tracks.values())
    is_view = bool(op and op.moves_data) and all(track.is_view for track in sources)

    def result(index: int, axes: Sequence[Hashable]) -> Track:
        timed = {axis: label for axis, label in enumerate(axes) if label in lines}

        def read(*spans: Span) -> Value:
            values = operands.read(lines, dict(zip(timed.values(), spans, strict=True)))
            return operands.compute(values, track.shape(*spans))[index]

        own = {axis: lines[label] for axis, label in timed.items()}
        track = Track(node.outputs[index].type, own, read, sources, is_view=is_view)
        return track

    return [result(i, operands.labels.of_result(i)) for i in range(len(node.outputs))]


@streams("DynamicQuantizeLinear")
def scaled_by_all_frames(flow: Flow, node: Node) -> list[Track]:
    raise Refusal(
        f"takes its scale from all the frames of {node.input(0)}, up to the last",
        "Start from the float model, and quantize it with `lw.quantize`, whose result streams",
    )
