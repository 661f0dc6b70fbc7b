"""Judges where each kernel will find its weights: in a cache, or further away."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loopwise.graph import Symbol, dims
from loopwise.kernel.program import Command, Kernel, Loop, flatten, kernels
from loopwise.kernel.tensors import extent, loads
from loopwise.schedule.tiling.formats import stored_bytes
from loopwise.targets.target import Caches

_NEAR_SHARE = 1  # Of the L2 cache: the weights that are still there at the next run.
_CACHED_SHARE = 1 / 8  # Of the L3 cache. With more weights, each run fetches them from afar.


class Reuse(NamedTuple):
    # Counts the times that the kernel runs, if the end of its weights is still near at the next.
    reverses_on: Symbol | None
    is_cold: bool
    is_far: bool = False  # No cache could hold all the weights.


def plan_reuse(commands: Sequence[Command], turn: Symbol, caches: Caches) -> dict[Kernel, Reuse]:
    """How each kernel finds its weights. `turn` changes from each run to the next."""
    steps: dict[Kernel, Symbol] = {}
    for loop in flatten(commands):
        if isinstance(loop, Loop) and not (
            loop.is_parallel or dims.at_most(extent(loop.counter), 1)
        ):
            steps |= dict.fromkeys(kernels(loop.body), loop.counter)
    total = weight_bytes(kernel for kernel in kernels(commands) if kernel.guard is None)

    def reuse(kernel: Kernel) -> Reuse:
        if kernel.guard is not None:
            return Reuse(None, is_cold=False)
        if kernel in steps:
            return Reuse(steps[kernel], is_cold=False)
        # Walked in one direction, weights that overflow a cache leave nothing of use in it.
        is_near = total > _NEAR_SHARE * caches.l2 > total - weight_bytes([kernel])
        return Reuse(
            turn if is_near else None, total > _CACHED_SHARE * caches.l3, total > caches.l3
        )

    return {kernel: reuse(kernel) for kernel in kernels(commands)}


def weight_bytes(readers: Iterable[Kernel]) -> int:
    tables = {id(load.data): load for kernel in readers for load, _ in loads(kernel.values)}
    return sum(stored_bytes(load.buffer) for load in tables.values() if load.data is not None)
