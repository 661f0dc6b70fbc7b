"""A build that can time each of its kernels in place.

It holds the run twice, over the same kernels: as it is, and with a probe around each call. A switch
chooses. The switch and the tallies lie behind the weights, where Python can reach them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loopwise.codegen.program import ModuleGenerator
from loopwise.codegen.weights import WeightLayout
from loopwise.graph import Array, Dim, Symbol
from loopwise.graph.types import INT64
from loopwise.kernel import loops
from loopwise.kernel.loops import Call, For, Function, If, Local, Memory, Statement, Store
from loopwise.kernel.program import Kernel, Program, kernels
from loopwise.kernel.scalar import as_scalar
from loopwise.kernel.tensors import Buffer, Role
from loopwise.targets.target import ALIGNMENT, Target

_ROW = ALIGNMENT // 8  # Words in one tally.
TICKS, CALLS, AMOUNTS = range(3)  # Its columns. The amounts take the rest.


class CallSite(NamedTuple):
    """One call: a kernel, or a whole short loop of them over `step`."""

    kernels: Sequence[Kernel]
    step: Symbol | None


class ProbedGenerator(ModuleGenerator):
    """Generates code in which each call adds its time and its `amounts` to its site's tally."""

    def __init__(
        self,
        program: Program,
        conditions: Sequence[Dim],
        target: Target,
        flushes_denormals: bool,
        amounts: Callable[[CallSite], Sequence[Dim]],
    ) -> None:
        self.sites: list[CallSite] = []
        self._amounts = amounts
        self._rows: dict[int, int] = {}  # By the identity of a call.
        weights = WeightLayout(program, shares_tables=True)
        self._switch = weights.reserve((len(kernels(program.commands)) + 2) * ALIGNMENT)
        super().__init__(program, conditions, target, flushes_denormals, weights=weights)

    def views(self, weights: Array) -> tuple[Array, Array]:
        """The switch, and the tallies: one for each site, then one for a probe around nothing."""
        rows = weights[self._switch :].view(np.int64).reshape(-1, _ROW)
        return rows[0, :1], rows[1 : len(self.sites) + 2]

    def _call(self, cell: Sequence[Kernel], step: Symbol | None = None) -> Statement:
        call = super()._call(cell, step)
        self._rows[id(call)] = len(self.sites)
        self.sites.append(CallSite(cell, step))
        return call

    def _run(self) -> Function:
        run = super()._run()
        probed = self._probed(run.body) + self._around([], len(self.sites), [])
        is_on = Memory(self.blocks[Role.CONSTANT], self._switch // 8) > 0
        run.body = [If(is_on, probed, run.body)]
        return run

    def _probed(self, statements: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        for each in statements:
            if isinstance(each, Call) and id(each) in self._rows:
                row = self._rows[id(each)]
                result += self._around([each], row, self._amounts(self.sites[row]))
            elif isinstance(each, For):
                result.append(For(each.counter, self._probed(each.body)))
            elif isinstance(each, If):
                result.append(If(each.condition, *map(self._probed, (each.if_true, each.if_false))))
            else:
                result.append(each)
        return result

    def _around(self, body: list[Statement], row: int, amounts: Sequence[Dim]) -> list[Statement]:
        place: list[tuple[Buffer, Dim]] = [
            (self.blocks[Role.CONSTANT], self._switch + (row + 1) * ALIGNMENT)
        ]
        start, stop = (self.module.add_kernel(f) for f in (_start(), _stop(1 + len(amounts))))
        return [Call(start, place, []), *body, Call(stop, place, [1, *amounts])]


def _start() -> Function:
    tally, now = Buffer(INT64, (_ROW,), Role.STATE), Local(INT64)
    body: list[Statement] = [loops.ReadClock(now), Store(Memory(tally, _ROW - 1), now)]
    return Function([tally], [], body)


def _stop(count: int) -> Function:
    tally, now = Buffer(INT64, (_ROW,), Role.STATE), Local(INT64)
    amounts = [Symbol() for _ in range(count)]
    gains = [now - Memory(tally, _ROW - 1), *map(as_scalar, amounts)]
    sums = (Store(Memory(tally, at), Memory(tally, at) + gain) for at, gain in enumerate(gains))
    return Function([tally], amounts, [loops.ReadClock(now), *sums])
