"""Chooses the kernels and loops that are large enough to share among threads, and where to cut."""

from collections.abc import Mapping, Sequence

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.program import Command, Kernel, Loop, Sharing, blocks, kernels
from loopwise.kernel.tensors import extent
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.loop_nest import all_axes, running_axis

# In cycles. A shorter run is over before a sleeping thread is of any help.
_SHORTEST_RUN = 1_000_000
_LEAST_SHARE = 8_000
_EVEN_ENOUGH = 0.85


def share_among_threads(
    commands: Sequence[Command],
    cycles: Mapping[Kernel, float],
    trips: Mapping[Kernel, int],
    estimate: Estimate,
    threads: int,
) -> None:
    """Mark the kernels and loops to share. `cycles` are for all the trips of each kernel."""
    is_long = sum(cycles.values()) >= _SHORTEST_RUN

    def visit(block: Sequence[Command]) -> None:
        for command in block:
            if isinstance(command, Kernel):
                share_kernel(command)
            elif isinstance(command, Loop) and command.is_parallel and is_worth_sharing(command):
                command.threads = threads
            else:
                for inner in blocks(command):
                    visit(inner)

    def is_worth_sharing(loop: Loop[Command]) -> bool:
        """A thread that takes whole blocks keeps them in its own cache, and waits only once."""
        count = estimate(extent(loop.counter))
        is_even = count >= _EVEN_ENOUGH * threads * max(-(-count // threads), 1)
        spent = sum(cycles[kernel] / trips[kernel] for kernel in kernels(loop.body))
        return is_long and is_even and spent * count > threads * _LEAST_SHARE

    def share_kernel(kernel: Kernel) -> None:
        loops = [axis for axis in kernel.loops if axis is not running_axis(kernel)]
        if kernel.ordered or not loops:
            return
        volume = dims.product(map(extent, all_axes(kernel)))
        work = _LEAST_SHARE * trips[kernel] * estimate(volume) / max(cycles[kernel], 1)
        # Sizes that are not known yet may turn out large, so each run decides.
        wanted: Dim = dims.minimum(volume // max(int(work), 1), threads)
        if not dims.at_most(wanted, 1) and (is_long or not isinstance(volume, int)):
            kernel.sharing = Sharing(_loop_to_cut(kernel, loops, estimate, threads), wanted)

    if threads > 1:
        visit(commands)


def _loop_to_cut(kernel: Kernel, loops: list[Symbol], estimate: Estimate, threads: int) -> Symbol:
    """The outermost loop that gives even shares."""

    def evenness(axis: Symbol) -> float:
        width, length = kernel.tiling.width(axis), max(estimate(extent(axis)), 1)
        longest = -(-(length // width) // threads) * width + length % width
        return min(length / (threads * longest), 0.9)

    return max(loops, key=evenness)
