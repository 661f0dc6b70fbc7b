"""The finished chunk graphs.

The splice point lies between the inputs of these graphs and their nodes: a chunk has been
accepted, and nothing has been computed or given out. What is live there is the state. It crosses
as pairs of an input and an output, so no later pass can move work from one chunk into another.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from loopwise.graph import Dim, DType, Graph, Node, Port, Symbol, Value, dims
from loopwise.graph.types import BOOL, INT64
from loopwise.kernel.protocol import Output, RunLengths
from loopwise.ops import definition
from loopwise.ops.recurrent import Recurrent
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.draft import Carried, Draft
from loopwise.streaming.emitter import ChunkEmitter, sizes
from loopwise.streaming.lengths import Lengths, unlimited
from loopwise.streaming.timeline import Span, Timeline, at_first, constant_count
from loopwise.streaming.tracks import Track

_GENERAL, _STEADY, _OPENING = range(3)  # The operands of a Steady.
_Past: TypeAlias = tuple[str, Value]  # The operator that keeps it, and the new frames.


class State(NamedTuple):
    source: str  # What it remembers, in the user's names.
    dtype: DType
    shape: tuple[int, ...]
    axis: int | None  # Set if it is the past of a History, which slides along this axis.
    growth: int = 0  # If it is a cache instead: the frames that each chunk adds along that axis.

    @staticmethod
    def of(value: Value) -> "State":
        """One that each chunk replaces, from the input that takes it."""
        return _state(value.name, value, None, 0)


class Growing(NamedTuple):
    """The symbols in the shapes of a native stream."""

    chunks: Symbol  # Those that have run.
    room: int  # No more than these ever run, if there is a cache.
    more: Dim  # `general` takes so many further chunks at once.
    runs: RunLengths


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
    growing: "Growing | None" = None
    running: Graph | None = None  # As `steady`, but for any number of chunks that `general` takes.

    @property
    def graphs(self) -> list[Graph]:
        paths = self.steady, self.general, self.running, self.opening
        return [*dict.fromkeys(filter(None, paths))]

    @property
    def runs(self) -> RunLengths:
        return self.growing.runs if self.growing else RunLengths()

    @property
    def symbols(self) -> list[Symbol]:
        """Those in the shapes of its graphs."""
        return [self.growing.chunks, *dims.symbols(self.growing.more)] if self.growing else []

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
        return at_first(dims.product((value.shape or ())[axes]))

    total = 0
    for node in graph.members:
        if node.op_type == "Conv":
            total += count(node.outputs[0]) * count(node.input(1), slice(1, None))
        elif node.op_type == "ConvTranspose":
            bursts = count(node.outputs[0]) // math.prod(node.get("strides", ()))
            taps = count(node.input(1)) // count(node.outputs[0], slice(1, 2))
            total += bursts * taps
        elif node.op_type == "MatMul":
            total += count(node.outputs[0]) * count(node.input(0), slice(-1, None))
        elif node.op_type == "Gemm":
            total += count(node.input(0)) * count(node.outputs[0], slice(1, None))
        elif isinstance(definition(node), Recurrent):
            total += count(node.input(0), slice(2)) * (count(node.input(1)) + count(node.input(2)))
        elif node.op_type == "Scan":
            axis = (node.get("scan_input_axes") or (0,))[-1]
            steps = at_first(sizes(node.input(len(node.operands) - 1))[axis])
            total += steps * _multiply_adds(*node.subgraphs)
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
        block = track.read(draft.block(line, delay))
        own = draft.first * line.frames - delay
        backlog = max(own, 0)
        if draft.first or backlog:
            whole = track.read(Span(own - backlog, backlog + line.frames, opening=True))
            room = backlog + sizes(block)[track.axis]
            block = draft.at_opening(
                *(draft.emit.window(each, track.axis, 0, room) for each in (whole, block))
            )
        return NewFrames(block, track.axis, replace(line, delay=delay), backlog)


def finish(draft: Draft, inputs: Mapping[str, int], results: Mapping[str, NewFrames]) -> ChunkModel:
    ports = {name: result.block for name, result in results.items()} | _progress(draft, results)
    nodes, carries = _live(draft, list(ports.values()))
    pasts: dict[_Past, State] = {}
    for node in nodes:
        if node.op_type in ("History", "Append"):
            key, state = _past_of(node), _past_state(draft, node)
            pasts[key] = max(state, pasts.get(key, state), key=lambda each: each.shape)
    states = [*(_state(carry.source, carry.now, None, 0) for carry in carries), *pasts.values()]
    outputs = {
        name: Output(axis, line.frames, line.delay or 0, unlimited(line.length), backlog)
        for name, (_, axis, line, backlog) in results.items()
    }
    length, is_native = draft.time.symbol, draft.pace.has_open_shapes
    # Native code then never runs a chunk with the end in it.
    is_prompt = all(dims.at_most(y.length, length * y.frames - y.delay) for y in outputs.values())
    meets_the_end = not (is_native and is_prompt and draft.chunk == 1)

    def graph(path: int) -> Graph:
        keeps_ends = (path != _STEADY or bool(draft.room), path != _STEADY and meets_the_end)
        return _Path(draft, states, carries, list(pasts), path, keeps_ends).write(nodes, ports)

    opened = draft.first + 1 if draft.first else 0
    runs = RunLengths(1, draft.pace.most_at_once, max(draft.settled, opened))
    return ChunkModel(
        graph(_GENERAL),
        graph(_STEADY),
        # One chunk later, even frames that no output needs are real, so a tile may mix them in.
        opened if draft.room else max(draft.warmup, draft.first) + 1,
        draft.chunk,
        inputs,
        outputs,
        states,
        draft.time.lengths(),
        opening=graph(_OPENING) if draft.first else None,
        first=draft.first,
        lead=draft.lead,
        growing=Growing(draft.before, draft.room or 0, draft.more, runs) if is_native else None,
    )


def _past_of(node: Node) -> _Past:
    return node.op_type, node.input(1)


def _past_state(draft: Draft, node: Node) -> State:
    block, axis = node.input(1), node.get("axis")
    if node.op_type == "History":
        return _state(block.name, block, axis, node.get("frames"))
    assert draft.room is not None
    growth = at_first(sizes(block)[axis]) // at_first(draft.at_once)
    return _state(block.name, block, axis, draft.room * growth)._replace(growth=growth)


def _state(source: str, like: Value, axis: int | None, frames: int) -> State:
    assert like.dtype is not None
    shape = (frames if at == axis else size for at, size in enumerate(sizes(like)))
    return State(source, like.dtype, tuple(map(constant_count, shape)), axis)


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
        pasts: Sequence[_Past],
        path: int,
        keeps_ends: tuple[bool, bool],
    ) -> None:
        """`keeps_ends` says whether it masks what lies before the start, and after the end."""
        self.path, self.carries, self.keeps_ends = path, carries, keeps_ends
        self.emit = emit = ChunkEmitter(
            Graph(replace(draft.graph.context, sizes=set()), draft.graph.name)
        )
        emit.take_inputs(draft.graph)
        emit.graph.inputs.append(emit.copies.setdefault(draft.frames, draft.frames.copy()))
        own = [Value(f"stream.state.{i}", s.dtype, s.shape) for i, s in enumerate(states)]
        emit.graph.inputs += own
        emit.copies.update(zip((carry.now for carry in carries), own, strict=False))
        self.pasts = dict(zip(pasts, own[len(carries) :], strict=True))
        self.nexts: dict[_Past, Value] = {}
        emit.symbols, emit.has_open_shapes = {draft.before: own[0]}, draft.emit.has_open_shapes

    def write(self, nodes: Sequence[Node], ports: Mapping[str, Value]) -> Graph:
        emit = self.emit
        for node in nodes:
            operands = emit.operands_of(node)
            if node.op_type == "Steady":
                results = [operands[self.path if self.path < len(operands) else _GENERAL]]
            elif node.op_type == "Edge":
                results = [self._edge(node, *operands)]
            elif node.op_type == "History":
                results = [self._window(node, *operands)]
            elif node.op_type == "Append":
                results = [self._cache(node, *operands)]
            else:
                results = [*emit.like(node, operands)]
            emit.copies.update(
                (v, copy) for v, copy in zip(node.outputs, results, strict=False) if copy
            )
        nexts = [emit.copy_of(carry.next) for carry in self.carries]
        nexts += [self.nexts[key] for key in self.pasts]
        for name, value in ports.items():
            emit.graph.add_output(emit.copy_of(value), Port(name))
        for index, value in enumerate(nexts):
            emit.graph.add_output(value, Port(f"stream.next.{index}"))
        remove_dead_code(emit.graph)
        return emit.graph

    def _edge(self, node: Node, x: Value | None, *rest: Value | None) -> Value | None:
        start, stop = (
            end if keeps else None for end, keeps in zip(rest, self.keeps_ends, strict=False)
        )
        if start and start.content is not None and dims.at_most(start.content.item(), 0):
            start = None
        return self.emit.like(node, [x, start, stop, *rest[2:]])[0] if start or stop else x

    def _window(self, node: Node, opened: Value | None, new: Value | None) -> Value:
        key, axis = _past_of(node), node.get("axis")
        frames = sizes(self.pasts[key])[axis]
        window, self.nexts[key] = self.emit.add(
            "History", [self.pasts[key], new], {"axis": axis, "frames": frames}, 2
        )
        if self.path == _OPENING and opened and new not in self.emit.graph.inputs:
            self.nexts[key] = self.emit.window(opened, axis, sizes(opened)[axis] - frames, frames)
        return self.emit.take(
            window, axis, frames - node.get("frames"), sizes(node.outputs[0])[axis]
        )

    def _cache(self, node: Node, opened: Value | None, *new_and_position: Value | None) -> Value:
        key = _past_of(node)
        given = (opened, 0) if self.path == _OPENING else new_and_position
        window, self.nexts[key] = self.emit.add(
            "Append", [self.pasts[key], *given], node.attributes, 2
        )
        return window
