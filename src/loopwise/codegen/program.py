"""Generates the module for a whole `Program`, and wraps its machine code as an `Executable`."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from loopwise.codegen.assembler import Assembler
from loopwise.codegen.driver import Driver
from loopwise.codegen.measuring import measure_function
from loopwise.codegen.module import Module
from loopwise.codegen.tiles import pointer_origins, share_of, tile_function
from loopwise.codegen.twins import CellKey
from loopwise.codegen.weights import WeightLayout
from loopwise.graph import Dim, Shape, Symbol, dims
from loopwise.graph.types import BOOL, INT64
from loopwise.kernel.loops import Call, For, Function, If, Let, Memory, Return, Statement, Store
from loopwise.kernel.program import Branch, Command, Kernel, Loop, Program, uses_threads
from loopwise.kernel.scalar import as_scalar
from loopwise.kernel.tensors import Buffer, Role, extent
from loopwise.progress import report_progress
from loopwise.runtime.executable import MEASURE, RUN, Executable, Slot
from loopwise.targets.target import Target

_LARGEST_CELL = 6  # A loop of up to this many kernels is one function, with no calls inside.


def generate(
    program: Program,
    conditions: Sequence[Dim],
    target: Target,
    flushes_denormals: bool = False,
    threads: int = 1,
) -> Executable:
    """The code is valid for the run-time sizes for which none of `conditions` is negative."""
    with Assembler(target, threads) as assembler:
        given = program, conditions, target, flushes_denormals
        return executable_of(ModuleGenerator(*given, take_piece=assembler.add), assembler)


def executable_of(generator: "ModuleGenerator", assembler: Assembler) -> Executable:
    assembler.add(generator.module.last_piece())
    program = generator.program
    sizes: list[Dim] = list(program.sizes)

    def slot(buffer: Buffer) -> Slot:
        shape = (n if isinstance(n, int) else ~sizes.index(n) for n in declared(buffer))
        return Slot(buffer.origin, buffer.dtype, tuple(shape))

    def declared(buffer: Buffer) -> Shape:
        return generator.driver.for_chunks(buffer) if generator.driver else buffer.shape

    return Executable(
        weights=generator.weights.take(),  # First, since other threads are still assembling.
        code=assembler.finish(),
        inputs=tuple(map(slot, program.inputs)),
        outputs=tuple(
            Slot(b.origin, b.dtype, dims.static(declared(b)) or (0,) * b.rank)
            for b in program.outputs
        ),
        messages=tuple(generator.messages),
        work=program.work,
        uses_threads=uses_threads(program.commands),
        stream=generator.driver.facts if generator.driver else None,
        shareable=program.shareable,
    )


class ModuleGenerator:
    def __init__(
        self,
        program: Program,
        conditions: Sequence[Dim],
        target: Target,
        flushes_denormals: bool = False,
        stream_entries: Callable[[Driver], Mapping[str, Function]] = Driver.push_entries,
        take_piece: Callable[[str], None] | None = None,
        weights: WeightLayout | None = None,
    ) -> None:
        self.weights = weights or WeightLayout(program, shares_tables=True)
        self._lookups: list[Statement] = []  # Of the large tables that the next command reads.
        self.program = program
        self.module = Module(target, flushes_denormals, take_piece)
        self.messages: list[str] = []
        self.blocks = {
            Role.SCRATCH: Buffer(BOOL, (program.arena_bytes,), Role.SCRATCH),
            Role.CONSTANT: Buffer(INT64, (self.weights.block_bytes // 8,), Role.CONSTANT),
        }
        if program.protocol:
            self.blocks[Role.STATE] = Buffer(INT64, (program.state_bytes // 8,), Role.STATE)
        self.buffers = [*self.blocks.values(), *program.inputs, *program.outputs]
        self.symbols = [*program.sizes, *program.controls]  # Those that have a value here.
        self.part = Symbol("part")
        self._twins: dict[Hashable, tuple[str, list[int]]] = {}  # A function, and its sizes.
        self.driver: Driver | None = None
        if program.protocol:
            compute = self.module.add_kernel(self._run())
            self.driver = Driver(program, list(self.blocks.values()), compute)
            entries = stream_entries(self.driver)
        else:
            entries = {RUN: self._run(), MEASURE: measure_function(program, conditions)}
        for name, entry in entries.items():
            self.module.add_entry(name, entry)

    def _run(self) -> Function:
        program, body = self.program, list[Statement]()
        if program.turn:
            flag = Memory(self.blocks[Role.SCRATCH], program.arena_bytes - 1)
            body += [Let(program.turn, flag.to(INT64)), Store(flag, ~flag)]
            self.symbols.append(program.turn)
        body += self._block(program.commands)
        return Function(self.buffers, [*program.sizes, *program.controls], body, computes=True)

    def _pointer(self, buffer: Buffer, element: Dim = 0) -> tuple[Buffer, Dim]:
        base = self.blocks.get(buffer.role, buffer)
        return base, self._offset(buffer) + element * buffer.dtype.itemsize

    def _offset(self, buffer: Buffer) -> Dim:
        if buffer in self.weights.rows:
            distance, directory = Symbol("table"), self.blocks[Role.CONSTANT]
            self._lookups.append(Let(distance, Memory(directory, self.weights.rows[buffer])))
            return distance
        if buffer.role is Role.CONSTANT:
            return self.weights.offsets[buffer]
        copy = self.part * self.program.own_bytes if buffer in self.program.own else 0
        return self.program.offsets.get(buffer, 0) + copy

    def _block(self, commands: Sequence[Command]) -> list[Statement]:
        statements: list[Statement] = []
        for command in commands:
            statement = self._command(command)
            statements += [*self._lookups, statement]
            self._lookups.clear()
        return statements

    def _call(self, cell: Sequence[Kernel], step: Symbol | None = None) -> Statement:
        report_progress("generate")
        origins = pointer_origins(cell, step)
        key = CellKey(cell, step, origins)
        if (twin := self._twins.get(key.facts)) is None:
            function = tile_function(cell, step, origins)
            twin = self.module.add_kernel(function), [key.numbers[n] for n in function.sizes]
            self._twins[key.facts] = twin
        name, sizes = twin
        pointers = [self._pointer(*origin) for origin in origins.items()]
        threads = cell[0].sharing.threads if cell[0].sharing else None
        return Call(name, pointers, [key.atoms[number] for number in sizes], threads)

    def _body(self, loop: Loop[Command]) -> list[Statement]:
        self.symbols.append(loop.counter)
        body = self._block(loop.body)
        self.symbols.pop()
        return body

    def _shared(self, loop: Loop[Command]) -> Statement:
        """A function that takes a share of the trips."""
        parts, sizes = Symbol("parts"), list(self.symbols)
        first, count = share_of(extent(loop.counter), self.part, parts)
        turn = Symbol("turn", count)
        trips = For(turn, [Let(loop.counter, as_scalar(first + turn)), *self._body(loop)])
        name = self.module.add_kernel(Function(self.buffers, sizes, [trips], (self.part, parts)))
        return Call(name, [(buffer, 0) for buffer in self.buffers], list(sizes), loop.threads)

    def _command(self, command: Command) -> Statement:
        if isinstance(command, Kernel):
            return self._call([command])
        if isinstance(command, Loop) and command.threads:
            return self._shared(command)
        if isinstance(command, Loop):
            cell = [each for each in command.body if isinstance(each, Kernel) and not each.sharing]
            if 0 < len(cell) == len(command.body) <= _LARGEST_CELL and not command.is_parallel:
                return self._call(cell, command.counter)
            return For(command.counter, self._body(command))
        if isinstance(command, Branch):
            flag = Memory(*self._pointer(command.condition))
            return If(flag, self._block(command.if_true), self._block(command.if_false))
        self.messages.append(command.message)
        return Return(len(self.messages))
