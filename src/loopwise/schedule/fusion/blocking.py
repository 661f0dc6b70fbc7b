"""Runs a chain of kernels block by block, so that what passes between them stays in cache.

    s = q @ k;  p = softmax(s);  y = p @ v    =>    for each head, for each block of rows: the same

For attention, that leaves no full matrix of scores in memory. The transforms and products of a
Winograd convolution, and layers that only mix channels, form such chains too. Under a long filter,
the products read a few tiles ahead, which two blocks then both transform.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopwise.graph import Dim, Symbol, dims
from loopwise.graph.types import BOOL
from loopwise.kernel.program import Command, Kernel, Loop, blocks, kernels
from loopwise.kernel.scalar import Reduce
from loopwise.kernel.small_weights import narrow_load
from loopwise.kernel.tensors import (
    Buffer,
    Load,
    Role,
    Tensor,
    dependencies,
    extent,
    reductions,
    substitute,
)
from loopwise.kernel.views import replaced
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.fusion.chains import Cut, Footprint, KernelChain, chains
from loopwise.targets.target import Caches

_BLOCK_SHARE = 3 / 8  # Of the L2 cache, for what passes between the kernels of one block.
_NEAR_SHARE = 1 / 2  # Of the L2 cache. What each block reads again stays there up to here.
_FAR_SHARE = 1 / 2  # Of the L3 cache. Traffic costs more from here, and so does the memory itself.
_LOOK_AHEAD = 48  # Commands, among which the kernels of a chain are sought.
_LEAST_OVER_OVERLAP = 6  # The rows of a block, for each one that is made twice.
_LEAST_REUSE = 24  # How often a block uses each element that it reads again, to fill its tiles.
_PANEL = 80  # The columns of a typical tile.
# Counts of rows that leave few tiles part empty.
_WHOLE_TILES = (1, 2, 3, 4, 6, 12, 24, 48, 64, 96, 128, 192)


class _Operand(NamedTuple):
    """One operand of a contraction in a chain."""

    nbytes: int
    reuse: float  # How often each element is used: in all if it is cut, else for each row.
    is_cut: bool
    is_constant: bool


class _Blocking(NamedTuple):
    chain: KernelChain
    rows: int  # Of the first kernel, in each block.
    saved_bytes: float


def _is_square(tensor: Tensor) -> bool:
    """Whether `tensor` grows with the square of a run-time size, and so may become large."""
    return sum(isinstance(n, dims.Expr) and not dims.nesting(n) for n in tensor.shape[-2:]) == 2


def run_in_blocks(commands: list[Command], estimate: Estimate, caches: Caches) -> None:
    _Blocker(commands, estimate, caches).visit(commands)


class _Blocker:
    def __init__(self, commands: Sequence[Command], estimate: Estimate, caches: Caches) -> None:
        self.estimate = estimate
        self.block_bytes, self.near_bytes = _BLOCK_SHARE * caches.l2, _NEAR_SHARE * caches.l2
        self.far_bytes = int(_FAR_SHARE * caches.l3)
        self.footprints = {kernel: Footprint.of(kernel) for kernel in kernels(commands)}
        self.uses = Counter(tensor for each in self.footprints.values() for tensor in each.touched)

    def nbytes(self, tensor: Tensor) -> int:
        size = self.estimate.volume(tensor.shape) * tensor.dtype.itemsize
        return max(size, self.far_bytes) if _is_square(tensor) else size

    def visit(self, commands: list[Command]) -> None:
        index = 0
        while index < len(commands):
            first = commands[index]
            for block in blocks(first):
                self.visit(block)
            ahead = commands[index : index + _LOOK_AHEAD]
            if isinstance(first, Kernel) and (plan := self.best_plan(first, ahead)):
                loop = _cut(plan, self.inner(plan.chain))
                moved = [*plan.chain.earlier, *plan.chain.loops]
                others = (each for each in ahead if each not in moved)
                commands[index : index + len(ahead)] = [*plan.chain.earlier, loop, *others]
                index += len(plan.chain.earlier)
                if plan.rows == 1:  # One head, or one member of a batch, may be cut again.
                    self.visit(loop.body)
            index += 1

    def best_plan(self, first: Kernel, commands: Sequence[Command]) -> _Blocking | None:
        """The blocking that saves most traffic, along the outermost loop that gains."""
        sizes = (self.nbytes(each.tensor) for each in first.accesses if each.data is None)
        if all(size <= self.block_bytes for size in sizes):
            return None
        if all(target.dtype == BOOL for target in first.targets):
            return None  # A mask serves all heads, so its chain could not be cut by them.
        for loop in first.loops:
            plans = filter(None, map(self.plan, chains(commands, loop, self.footprints)))
            best = max(plans, key=lambda plan: plan.saved_bytes, default=None)
            if best and best.saved_bytes > 4 * self.block_bytes:
                return best
        return None

    def inner(self, chain: KernelChain) -> dict[Tensor, Cut]:
        """The buffers that nothing else touches, which need only hold one block."""
        return {
            tensor: cut
            for tensor, cut in chain.written.items()
            if cut and chain.uses[tensor] == self.uses[tensor]
            if isinstance(tensor, Buffer) and tensor.role is Role.SCRATCH
        }

    def plan(self, chain: KernelChain) -> _Blocking | None:
        inner, length = self.inner(chain), chain.length
        if chain.overlap and not self.footprints[chain.first].written <= inner.keys():
            return None  # Two blocks would store to one place.
        products = list(self.products(chain))
        operands = [operand for pair in products for operand in pair]
        # Weights that are cut would mean channels that are, and those fill the vectors.
        if not products or any(each.is_cut and each.is_constant for each in operands):
            return None
        # Uncut, an operand that overflows the cache is fetched for each panel of the other.
        streamed = [
            cut
            for pair in products
            for cut, whole in (pair, pair[::-1])
            if cut.is_cut and not whole.is_cut and cut.nbytes / 2 > whole.nbytes > self.block_bytes
        ]
        repeated = [each for each in operands if not each.is_cut]
        repeated_bytes = sum(each.nbytes for each in repeated)
        inner_bytes = sum(map(self.nbytes, inner))
        is_far = repeated_bytes > self.near_bytes or not all(each.is_constant for each in repeated)

        held_bytes = max([inner_bytes, 1, *(each.nbytes for each in streamed)])
        fitting = self.block_bytes * self.estimate(length) / held_bytes
        least = max((_LEAST_REUSE / each.reuse for each in repeated), default=0)
        least *= 2.5 if is_far else 1
        rows = max(n for n in _WHOLE_TILES if n <= max(fitting, _WHOLE_TILES[0]))
        rows = next((n for n in _WHOLE_TILES if n >= max(rows, least)), _WHOLE_TILES[-1])
        rows += -rows % math.lcm(*(share.denominator for _, share in chain.loops.values()))
        if dims.at_most(length, rows) or rows < _LEAST_OVER_OVERLAP * chain.overlap:
            return None

        saved = inner_bytes * (8 if inner_bytes >= self.far_bytes else 2)
        spared = sum(each.nbytes * each.reuse / _PANEL for each in streamed)
        spent = repeated_bytes * self.estimate(length) / rows * (0.3 if is_far else 0.1)
        return _Blocking(chain, rows, saved + spared - spent)

    def products(self, chain: KernelChain) -> Iterator[list[_Operand]]:
        """The two operands of each contraction in `chain`, but for those of repairs."""
        for kernel, (loop, share) in chain.loops.items():
            for fold in reductions(kernel.values) if kernel.guard is None else ():
                if fold.is_contraction:
                    yield list(self.operands(kernel, fold, loop, float(share)))

    def operands(
        self, kernel: Kernel, fold: Reduce, loop: Symbol, share: float
    ) -> Iterator[_Operand]:
        volume, needs = self.estimate.volume, dependencies(fold.args)
        for operand in fold.args:
            used, is_cut = needs[operand], loop in needs[operand]
            read = volume(extent(a) for a in (*kernel.loops, *fold.axes) if a in used)
            reuse = volume(extent(a) for a in kernel.loops if a not in {loop, *used})
            source = operand if isinstance(operand, Load) else narrow_load(operand) or operand
            size = volume(source.tensor.shape) if isinstance(source, Load) else read
            nbytes = min(read, size) * source.dtype.itemsize
            is_constant = isinstance(source, Load) and source.data is not None
            yield _Operand(nbytes, reuse if is_cut else reuse * share, is_cut, is_constant)


def _cut(plan: _Blocking, inner: dict[Tensor, Cut]) -> Loop[Command]:
    chain, rows = plan.chain, plan.rows
    block = Symbol("block", dims.ceil_div(chain.length, rows))
    starts = {tensor: (axis, block * int(rows * share)) for tensor, (axis, share) in inner.items()}
    for kernel, (loop, share) in chain.loops.items():
        step, more = int(rows * share), chain.overlap if kernel is chain.first else 0
        size: Dim = step + more
        if extent(loop) != extent(block) * step + more:
            size = dims.minimum(extent(loop) - block * step, size)
        if not dims.at_most((chain.length - 1) * share.numerator, extent(loop) * share.denominator):
            size = dims.maximum(size, 0)  # It may end before the last block begins.
        _narrow(kernel, loop, block * step, size, starts)
    overlapping = {target.tensor for target in chain.first.targets}
    for tensor, (axis, share) in inner.items():
        held = rows + chain.overlap * (tensor in overlapping)
        tensor.shape = replaced(tensor.shape, axis, int(held * share))
    return Loop(block, list(chain.loops), is_parallel=True)


def _narrow(
    kernel: Kernel, loop: Symbol, start: Dim, size: Dim, inner: dict[Tensor, tuple[int, Dim]]
) -> None:
    """Make `loop` cover one block. `inner` gives the axis and start of what holds only that."""
    row = 0 if size == 1 else Symbol("i", size)

    def rebased(load: Load) -> Load:
        if load.tensor not in inner:
            return load
        axis, first = inner[load.tensor]
        return Load(load.tensor, replaced(load.position, axis, load.position[axis] - first))

    kernel.set_roots(substitute(kernel.roots, {loop: start + row}))
    kernel.change_loads(rebased)
    loops = (row if axis is loop else axis for axis in kernel.loops)
    kernel.loops = tuple(axis for axis in loops if isinstance(axis, Symbol))
