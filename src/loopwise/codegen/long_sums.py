"""Takes a long sum of products in runs, which are then added up. That rounds several times less."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from loopwise.graph import Dim, Symbol, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel.loops import For, Let, Statement
from loopwise.kernel.program import Tiling
from loopwise.kernel.scalar import Index, Reduce
from loopwise.kernel.tensors import extent

_RUN = 64  # Terms in each accumulator.


class Runs(NamedTuple):
    axis: Symbol
    period: int  # Tiles along it in one run.

    def loops(self, at: Dim, body: list[Statement], end: list[Statement]) -> list[Statement]:
        """`body` for each value of the counter `at`, and `end` after each run."""
        if not isinstance(at, Symbol):
            return body + end
        if self.period == 1:
            return [For(at, body + end)]
        count, period = extent(at), self.period
        run = Symbol("run", dims.ceil_div(count, period))
        left = period if count % period == 0 else dims.minimum(count - run * period, period)
        step = Symbol("step", left)
        return [For(run, [For(step, [Let(at, Index(run * period + step)), *body]), *end])]


def is_summed_in_runs(fold: Reduce) -> bool:
    return fold.is_contraction and fold.args[-1].dtype == FLOAT32


def runs_by_blocks(
    axes: Sequence[Symbol], tiling: Tiling, runs: Runs | None, scaled: Collection[Symbol]
) -> Runs | None:
    """Runs within each of which no axis among `scaled` moves, or None if there are none."""
    depth = max((at for at, axis in enumerate(axes) if axis in scaled), default=len(axes))
    if depth >= len(axes) - 1 or any(tiling.width(axis) > 1 for axis in axes if axis in scaled):
        return None
    return runs if runs and runs.axis in axes[depth + 1 :] else Runs(axes[depth], 1)


def plan_runs(axes: Sequence[Symbol], tiling: Tiling, chains: int) -> Runs | None:
    """How to cut a sum over `chains` accumulators into runs, or None if it is short."""
    terms = 1 / chains
    for axis in reversed(axes):
        count = max(dims.bounds(extent(axis))[1] / tiling.width(axis), 1)
        terms *= tiling.unroll.get(axis, 1)
        if terms * count > 2 * _RUN:
            period = max(int(_RUN / terms), 1)
            if math.isfinite(count):
                period = math.ceil(int(count) / max(round(count / period), 1))
            return Runs(axis, period)
        terms *= count
    return None
