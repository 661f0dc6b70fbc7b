"""A chunk graph while it is being written: its clock, its state and its edges."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from loopwise.graph import Context, Dim, DType, Graph, Shape, Symbol, Value
from loopwise.graph.types import INT64
from loopwise.ops.streaming import with_stream_operators
from loopwise.streaming.emitter import ChunkEmitter
from loopwise.streaming.errors import Refusal
from loopwise.streaming.lengths import TimeAxis, unlimited
from loopwise.streaming.timeline import Span, Timeline, at_first, counted_from_the_end


@dataclass(slots=True)
class Carried:
    """A value that each chunk hands to the next. It starts as zeros."""

    source: str
    now: Value
    next: Value


class Pace(NamedTuple):
    """How the input is cut into chunks, and how the stream starts."""

    chunk: int
    catches_up: bool  # Otherwise a frame that must wait at the start delays all that follow it.
    first: int = 0  # This chunk does the work of all those before it, whose results are dropped.
    lead: int = 0  # Frames of chunk 0 that come before the input.
    room: int | None = None  # With a capacity: the most chunks that may run, until all is out.
    has_open_shapes: bool = False  # Attention reads only the frames held, and not the whole room.
    most_at_once: int = 1  # Chunks in one run of the graph.
    always_most: bool = False  # Otherwise their number is a symbol.


class Draft:
    """All the graphs of a stream in one. `Steady(general, steady, opening)` marks a difference."""

    def __init__(
        self, context: Context, time: TimeAxis, pace: Pace, before: Symbol | None = None
    ) -> None:
        own = replace(context, assumptions=None, sizes=set(), preserve=frozenset())
        self.graph = Graph(with_stream_operators(own))
        self.emit = emit = ChunkEmitter(self.graph)
        self.time = time
        self.pace, chunk = pace, pace.chunk
        self.chunk, self.catches_up, self.first, self.lead, self.room = pace[:5]
        self.before = before or Symbol("chunks")  # The number of the first chunk of a run.
        is_fixed = pace.always_most or pace.most_at_once == 1
        # The chunks that follow it there.
        most = pace.most_at_once - 1
        self.more: Dim = most if is_fixed else Symbol("more", most=most)
        self.at_once = self.more + 1
        self.awaited = 0  # The least `first` with which this draft is right.
        self.carries: list[Carried] = []
        self.warmup = 0  # The first chunk that is out of reach of the start.
        self.settled = 0  # Chunks before this one each need a run of their own.
        self.has_ends = True  # False while windows share frames, so that none is first or last.
        self._uncertain: dict[Dim, int] = {}

        self.frames = Value("stream.frames", INT64, ())
        chunks, received = (self.carry(name, INT64, ()) for name in ("chunks", "frames"))
        self.index = chunks.now
        emit.symbols[self.before] = self.index
        emit.has_open_shapes = pace.has_open_shapes
        chunks.next = emit("Add", chunks.now, emit.scalar(self.at_once))
        had_ended = emit("Less", received.now, emit.affine(chunks.now, chunk))
        whole = emit.scalar(chunk * self.at_once)
        real = emit("Where", had_ended, 0, emit.clamp(self.frames, 0, whole))
        received.next = emit("Add", received.now, self.steady(real, whole))
        self.received = emit.affine(received.next, offset=-self.lead)
        self.has_ended = emit("Less", real, whole)

    def carry(self, source: str, dtype: DType | None, shape: Shape) -> Carried:
        value = Value("", dtype, shape)
        self.carries.append(Carried(source, value, value))
        return self.carries[-1]

    def steady(self, general: Value, steady: Value) -> Value:
        """With a capacity, the steady path too may be near the start."""
        return general if general is steady or self.room else self.emit("Steady", general, steady)

    def require_ends(self) -> None:
        if not self.has_ends:
            raise Refusal("depends on where the window starts or ends")

    def in_chunk(self, chunk: int, then: Value, otherwise: Value) -> Value:
        self.warmup, self.settled = max(self.warmup, chunk + 1), max(self.settled, chunk + 1)
        chosen = self.emit.select(self.emit("Equal", self.index, chunk), then, otherwise)
        return self.steady(chosen, otherwise)

    def at_opening(self, then: Value, otherwise: Value) -> Value:
        """`then` in chunk `first`. It is computed from opening spans."""
        if not self.first:
            return self.in_chunk(0, then, otherwise)
        return self.emit("Steady", otherwise, otherwise, then)

    def due(self, line: Timeline) -> int:
        """The delay at which to compute the frames of `line` once and for all."""
        if not self.catches_up or line.due == (line.delay or 0):
            return line.due
        self.awaited = max(self.awaited, line.ready)
        return line.delay or 0

    def opening(self, line: Timeline, delay: int) -> Span:
        """The frames that chunk `first` computes in a way of its own. There may be none."""
        start, stop = -max(delay, 0), -delay + (self.first + 1) * line.frames * bool(self.first)
        return Span(start, stop - start, opening=True)

    def size(self, dim: Dim) -> Value:
        """The value of `dim`, if the input were to end with the frames received so far."""
        return self.emit.formula(unlimited(dim), {self.time.symbol: self.received})

    def certain(self, line: Timeline) -> Timeline:
        """Held back until it is known whether a frame lies before the end."""
        if line.length not in self._uncertain:
            self._uncertain[line.length] = self.time.uncertain(line.length, self.chunk, self.lead)
        return line.at_least(self._uncertain[line.length])

    def block(self, line: Timeline, delay: int) -> Span:
        """The frames that are new in a run."""
        return line.block(delay, self.at_once)

    def from_the_start(self, line: Timeline, span: Span) -> Span:
        """`span`, and all frames before it. The result is never empty."""
        assert self.room is not None
        first = min(at_first(span.stop) - 1, 0)
        if span.opening:
            return span.between(first, span.stop)
        start = first - self.before * line.frames
        if self.pace.has_open_shapes:
            return span.between(start, span.stop)
        return Span(start, span.stop - first + (self.room - 1) * line.frames)

    def number_of(self, line: Timeline, span: Span) -> Dim:
        """The number of the first frame of `span`."""
        return span.start if span.opening else span.start + self.before * line.frames

    def positions(self, line: Timeline, span: Span) -> Value:
        """The numbers of the frames in `span`."""
        if line.origin != 0 and not span.opening:
            raise counted_from_the_end()
        return self.emit.numbers(self.number_of(line, span), span.size)

    def start_in(self, line: Timeline, span: Span) -> Value:
        """Where frame 0 lies, counted from the start of `span`."""
        if not self.room:
            self.warmup = max(self.warmup, line.first_chunk_from(span))
        return self.emit.scalar(-self.number_of(line, span))

    def stop_in(self, line: Timeline, span: Span) -> Value:
        """Where the last frame ends, counted from the start of `span`."""
        # Without a graph of its own, the opening runs in each chunk, and must not read junk there.
        span = span if self.first else span._replace(opening=False)
        return self.emit("Add", self.start_in(line, span), self.size(line.length))
