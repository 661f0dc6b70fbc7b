"""Chooses a kernel's vector axis, its register tile, and the order of its loops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, product

from loopwise.graph import Symbol, dims
from loopwise.kernel.program import Command, Kernel, Tiling
from loopwise.kernel.scalar import Reduce
from loopwise.kernel.tensors import dependencies, extent, loads, reductions
from loopwise.runtime.weights import LEAST_SHARED
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.loop_nest import reorder_reductions, running_axis
from loopwise.schedule.tiling.costs import (
    ISSUE,
    LATENCY,
    AccessPattern,
    Profile,
    access_cost,
    best_vector_axis,
    lanes_for,
    row_axis,
)
from loopwise.schedule.tiling.profiles import Profiler, instruction_count
from loopwise.schedule.tiling.reuse import Reuse, plan_reuse
from loopwise.targets.target import CHAINS, NEAR_STRIDE, Caches, Target

_UNROLLED_WORK = 96  # The most multiply-adds worth writing out to save a loop.
_SHORT_FOLD = 16  # The operations in a tile, beside which its loop costs next to nothing.
_LONGEST_WAIT = 80  # Cycles.
_FAR_STORE = 8  # Cycles for each line that a transposed store fills a part of.
_WIDENING_SHARE = 1 / 3  # Of a multiply-add. Many processors widen in other pipelines.
_HALF_EMPTY = 2  # Cycles to discourage an odd count of 4-bit vectors, which wastes bytes.
_TIE = 1.01  # The cost model cannot tell tiles apart that are closer.
_FAR_TIE = 1.08  # What it is worth to hold weights beyond the caches only once.
_LARGEST_REPAIR = 12  # Accumulators. These keep the multipliers busy, and repairs are rare.
_MOST_ROWS = 14  # Each row of a tile may need a pointer.

Tile = dict[int, int]  # By axis, how many vectors or rows.
_Widths = dict[frozenset[int], int]  # In vectors, by the identities of the tables that are read.


def tile_kernels(
    commands: Sequence[Command],
    trips: Mapping[Kernel, int],
    estimate: Estimate,
    target: Target,
    turn: Symbol,
) -> dict[Kernel, float]:
    """Tile each kernel, and return its estimated cycles over all its trips."""
    reuse = plan_reuse(commands, turn, target.caches)
    widths: _Widths = {}
    # Those of run-time size choose first, since they have the fewest good tiles.
    ordered = sorted(trips, key=lambda k: all(isinstance(extent(axis), int) for axis in k.loops))
    costs = {k: _tile_kernel(k, estimate, target, reuse[k], widths) for k in ordered}
    return {kernel: count * costs[kernel] for kernel, count in trips.items()}


def _tile_kernel(
    kernel: Kernel, estimate: Estimate, target: Target, reuse: Reuse, widths: _Widths
) -> float:
    """Set the kernel's tiling, and return its estimated cost."""
    profiler = Profiler(kernel, estimate, target)
    patterns = [
        profiler.pattern(i, lambda load: load.position[0]) for i in range(len(profiler.accesses))
    ]
    profile, axes = profiler.profile(patterns), profiler.axes
    cost, vector = best_vector_axis(profile)
    # A block that is full but for the last one counts as static.
    is_static = tuple(map(dims.at_most, map(extent, axes), profile.extents))
    lanes = 1
    if vector is not None:
        widest = profile.widest
        lanes = lanes_for(profile.extents[vector], widest) if is_static[vector] else widest
    search = _search_for(
        profile,
        is_static,
        vector,
        lanes,
        target.registers,
        target.loads_ahead,
        target.broadcast_cycles,
    )
    running = running_axis(kernel)
    tile: Tile = {}
    reverses_on = None
    folds = [fold for fold in reductions(kernel.values) if not fold.running]
    sliding = search.sliding_tile() if any(fold.is_contraction for fold in folds) else None
    if sliding:
        tile = sliding
    elif kernel.guard is not None:
        # A tile is repaired whole, so it spans as few of the guard's positions as it can.
        tested = dependencies([kernel.guard])[kernel.guard]
        narrow_axes = frozenset(i for i, axis in enumerate(axes) if axis in tested)
        tile = search.cheapest(narrow_axes, _LARGEST_REPAIR)
    elif folds and not any(map(_is_bare_product, folds)) and not _large_tables(kernel):
        tile = search.modest_tile()
    elif profile.groups:
        tile = _agreed_tile(kernel, search, widths, reuse)
        if reuse.reverses_on and (narrow := search.cached_tile(tile, target.caches)):
            tile, reverses_on = narrow, reuse.reverses_on
        tile |= search.reduction_unrolling(tile)
    elif not kernel.ordered and running is None:
        choices = map(axes.index, profiler.choices)
        tile = {axis: profile.extents[axis] for axis in choices} or search.map_tile()
    if not kernel.ordered:
        order = _loop_order(profile, vector, target.caches)
        kernel.loops = tuple(sorted((axes[i] for i in order), key=lambda axis: axis is running))
    reorder_reductions(kernel, {axes[i]: search.jump(i) for i in range(profile.loops, len(axes))})
    unroll: dict[Symbol, int] = {axes[i]: factor for i, factor in tile.items() if factor > 1}
    across = None if vector is None else axes[vector]
    kernel.tiling = Tiling(
        across, lanes, unroll, reverses_on, reuse.is_cold, bool(sliding), reuse.is_far
    )
    return cost * kernel.activity


def _is_bare_product(fold: Reduce) -> bool:
    """Whether it is a multiply-add of what it loads, so that a larger tile saves loads."""
    return fold.is_contraction and not instruction_count(fold.args)


def _large_tables(kernel: Kernel) -> frozenset[int]:
    tables = (load.data for load, _ in loads(kernel.values))
    return frozenset(id(t) for t in tables if t is not None and t.nbytes >= LEAST_SHARED)


def _agreed_tile(kernel: Kernel, search: "_TileSearch", widths: _Widths, reuse: Reuse) -> Tile:
    """The best tile. A tie goes to the width at which another kernel packs the same weights.

    Weights beyond the caches are too large to hold twice, even for another variant of the code.
    So they have a usual width, which costs a single row nothing: it waits for memory in any case.
    """
    best, large, vector = search.cheapest(), _large_tables(kernel), search.vector
    if not large or vector is None:
        return best
    width, tie = best.get(vector, 1), _TIE
    rows = [axis for axis in range(search.profile.loops) if axis != vector]
    is_one_row = all(search.counts[axis] == 1 for axis in rows)
    if reuse.is_far and (is_one_row or not all(search.is_static[axis] for axis in rows)):
        sums = sum(group.accumulators for group in search.profile.groups)
        width = min(max(search.registers // 8 // sums, 1), search.counts[vector])
        if any(each.registers > 1 for operands in search.operands for each in operands):
            width = 1  # A whole block of words takes the registers that more vectors would need.
        tie = math.inf if is_one_row else _FAR_TIE
    width = widths.get(large, width)
    if width != best.get(vector, 1):
        alike = min(search.tiles_of_width(width), key=search.cost, default=best)
        best = alike if search.cost(alike) <= tie * search.cost(best) else best
    widths.setdefault(large, best.get(vector, 1))
    return best


class _TileSearch:
    def __init__(
        self,
        profile: Profile,
        is_static: tuple[bool, ...],
        vector: int | None,
        lanes: int,
        registers: int,
        loads_ahead: bool,
        broadcast_cycles: float,
    ) -> None:
        self.broadcast_cycles = broadcast_cycles
        self.profile, self.is_static, self.vector = profile, is_static, vector
        self.lanes, self.registers, self.loads_ahead = lanes, registers, loads_ahead
        # How many vectors or rows there are along each axis.
        self.counts = [-(-n // lanes) if i == vector else n for i, n in enumerate(profile.extents)]
        self.outside = profile.patterns_in(-1)
        self.operands = [profile.patterns_in(index) for index in range(len(profile.groups))]
        self._cheapest: dict[tuple[frozenset[int], float], Tile] = {}
        self._costs: dict[tuple[tuple[int, int], ...], float] = {}

    def cheapest(self, narrow: frozenset[int] = frozenset(), most: float = math.inf) -> Tile:
        """The best tile of up to `most` places that is one vector or row along each of `narrow`."""
        if (key := (narrow, most)) not in self._cheapest:
            tiles = (each for each in self.tiles() if math.prod(each.values()) <= most)
            tiles = (each for each in tiles if all(each.get(i, 1) == 1 for i in narrow))
            self._cheapest[key] = min(filter(self._fits, tiles), key=self.cost)
            self._costs = {}
        return dict(self._cheapest[key])

    def modest_tile(self) -> Tile:
        """A tile for reductions whose places share little, such as pools. More would only be code.

        Long ones need enough places to hide latency. Short ones overlap in the processor anyway.
        """
        profile, groups = self.profile, self.profile.groups
        work = sum(g.operations * math.prod(self.counts[axis] for axis in g.axes) for g in groups)
        is_short = work <= 4 * _SHORT_FOLD and all(self.is_static[profile.loops :])
        transposes = any(self._is_far(p) and row_axis(profile, p) is not None for p in self.outside)
        most: float = CHAINS
        if is_short and not transposes:
            folds_lanes = self.vector is not None and self.vector >= profile.loops
            most = max(_SHORT_FOLD // work, CHAINS // 2 if folds_lanes else 1)
        tile = self.cheapest(most=most)
        return tile | self.reduction_unrolling(tile, 2 * _SHORT_FOLD)

    def _is_far(self, pattern: AccessPattern) -> bool:
        """Whether the lanes of one vector lie far apart."""
        stride = None if self.vector is None else pattern.strides[self.vector]
        return stride is not None and abs(stride) > NEAR_STRIDE

    def tiles_of_width(self, width: int) -> Iterator[Tile]:
        return (t for t in self.tiles() if t.get(self.vector or 0) == width and self._fits(t))

    def jump(self, axis: int) -> float:
        """How far the data moves along a reduction's axis. The vector axis counts as nearest."""
        strides = (s.strides[axis] for s in self.profile.patterns if not s.is_packed)
        return -1 if axis == self.vector else sum(1e9 if n is None else abs(n) for n in strides)

    def map_tile(self) -> Tile:
        """A map's tile. Short loops are written out, since branches cost as much as their work."""
        vector, work = self.vector, self.profile.operations + len(self.profile.patterns)
        if vector is None or not self.is_static[vector]:
            return {}
        far = list(filter(self._is_far, self.profile.patterns))
        for pattern in far:
            if (rows := row_axis(self.profile, pattern)) is not None:
                return {rows: min(self.counts[rows], self.lanes, 16 if work <= 6 else 8)}
        work += len(far) * (self.lanes - 1)  # Those go lane by lane.
        count = self.counts[vector]
        return {vector: count if count * work <= 48 else 4 if work <= 6 else 1}

    def tiles(self) -> Iterator[Tile]:
        profile, vector = self.profile, self.vector
        rows = [axis for axis in range(profile.loops) if axis != vector]
        widths: list[Tile] = [{}]
        if vector is not None and vector < profile.loops:
            widths = [{vector: n} for n in range(1, min(self.counts[vector], 8) + 1)]
        heights: list[Tile] = [{}]
        for axis in rows:
            most = min(self.counts[axis], _MOST_ROWS if self.is_static[axis] else 8)
            single = [{axis: n} for n in range(2, most + 1)]
            heights += single
            # A short axis may be taken whole, beside part of another.
            for short in rows:
                if short != axis and self.is_static[short] and self.counts[short] <= 4:
                    heights += [{**each, short: self.counts[short]} for each in single]
        if vector is not None and vector >= profile.loops:
            # With the lanes along the sum, both sides of the tile are rows.
            for pair in combinations(rows, 2):
                sizes = (range(2, min(self.counts[axis], 6) + 1) for axis in pair)
                heights += [dict(zip(pair, each, strict=True)) for each in product(*sizes)]
        return ({**width, **height} for width, height in product(widths, heights))

    def _fits(self, tile: Tile) -> bool:
        size = math.prod(tile.values())
        if size == 1:
            return True
        rows, across = [axis for axis in tile if axis != self.vector], self.vector or 0
        for group, operands in zip(self.profile.groups, self.operands, strict=True):
            shared = (each for each in operands if any(each.strides[axis] == 0 for axis in rows))
            held = operands if self.loads_ahead else shared
            kept = sum(_registers_loaded(each, tile) * each.registers for each in held)
            kept += any(each.bits == 4 for each in operands)  # The word that holds the nibbles.
            if rows and tile.get(across, 1) > 1 and any(each.registers > 1 for each in operands):
                # Each place takes its whole step at once, so a row's broadcasts are all held.
                kept += sum(each.registers for each in operands if each.strides[across] == 0)
            if size * group.accumulators + kept + group.spare > self.registers:
                return False
        return True

    def _tile_cost(self, tile: Tile) -> float:
        # Long formulas after the sums are a chain that the next tile overlaps only in part.
        size, cost = math.prod(tile.values()), 10.0 + min(self.profile.operations, _LONGEST_WAIT)
        for pattern in self.outside:
            # Accesses across the lanes are cheap only if the tile has rows to transpose.
            rows = row_axis(self.profile, pattern)
            has_rows = rows is not None and tile.get(rows, 1) >= 4
            cost += size * access_cost(pattern, self.vector, self.lanes, has_rows)
            jump = abs(pattern.strides[self.vector or 0] or 0)
            if rows is not None and has_rows and pattern.is_store and jump >= 64:
                cost += size * self.lanes / tile[rows] * _FAR_STORE
        for group, operands in zip(self.profile.groups, self.operands, strict=True):
            every = widening = nibbles = broadcasts = 0
            streamed = 0.0
            for pattern in operands:
                every += (count := _registers_loaded(pattern, tile))
                widening += count * pattern.widening
                if self.vector is not None and pattern.strides[self.vector] != 0:
                    streamed += count * pattern.bits / 32
                    nibbles += count * (pattern.bits == 4)
                elif not pattern.is_packed:
                    broadcasts += count
            steps = math.prod(self.counts[axis] for axis in group.axes)
            work = size * group.operations + widening * _WIDENING_SHARE
            loading = max(every * ISSUE, streamed * 1.5, broadcasts * self.broadcast_cycles)
            busy = max(work * ISSUE, loading) + nibbles % 2 * _HALF_EMPTY
            # Few accumulators can be made up for by splitting the sum, at a price.
            cost += steps * (max(busy, (busy + LATENCY) / 2) + 0.1 * every + 0.25)
        return cost

    def cost(self, tile: Tile) -> float:
        regions = []  # For each axis: the sizes of its tiles, and how many there are of each.
        for axis in range(self.profile.loops):
            size, count = tile.get(axis, 1), self.counts[axis]
            rest = (count % size, 1.0) if self.is_static[axis] else (1, (size - 1) / 2)
            # A run-time count stands for those near it, so the choice does not hang on its factors.
            full = count // size if self.is_static[axis] else (count - rest[1]) / size
            kinds = [(size, float(full)), rest]
            regions.append([(axis, n, times) for n, times in kinds if n and times])
        total = 0.0
        for region in product(*regions):
            shape = tuple([(axis, n) for axis, n, _ in region if n > 1])
            if (cost := self._costs.get(shape)) is None:
                cost = self._costs[shape] = self._tile_cost(dict(shape))
            total += cost * math.prod([times for _, _, times in region])
            # Code has a price too: it is compiled, and it passes through the instruction cache.
            total += 0.5 * math.prod([n for _, n in shape]) * (self.profile.operations + 4)
        return total

    def sliding_tile(self) -> Tile | None:
        """A tile for a depthwise filter, whose only reuse is from one tap to the next."""
        profile, vector, loops = self.profile, self.vector, self.profile.loops
        operands = profile.patterns_in(0)
        data = [pattern.strides for pattern in operands if not pattern.is_packed]
        if len(profile.groups) != 1 or (len(operands), len(data)) != (2, 1):
            return None
        (strides,), taps = data, profile.groups[0].axes
        if vector is None or vector >= loops or not all(strides):
            return None
        pairs = [
            (row, tap)
            for row, tap in product(range(loops), taps)
            if row != vector and strides[row] in (strides[tap], 2 * (strides[tap] or 0))
        ]
        if not pairs:
            return None
        row, tap = max(pairs, key=lambda pair: min(self.counts[pair[0]], 8))
        most = self.registers // 3
        tile = {axis: self.counts[axis] for axis in taps}
        if math.prod(tile.values()) > most:
            tile = {tap: _even_part(self.counts[tap], most)}
        room = min(self.registers - math.prod(tile.values()) - 3, _MOST_ROWS)
        for other, its_tap in pairs:
            is_across = other != row and its_tap != tap and strides[other] == strides[its_tap]
            if is_across and its_tap in tile and room >= 8 and self.counts[other] > 1:
                tile[other], room = 2, room // 2
        tile[row] = _even_part(self.counts[row], room if self.is_static[row] else min(room, 8))
        return tile if tile[row] >= 4 else None

    def cached_tile(self, tile: Tile, caches: Caches) -> Tile | None:
        """A tile that fits the L1 cache, for a matrix-vector product whose weights do not."""
        vector, profile = self.vector, self.profile
        if vector is None or profile.loops != 1 or vector != 0:
            return None
        packed = (each for operands in self.operands for each in operands if each.is_packed)
        summed = [(each, profile.groups[each.group].axes) for each in packed]
        bits = (
            p.bits * math.prod(profile.extents[i] for i in axes if p.strides[i])
            for p, axes in summed
        )
        panel = self.lanes * sum(bits) // 8
        l1, l2 = _operand_room(caches)
        if panel * self.counts[vector] <= l1:
            return None
        least = -(-CHAINS // 2 // sum(group.accumulators for group in profile.groups))
        fitting = max(l1 // panel, min(least, max(l2 // panel, 2)))
        is_paired = any(each.bits == 4 for each, _ in summed)
        return {vector: min(tile[vector], fitting + fitting % 2 * is_paired)}

    def reduction_unrolling(self, tile: Tile, most_work: int = _UNROLLED_WORK) -> Tile:
        unrolling: Tile = {}
        for group, operands in zip(self.profile.groups, self.operands, strict=True):
            work = math.prod(tile.values()) * group.operations
            widening = sum(each.widening * _registers_loaded(each, tile) for each in operands)
            chains = math.prod(tile.values()) * group.accumulators
            room = math.inf  # For so many steps.
            if self.loads_ahead:
                loaded = sum(_registers_loaded(each, tile) for each in operands)
                room = (self.registers - chains - 1) // max(loaded, 1)
            for depth, axis in enumerate(sorted(group.axes, key=self.jump)):
                count = self.counts[axis]
                if count > room:
                    unrolling[axis] = max(int(room), 1)
                    break
                room /= count
                if self.is_static[axis] and (work + widening) * count <= most_work:
                    unrolling[axis] = count
                    work, widening = work * count, widening * count
                    continue
                held = sum(self._loaded_again(each, tile, axis) for each in operands)
                spills = held and chains + held + tile.get(self.vector or 0, 1) >= self.registers
                is_busy = chains >= CHAINS and (widening or spills)
                if depth == 0 and work <= 2 * CHAINS and not is_busy:
                    unrolling[axis] = max(CHAINS // chains, 2)
                break
        return unrolling

    def _loaded_again(self, operand: AccessPattern, tile: Tile, axis: int) -> int:
        """The loads of one step along `axis` that the next repeats, as a filter's taps do.

        Once the steps are written out, LLVM keeps those in registers, even if it must spill sums.
        """
        step = operand.strides[axis]
        rows = (row for row, size in tile.items() if size > 1 and row != self.vector)
        overlaps = step and any(operand.strides[row] in (step, 2 * step) for row in rows)
        return _registers_loaded(operand, tile) - 1 if overlaps and not operand.is_packed else 0


# A search depends only on its arguments, which are plain numbers, and layers repeat.
_search_for = lru_cache(1024)(_TileSearch)


def _registers_loaded(operand: AccessPattern, tile: Tile) -> int:
    """The registers that one step of a reduction fills from `operand`."""
    return math.prod([n for axis, n in tile.items() if operand.strides[axis] != 0])


def _operand_room(caches: Caches) -> tuple[int, int]:
    """The bytes that one operand can count on in the L1 and L2 caches."""
    return caches.l1 * 2 // 3, caches.l2 * 3 // 8


def _even_part(count: int, most: int) -> int:
    """The size, up to `most`, that cuts `count` into the fewest and most equal parts."""
    return -(-count // -(-count // most))


def _loop_order(profile: Profile, vector: int | None, caches: Caches) -> list[int]:
    """The loops in the store's order, unless keeping a panel of one operand in cache is cheaper."""
    store = profile.patterns[0].strides
    order = sorted(range(profile.loops), key=lambda axis: (axis == vector, -abs(store[axis] or 0)))
    if vector is None or vector >= profile.loops:
        return order
    operands = [pattern.strides for pattern in profile.patterns if pattern.group >= 0]
    panels = [each for each in operands if each[vector] != 0 and 0 in each[: profile.loops]]
    others = [each for each in operands if each[vector] == 0]
    if not panels or not others:
        return order

    def nbytes(strides: tuple[int | None, ...], axes: int) -> int:
        return 4 * math.prod(profile.extents[axis] for axis in range(axes) if strides[axis] != 0)

    whole = sum(nbytes(each, len(profile.extents)) for each in panels)
    longest_sum = max(profile.extents[profile.loops :])
    shared = sum(nbytes(each, profile.loops) for each in others) * longest_sum
    l1, l2 = _operand_room(caches)
    if whole > l1 and (shared <= l2 or shared <= whole or whole > l2):
        return sorted(order, key=lambda axis: all(each[axis] == 0 for each in panels))
    return order
