"""The finished chunk graphs.

The splice point lies between the inputs of these graphs and their nodes: a chunk has been
accepted, and nothing has been computed or given out. What is live there is the state. It crosses
as pairs of an input and an output, so no later pass can move work from one chunk into another.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from loopwise.graph import DType, Graph, Node, Port, Value, dims
from loopwise.graph.types import BOOL, INT64
from loopwise.kernel.protocol import Output
from loopwise.ops import definition
from loopwise.ops.recurrent import Recurrent
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.draft import Carried, Draft
from loopwise.streaming.emitter import ChunkEmitter, sizes
from loopwise.streaming.lengths import Lengths, unlimited
from loopwise.streaming.timeline import Span, Timeline
from loopwise.streaming.tracks import Track

_GENERAL, _STEADY, _OPENING = range(3)  # The operands of a Steady.


class State(NamedTuple):
    source: str  # What it remembers, in the user's names.
    dtype: DType
    shape: tuple[int, ...]
    axis: int | None  # Set if it is the past of a History, which slides along this axis.

    @staticmethod
    def of(value: Value) -> "State":
        """One that each chunk replaces, from the input that takes it."""
        return _state(value.name, value, None, 0)


@dataclass(frozen=True, slots=True)
class ChunkModel:
    """Graphs with the inputs and outputs of streaming ONNX, and the same state.

    Their inputs are the feeds, the count of real frames, and the states. Their outputs start with
    `outputs`, and end with the next states.
    """

    general: Graph  # Right for every chunk that `opening` is not for.
    steady: Graph  # Has no masks. Right for a full chunk, from number `warmup` until the end.
    warmup: int
    chunk: int
    inputs: Mapping[str, int]  # The time axis of each input that has one.
    outputs: Mapping[str, Output]
    states: Sequence[State]  # From `finish`, the first two count the chunks and the real frames.
    lengths: Lengths
    flushes_denormals: bool = False  # Native code may, since no output can show it.
    # Chunk number `first` does the work of all before it, since their frames needed later ones.
    opening: Graph | None = None
    first: int = 0
    lead: int = 0  # Frames of chunk 0 that come before the input. Only a native stream has any.

    @property
    def graphs(self) -> list[Graph]:
        return [*dict.fromkeys(filter(None, (self.steady, self.general, self.opening)))]

    @property
    def lookahead(self) -> Fraction:
        """How far the latest output trails the input, in input frames."""
        return max(map(self.lookahead_of, self.outputs.values()))

    def lookahead_of(self, y: Output) -> Fraction:
        return max(Fraction(y.delay * self.chunk, y.frames) - self.lead, Fraction(0))

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(state.shape) * state.dtype.itemsize for state in self.states)

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds in the contractions of one steady chunk."""
        return _multiply_adds(self.steady)

    def output_length(self, name: str, length: int) -> int:
        """How many frames an output has in all, for an input of `length` frames."""
        return max(int(dims.evaluate(self.outputs[name].length, {self.lengths.symbol: length})), 0)


def _multiply_adds(graph: Graph) -> int:
    def count(value: Value, axes: slice = slice(None)) -> int:
        return math.prod(dims.static((value.shape or ())[axes]) or ())

    total = 0
    for node in graph.members:
        if node.op_type == "Conv":
            total += count(node.outputs[0]) * count(node.input(1), slice(1, None))
        elif node.op_type == "ConvTranspose":
            bursts = count(node.outputs[0]) // math.prod(node.get("strides", ()))
            taps = count(node.input(1)) // sizes(node.outputs[0])[1]
            total += bursts * taps
        elif node.op_type == "MatMul":
            total += count(node.outputs[0]) * count(node.input(0), slice(-1, None))
        elif node.op_type == "Gemm":
            total += count(node.input(0)) * count(node.outputs[0], slice(1, None))
        elif isinstance(definition(node), Recurrent):
            total += count(node.input(0), slice(2)) * (count(node.input(1)) + count(node.input(2)))
        elif node.op_type == "Scan":
            axis = (node.get("scan_input_axes") or (0,))[-1]
            total += sizes(node.input(len(node.operands) - 1))[axis] * _multiply_adds(
                *node.subgraphs
            )
    return total


class NewFrames(NamedTuple):
    """The new frames of an output."""

    block: Value
    axis: int
    line: Timeline
    backlog: int = 0  # As in `Output`.

    @staticmethod
    def of(draft: Draft, track: Track) -> "NewFrames":
        line = draft.certain(track.line)
        delay = draft.due(line if draft.catches_up else line.at_least(0))
        block, own = track.read(line.block(delay)), draft.first * line.frames - delay
        backlog = max(own, 0)
        if draft.first or backlog:
            whole = track.read(Span(own - backlog, backlog + line.frames, opening=True))
            block = draft.at_opening(
                whole, draft.emit.window(block, track.axis, 0, backlog + line.frames)
            )
        return NewFrames(block, track.axis, replace(line, delay=delay), backlog)


def finish(draft: Draft, inputs: Mapping[str, int], results: Mapping[str, NewFrames]) -> ChunkModel:
    ports = {name: result.block for name, result in results.items()} | _progress(draft, results)
    nodes, carries = _live(draft, list(ports.values()))
    pasts: dict[Value, tuple[int, int]] = {}  # For each block: its axis, and the frames to keep.
    for node in nodes:
        if node.op_type == "History":
            longest = max(node.get("frames"), pasts.get(node.input(1), (0, 0))[1])
            pasts[node.input(1)] = node.get("axis"), longest
    states = [_state(carry.source, carry.now, None, 0) for carry in carries]
    states += [_state(block.name, block, *past) for block, past in pasts.items()]

    def graph(path: int) -> Graph:
        return _Path(draft, states, carries, pasts, path).write(nodes, ports)

    outputs = {
        name: Output(axis, line.frames, line.delay or 0, unlimited(line.length), backlog)
        for name, (_, axis, line, backlog) in results.items()
    }
    return ChunkModel(
        graph(_GENERAL),
        graph(_STEADY),
        # One chunk later, even frames that no output needs are real, so a tile may mix them in.
        max(draft.warmup, draft.first) + 1,
        draft.chunk,
        inputs,
        outputs,
        states,
        draft.time.lengths(),
        opening=graph(_OPENING) if draft.first else None,
        first=draft.first,
        lead=draft.lead,
    )


def _state(source: str, like: Value, axis: int | None, frames: int) -> State:
    assert like.dtype is not None
    shape = tuple(frames if at == axis else size for at, size in enumerate(sizes(like)))
    return State(source, like.dtype, shape, axis)


def _progress(draft: Draft, results: Mapping[str, NewFrames]) -> dict[str, Value]:
    """The outputs that tell which frames are real, and when the last has come."""
    emit, done, ports = draft.emit, draft.has_ended, {}
    for name, (_, _, line, backlog) in results.items():
        block, size = line.block(line.delay or 0), emit.constant(line.frames, INT64)
        start = draft.start_in(line, block)
        stop = emit.larger(draft.stop_in(line, block), start)
        is_out = emit("LessOrEqual", stop, emit.larger(start, size))
        if backlog:
            is_early, is_first = (
                emit(test, draft.index, draft.first) for test in ("Less", "Equal")
            )
            is_out = emit(
                "And", is_out, emit("Not", emit("And", is_early, emit("Less", start, stop)))
            )
            extra = emit("Where", is_first, backlog, 0)
            start, stop, size = (emit("Add", each, extra) for each in (start, stop, size))
            size = emit("Where", is_early, 0, size)
        both = emit("Concat", emit.reshape(start, [1]), emit.reshape(stop, [1]), axis=0)
        whole = emit.constant([0, line.frames], INT64)
        ports[f"{name}.valid"] = draft.steady(emit.smaller(emit.larger(both, 0), size), whole)
        done = emit("And", done, is_out)
    return ports | {"stream.done": draft.steady(done, emit.constant(False, BOOL))}


def _live(draft: Draft, outputs: list[Value]) -> tuple[list[Node], list[Carried]]:
    """What the outputs of this chunk or of any later one depend on."""
    carried = {carry.now: carry.next for carry in draft.carries}
    pending = [*outputs, *(carry.now for carry in draft.carries[:2])]
    values: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in values:
            values.add(value)
            pending += [v for v in (value.producer.inputs if value.producer else ()) if v]
            pending += [carried[value]] if value in carried else []
    nodes = [node for node in draft.graph.nodes() if not values.isdisjoint(node.outputs)]
    return nodes, [carry for carry in draft.carries if carry.now in values]


class _Path:
    """Copies a draft with one side of each choice, and one History for each block."""

    def __init__(
        self,
        draft: Draft,
        states: Sequence[State],
        carries: Sequence[Carried],
        pasts: Mapping[Value, tuple[int, int]],
        path: int,
    ) -> None:
        self.path, self.carries = path, carries
        self.emit = emit = ChunkEmitter(
            Graph(replace(draft.graph.context, sizes=set()), draft.graph.name)
        )
        emit.take_inputs(draft.graph)
        emit.graph.inputs.append(emit.copies.setdefault(draft.frames, draft.frames.copy()))
        own = [Value(f"stream.state.{i}", s.dtype, s.shape) for i, s in enumerate(states)]
        emit.graph.inputs += own
        emit.copies.update(zip((carry.now for carry in carries), own, strict=False))
        self.pasts = dict(zip(pasts, own[len(carries) :], strict=True))
        self.nexts: dict[Value, Value] = {}

    def write(self, nodes: Sequence[Node], ports: Mapping[str, Value]) -> Graph:
        emit = self.emit
        for node in nodes:
            operands = emit.operands_of(node)
            if node.op_type == "Steady":
                results = [operands[self.path if self.path < len(operands) else _GENERAL]]
            elif node.op_type == "Edge" and self.path == _STEADY:
                results = operands[:1]
            elif node.op_type == "History":
                results = [self._window(node, *operands)]
            else:
                results = [*emit.like(node, operands)]
            emit.copies.update(
                (v, copy) for v, copy in zip(node.outputs, results, strict=False) if copy
            )
        nexts = [emit.copy_of(carry.next) for carry in self.carries]
        nexts += [self.nexts[block] for block in self.pasts]
        for name, value in ports.items():
            emit.graph.add_output(emit.copy_of(value), Port(name))
        for index, value in enumerate(nexts):
            emit.graph.add_output(value, Port(f"stream.next.{index}"))
        remove_dead_code(emit.graph)
        return emit.graph

    def _window(self, node: Node, opened: Value | None, new: Value | None) -> Value:
        past, axis = self.pasts[node.input(1)], node.get("axis")
        frames = sizes(past)[axis]
        window, self.nexts[node.input(1)] = self.emit.add(
            "History", [past, new], {"axis": axis, "frames": frames}, 2
        )
        if self.path == _OPENING and opened and new not in self.emit.graph.inputs:
            start = sizes(opened)[axis] - frames
            self.nexts[node.input(1)] = self.emit.window(opened, axis, start, frames)
        return self.emit.take(
            window, axis, frames - node.get("frames"), sizes(node.outputs[0])[axis]
        )
