"""Decides which tensors reach memory. All others are inlined into the kernels that read them.

    a = conv(x); b = a + bias; c = relu(b); d = pad(c)    =>    d[1 + i] = relu(conv(x)[i] + bias)

The walk goes from outputs to inputs, so all the reads of a tensor are known when it is decided.
A tensor is inlined only if that computes no element twice, or if it costs next to nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.builder import Item, Write, copies
from loopwise.kernel.program import Branch, Loop, blocks, flatten
from loopwise.kernel.scalar import Apply, Scalar, walk
from loopwise.kernel.tensors import (
    Assembly,
    Buffer,
    Computed,
    Load,
    Position,
    Role,
    Tensor,
    View,
    bind,
    choices,
    extent,
    fresh_axes,
    loads,
    loop_symbols,
    move,
    reductions,
)
from loopwise.schedule.estimates import Estimate

MOST_REDUCTIONS = 8  # In one kernel; each needs registers.
_DEEPEST_CHAIN = 48
_MOST_READS = 16
_LARGE = 1 << 18  # Elements. A smaller tensor stays in cache, and its memory matters little.
_CHEAP_OPS = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max"})


@dataclass(eq=False, slots=True)
class _FutureKernel:
    """A place where a kernel will be built, and what has been inlined into it so far."""

    block: Sequence[Item]
    size: Dim  # The count of its positions.
    positions: int  # The same, at typical sizes.
    reductions: int
    write: Write | None
    has_choices: bool  # Its tile is spent on unrolling them, so it takes in no reduction.


class _TensorRead(NamedTuple):
    site: _FutureKernel
    position: Position
    summed: tuple[Symbol, ...]  # The axes of the reduction that the read lies in.
    is_folded: bool
    needs_memory: bool  # It is an operand of a contraction, or is indexed by data.


class Fusion:
    """The decisions. A tensor that is neither inlined nor given a home is dead."""

    def __init__(self, items: Sequence[Item], estimate: Estimate, enabled: bool) -> None:
        self.inlined: set[Tensor] = set()
        self.homes: dict[Tensor, Tensor] = {}  # A buffer, or a view of one.
        self.regions: dict[Computed, tuple[Position, Position]] = {}  # Loops, and what they cover.
        self.writes: dict[Assembly, list[Write]] = {}
        self.live: set[Write] = set()
        self._estimate, self.enabled = estimate, enabled
        # Each read has the depth of the chain of inlined tensors that it lies in.
        self._reads: defaultdict[Tensor, dict[_TensorRead, int]] = defaultdict(dict)
        self._readers: defaultdict[Tensor, set[object]] = defaultdict(set)
        self._heavy: set[Tensor] = set()
        self._gathered: set[Tensor] = set()
        self._stored: set[Tensor] = set()
        self._survey(items)
        self._visit(items, frozenset())

    def _survey(self, items: Sequence[Item]) -> None:
        """Mark what needs its own loops, and the maps after it: they are best kept together.

        A choice shares its kernel with no other such tensor. So where large branches meet, each
        that ends in a choice is stored after its maps, which frees their other operands sooner.
        """
        operands = {item: _operands(item) for item in flatten(items)}
        for item, tensors in operands.items():
            for tensor in tensors:
                self._readers[tensor].add(item)
        volume = self._estimate.volume
        ends: dict[Tensor, bool] = {}  # Those, and whether a choice would be inlined with each.
        for item, tensors in operands.items():
            if not isinstance(item, Computed):
                continue
            size, is_choice = volume(item.shape), bool(choices([item.body]))
            own = (each for each in tensors if each in ends and len(self._readers[each]) == 1)
            if is_choice or reductions([item.body]):
                self._heavy.add(item)
                ends[item] = is_choice
            elif branches := [each for each in own if volume(each.shape) >= size]:
                if any(each in self._heavy and volume(each.shape) == size for each in branches):
                    self._heavy.add(item)
                if len(branches) > 1 and size >= _LARGE:
                    self._stored.update(each for each in branches if ends[each])
                ends[item] = any(ends[each] and each not in self._stored for each in branches)

    def _visit(self, block: Sequence[Item], carried: frozenset[Tensor]) -> None:
        for item in reversed(block):
            if isinstance(item, Write):
                buffer = item.target.tensor
                is_kept = isinstance(buffer, Buffer) and buffer.role.outlives_run
                if is_kept or buffer in self._reads or buffer in carried:
                    self._keep(item, block)
            elif isinstance(item, Assembly) and item in self._reads:
                self._assemble(item, block)
            elif isinstance(item, Computed) and item in self._reads:
                self._decide(item, block)
            elif isinstance(item, Loop):
                read = {tensor for inner in flatten(item.body) for tensor in _operands(inner)}
                self._visit(item.body, carried | read)
            elif isinstance(item, Branch):
                self._reads.setdefault(item.condition, {})
                for side in blocks(item):
                    self._visit(side, carried)

    def _assemble(self, assembly: Assembly, block: Sequence[Item]) -> None:
        buffer = self.homes[assembly] = _scratch(assembly)
        self.writes[assembly] = copies(assembly, lambda at: Load(buffer, at), assembly.origin)
        for write in self.writes[assembly]:
            self._keep(write, block)

    def _keep(self, write: Write, block: Sequence[Item]) -> None:
        self.live.add(write)
        self._open_site(block, write.axes, [write.value, *write.target.args], write)

    def _open_site(
        self, block: Sequence[Item], axes: Position, roots: list[Scalar], write: Write | None
    ) -> None:
        extents = list(map(extent, loop_symbols(axes)))
        sizes = dims.product(extents), self._estimate.volume(extents)
        site = _FutureKernel(block, *sizes, len(reductions(roots)), write, bool(choices(roots)))
        self._record(roots, {}, _TensorRead(site, (), (), False, False), 0)

    def _record(
        self, roots: list[Scalar], values: dict[Symbol, Dim], outer: _TensorRead, depth: int
    ) -> None:
        for load, reduction in loads(roots):
            summed = outer.summed
            if reduction:
                summed = () if reduction.running else reduction.axes
            needs_memory = bool(load.args) or bool(reduction and reduction.is_contraction)
            position = move(load.position, values)
            if load.args:
                self._gathered.add(load.tensor)
                whole = fresh_axes(load.tensor.shape)
                entries = zip(load.index, position, whole, strict=True)
                position = tuple(any_ if isinstance(at, Scalar) else p for at, p, any_ in entries)
            reads = self._reads[load.tensor]
            read = _TensorRead(
                outer.site, position, summed, outer.is_folded or bool(reduction), needs_memory
            )
            reads[read] = max(reads.get(read, 0), depth)

    def _decide(self, tensor: Computed, block: Sequence[Item]) -> None:
        reads = self._reads.pop(tensor)
        if self.enabled and self._may_inline(tensor, reads, block):
            self.inlined.add(tensor)
            for read, depth in reads.items():
                read.site.reductions += len(reductions([tensor.body]))
                read.site.has_choices |= bool(choices([tensor.body]))
                self._record([tensor.body], bind(tensor.axes, read.position), read, depth + 1)
            return
        home = self._placement(tensor, reads, block) if self.enabled else None
        self.homes[tensor] = home or _scratch(tensor)
        axes, position = self.regions[tensor] = _needed_region(tensor, reads)
        self._open_site(block, axes, [tensor.body_at(position)], None)

    def _may_inline(
        self, tensor: Computed, reads: dict[_TensorRead, int], block: Sequence[Item]
    ) -> bool:
        if tensor in self._stored:
            return False
        if len(reads) > _MOST_READS or max(reads.values()) >= _DEEPEST_CHAIN:
            return False
        if any(read.needs_memory or read.site.block is not block for read in reads):
            return False
        volume = self._estimate.volume
        work = sum(read.site.positions * volume(map(extent, read.summed)) for read in reads)
        if tensor not in self._heavy:
            return work <= volume(tensor.shape) or (len(reads) <= 3 and self._is_cheap(tensor))
        own, is_choice = reductions([tensor.body]), bool(choices([tensor.body]))
        if is_choice and dims.total(read.site.size for read in reads) != dims.product(tensor.shape):
            return False  # Only whole tiles unroll.
        if (own or is_choice) and any(read.site.has_choices for read in reads):
            return False
        if is_choice and any(read.site.reductions for read in reads):
            return False
        added: defaultdict[_FutureKernel, int] = defaultdict(int)
        for read in reads:
            added[read.site] += len(own)
        return (
            work <= volume(tensor.shape)
            and not any(reduction.running for reduction in own)
            and not any(read.is_folded or not _is_aligned(read.position) for read in reads)
            and not any(read.site.write and read.site.write.ordered for read in reads)
            and all(site.reductions + more <= MOST_REDUCTIONS for site, more in added.items())
        )

    def _is_cheap(self, tensor: Computed) -> bool:
        """Whether one quick operation on data that is in memory anyway gives an element."""
        ops = [node.op for node in walk([tensor.body]) if isinstance(node, Apply)]
        size = self._estimate.volume(tensor.shape)
        large = [each for each in _operands(tensor) if self._estimate.volume(each.shape) >= size]
        stored = all(
            not isinstance(each, Computed) or len(self._readers[each]) > 1 for each in large
        )
        return len(ops) <= 1 and _CHEAP_OPS.issuperset(ops) and len(large) <= 1 and stored

    def _placement(
        self, tensor: Computed, reads: dict[_TensorRead, int], block: Sequence[Item]
    ) -> Tensor | None:
        """The place in a buffer to which all of `tensor` is copied. It can be computed there."""
        if tensor in self._gathered:
            return None
        for read in reversed(reads):  # The earliest copy first: a state, before its history.
            write = read.site.write
            if write is None or not write.final or read.site.block is not block:
                continue
            target, value = write.target, write.value
            is_copy = isinstance(value, Load) and value.tensor is tensor and not value.args
            is_private = isinstance(target.tensor, Buffer) and target.tensor.role.is_private
            if is_copy and is_private and _covers(read.position, tensor, write.axes):
                self.live.remove(write)
                return View(tensor.shape, read.position, target)
        return None


def _operands(item: Item) -> set[Tensor]:
    roots: list[Scalar] = []
    if isinstance(item, Computed):
        roots = [item.body]
    elif isinstance(item, Write):
        roots = [item.value, *item.target.args]
    elif isinstance(item, Assembly):
        roots = [part.tensor[fresh_axes(part.tensor.shape)] for part in item.parts]
    return {node.tensor for node in walk(roots) if isinstance(node, Load)}


def _scratch(tensor: Tensor) -> Buffer:
    return Buffer(tensor.dtype, tensor.shape, Role.SCRATCH, tensor.origin)


def _is_aligned(position: Position) -> bool:
    """Whether each index follows at most one loop, one step at a time."""
    for at in position:
        moving = [symbol for symbol in dims.symbols(at) if symbol.limit is not None]
        if len(moving) > 1 or any(dims.stride(at, symbol) not in (1, -1) for symbol in moving):
            return False
    return True


def _covers(position: Position, tensor: Tensor, axes: Position) -> bool:
    """Whether `position` visits each element of `tensor` once as `axes` run."""
    moving = loop_symbols(position)
    sizes = [
        extent(at) if isinstance(at, Symbol) and at.limit is not None else 1 for at in position
    ]
    is_permutation = len(set(moving)) == len(moving) and set(moving) == set(loop_symbols(axes))
    return is_permutation and tuple(sizes) == tensor.shape


def _needed_region(tensor: Computed, reads: dict[_TensorRead, int]) -> tuple[Position, Position]:
    """Loops over the smallest box that holds every element that is read."""
    if choices([tensor.body]) or any(fold.running for fold in reductions([tensor.body])):
        return tensor.axes, tensor.axes
    axes, position = list(tensor.axes), list(tensor.axes)
    for axis, size in enumerate(tensor.shape):
        if isinstance(size, int):
            spans = [dims.bounds(read.position[axis]) for read in reads]
            first = int(max(min(low for low, _ in spans), 0))
            count = int(min(max(high for _, high in spans), size - 1)) + 1 - first
            if 0 < count < size:
                (axes[axis],) = fresh_axes((count,))
                position[axis] = axes[axis] + first
    return tuple(axes), tuple(position)
