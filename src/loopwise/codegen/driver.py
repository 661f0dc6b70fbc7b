"""The stream protocol as native code: start-up, steady state, end, drain, and uneven pushes.

A stream's program computes one chunk. The driver collects frames until a chunk is full, chooses the
program's path, and hands on the frames that are real. Python drives a stream with `push_entries`,
and C with the entries of `codegen/exported.py`.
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
from loopwise.kernel.tensors import Buffer, Role, extent
from loopwise.runtime.executable import FLUSH, MEASURE, MEASURE_FLUSH, RUN
from loopwise.runtime.state import CHUNKS, FRESH, WAITING, WRONG_LENGTH, StreamFacts
from loopwise.targets.target import ALIGNMENT

Code: TypeAlias = list[Statement]
Pointer: TypeAlias = tuple[Buffer, Dim]
Place: TypeAlias = tuple[Pointer | None, Dim, Dim]  # An array, its length, and one of its frames.
Places: TypeAlias = tuple[Sequence[Pointer | None], Dim, Dim]  # The same, for all inputs.
Room: TypeAlias = tuple[Dim, Dim]  # The length of an output, and where in it the frames start.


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
        self.runs = self.protocol.runs
        timed = [x for x in program.inputs if x.origin in self.protocol.input_axes]
        spare = [*program.outputs, *(timed if self.runs.most > 1 else ())]
        sizes = (self.table_bytes, *(program.most(buffer.nbytes) for buffer in spare))
        *offsets, workspace_bytes = accumulate(size + -size % ALIGNMENT for size in sizes)
        places: dict[Buffer, Pointer] = {
            buffer: (self.workspace, start) for buffer, start in zip(spare, offsets, strict=True)
        }
        self.staged: list[Pointer] = [(self.state, offset) for offset in staged]
        self.spilled = [places[y] for y in program.outputs]
        self.gathered = list(map(places.get, program.inputs, self.staged))
        # Each entry starts with `position`, which reads how far the stream has come.
        self.chunks, self.waiting = Symbol("chunks"), Symbol("waiting", self.chunk)
        self.position = [self.load(self.chunks, CHUNKS), self.load(self.waiting, WAITING)]
        self.length = self.chunks * self.chunk + self.waiting - self.protocol.lead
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

    def for_chunks(self, port: Buffer, count: int = 1) -> Shape:
        """The shape of an input or an output."""
        more = {self.protocol.controls.more: count - 1}
        return tuple(dims.substitute(size, more) for size in port.shape)

    def push_entries(self) -> dict[str, Function]:
        """Before a push or a flush, its measure writes the outputs' shapes to the table."""
        frames, chunks, length = Symbol("frames"), self.chunks, self.length
        pushed = self.new_frames(self.completed_by(frames))
        totals = zip(self._totals(length), self._given(chunks), strict=True)
        flushed = [dims.maximum(a - b, 0) for a, b in totals]
        inputs = starts(self.program.inputs)
        push = [
            *self.take_timeless(inputs),
            *self.directly(inputs, frames),
            *self.push(inputs, frames, [(count, 0) for count in pushed]),
        ]
        turn = Symbol("turn", self.chunks_left(length))
        flush = [
            *self.silence(self.staged, self.chunk, self.waiting),
            For(turn, self._step_and_give(turn, [(count, 0) for count in flushed], length)),
        ]
        measure = [*self.require_room(length + frames), *self._report_shapes(pushed)]
        measure_flush = [*self.require_exact(length), *self._report_shapes(flushed)]
        pushing = [*self.blocks, *self.program.inputs, *self.program.outputs]
        flushing = [*self.blocks, *self.program.outputs]
        return {
            MEASURE: Function(pushing, [frames], [*self.position, *measure]),
            RUN: Function(pushing, [frames], [*self.position, *push], computes=True),
            MEASURE_FLUSH: Function(flushing, [], [*self.position, *measure_flush]),
            FLUSH: Function(flushing, [], [*self.position, *flush], computes=True),
        }

    def completed_by(self, frames: Dim) -> Dim:
        """The chunks that are full once so many more frames have come."""
        return (self.waiting + frames) // self.chunk

    def new_frames(self, count: Dim, end: Dim | None = None) -> list[Dim]:
        """The real frames of each output in the next `count` chunks."""
        before, after = self._given(self.chunks), self._given(self.chunks + count)
        if end is not None:
            after = list(map(dims.maximum, before, map(dims.minimum, after, self._totals(end))))
        return [b - a for a, b in zip(before, after, strict=True)]

    def directly(self, inputs: list[Pointer], frames: Dim, *then: Statement) -> Code:
        """Returns after one usual run on the caller's own arrays, if that is all there is to do."""
        if any(y.backlog for y in self.protocol.outputs):
            return []
        usual, is_warm = self.runs.usual, as_scalar(self.chunks) >= as_scalar(self.facts.warmup)
        run = self._step(inputs, starts(self.program.outputs), self.chunks, None, usual)
        fits = equals(self.waiting, 0) & equals(frames, self.chunk * usual)
        return [If(fits & is_warm, [*run, *then, Return(0)], [])]

    def push(
        self, inputs: list[Pointer], frames: Dim, room: Sequence[Room], end: Dim | None = None
    ) -> Code:
        """Takes `frames` frames, and runs the chunks that they complete.

        With an `end`, it runs only those that an input of that length has left.
        """
        chunk, waiting, most = self.chunk, self.waiting, self.runs.most
        full = self.completed_by(frames)
        full = full if end is None else dims.minimum(full, self.chunks_left(end))

        def take(into: list[Pointer], size: Dim, turn: Dim, stop: Dim) -> Code:
            """From chunk number `turn` of this push on, until `into` has `stop` frames."""
            start = turn * chunk - waiting
            first, place = dims.maximum(start, 0), dims.maximum(-start, 0)
            code = self.copy_inputs((into, size, place), (inputs, frames, first), stop - place)
            if into is not self.staged and chunk > 1:
                code += self.copy_inputs((into, size, 0), (self.staged, chunk, 0), place)
            return code

        unsettled = dims.maximum(self.runs.settled - self.chunks, 0)
        turn = Symbol("turn", full if most == 1 else dims.minimum(unsettled, full))
        one = [*take(self.staged, chunk, turn, chunk), *self._step_and_give(turn, room, end)]
        code: Code = [For(turn, one)] if most == 1 or self.runs.settled else []
        if most > 1:
            run = Symbol("run", dims.ceil_div(full - extent(turn), most))
            done = extent(turn) + run * most
            count = dims.minimum(full - done, most)
            many = take(self.gathered, count * chunk, done, count * chunk)
            code.append(For(run, many + self._step_and_give(done, room, end, count)))
        left = (waiting + frames) % chunk
        if chunk > 1:
            code += take(self.staged, chunk, self.completed_by(frames), left)
            code.append(Store(Memory(self.state, WAITING), as_scalar(left)))
        return code

    def load(self, symbol: Symbol, word: int) -> Statement:
        return Let(symbol, Memory(self.state, word))

    def report(self, numbers: Iterable[Dim]) -> Code:
        return [Store(Memory(self.workspace, at), as_scalar(n)) for at, n in enumerate(numbers)]

    def _report_shapes(self, counts: Sequence[Dim]) -> Code:
        return self.report(
            count if axis == timing.axis else size
            for y, timing, count in zip(
                self.program.outputs, self.protocol.outputs, counts, strict=True
            )
            for axis, size in enumerate(y.shape)
        )

    def _at_length(self, dim: Dim, length: Dim) -> Dim:
        return dims.substitute(dim, {self.protocol.length: length})

    def _totals(self, length: Dim) -> list[Dim]:
        """The frames of each output in all, for an input of that length."""
        sizes = (self._at_length(y.length, length) for y in self.protocol.outputs)
        return [dims.maximum(size, 0) * dims.minimum(length, 1) for size in sizes]

    def chunks_left(self, length: Dim) -> Dim:
        """Those that have yet to run, once an input of that length has ended."""
        needed: Dim = 0
        for total, y in zip(self._totals(length), self.protocol.outputs, strict=True):
            own = dims.maximum(dims.ceil_div(total + y.delay, y.frames), y.first + 1)
            own *= dims.minimum(total, 1)
            needed = dims.maximum(needed, own)
        return dims.maximum(needed - self.chunks, 0)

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

    def require_room(self, length: Dim) -> Code:
        longest = self.protocol.longest
        return [] if longest is None else [_refuse_if_negative(longest - length)]

    def require_exact(self, length: Dim) -> Code:
        conditions = (self._at_length(each, length) for each in self.protocol.conditions)
        return [If(equals(length, 0), [], list(map(_refuse_if_negative, conditions)))]

    def _step(
        self,
        inputs: list[Pointer],
        outputs: list[Pointer],
        chunk: Dim,
        end: Dim | None = None,
        count: Dim = 1,
    ) -> Code:
        """Runs `count` chunks from number `chunk` on. `end` is the length of an ended input."""
        is_usual = dims.is_equal(count, self.runs.usual)
        is_steady = dims.is_less(self.facts.warmup, chunk + 1) * is_usual
        real = self.chunk * count
        if end is not None:
            left = end + self.protocol.lead - chunk * self.chunk
            is_steady, real = 0, dims.minimum(dims.maximum(left, 0), real)
        is_fresh = Symbol("fresh", 2)
        controls = [chunk, is_steady, real, count - 1, 1 - is_fresh]
        pointers = [*starts(self.blocks[:-1]), *inputs, *outputs]
        return [
            self.load(is_fresh, FRESH),
            Call(self.compute, pointers, controls, may_fail=True),
            Store(Memory(self.state, CHUNKS), as_scalar(chunk + count)),
            Store(Memory(self.state, FRESH), as_scalar(1)),
        ]

    def _step_and_give(
        self, turn: Dim, room: Sequence[Room], end: Dim | None = None, count: Dim = 1
    ) -> Code:
        """Runs the chunks that were taken, and adds their real frames to the outputs."""
        chunk, inputs = self.chunks + turn, self.staged if count == 1 else self.gathered
        code, given = self._step(inputs, self.spilled, chunk, end, count), self.new_frames(turn)
        for at, (start, real) in enumerate(self._real_frames(chunk, end, count)):
            y, timing, (size, first) = self.program.outputs[at], self.protocol.outputs[at], room[at]
            source: Place = self.spilled[at], timing.frames * count + timing.backlog, start
            code += _copy_frames(y, timing.axis, ((y, 0), size, first + given[at]), source, real)
        return code

    def copy_inputs(self, target: Places, source: Places, frames: Dim) -> Code:
        """Copies so many frames of each input that has time."""
        return [
            statement
            for x, to, origin in zip(self.program.inputs, target[0], source[0], strict=True)
            if (axis := self.protocol.input_axes.get(x.origin)) is not None
            for statement in _copy_frames(x, axis, (to, *target[1:]), (origin, *source[1:]), frames)
        ]

    def take_timeless(self, inputs: list[Pointer]) -> Code:
        """The end of the input needs their latest values, and the prelude whether they are new."""
        code: Code = []
        differs, stale = Local(BOOL), Store(Memory(self.state, FRESH), as_scalar(0))
        for x, given, staged in zip(self.program.inputs, inputs, self.staged, strict=True):
            if x.origin not in self.protocol.input_axes:
                code.append(Compare(differs, staged, given, x.nbytes))
                code.append(If(differs, [Copy(staged, given, x.nbytes), stale], []))
        return code

    def silence(self, inputs: list[Pointer], length: Dim, first: Dim) -> Code:
        zeros = [None] * len(inputs), length, first
        return self.copy_inputs((inputs, length, first), zeros, length - first)


def starts(buffers: Iterable[Buffer]) -> list[Pointer]:
    return [(buffer, 0) for buffer in buffers]


def equals(dim: Dim, number: int) -> Scalar:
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
    is_whole = equals(target[1] - count, 0) & equals(source[1] - count, 0)
    return [If(is_whole, [copy(0, rows * count)], [For(row, [copy(row, count)])])]
