"""Chooses the kernels that are large enough to share among threads, and the loop to cut."""

from collections.abc import Mapping

from loopwise.graph import Symbol, dims
from loopwise.kernel.program import Kernel, Sharing
from loopwise.kernel.tensors import extent
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.loop_nest import all_axes, running_axis

# In cycles. A shorter run is over before a sleeping thread is of any help.
_SHORTEST_RUN = 1_000_000
_LEAST_SHARE = 8_000


def share_among_threads(
    cycles: Mapping[Kernel, float], trips: Mapping[Kernel, int], estimate: Estimate, threads: int
) -> None:
    """`cycles` are estimates for all the trips of each kernel."""
    is_long = sum(cycles.values()) >= _SHORTEST_RUN
    for kernel, spent in cycles.items() if threads > 1 else ():
        loops = [axis for axis in kernel.loops if axis is not running_axis(kernel)]
        if kernel.ordered or not loops:
            continue
        volume = dims.product(map(extent, all_axes(kernel)))
        share = max(int(_LEAST_SHARE * trips[kernel] * estimate(volume) / max(spent, 1)), 1)
        # Sizes that are not known yet may turn out large, so each run decides.
        wanted = dims.minimum(volume // share, threads)
        if not dims.at_most(wanted, 1) and (is_long or not isinstance(volume, int)):
            kernel.sharing = Sharing(_loop_to_cut(kernel, loops, estimate, threads), wanted)


def _loop_to_cut(kernel: Kernel, loops: list[Symbol], estimate: Estimate, threads: int) -> Symbol:
    """The outermost one that gives even shares."""

    def evenness(axis: Symbol) -> float:
        tiling = kernel.tiling
        width = tiling.unroll.get(axis, 1) * (tiling.lanes if axis is tiling.vector else 1)
        length = max(estimate(extent(axis)), 1)
        longest = -(-(length // width) // threads) * width + length % width
        return min(length / (threads * longest), 0.9)

    return max(loops, key=evenness)
