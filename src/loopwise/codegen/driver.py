"""The stream protocol as native code: start-up, steady state, end, drain, and uneven pushes.

A stream's program computes one chunk. The driver collects frames until a chunk is full, chooses the
program's path, and hands on the frames that are real. Python drives a stream with `push_entries`,
which take any number of frames, and C with `chunk_entries`, which need no memory of open size.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TypeAlias

from loopwise.graph import Dim, Shape, Symbol, dims
from loopwise.graph.types import BOOL, INT64
from loopwise.kernel.loops import (
    Call,
    Compare,
    Copy,
    For,
    Function,
    If,
    Let,
    Local,
    Memory,
    Return,
    Statement,
    Store,
)
from loopwise.kernel.program import Program
from loopwise.kernel.scalar import Scalar, as_scalar
from loopwise.kernel.tensors import Buffer, Role
from loopwise.runtime.executable import FLUSH, MEASURE, MEASURE_FLUSH, RUN
from loopwise.runtime.state import CHUNKS, FRESH, LENGTH, WAITING, WRONG_LENGTH, StreamFacts
from loopwise.targets.target import ALIGNMENT

Code: TypeAlias = list[Statement]
Pointer: TypeAlias = tuple[Buffer, Dim]
Place: TypeAlias = tuple[Pointer | None, Dim, Dim]  # An array, its length, and one of its frames.


class Driver:
    """Its functions take the arena, weights and state, a workspace, and then the stream's arrays.

    The chunk being filled lies in the block of state. The workspace holds a table of numbers for
    the caller, the outputs of a run that go to the caller only in part, and the inputs of a run of
    many chunks.
    """

    def __init__(self, program: Program, blocks: Sequence[Buffer], compute: str) -> None:
        """`compute` names the function that runs `program`, given its controls."""
        assert program.protocol is not None
        self.program, self.protocol, self.compute = program, program.protocol, compute
        self.chunk, self.state = self.protocol.chunk, blocks[-1]
        self.workspace = Buffer(INT64, (), Role.OUTPUT)
        self.blocks = [*blocks, self.workspace]
        self.table_bytes = 8 * sum(max(y.rank, 2) for y in program.outputs)
        *staged, saved_bytes = program.staged
        self.most_at_once = self.protocol.most_at_once
        timed = [x for x in program.inputs if x.origin in self.protocol.input_axes]
        spare = [*program.outputs, *(timed if self.most_at_once > 1 else ())]
        sizes = (self.table_bytes, *(program.most(buffer.nbytes) for buffer in spare))
        *starts, workspace_bytes = accumulate(size + -size % ALIGNMENT for size in sizes)
        places: dict[Buffer, Pointer] = {
            buffer: (self.workspace, start) for buffer, start in zip(spare, starts, strict=True)
        }
        self.staged: list[Pointer] = [(self.state, offset) for offset in staged]
        self.spilled = [places[y] for y in program.outputs]
        self.gathered = list(map(places.get, program.inputs, self.staged))
        self.facts = StreamFacts(
            self.chunk,
            self.protocol.lead,
            self.protocol.latency,
            # A push runs straight into the caller's arrays only if all of its frames are real.
            max(self.protocol.warmup, *(-(-y.delay // y.frames) for y in self.protocol.outputs)),
            self.protocol.longest,
            self.protocol.lengths,
            self.protocol.input_axes,
            {
                y.origin: at.axis
                for y, at in zip(program.outputs, self.protocol.outputs, strict=True)
            },
            self.protocol.states,
            tuple(staged),
            program.most(program.arena_bytes),
            program.state_bytes,
            saved_bytes,
            workspace_bytes,
            self.protocol.capacity,
            self.protocol.prelude_bytes,
        )

    def for_one_chunk(self, port: Buffer) -> Shape:
        """The shape of an input or an output."""
        return tuple(dims.substitute(size, {self.protocol.controls.more: 0}) for size in port.shape)

    def push_entries(self) -> dict[str, Function]:
        """Before a push or a flush, its measure writes the outputs' shapes to the table."""
        frames, chunks, waiting = Symbol("frames"), Symbol("chunks"), Symbol("waiting")
        position = [self._load(chunks, CHUNKS), self._load(waiting, WAITING)]
        length = chunks * self.chunk + waiting - self.protocol.lead
        full = (waiting + frames) // self.chunk
        given, totals = self._given(chunks), self._totals(length)
        pushed = [a - b for a, b in zip(self._given(chunks + full), given, strict=True)]
        flushed = [dims.maximum(a - b, 0) for a, b in zip(totals, given, strict=True)]
        inputs, outputs = _starts(self.program.inputs), _starts(self.program.outputs)

        def take(turn: Dim, stop: Dim) -> Code:
            """The frames of chunk number `turn` of this push, up to frame `stop` of it."""
            start = turn * self.chunk - waiting
            first, place = dims.maximum(start, 0), dims.maximum(-start, 0)
            return self._take(inputs, frames, first, place, stop - place)

        singles: Dim = full
        if self.most_at_once > 1:  # Frames that wait are staged for a run of their own.
            singles = dims.maximum(dims.minimum(waiting, 1), self.protocol.settled - chunks)
            singles = dims.minimum(singles, full)
        run = Symbol("run", dims.ceil_div(full - singles, self.most_at_once))
        done = singles + run * self.most_at_once
        count = dims.minimum(full - done, self.most_at_once)
        first, size = done * self.chunk - waiting, count * self.chunk
        many = [
            *self._take(inputs, frames, first, 0, size, count),
            *self._step_and_give(chunks, done, pushed, count=count),
        ]
        turn, left = Symbol("turn", singles), (waiting + frames) % self.chunk
        is_steady = _is(waiting, 0) & _is(frames, self.chunk) & self._is_warm(chunks)
        direct = If(is_steady, [*self._step(inputs, outputs, chunks), Return(0)], [])
        push = [
            *self._take_timeless(inputs),
            *([] if any(y.backlog for y in self.protocol.outputs) else [direct]),
            For(turn, [*take(turn, self.chunk), *self._step_and_give(chunks, turn, pushed)]),
            *([For(run, many)] if self.most_at_once > 1 else []),
            *take(full, left),
            Store(Memory(self.state, WAITING), as_scalar(left)),
        ]
        turn = Symbol("turn", self._chunks_in_all(length) - chunks)
        flush = [
            *self._silence_from(waiting),
            For(turn, self._step_and_give(chunks, turn, flushed, length)),
        ]
        measure = [*self._require_room(length + frames), *self._report_shapes(pushed)]
        measure_flush = [*self._require_exact(length), *self._report_shapes(flushed)]
        pushing = [*self.blocks, *self.program.inputs, *self.program.outputs]
        flushing = [*self.blocks, *self.program.outputs]
        return {
            MEASURE: Function(pushing, [frames], [*position, *measure]),
            RUN: Function(pushing, [frames], [*position, *push], computes=True),
            MEASURE_FLUSH: Function(flushing, [], [*position, *measure_flush]),
            FLUSH: Function(flushing, [], [*position, *flush], computes=True),
        }

    def chunk_entries(self) -> dict[str, Function]:
        """Every array is one chunk long.

        `accept` takes the first `frames` frames of its inputs, which are the last if `ends` is 1.
        `step` runs one chunk, and writes the first and the count of each output's real frames to
        the table. `pending` gives 1 while an input that has ended leaves chunks to run.
        """
        frames, ends = Symbol("frames"), Symbol("ends", 2)
        chunks, length = Symbol("chunks"), Symbol("length")
        position = [self._load(chunks, CHUNKS), self._load(length, LENGTH)]
        inputs, outputs = _starts(self.program.inputs), _starts(self.program.outputs)
        longer, has_ended = chunks * self.chunk + frames, _is(ends, 1)
        accept = [
            If(has_ended, self._require_exact(longer), self._require_room(longer)),
            *self._take_timeless(inputs),
            *self._take(inputs, self.chunk, 0, 0, frames),
            If(has_ended, self._silence_from(frames), []),
            Store(Memory(self.state, LENGTH), as_scalar(longer)),
        ]
        is_pending = as_scalar(chunks) < as_scalar(self._chunks_in_all(length))

        def step(end: Dim | None) -> Code:
            ranges = self._real_frames(chunks, end)
            report = self._report(number for pair in ranges for number in pair)
            return [*self._step(self.staged, outputs, chunks, end), *report]

        nothing = self._report(n for y in self.protocol.outputs for n in (y.frames, 0))
        either = If(has_ended, [If(is_pending, step(length), nothing)], step(None))
        accepting = [*self.blocks, *self.program.inputs]
        stepping = [*self.blocks, *self.program.outputs]
        return {
            "accept": Function(accepting, [frames, ends], [*position, *accept]),
            "step": Function(stepping, [ends], [*position, either], computes=True),
            "pending": Function(self.blocks, [], [*position, If(is_pending, [Return(1)], [])]),
        }

    def _load(self, symbol: Symbol, word: int) -> Statement:
        return Let(symbol, Memory(self.state, word))

    def _report(self, numbers: Iterable[Dim]) -> Code:
        return [Store(Memory(self.workspace, at), as_scalar(n)) for at, n in enumerate(numbers)]

    def _report_shapes(self, counts: Sequence[Dim]) -> Code:
        return self._report(
            count if axis == timing.axis else size
            for y, timing, count in zip(
                self.program.outputs, self.protocol.outputs, counts, strict=True
            )
            for axis, size in enumerate(y.shape)
        )

    def _is_warm(self, chunks: Dim) -> Scalar:
        return as_scalar(chunks) >= as_scalar(self.facts.warmup)

    def _at_length(self, dim: Dim, length: Dim) -> Dim:
        return dims.substitute(dim, {self.protocol.length: length})

    def _totals(self, length: Dim) -> list[Dim]:
        """The frames of each output in all, for an input of that length."""
        sizes = (self._at_length(y.length, length) for y in self.protocol.outputs)
        return [dims.maximum(size, 0) * dims.minimum(length, 1) for size in sizes]

    def _chunks_in_all(self, length: Dim) -> Dim:
        needed: Dim = 0
        for total, y in zip(self._totals(length), self.protocol.outputs, strict=True):
            own = dims.maximum(dims.ceil_div(total + y.delay, y.frames), y.first + 1)
            own *= dims.minimum(total, 1)
            needed = dims.maximum(needed, own)
        return needed

    def _given(self, chunks: Dim) -> list[Dim]:
        """The real frames of each output in so many chunks, while the input goes on."""
        return [
            dims.maximum(chunks * y.frames - y.delay, 0)
            * (dims.is_less(y.first, chunks) if y.backlog else 1)
            for y in self.protocol.outputs
        ]

    def _real_frames(self, chunk: Dim, end: Dim | None, count: Dim = 1) -> list[tuple[Dim, Dim]]:
        """For each output: the first real frame in `count` chunks, and how many there are."""
        ranges = []
        for at, y in enumerate(self.protocol.outputs):
            backlog = y.backlog * dims.is_equal(chunk, y.first)
            size = y.frames * count
            size = size * dims.is_less(y.first, chunk + 1) + backlog if y.backlog else size
            early = y.delay - chunk * y.frames + backlog
            first = dims.minimum(dims.maximum(early, 0), size)
            stop = size if end is None else self._totals(end)[at] + early
            ranges.append((first, dims.maximum(dims.minimum(stop, size) - first, 0)))
        return ranges

    def _require_room(self, length: Dim) -> Code:
        longest = self.protocol.longest
        return [] if longest is None else [_refuse_if_negative(longest - length)]

    def _require_exact(self, length: Dim) -> Code:
        conditions = (self._at_length(each, length) for each in self.protocol.conditions)
        return [If(_is(length, 0), [], list(map(_refuse_if_negative, conditions)))]

    def _step(
        self,
        inputs: list[Pointer],
        outputs: list[Pointer],
        chunk: Dim,
        end: Dim | None = None,
        count: Dim = 1,
    ) -> Code:
        """Runs `count` chunks from number `chunk` on. `end` is the length of an ended input."""
        is_steady = dims.is_less(self.facts.warmup, chunk + 1) * dims.is_less(count, 2)
        real = self.chunk * count
        if end is not None:
            left = end + self.protocol.lead - chunk * self.chunk
            is_steady, real = 0, dims.minimum(dims.maximum(left, 0), self.chunk)
        is_fresh = Symbol("fresh", 2)
        controls = [chunk, is_steady, real, count - 1, 1 - is_fresh]
        pointers = [*_starts(self.blocks[:-1]), *inputs, *outputs]
        return [
            self._load(is_fresh, FRESH),
            Call(self.compute, pointers, controls, may_fail=True),
            Store(Memory(self.state, CHUNKS), as_scalar(chunk + count)),
            Store(Memory(self.state, FRESH), as_scalar(1)),
        ]

    def _step_and_give(
        self, first: Dim, turn: Dim, counts: Sequence[Dim], end: Dim | None = None, count: Dim = 1
    ) -> Code:
        """Runs the chunks that were taken, and adds their real frames to outputs `counts` long."""
        chunk, inputs = first + turn, self.staged if count == 1 else self.gathered
        code = self._step(inputs, self.spilled, chunk, end, count)
        places = [a - b for a, b in zip(self._given(chunk), self._given(first), strict=True)]
        for at, (start, real) in enumerate(self._real_frames(chunk, end, count)):
            y, timing = self.program.outputs[at], self.protocol.outputs[at]
            source: Place = self.spilled[at], timing.frames * count + timing.backlog, start
            code += _copy_frames(y, timing.axis, ((y, 0), counts[at], places[at]), source, real)
        return code

    def _take(
        self,
        inputs: Sequence[Pointer | None],
        length: Dim,
        first: Dim,
        place: Dim,
        frames: Dim,
        chunks: Dim = 1,
    ) -> Code:
        """Puts `frames` frames at `place` in a run of `chunks`, from inputs of `length` frames."""
        targets = self.staged if chunks == 1 else self.gathered
        return [
            statement
            for x, given, target in zip(self.program.inputs, inputs, targets, strict=True)
            if (axis := self.protocol.input_axes.get(x.origin)) is not None
            for statement in _copy_frames(
                x, axis, (target, self.chunk * chunks, place), (given, length, first), frames
            )
        ]

    def _take_timeless(self, inputs: list[Pointer]) -> Code:
        """The end of the input needs their latest values, and the prelude whether they are new."""
        code: Code = []
        differs, stale = Local(BOOL), Store(Memory(self.state, FRESH), as_scalar(0))
        for x, given, staged in zip(self.program.inputs, inputs, self.staged, strict=True):
            if x.origin not in self.protocol.input_axes:
                code.append(Compare(differs, staged, given, x.nbytes))
                code.append(If(differs, [Copy(staged, given, x.nbytes), stale], []))
        return code

    def _silence_from(self, frame: Dim) -> Code:
        return self._take([None] * len(self.staged), self.chunk, frame, frame, self.chunk - frame)


def _starts(buffers: Iterable[Buffer]) -> list[Pointer]:
    return [(buffer, 0) for buffer in buffers]


def _is(dim: Dim, number: int) -> Scalar:
    return as_scalar(dim).equals(number)


def _refuse_if_negative(dim: Dim) -> Statement:
    return If(as_scalar(dim) < 0, [Return(WRONG_LENGTH)], [])


def _copy_frames(like: Buffer, axis: int, target: Place, source: Place, count: Dim) -> Code:
    """Between arrays that differ from `like` only in their length. No source gives zeros."""
    frame_bytes = dims.product(like.shape[axis + 1 :]) * like.dtype.itemsize
    rows = dims.product(like.shape[:axis])

    def copy(row: Dim, frames: Dim) -> Statement:
        to, origin = (
            array and (array[0], array[1] + (row * length + first) * frame_bytes)
            for array, length, first in (target, source)
        )
        assert to is not None
        return Copy(to, origin, frames * frame_bytes)

    row = Symbol("row", rows * dims.minimum(count, 1))
    is_whole = _is(target[1] - count, 0) & _is(source[1] - count, 0)
    return [If(is_whole, [copy(0, rows * count)], [For(row, [copy(row, count)])])]
