"""Lays constants out in the order in which a kernel reads them, so that it reads one stream.

w[n, k]    =>    packed[n // 64, k, n % 64]
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from loopwise.graph import Array, Dim, DType, Symbol, dims
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Scalar, transform
from loopwise.kernel.tensors import Access, Buffer, Load, extent, loads

_LARGE_TABLE = 1 << 19


def _used_axes(load: Load, axes: Sequence[Symbol]) -> tuple[Symbol, ...]:
    used = frozenset[Symbol]().union(*map(dims.symbols, load.position))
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


def pack_constants(kernel: Kernel) -> None:
    """Replace every load that is not yet an `Access` by one into a packed buffer."""
    # Constants that one step of a reduction reads side by side are interleaved.
    bundles: defaultdict[tuple[tuple[Symbol, ...], DType], dict[Load, None]] = defaultdict(dict)
    for load, fold in loads(kernel.sources):
        if not isinstance(load, Access):
            order = dict.fromkeys((*kernel.loops, *(fold.axes if fold else ())))
            bundles[_used_axes(load, list(order)), load.dtype][load] = None
    packed: dict[Scalar, Scalar] = {}
    for (axes, _), bundle in bundles.items():
        table, address, gap = _pack(kernel, axes, list(bundle))
        buffer = Buffer.constant(table)
        packed.update((load, Access(buffer, (address + i * gap,))) for i, load in enumerate(bundle))
    kernel.set_roots(transform(kernel.roots, lambda node: packed.get(node, node)))


def _zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """A large table gets pages of its own, which go back to the system when it is dropped."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LARGE_TABLE:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, nbytes), dtype).reshape(shape)


def _pack(kernel: Kernel, axes: tuple[Symbol, ...], bundle: list[Load]) -> tuple[Array, Dim, int]:
    """The table, the address of the first load's element in it, and the distance to the next's."""
    tiling = kernel.tiling
    vector = tiling.vector if tiling.vector in axes else None
    tiled = [a for a in axes if a in kernel.loops and a is not vector and a in tiling.unroll]
    widths = {axis: tiling.unroll[axis] for axis in tiled}
    if vector is not None:
        widths[vector] = tiling.lanes * (
            tiling.unroll.get(vector, 1) if vector in kernel.loops else 1
        )
    tiles = [-(-_size(axis) // widths.get(axis, 1)) for axis in axes]
    shape = (*tiles, len(bundle), *widths.values())
    table = _zeros(shape, bundle[0].dtype)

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
