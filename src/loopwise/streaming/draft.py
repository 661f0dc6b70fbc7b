"""A chunk graph while it is being written: its clock, its state and its edges."""

from dataclasses import dataclass, replace

import numpy as np

from loopwise.graph import Context, Dim, DType, Graph, Value
from loopwise.graph.types import INT64
from loopwise.ops.streaming import with_stream_operators
from loopwise.streaming.emitter import ChunkEmitter
from loopwise.streaming.errors import Refusal
from loopwise.streaming.lengths import TimeAxis, unlimited
from loopwise.streaming.timeline import Span, Timeline


@dataclass(slots=True)
class Carried:
    """A value that each chunk hands to the next. It starts as zeros."""

    source: str
    now: Value
    next: Value


class Draft:
    """The general and the steady graph in one. `Steady(general, steady)` marks a difference."""

    def __init__(self, context: Context, time: TimeAxis, chunk: int) -> None:
        own = replace(context, assumptions=None, sizes=set(), preserve=frozenset())
        self.graph = Graph(with_stream_operators(own))
        self.emit = emit = ChunkEmitter(self.graph)
        self.time = time
        self.chunk = chunk
        self.carries: list[Carried] = []
        self.warmup = 0  # The first chunk that is out of reach of the start.
        self.has_ends = True  # False while windows share frames, so that none is first or last.
        self._uncertain: dict[Dim, int] = {}

        self.frames = Value("stream.frames", INT64, ())
        chunks, received = (self.carry(name, INT64, ()) for name in ("chunks", "frames"))
        self.index = chunks.now
        chunks.next = emit.affine(chunks.now, offset=1)
        had_ended = emit("Less", received.now, emit.affine(chunks.now, chunk))
        real = emit("Where", had_ended, 0, emit.clamp(self.frames, 0, chunk))
        received.next = emit("Add", received.now, self.steady(real, emit.constant(chunk, INT64)))
        self.received = received.next
        self.has_ended = emit("Less", real, chunk)

    def carry(self, source: str, dtype: DType | None, shape: tuple[int, ...]) -> Carried:
        value = Value("", dtype, shape)
        self.carries.append(Carried(source, value, value))
        return self.carries[-1]

    def steady(self, general: Value, steady: Value) -> Value:
        return general if general is steady else self.emit("Steady", general, steady)

    def require_ends(self) -> None:
        if not self.has_ends:
            raise Refusal("depends on where the window starts or ends")

    def in_chunk(self, chunk: int, then: Value, otherwise: Value) -> Value:
        self.warmup = max(self.warmup, chunk + 1)
        chosen = self.emit.select(self.emit("Equal", self.index, chunk), then, otherwise)
        return self.steady(chosen, otherwise)

    def size(self, dim: Dim) -> Value:
        """The value of `dim`, if the input were to end with the frames received so far."""
        return self.emit.size(unlimited(dim), self.received)

    def certain(self, line: Timeline) -> Timeline:
        """Held back until it is known whether a frame lies before the end."""
        if line.length not in self._uncertain:
            self._uncertain[line.length] = self.time.uncertain(line.length, self.chunk)
        return line.at_least(self._uncertain[line.length])

    def positions(self, line: Timeline, span: Span) -> Value:
        """The numbers of the frames in `span`."""
        first = np.arange(span.start, span.stop, dtype=INT64)
        if span.opening:
            return self.emit.constant(first)
        return self.emit("Add", self.emit.affine(self.index, line.frames), first)

    def start_in(self, line: Timeline, span: Span) -> Value:
        """Where frame 0 lies, counted from the start of `span`."""
        self.warmup = max(self.warmup, line.first_chunk_from(span))
        if span.opening:
            return self.emit.constant(-span.start, INT64)
        return self.emit("Sub", -span.start, self.emit.affine(self.index, line.frames))

    def stop_in(self, line: Timeline, span: Span) -> Value:
        return self.emit("Add", self.start_in(line, span), self.size(line.length))
