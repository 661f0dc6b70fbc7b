"""Prefetches what a product reads next, where the processor would not guess it."""

import math
from collections.abc import Mapping

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.loops import Prefetch, Statement
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Reduce
from loopwise.kernel.tensors import Buffer, extent
from loopwise.targets.target import ALIGNMENT

_SHORT_ROW, _LEAD = 512, 4096  # In bytes.


def next_panel(
    kernel: Kernel,
    fold: Reduce,
    weights: Buffer,
    address: Dim,
    first: Mapping[Symbol, Dim],
    copies: int,
    is_main: bool,
) -> list[Statement]:
    """What follows in `weights`, for `copies` steps of the tile at `first`.

    While several tiles of rows pass over a panel of the main table, each asks for a share of the
    next. A single tile asks for what it reads a page later in every table, which pays only if
    that comes from main memory.
    """
    loops, axes, unroll = kernel.loops, fold.axes, kernel.tiling.unroll
    if kernel.tiling.vector not in loops:
        return []
    depth = loops.index(kernel.tiling.vector) + 1
    rows, pitch = loops[depth:], dims.stride(address, axes[-1])
    sizes = [dims.bounds(extent(axis))[1] for axis in rows]
    walks_panels = dims.symbols(address) == {*loops[:depth], *axes}
    if not walks_panels or not isinstance(pitch, int) or math.inf in sizes:
        return []
    counts = tuple(-(-int(n) // unroll.get(axis, 1)) for axis, n in zip(rows, sizes, strict=True))
    passes, steps = math.prod(counts), dims.product(map(extent, axes))
    line = ALIGNMENT // weights.dtype.itemsize
    if passes < 2 and kernel.tiling.is_far:
        ahead = dims.substitute(address, first) + _LEAD // weights.dtype.itemsize
        return [Prefetch(weights, ahead + offset) for offset in range(0, pitch * copies, line)]
    if passes < 2 or not is_main:
        return []
    panel = dims.substitute(address, {**first, **dict.fromkeys(axes, 0)})
    done = dims.flat_index((first[axis] // unroll.get(axis, 1) for axis in rows), counts)
    done = done * steps + (dims.substitute(address, first) - panel) // pitch
    share = -(-pitch // passes)
    ahead = panel + steps * pitch + done * share
    return [Prefetch(weights, ahead + offset) for offset in range(0, share * copies, line)]


def next_rows(
    kernel: Kernel,
    fold: Reduce,
    table: Buffer,
    address: Dim,
    first: Mapping[Symbol, Dim],
    rows: int,
) -> list[Statement]:
    """Later rows of `table`, if the tile at `first` sums along `rows` short ones side by side.

    That is how a query meets a cache of keys. Such reads jump back and forth within a page.
    """
    loop, size = kernel.loops[-1], table.dtype.itemsize
    pitch, width = dims.stride(address, loop), dims.product(map(extent, fold.axes))
    if rows < 2 or not isinstance(pitch, int) or pitch != width or pitch * size > _SHORT_ROW:
        return []
    if dims.bounds(extent(loop))[1] * pitch * size < 4 * _LEAD:
        return []
    ahead = dims.substitute(address, {**first, **dict.fromkeys(fold.axes, 0)}) + _LEAD // size
    return [Prefetch(table, ahead + at) for at in range(0, rows * pitch, ALIGNMENT // size)]
