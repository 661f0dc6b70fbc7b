"""Reshapes the loops of a kernel so that its addresses are linear, and its loops long."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from math import gcd

from loopwise.graph import Dim, Symbol, dims
from loopwise.graph.dims import Binary
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Reduce, Scalar, transform, walk
from loopwise.kernel.tensors import (
    Load,
    choices,
    dims_of,
    extent,
    loads,
    reductions,
    renamed_loops,
    substitute,
)

_FEWEST_ROWS = 8
_MOST_BESIDE_ROWS = 4  # Reductions.


def summed_axes(kernel: Kernel) -> list[tuple[Symbol, ...]]:
    """The axes of each group of reductions. The reductions of a group share their loops."""
    return list(dict.fromkeys(r.axes for r in reductions(kernel.values) if not r.running))


def all_axes(kernel: Kernel) -> list[Symbol]:
    return [*kernel.loops, *(axis for axes in summed_axes(kernel) for axis in axes)]


def choice_axes(kernel: Kernel) -> list[Symbol]:
    """Short loops that choose between formulas. Once they are unrolled, the choice is free."""
    chosen = choices(kernel.values)
    return [axis for axis in kernel.loops if axis in chosen and dims.at_most(extent(axis), 8)]


def running_axis(kernel: Kernel) -> Symbol | None:
    return next((r.axes[0] for r in reductions(kernel.values) if r.running), None)


def rename_loops(kernel: Kernel, values: Mapping[Symbol, Dim]) -> None:
    kernel.set_roots(substitute(kernel.roots, values))
    kernel.loops = renamed_loops(kernel.loops, values)


def share_reduction_loops(kernel: Kernel) -> None:
    """Reductions of equal extents run side by side, which hides latency and shares loads.

    Rows hide latency better, so a kernel that has them keeps the registers for them.
    """
    has_rows = sum(not dims.at_most(extent(axis), _FEWEST_ROWS - 1) for axis in kernel.loops) > 1
    groups = {axes: list[Reduce]() for axes in summed_axes(kernel)}
    for fold in reductions(kernel.values):
        groups.get(fold.axes, []).append(fold)
    earlier: list[tuple[Symbol, ...]] = []
    renaming: dict[Symbol, Dim] = {}
    for axes, folds in groups.items():
        for twin in earlier:
            is_alike = [*map(extent, twin)] == [*map(extent, axes)]
            if is_alike and (not has_rows or _saves_loads(groups[twin], folds)):
                renaming.update(zip(axes, twin, strict=True))
                groups[twin] += folds
                break
        else:
            earlier.append(axes)
    if renaming:
        rename_loops(kernel, renaming)


def _saves_loads(some: list[Reduce], others: list[Reduce]) -> bool:
    read = ({load.tensor for load, _ in loads(folds)} for folds in (some, others))
    return len(some) + len(others) <= _MOST_BESIDE_ROWS and bool(set.intersection(*read))


def split_quotients(kernel: Kernel) -> None:
    """`for i < 24: x[i // 3, i % 3]` becomes `for a < 8, b < 3: x[a, b]`."""
    while (split := next(_splits(kernel), None)) is not None:
        axis, size = split
        outer, inner = Symbol("i", extent(axis) // size), Symbol("i", size)
        rename_loops(kernel, {axis: outer * size + inner})


def _splits(kernel: Kernel) -> Iterator[tuple[Symbol, Dim]]:
    free = set(all_axes(kernel)) - {running_axis(kernel)}
    pending = [dim for node in walk(kernel.roots) for dim in dims_of(node)]
    while pending:
        for atom in dims.atoms(pending.pop()):
            if not isinstance(atom, Binary):
                continue
            pending += [atom.left, atom.right]
            for axis in dims.atoms(atom.left) if atom.kind == "//" else ():
                if isinstance(axis, Symbol) and axis in free and (size := _inner_size(atom, axis)):
                    yield axis, size


def _inner_size(quotient: Binary, axis: Symbol) -> Dim | None:
    """The size of the inner loop, if `axis` splits evenly where `quotient` steps."""
    size, step = quotient.right, dims.stride(quotient.left, axis)
    if isinstance(size, int) and isinstance(step, int):
        size //= gcd(size, step)
    elif step != 1:
        return None
    count = extent(axis) // size
    if size == 1 or count == 1 or count * size != extent(axis):
        return None
    return size if dims.nesting(count) <= dims.nesting(extent(axis)) else None


def collapse_loops(kernel: Kernel) -> None:
    """Two loops become one where every address runs on from the end of the inner one."""
    while (pair := next(_collapsible(kernel), None)) is not None:
        outer, inner = pair
        both = Symbol("i", extent(outer) * extent(inner))
        rename_loops(kernel, {outer: both // extent(inner), inner: both % extent(inner)})


def _collapsible(kernel: Kernel) -> Iterator[tuple[Symbol, Symbol]]:
    nodes = [node for node in walk(kernel.roots) if dims_of(node)]
    running = running_axis(kernel)
    parallel = () if kernel.ordered else tuple(a for a in kernel.loops if a is not running)
    for axes in (parallel, *summed_axes(kernel)):
        for outer, inner in permutations(axes, 2):
            if all(_runs_on(node, outer, inner) for node in nodes):
                yield outer, inner


def _runs_on(node: Scalar, outer: Symbol, inner: Symbol) -> bool:
    if isinstance(node, Load) and node.data is not None:
        # A constant is repacked to suit, as long as that does not multiply it.
        used = dims.all_symbols(node.position)
        return (outer in used) == (inner in used)
    (dim, *_) = dims_of(node)
    step = dims.stride(dim, inner)
    return step is not None and dims.stride(dim, outer) == step * extent(inner)


def reorder_reductions(kernel: Kernel, key: Mapping[Symbol, float]) -> None:
    """Sort the axes of each reduction by `key`, the largest outermost."""

    def change(fold: Reduce) -> Scalar:
        axes = tuple(sorted(fold.axes, key=lambda axis: -key.get(axis, 0)))
        return fold if axes == fold.axes else fold.over(axes)

    if key:
        kernel.set_roots(transform(kernel.roots, Reduce, change))
