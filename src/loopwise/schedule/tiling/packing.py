"""Lays constants out in the order in which a kernel reads them, so that it reads one stream.

w[n, k]    =>    packed[n // 64, k, n % 64]
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from loopwise.graph import Array, Dim, DType, Symbol, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Scalar
from loopwise.kernel.tensors import Access, Buffer, Load, extent, loads
from loopwise.runtime.mapping import release_sources
from loopwise.runtime.memory import transient_zeros
from loopwise.runtime.weights import LEAST_SHARED, deduplicated
from loopwise.targets.target import Target

_LEAST_HALVED = 2 / 3  # Of the L1 cache. Smaller weights stay in it.
_FEW_USES = 4


def _used_axes(load: Load, axes: Sequence[Symbol]) -> tuple[Symbol, ...]:
    used = dims.all_symbols(load.position)
    return tuple(axis for axis in axes if axis in used)


def _size(axis: Symbol) -> int:
    size = extent(axis)
    assert isinstance(size, int)
    return size


def is_packable(load: Load, axes: Sequence[Symbol]) -> bool:
    """Whether `load` reads a constant at known places, and few of them more than once."""
    if load.data is None or load.args:
        return False
    used = _used_axes(load, axes)
    return is_constant(load, used) and math.prod(map(_size, used)) <= 2 * load.data.size + 1024


def pack_constants(kernel: Kernel, target: Target) -> None:
    """Replace every load that is not yet an `Access` by one into a packed buffer."""
    # Constants that one step of a reduction reads side by side are interleaved.
    bundles: defaultdict[tuple[tuple[Symbol, ...], DType], dict[Load, None]] = defaultdict(dict)
    for load, fold in loads(kernel.sources):
        if not isinstance(load, Access):
            order = dict.fromkeys((*kernel.loops, *(fold.axes if fold else ())))
            bundles[_used_axes(load, list(order)), load.dtype][load] = None
    packed: dict[Load, Scalar] = {}
    for (axes, _), bundle in bundles.items():
        table, address, gap = _pack(kernel, axes, list(bundle))
        buffer = Buffer.constant(deduplicated(_narrowest(table, kernel, axes, target)))
        if table.nbytes >= LEAST_SHARED:
            release_sources()
        for index, load in enumerate(bundle):
            packed[load] = Access(buffer, (address + index * gap,)).to(load.dtype)
    kernel.change_loads(lambda load: packed.get(load, load))


def _narrowest(table: Array, kernel: Kernel, axes: tuple[Symbol, ...], target: Target) -> Array:
    """Half the bytes, for weights that were once float16 and that the kernel would wait for."""
    uses = dims.product(extent(axis) for axis in kernel.loops if axis not in axes)
    is_streamed = kernel.tiling.vector in axes and dims.at_most(uses, _FEW_USES)
    is_large = table.dtype == FLOAT32 and table.nbytes >= _LEAST_HALVED * target.caches.l1
    if not (is_large and is_streamed and target.converts_halves):
        return table
    with np.errstate(over="ignore"):
        is_exact = all((each.astype(np.float16) == each).all() for each in (table[:256], table))
    return table.astype(np.float16) if is_exact else table


def _pack(kernel: Kernel, axes: tuple[Symbol, ...], bundle: list[Load]) -> tuple[Array, Dim, int]:
    """The table, the address of the first load's element in it, and the distance to the next's."""
    tiling = kernel.tiling
    vector = tiling.vector if tiling.vector in axes else None
    tiled = [a for a in axes if a in kernel.loops and a is not vector and a in tiling.unroll]
    widths = {axis: tiling.unroll[axis] for axis in tiled}
    if vector is not None:
        widths[vector] = tiling.width(vector) if vector in kernel.loops else tiling.lanes
    tiles = [-(-_size(axis) // widths.get(axis, 1)) for axis in axes]
    shape = (*tiles, len(bundle), *widths.values())
    table = transient_zeros(shape, bundle[0].dtype)

    split = [
        n for axis, count in zip(axes, tiles, strict=True) for n in (count, widths.get(axis, 1))
    ]
    order = [*range(0, 2 * len(axes), 2), *(2 * axes.index(axis) + 1 for axis in widths)]
    order += [2 * i + 1 for i, axis in enumerate(axes) if axis not in widths]
    margins = [(0, -_size(axis) % widths.get(axis, 1)) for axis in axes]
    for index, load in enumerate(bundle):
        values = tabulate(load, axes)
        values = np.pad(values, margins) if any(after for _, after in margins) else values
        tiled_values = values.reshape(split).transpose(order).reshape((*tiles, *widths.values()))
        table[(slice(None),) * len(axes) + (index,)] = tiled_values

    position = [axis // widths.get(axis, 1) for axis in axes]
    position += [0, *(axis % width for axis, width in widths.items())]
    address = dims.flat_index(position, shape)
    return table.reshape(-1), address, math.prod(widths.values())
