"""Puts the measured tallies beside the programs and the machine's limits."""

import math
from collections.abc import Iterator, Mapping, Sequence

from loopwise.codegen.probes import AMOUNTS, CALLS, TICKS, CallSite
from loopwise.graph import Array, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel.program import Kernel, Loop, flatten, kernels
from loopwise.kernel.tensors import Buffer
from loopwise.schedule.listing import is_in_place
from loopwise.schedule.memory.arena import buffers_of
from loopwise.targets.target import Target
from loopwise.tools.explain import arena, work
from loopwise.tools.explain import peaks as limits
from loopwise.tools.explain.recorder import Build
from loopwise.tools.explain.records import KernelTiming, Machine, NestAxis, Stage


def findings(
    tallies: Mapping[Build, Array], target: Target
) -> tuple[Machine, tuple[Stage, ...], tuple[KernelTiming, ...]]:
    paths = [_SteadyCommands(build, rows) for build, rows in tallies.items()]
    tick = 1 / limits.ticks_per_second(target)
    empty = [rows[-1, TICKS] / rows[-1, CALLS] for rows in tallies.values()]
    working_set = sum(path.working_set() for path in paths)
    machine = Machine(
        target.name,
        target.cpu,
        limits.multiply_adds_per_second(target, FLOAT32, "fma"),
        working_set,
        limits.bytes_per_second(target, working_set),
        float(min(empty, default=0)) * tick,
    )
    timed = [k for at, path in enumerate(paths) for k in path.timed(at, target, machine, tick)]
    timed.sort(key=lambda kernel: (-kernel.lost_seconds, -kernel.seconds))
    return machine, tuple(path.stage() for path in paths), tuple(timed)


class _SteadyCommands:
    """The commands of a build, without those for the start and the end of a stream."""

    def __init__(self, build: Build, tallies: Array) -> None:
        self.build, self.program = build, build.program
        rows = list(zip(build.sites, tallies, strict=False))
        ran = {kernel for site, row in rows if row[AMOUNTS] for kernel in site.kernels}
        self.commands = [
            command
            for command in self.program.commands
            if not (self.program.controls and ran.isdisjoint(kernels([command])))
        ]
        self.kernels = set(kernels(self.commands))
        self.rows = [(site, row) for site, row in rows if self.kernels.intersection(site.kernels)]
        self.positions = {k: at for at, (site, _) in enumerate(self.rows) for k in site.kernels}

    def size(self, dim: dims.Dim) -> int:
        return work.size_at(dim, self.build.sizes)

    def stage(self) -> Stage:
        program, build = self.program, self.build
        blocks = arena.allocations(program, self.commands, self.positions, build.sizes)
        return Stage(
            tuple(build.passes),
            tuple(build.loops),
            kernels=len(self.kernels),
            inplace=sum(is_in_place(program, kernel) for kernel in self.kernels),
            arena_bytes=self.size(program.arena_bytes),
            weight_bytes=build.program.weight_bytes,
            state_bytes=program.state_bytes if program.controls else 0,
            allocations=tuple(blocks),
            live_bytes=tuple(arena.live_bytes(blocks, len(self.rows))),
        )

    def working_set(self) -> int:
        """The memory that a run touches. Of a table it may be just the rows that it looks up."""
        places: dict[object, int] = {}
        for kernel in self.kernels:
            for buffer in buffers_of(kernel):
                place = self._place(buffer)
                places[place] = max(places.get(place, 0), self.size(buffer.nbytes))
        program = self.program
        private = self.size(program.arena_bytes) + program.state_bytes + program.weight_bytes
        ports = sum(self.size(buffer.nbytes) for buffer in (*program.inputs, *program.outputs))
        touched = sum(row[AMOUNTS + 2] for _, row in self.rows)
        return int(min(sum(places.values()), private + ports, touched))

    def _place(self, buffer: Buffer) -> object:
        offset = self.program.offsets.get(buffer)
        return buffer if offset is None else (buffer.role, offset)

    def _trip_bytes(self) -> dict[Kernel, float]:
        """The bytes that one trip touches, of the innermost repeating loop around each kernel."""
        found: dict[Kernel, float] = {}
        for loop in flatten(self.commands):
            inside = kernels(loop.body) if isinstance(loop, Loop) else []
            rows = [self.rows[at][1] for at in {self.positions[kernel] for kernel in inside}]
            trips = min((row[AMOUNTS] for row in rows if row[AMOUNTS]), default=0)
            if trips > 1:
                found |= dict.fromkeys(inside, sum(row[AMOUNTS + 2] for row in rows) / trips)
        return found

    def timed(
        self, stage: int, target: Target, machine: Machine, tick: float
    ) -> Iterator[KernelTiming]:
        trip_bytes = self._trip_bytes()
        for position, (site, row) in enumerate(self.rows):
            trips, products, touched = map(float, row[AMOUNTS : AMOUNTS + 3])
            if not trips:
                continue
            near = min(trip_bytes.get(site.kernels[0], math.inf), machine.working_set_bytes)
            moving = touched / limits.bytes_per_second(target, near)
            computing = products / _peak(site, target)
            nests = tuple(work.nest(kernel, self.build.sizes) for kernel in site.kernels)
            yield KernelTiming(
                nodes=tuple(dict.fromkeys(o for k in site.kernels for o in k.origins if o)),
                stage=stage,
                position=position,
                nests=nests,
                is_scalar=any(map(_is_scalar, nests)),
                trips=trips,
                seconds=max(float(row[TICKS] * tick - row[CALLS] * machine.probe_seconds), 0),
                multiply_adds=products,
                bytes=touched,
                limit_seconds=max(computing, moving),
                bound="compute" if computing > moving else "memory",
            )


def _peak(site: CallSite, target: Target) -> float:
    folds = (fold for kernel in site.kernels for fold in work.contractions(kernel))
    types = {(fold.args[-1].dtype, fold.product) for fold in folds}
    return max((limits.multiply_adds_per_second(target, *each) for each in types), default=math.inf)


def _is_scalar(nest: Sequence[NestAxis]) -> bool:
    return all(axis.lanes == 1 for axis in nest) and any(axis.extent > 1 for axis in nest)
