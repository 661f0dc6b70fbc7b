"""Prefetches the next panel of weights, a little at each step, while the rows pass over one."""

import math
from collections.abc import Mapping

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.loops import Prefetch, Statement
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Reduce
from loopwise.kernel.tensors import Buffer, extent
from loopwise.targets.target import ALIGNMENT


def next_panel(
    kernel: Kernel,
    fold: Reduce,
    weights: Buffer,
    address: Dim,
    first: Mapping[Symbol, Dim],
    copies: int,
) -> list[Statement]:
    """Prefetches for `copies` steps of `fold`, in the tile at `first`, that read `weights`."""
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
    if passes < 2:
        return []
    panel = dims.substitute(address, {**first, **dict.fromkeys(axes, 0)})
    done = dims.flat_index((first[axis] // unroll.get(axis, 1) for axis in rows), counts)
    done = done * steps + (dims.substitute(address, first) - panel) // pitch
    share, line = -(-pitch // passes), ALIGNMENT // weights.dtype.itemsize
    ahead = panel + steps * pitch + done * share
    return [Prefetch(weights, ahead + offset) for offset in range(0, share * copies, line)]
