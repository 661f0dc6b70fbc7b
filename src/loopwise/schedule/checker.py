"""Checks a `Program` by running it on stamps instead of numbers. It ignores how it was planned.

Each cell of memory records which buffer wrote it last, and when. A loop takes its first two trips
and its last, a stream takes two chunks, and both sides of a branch run.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array, Dim, Symbol, dims
from loopwise.kernel.program import Branch, Command, Fail, Kernel, Loop, Program, blocks, kernels
from loopwise.kernel.scalar import walk
from loopwise.kernel.tensors import Access, Buffer, Load, Role, extent, loads

_TICK = 1 << 32  # A stamp is the time in ticks, plus the number of the buffer.
_DEEPEST_REPEAT = 3  # Loops around more levels than this take one trip.
_MOST_BYTES = 32 << 20  # A check needs several times the memory of the run itself.


class ProgramError(AssertionError):
    """A fault in the compiler, never in a model."""


class _Place(NamedTuple):
    """The elements of a buffer that an access covers: a strided box, or a list."""

    first: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    elements: Array | None = None

    def ends(self) -> tuple[int, int]:
        if self.elements is not None:
            return self.elements.min(), self.elements.max()
        moves = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = (sum(pick(move, 0) for move in moves) for pick in (min, max))
        return self.first + low, self.first + high

    def _view(self, cells: Array) -> Array:
        row, cell = cells.strides
        strides = (*(stride * row for stride in self.strides), cell)
        shape = (*self.shape, cells.shape[1])
        return np.ndarray(shape, cells.dtype, cells, self.first * row, strides)

    def get(self, cells: Array) -> Array:
        return self._view(cells) if self.elements is None else cells[self.elements]

    def put(self, cells: Array, stamp: int) -> None:
        if self.elements is None:
            self._view(cells)[...] = stamp
        else:
            cells[self.elements] = stamp


def check_program(program: Program, sizes: Mapping[Symbol, int] | None = None) -> None:
    """Raise `ProgramError` if a run at the run-time `sizes` could go wrong in memory."""
    runs = _runs(program)
    checker = _Checker(program, {**(sizes or {}), **runs[-1]})
    for controls in runs:
        checker.run(controls)


def check_if_small(program: Program, sizes: Mapping[Symbol, int]) -> None:
    needs = [program.arena_bytes, program.state_bytes, *(each.nbytes for each in program.outputs)]
    if dims.evaluate(dims.total(needs), {**sizes, **_runs(program)[-1]}) <= _MOST_BYTES:
        check_program(program, sizes)


def _runs(program: Program) -> list[dict[Symbol, int]]:
    """The controls of a few runs in a row. The last needs the most memory."""
    if program.protocol is None:
        return [{}]
    protocol, (usual, most, settled) = program.protocol, program.protocol.runs
    runs = [(0, 0, 0, 0, 1), (1, 1, 1, usual - 1, 0)]
    chunk = max(settled, 1 + usual)
    if most > 1 and chunk + 1 < (protocol.most_chunks or math.inf):
        runs.append((chunk, 0, 2, max(usual - 1, 1), 0))
    return [dict(zip(protocol.controls, run, strict=True)) for run in runs]


class _Checker:
    def __init__(self, program: Program, sizes: Mapping[Symbol, int]) -> None:
        self.program, self.values = program, dict(sizes)
        self.time = self.run_start = 0
        self.unit = min((b.dtype.itemsize for b in program.offsets if b.role.is_private), default=1)
        self.memories = {
            role: np.zeros(self.number(size) // self.unit, np.int64)
            for role, size in (
                (Role.SCRATCH, program.arena_bytes),
                (Role.STATE, program.state_bytes),
            )
        }
        self.cells: dict[Buffer, Array] = {}  # One row for each element.
        self.numbers: dict[Buffer, int] = {}
        self.written: dict[Buffer, int] = {}  # When, most recently.
        self.needed: dict[Buffer, Array] = {}  # The state that a repeated run would need.
        self.spoiler: Kernel | None = None
        self.guarded: set[Symbol] = set()  # Counters whose later trips a branch may never reach.
        self.counters: list[Symbol] = []
        self.loads: dict[Kernel, list[tuple[Load, bool]]] = {}
        for buffer in program.offsets:
            if buffer.role is Role.STATE:
                self.cells_of(buffer)[...] = self.stamp(buffer)

    def number(self, dim: Dim) -> int:
        return int(dims.evaluate(dim, self.values))

    def stamp(self, buffer: Buffer) -> int:
        return self.time * _TICK + self.numbers.setdefault(buffer, len(self.numbers) + 1)

    def is_foreign(self, stamps: Array, buffer: Buffer) -> Array:
        return np.asarray(stamps & (_TICK - 1) != self.stamp(buffer) % _TICK)

    def cells_of(self, buffer: Buffer) -> Array:
        if buffer not in self.cells:
            count = self.number(dims.product(buffer.shape))
            if buffer.role.is_private:
                memory, width = self.memories[buffer.role], buffer.dtype.itemsize // self.unit
                start = self.number(self.program.offsets[buffer]) // self.unit
                if start < 0 or start + count * width > len(memory):
                    raise ProgramError(f"The buffer of {buffer.origin} is out of bounds.")
                self.cells[buffer] = memory[start : start + count * width].reshape(count, width)
            else:
                self.cells[buffer] = np.zeros((count, 1), np.int64)
        return self.cells[buffer]

    def run(self, controls: dict[Symbol, int]) -> None:
        self.values |= controls
        self.cells = {b: cells for b, cells in self.cells.items() if b.role is Role.STATE}
        self.run_start, self.needed, self.spoiler = self.time, {}, None
        for cells in (self.memories[Role.SCRATCH], *map(self.cells_of, self.program.outputs)):
            cells[...] = 0
        for cache in (each for each in self.program.outputs if each.role is Role.CACHE):
            self.cells_of(cache)[...] = self.stamp(cache)
        if self.block(self.program.commands):
            for output in self.program.outputs:
                if self.is_foreign(self.cells_of(output), output).any():
                    raise ProgramError(f'Some of the output "{output.origin}" is never written.')

    def block(self, commands: Sequence[Command]) -> bool:
        """Whether the run can get to its end."""
        start = self.time
        for command in commands:
            if isinstance(command, Fail):
                if self.spoiler:
                    raise ProgramError(f"{_name(self.spoiler)} spoils state before a check.")
                return False
            if isinstance(command, Kernel):
                self.kernel(command, start)
            elif not (self.loop(command) if isinstance(command, Loop) else self.branch(command)):
                return False
        return True

    def branch(self, branch: Branch[Command]) -> bool:
        if self.is_foreign(self.cells_of(branch.condition), branch.condition).any():
            raise ProgramError(f"The condition of {branch.condition.origin} is not there to read.")
        outer, self.guarded = self.guarded, set(self.counters)
        ends = [self.block(branch.if_true), self.block(branch.if_false)]
        self.guarded = outer
        return any(ends)

    def loop(self, loop: Loop[Command]) -> bool:
        count, start = self.number(extent(loop.counter)), self.time
        trips = [0, 1, count - 1] if _depth(loop.body) < _DEEPEST_REPEAT else [0]
        self.counters.append(loop.counter)
        ends, done = True, 0
        for trip in (*dict.fromkeys(trip for trip in trips if 0 <= trip < count), count):
            if trip > done:
                self.skip_trips(loop, start)
            self.values[loop.counter], done = trip, trip + 1
            if trip < count and not (ends := self.block(loop.body)):
                break
        self.counters.pop()
        return ends

    def skip_trips(self, loop: Loop[Command], start: int) -> None:
        """Stand in for the skipped trips, which fill each buffer that `loop` moves along."""
        targets = (target for kernel in kernels(loop.body) for target in kernel.targets)
        moving = {
            self.meaning(t): t for t in targets if loop.counter in dims.symbols(t.position[0])
        }
        for buffer, target in moving.items():
            cells = self.cells_of(_buffer(target))
            if (self.is_foreign(cells, buffer) & (cells >= (start + 1) * _TICK)).any():
                raise ProgramError(f"What a trip leaves in {buffer.origin} is overwritten.")
        for buffer, target in moving.items():
            self.cells_of(_buffer(target))[...] = self.stamp(buffer)

    def meaning(self, access: Load) -> Buffer:
        return self.program.scratch_in_outputs.get(access) or _buffer(access)

    def locate(self, kernel: Kernel, access: Load) -> _Place | None:
        """The elements that an access covers, or None if it does not happen."""
        buffer, address = _buffer(access), access.position[0]
        axes = [symbol for symbol in dims.symbols(address) if symbol not in self.values]
        shape = tuple(self.number(extent(axis)) for axis in axes)
        if min(shape, default=1) <= 0:
            return None

        def at(position: Sequence[object]) -> Array:
            return dims.evaluate(address, self.values | dict(zip(axes, position, strict=True)))  # type: ignore[no-any-return]

        if _is_linear(address, set(axes)):
            first, *steps = (int(at([a is b for a in axes])) for b in (None, *axes))
            place = _Place(first, shape, tuple(step - first for step in steps))
        elif buffer.role is Role.CONSTANT:  # Packed weights are large, and read from end to end.
            place = _Place(0, elements=at([np.array([0, size - 1]) for size in shape]))
        else:
            place = _Place(0, elements=at(np.indices(shape, sparse=True)))
        low, high = place.ends()
        if low < 0 or high >= self.number(dims.product(buffer.shape)):
            if access.args or not self.guarded.isdisjoint(dims.symbols(address)):
                return None  # A check or a branch on data stands in the way.
            raise ProgramError(f"{_name(kernel)} goes out of bounds in {buffer.origin}.")
        return place

    def kernel(self, kernel: Kernel, trip_start: int) -> None:
        if any(self.number(extent(axis)) <= 0 for axis in kernel.loops):
            return
        if kernel not in self.loads:
            self.loads[kernel] = [
                (load, fold is not None)
                for load, fold in loads(kernel.sources)
                if not fold or all(self.number(extent(axis)) > 0 for axis in fold.axes)
            ]
        reads = []
        for load, is_folded in self.loads[kernel]:
            place = self.locate(kernel, load)
            if place and _buffer(load).role not in (Role.INPUT, Role.CONSTANT):
                self.read(kernel, load, place, trip_start)
                reads.append((load, place, is_folded))
        self.time += 1
        for target in kernel.targets:
            if place := self.locate(kernel, target):
                self.write(kernel, target, place)
        for load, place, is_folded in reads:
            cells = self.cells_of(_buffer(load))
            is_hit = (cells if load.args else place.get(cells)).max() >= self.time * _TICK
            if is_hit and (is_folded or not self.loads_before_store(kernel, load)):
                raise ProgramError(f"{_name(kernel)} overwrites what it has still to read.")

    def read(self, kernel: Kernel, load: Load, place: _Place, trip_start: int) -> None:
        buffer, cells = self.meaning(load), self.cells_of(_buffer(load))
        if load.args:  # Data chooses the elements, so all that the buffer wrote must be intact.
            since = (self.written.get(buffer, -1) + 1) * _TICK
            wrong = self.is_foreign(cells, buffer) & (cells >= since)
        else:
            stamps = place.get(cells)
            wrong = self.is_foreign(stamps, buffer)
            if buffer in kernel.inherited and stamps.max() >= (trip_start + 1) * _TICK:
                raise ProgramError(f"{_name(kernel)} reads the state {buffer.origin} too late.")
            if buffer.role is Role.STATE and stamps.max() < (self.run_start + 1) * _TICK:
                place.put(self.needed.setdefault(buffer, np.zeros_like(cells)), 1)
        if wrong.any():
            fault = "is overwritten" if buffer in self.written else "is not yet written"
            raise ProgramError(f"{_name(kernel)} reads {buffer.origin}, some of which {fault}.")

    def write(self, kernel: Kernel, target: Load, place: _Place) -> None:
        buffer, cells = self.meaning(target), self.cells_of(_buffer(target))
        if buffer.role in (Role.INPUT, Role.CONSTANT):
            raise ProgramError(f"{_name(kernel)} writes to a feed or to weights.")
        if target.args:
            if self.is_foreign(cells, buffer).all():
                raise ProgramError(f"{_name(kernel)} updates {buffer.origin}, which is not there.")
            place = _Place(0, (len(cells),), (1,))
        if buffer in self.needed and place.get(self.needed[buffer]).any():
            self.spoiler = kernel
        place.put(cells, self.stamp(buffer))
        self.written[buffer] = self.time

    def loads_before_store(self, kernel: Kernel, load: Load) -> bool:
        """Whether a store to the very place of `load` is computed from it."""
        ours = self.cells_of(_buffer(load))
        for target, value in kernel.stores:
            theirs = self.cells_of(_buffer(target))
            is_same = (ours.ctypes.data, ours.strides) == (theirs.ctypes.data, theirs.strides)
            is_there = target.position == load.position and len(target.args) == len(load.args)
            if is_same and is_there and (kernel.ordered or not load.args) and load in walk([value]):
                return True
        return False


def _buffer(load: Load) -> Buffer:
    if not isinstance(load, Access):
        raise ProgramError(f"A load of {load.tensor.origin} has no address.")
    return load.buffer


def _name(kernel: Kernel) -> str:
    return f"The kernel of {', '.join(kernel.origins)}"


def _is_linear(address: Dim, axes: set[Symbol]) -> bool:
    for monomial in address.terms if isinstance(address, dims.Expr) else ():
        moving = [atom for atom in monomial if not axes.isdisjoint(dims.symbols(atom))]
        if len(moving) > 1 or any(atom not in axes for atom in moving):
            return False
    return True


def _depth(commands: Sequence[Command]) -> int:
    """How many levels of loops there are."""
    inner = (isinstance(each, Loop) + _depth(block) for each in commands for block in blocks(each))
    return max(inner, default=0)
