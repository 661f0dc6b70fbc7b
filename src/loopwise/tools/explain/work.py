"""How much a timed call computes and touches, from its loops."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from loopwise.codegen.probes import CallSite
from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import TERMS, Reduce
from loopwise.kernel.tensors import Access, Buffer, dependencies, extent, reductions
from loopwise.tools.explain.records import NestAxis


def amounts(site: CallSite) -> tuple[Dim, Dim, Dim]:
    """The trips, multiply-adds and bytes of one call."""
    trips = extent(site.step) if site.step else 1
    busy = [kernel for kernel in site.kernels if kernel.guard is None]  # A repair mostly idles.
    products, touched = (dims.total(map(amount, busy)) for amount in (_multiply_adds, _bytes))
    # Extents may vary with a loop inside the call. Its middle then stands for all of it.
    inner = {axis for kernel in site.kernels for axis in _axes(kernel)} | {site.step}

    def whole(dim: Dim) -> Dim:
        while varying := dims.symbols(dim) & inner:
            dim = dims.substitute(dim, {s: (extent(s) - 1) // 2 for s in varying if s})
        return dim * trips

    return trips, whole(products), whole(touched)


def contractions(kernel: Kernel) -> list[Reduce]:
    return [fold for fold in reductions(kernel.values) if fold.is_contraction]


def _axes(kernel: Kernel) -> list[Symbol]:
    folded = (axis for fold in reductions(kernel.values) for axis in fold.axes)
    return list(dict.fromkeys([*kernel.loops, *folded]))


def _volume(axes: Iterable[Symbol]) -> Dim:
    return dims.product(map(extent, axes))


def _multiply_adds(kernel: Kernel) -> Dim:
    needs = dependencies(kernel.values)
    return dims.total(
        _volume({*fold.axes, *needs[fold].intersection(kernel.loops)}) * TERMS[fold.product]
        for fold in contractions(kernel)
    )


def _bytes(kernel: Kernel) -> Dim:
    """The bytes touched. An element counts once, however often it is read or overwritten."""
    axes = frozenset(_axes(kernel))
    reached: defaultdict[Buffer, dict[object, Dim]] = defaultdict(dict)
    for node, used in dependencies(kernel.roots).items():
        if isinstance(node, Access):
            reached[node.buffer][node.index] = _volume(used & axes) * node.dtype.itemsize
    return dims.total(
        dims.minimum(dims.total(parts.values()), buffer.nbytes) for buffer, parts in reached.items()
    )


def size_at(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """The value of `dim` at the given run-time sizes, and on the first trip of each loop."""
    return int(dims.evaluate(dim, defaultdict(int, sizes)))


def nest(kernel: Kernel, sizes: Mapping[Symbol, int]) -> tuple[NestAxis, ...]:
    tiling = kernel.tiling
    return tuple(
        NestAxis(
            size_at(extent(axis), sizes),
            axis not in kernel.loops,
            tiling.lanes if axis is tiling.vector else 1,
            tiling.unroll.get(axis, 1),
        )
        for axis in _axes(kernel)
    )
