"""Turns a kernel into loop IR: loops over tiles, and within a tile straight-line vector code.

One generator serves maps, reductions and contractions. It evaluates the kernel's expressions at
every place of the tile and shares whatever does not depend on a place, so a matrix product comes
out as the familiar block of accumulators with each operand loaded once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from loopwise.codegen.carrying import carry_in_registers
from loopwise.codegen.long_sums import Runs, is_summed_in_runs, plan_runs, runs_by_blocks
from loopwise.codegen.prefetching import next_panel, next_rows
from loopwise.codegen.shuffles import (
    fold_lanes_of_each,
    tree,
)
from loopwise.codegen.tile_values import KernelFacts, Spans, TileSpan, TileValues
from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.loops import (
    Assign,
    For,
    Function,
    If,
    Let,
    Local,
    Statement,
)
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import (
    Apply,
    Index,
    Reduce,
    Scalar,
    apply,
    identity,
    split_scale,
    walk,
)
from loopwise.kernel.tensors import Access, Buffer, Role, dims_of, extent, reductions
from loopwise.targets.target import CHAINS

_MOST_CARRIED = 12  # Registers that the state of a loop may take.


class _Pause(NamedTuple):
    """What a sum does before each step along the axis of its runs, and after each run."""

    runs: Runs
    begin: Callable[[Spans], list[Statement]]
    end: Callable[[Spans], list[Statement]]


def share_of(count: Dim, part: Symbol, parts: Symbol) -> tuple[Dim, Dim]:
    """The first of `count` items that falls to `part`, and how many do."""
    first, end = (count * each // parts for each in (part, part + 1))
    return first, end - first


def pointer_origins(kernels: Sequence[Kernel], step: Symbol | None) -> dict[Buffer, Dim]:
    """The element of each buffer at which its pointer must point, for `tile_function`.

    Leaving fixed offsets to the caller lets more kernels share their code.
    """
    origins: dict[Buffer, Dim] = {}
    for kernel in kernels:
        varying = _axes_of(kernel) | {step} if step else _axes_of(kernel)
        for node in walk(kernel.roots):
            if isinstance(node, Access) and node.buffer not in origins:
                origins[node.buffer] = dims.invariant_part(node.address, varying)
    return origins


def _axes_of(kernel: Kernel) -> frozenset[Symbol]:
    return frozenset(kernel.loops).union(*(fold.axes for fold in reductions(kernel.values)))


def tile_function(
    kernels: Sequence[Kernel], step: Symbol | None, origins: dict[Buffer, Dim]
) -> Function:
    """One function that runs `kernels` in order: once, or for each value of `step`.

    Twins share it, so `twins.CellKey` must hold all that this reads.
    """
    steps = frozenset([step] if step else [])
    generators = [_Generator(kernel, origins) for kernel in kernels]
    body = [statement for generator in generators for statement in generator.kernel_body()]
    used = dims.all_symbols(map(extent, steps))
    for generator in generators:
        used |= dims.all_symbols(generator.extents_and_addresses()) - generator.axes - steps
    if step and not any(kernel.ordered for kernel in kernels):
        body = carry_in_registers(For(step, body), _MOST_CARRIED)
    elif step:
        body = [For(step, body)]
    sizes = dims.oldest_first(used)
    return Function(list(origins), sizes, body, generators[0].share)


class _Generator(KernelFacts):
    def __init__(self, kernel: Kernel, origins: dict[Buffer, Dim]) -> None:
        super().__init__(kernel, origins)
        self.tiling, self.folds, self.axes = (
            kernel.tiling,
            reductions(kernel.values),
            _axes_of(kernel),
        )
        self.is_backward = kernel.tiling.reverses_on % 2 if kernel.tiling.reverses_on else 0
        self.share = (Symbol("part"), Symbol("parts")) if kernel.sharing else None

    def extents_and_addresses(self) -> Iterator[Dim]:
        yield from (self.is_backward, *map(extent, self.axes))
        for node in self.needs:
            yield from (self.addresses[node],) if isinstance(node, Access) else dims_of(node)

    def kernel_body(self) -> list[Statement]:
        loops = self.kernel.loops
        if any(fold.running for fold in self.folds):
            return self.sweep(loops[:-1], {}, self.running_tile)
        if (guard := self.kernel.guard) is None:
            return self.sweep(loops, {}, self.tile)
        tested = [axis for axis in loops if axis in self.needs[guard]]
        others = [axis for axis in loops if axis not in tested]

        def repair(spans: Spans) -> list[Statement]:
            work = self.sweep(others, spans, self.tile)
            return [If(TileValues(self, spans).anywhere(guard), work, [])]

        return self.sweep(tested, {}, repair)

    def sweep(
        self,
        axes: Sequence[Symbol],
        spans: Spans,
        body: Callable[[Spans], list[Statement]],
        pause: _Pause | None = None,
    ) -> list[Statement]:
        """Cover `axes` with whole tiles, and then what is left over with smaller ones."""
        if not axes:
            return body(spans)
        axis = axes[0]
        width, copies = self.lanes if axis is self.vector else 1, self.tiling.unroll.get(axis, 1)
        whole, left = extent(axis) // (width * copies), extent(axis) % (width * copies)

        def repeat(count: Dim, span_at: Callable[[Dim], TileSpan]) -> list[Statement]:
            if count == 0:
                return []
            at = 0 if count == 1 else Symbol("t", count)
            here = {**spans, axis: span_at(at)}
            if pause and pause.runs.axis is axis:
                start = pause.begin(here)
                inner = self.sweep(axes[1:], here, body)
                return pause.runs.loops(at, start + inner, pause.end(here))
            inner = self.sweep(axes[1:], here, body, pause)
            if not isinstance(at, Symbol):
                return inner
            if spans or self.is_backward == 0:
                return [For(at, inner)]
            turn = Symbol("turn", count)
            order = Let(at, Index(turn + self.is_backward * (count - 1 - 2 * turn)))
            return [For(turn, [order, *inner])]

        first, count, has_rest = self.own_tiles(axis, whole)
        code = repeat(count, lambda at: TileSpan((first + at) * width * copies, copies))
        done = extent(axis) - left
        if isinstance(left, int):
            rest = TileSpan(done, -(-left // width), left % width or None)
            return code + repeat(min(left, 1) * has_rest, lambda _: rest)
        if self.folds and width == 1 and copies >= 4:
            # Each pass reads the other operand again, so few rows should not take one each.
            for size in dict.fromkeys((copies // 2, 2)):
                code += repeat(left // size * has_rest, lambda at: TileSpan(done + at * size, size))  # noqa: B023
                done, left = done + left // size * size, left % size
        return code + repeat(
            dims.ceil_div(left, width) * has_rest,
            lambda at: TileSpan(done + at * width, 1, left - at * width if width > 1 else None),
        )

    def own_tiles(self, axis: Symbol, whole: Dim) -> tuple[Dim, Dim, Dim]:
        """The first whole tile of this thread, how many it has, and 1 if the rest is its own."""
        sharing = self.kernel.sharing
        if not (self.share and sharing and axis is sharing.loop):
            return 0, whole, 1
        part, parts = self.share
        return *share_of(whole, part, parts), 1 - dims.minimum(part, 1)

    def tile(self, spans: Spans) -> list[Statement]:
        tile = TileValues(self, spans)
        code = self.row_prefetches(spans)
        for axes in dict.fromkeys(fold.axes for fold in self.folds):
            code += self.reduce([fold for fold in self.folds if fold.axes == axes], tile)
        return code + tile.stores()

    def accumulator(self, fold: Reduce) -> Local:
        is_wide = self.vector in self.needs[fold] or self.vector in fold.axes
        return Local(fold.dtype, self.lanes if is_wide else 1)

    def reduce(self, folds: list[Reduce], tile: TileValues) -> list[Statement]:
        """Loops that leave the results of `folds` in `tile`."""
        axes = folds[0].axes
        wanted = {tile.key(f, place): (f, place) for place in tile.places() for f in folds}
        unrolled = dims.product(self.tiling.unroll.get(axis, 1) for axis in axes)
        lanes = self.lanes if self.vector in axes else 1  # Those that share one sum.
        steps = dims.bounds(dims.product(map(extent, axes)))[1] / lanes
        # As many as in a whole tile, so that equal terms give equal bits in the smaller ones too.
        whole = sum(math.prod(self.tiling.unroll.get(a, 1) for a in self.needs[f]) for f in folds)
        chains = int(max(min(dims.bounds(unrolled)[0], CHAINS // whole, steps // 4), 1))
        sums = {key: [self.accumulator(f) for _ in range(chains)] for key, (f, _) in wanted.items()}

        runs = plan_runs(axes, self.tiling, chains)
        # Where weights have a scale for each block, a run ends with the block and is then scaled.
        scales = {fold: scale for fold in folds if (scale := split_scale(fold.args[-1])[1])}
        scaled = frozenset[Symbol]().union(*map(self.needs.__getitem__, scales.values()))
        by_blocks = runs_by_blocks(axes, self.tiling, runs, scaled)
        runs, scales = (by_blocks, scales) if by_blocks else (runs, {})
        held: dict[tuple[object, ...], Scalar] = {}

        def hold(spans: Spans) -> list[Statement]:
            """Computes ahead what the loops within `spans` do not change, such as zero points."""
            outer, code = TileValues(self, spans), list[Statement]()
            moving = {a for a in axes if a not in spans or spans[a].copies > 1 or a is self.vector}
            nodes = {(n, key): None for key, (f, _) in wanted.items() for n in steady(f, moving)}
            fresh: dict[tuple[object, ...], Scalar] = {}
            for node, key in nodes:
                place = wanted[key][1] | {axis: 0 for axis in axes if axis in spans}
                if (name := outer.key(node, place)) not in fresh:
                    wide = self.lanes if self.vector in self.needs[node] else 1
                    fresh[name] = local = Local(node.dtype, wide)
                    code.append(Assign(local, outer.value(node, place)))
            held.update(fresh)
            return code

        def steady(fold: Reduce, moving: set[Symbol]) -> Iterator[Scalar]:
            weights = split_scale(fold.args[-1])[0] if fold in scales else fold.args[-1]
            for node in walk([weights]) if fold.is_contraction and weights.args else ():
                if self.needs[node] & moving:
                    still = (arg for arg in node.args if not self.needs[arg] & moving)
                    yield from (arg for arg in still if isinstance(arg, Apply))

        def step(spans: Spans) -> list[Statement]:
            inner = TileValues(self, spans)
            inner.values.update(held)
            code = self.prefetches(folds, spans) if self.tiling.prefetches else []
            terms = [
                (sums[key][turn % chains], fold, place | offset)
                for turn, offset in enumerate(inner.places(axes))
                for key, (fold, place) in wanted.items()
            ]
            if self.tiling.slides:
                terms.sort(key=lambda term: inner.distance(*term[1:]))
            for to, fold, at in terms:
                code.append(Assign(to, inner.accumulate(fold, to, at, is_scaled=fold in scales)))
            return code

        is_long = (key for key, (fold, _) in wanted.items() if runs and is_summed_in_runs(fold))
        grand = {key: self.accumulator(wanted[key][0]) for key in is_long}

        def collect(spans: Spans) -> list[Statement]:
            outer, code = TileValues(self, spans), list[Statement]()
            for key, total in grand.items():
                (fold, place), run = wanted[key], tree("add", sums[key])
                if fold in scales:
                    first = place | {axis: 0 for axis in axes if axis in self.needs[scales[fold]]}
                    scale = outer.value(scales[fold], first)
                    code.append(Assign(total, apply("fma", run, scale, total)))
                else:
                    code.append(Assign(total, total + run))
                code += [Assign(each, identity("add", each.dtype)) for each in sums[key]]
            return code

        code: list[Statement] = []
        for key, (fold, _) in wanted.items():
            totals = [grand[key], *sums[key]] if key in grand else sums[key]
            code += [Assign(total, identity(fold.op, fold.dtype)) for total in totals]
        for fold in folds:
            keys = [key for key, (each, _) in wanted.items() if each is fold]
            results = [grand.get(key) or tree(fold.op, sums[key]) for key in keys]
            tile.values.update(zip(keys, fold_lanes_of_each(fold.op, results, lanes), strict=True))
        pause = _Pause(runs, hold, collect) if runs and grand else None
        code += [] if pause and scales else hold(tile.spans)
        pause = pause if scales or not pause else pause._replace(begin=lambda _: [])
        return code + self.sweep(axes, tile.spans, step, pause)

    def prefetches(self, folds: list[Reduce], spans: Spans) -> list[Statement]:
        fold, tables = folds[0], dict[Buffer, Dim]()
        for each in walk([arg for sibling in folds for arg in sibling.args]):
            is_constant = isinstance(each, Access) and each.buffer.role is Role.CONSTANT
            if isinstance(each, Access) and is_constant and self.needs[each] >= {*fold.axes}:
                tables.setdefault(each.buffer, self.addresses[each])
        first = {axis: span.first for axis, span in spans.items()}
        copies = math.prod(spans[axis].copies for axis in fold.axes)
        return [
            statement
            for at, table in enumerate(tables.items())
            for statement in next_panel(self.kernel, fold, *table, first, copies, is_main=at == 0)
        ]

    def row_prefetches(self, spans: Spans) -> list[Statement]:
        first, code = {axis: span.first for axis, span in spans.items()}, list[Statement]()
        for fold in self.folds if spans else ():
            for each in fold.args if fold.is_contraction and self.vector in fold.axes else ():
                if isinstance(each, Access) and not each.args:
                    rows, address = spans[self.kernel.loops[-1]].copies, self.addresses[each]
                    code += next_rows(self.kernel, fold, each.buffer, address, first, rows)
        return code

    def running_tile(self, spans: Spans) -> list[Statement]:
        (fold,) = self.folds
        total = self.accumulator(fold)

        def step(inner: Spans) -> list[Statement]:
            tile = TileValues(self, inner)
            (place,) = tile.places()
            tile.values[tile.key(fold, place)] = total
            return [Assign(total, tile.accumulate(fold, total, place)), *tile.stores()]

        return [Assign(total, identity(fold.op, fold.dtype)), *self.sweep(fold.axes, spans, step)]
