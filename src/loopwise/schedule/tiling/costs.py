"""A model of what a kernel costs, in cycles, for each way of vectorising it.

It works on plain numbers, so that layout choice can ask it thousands of times.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from loopwise.targets.target import NEAR_STRIDE

ISSUE = 0.5  # Two loads and two arithmetic instructions start in each cycle.
LATENCY = 4.0  # Of a multiply-add.
_LINE = 16  # Elements of float32 in a cache line.
_HORIZONTAL = 6.0  # Folding the lanes of one vector.
_LONE_WIDENING = 4.0  # Of one weight that is then broadcast.
_TYPICAL_REUSE = 4  # How often a tile uses an operand that it has loaded.


class AccessPattern(NamedTuple):
    """How one load or store moves. Strides are by loop; None stands for an irregular one."""

    strides: tuple[int | None, ...]
    group: int  # The group of reductions that it lies in, or -1.
    is_store: bool = False
    is_packed: bool = False  # A constant, which is laid out to suit. Its strides are 0 or 1.
    bits: int = 32  # Of an element, if it is widened to float32.
    widening: int = 0  # The instructions that do so for one vector.
    registers: int = 1  # Those that one vector fills once it is widened.


class Group(NamedTuple):
    """Reductions that share their loops."""

    axes: tuple[int, ...]
    accumulators: int
    operations: float  # In one step.
    spare: int = (
        1  # The registers that a step needs beside its sums and the operands that it keeps.
    )


class Profile(NamedTuple):
    extents: tuple[int, ...]  # Of the kernel's loops, then of the axes of each group.
    loops: int
    vectorisable: tuple[int, ...]
    groups: tuple[Group, ...]
    patterns: tuple[AccessPattern, ...]
    operations: float  # Outside the reductions.
    widest: int  # Lanes in a full vector.
    has_choices: bool  # Its tile is spent on unrolling them.
    cached_elements: int  # How far an operand may reach and still be found in the L2 cache.

    def patterns_in(self, group: int) -> list[AccessPattern]:
        return [pattern for pattern in self.patterns if pattern.group == group]


def lanes_for(extent: int, widest: int) -> int:
    """The narrowest vector that holds `extent`. Less than 128 bits gains nothing."""
    return min(widest, max(4, 1 << (extent - 1).bit_length()))


def access_cost(
    pattern: AccessPattern, axis: int | None, lanes: int, is_transposable: bool = False
) -> float:
    stride = 0 if axis is None else pattern.strides[axis]
    unit = 1.0 if pattern.is_store else ISSUE
    if stride in (0, 1):
        return unit
    if stride is not None and abs(stride) <= NEAR_STRIDE:
        return (unit + 1) * abs(stride)
    if stride is not None and is_transposable:
        return lanes / 4 + 1
    return lanes * (unit + 0.5 + (stride is None))


def row_axis(profile: Profile, pattern: AccessPattern) -> int | None:
    """A loop along which `pattern` is dense. Rows of it can be transposed in registers."""
    for axis in range(0 if profile.has_choices else profile.loops):
        if pattern.strides[axis] == 1 and profile.extents[axis] >= 4:
            return axis
    return None


def _run_length(profile: Profile, axis: int) -> int:
    """The extent of `axis` once the loops that continue it are collapsed into it."""
    peers = next((g.axes for g in profile.groups if axis in g.axes), range(profile.loops))
    length, rest = profile.extents[axis], [other for other in peers if other != axis]

    def continues(other: int) -> bool:
        for pattern in profile.patterns:
            step, jump = pattern.strides[axis], pattern.strides[other]
            if step is None or jump != (step if pattern.is_packed else step * length):
                return False
        return True

    while (other := next(filter(continues, rest), None)) is not None:
        rest.remove(other)
        length *= profile.extents[other]
    return length


def vector_cost(profile: Profile, axis: int | None) -> float:
    """A kernel's cycles with `axis` across the lanes, or as scalar code if it is None."""
    extents = profile.extents
    lanes, share = 1, 1.0
    if axis is not None:
        length = _run_length(profile, axis)
        lanes = lanes_for(length, profile.widest)
        share = -(-length // lanes) / length
    is_parallel = axis is not None and axis < profile.loops
    positions = math.prod(extents[: profile.loops]) * (share if is_parallel else 1)
    across = axis if is_parallel else None
    cost = max(profile.operations * ISSUE, 1) + sum(
        access_cost(each, across, lanes, is_parallel and row_axis(profile, each) is not None)
        for each in profile.patterns_in(-1)
    )
    for index, group in enumerate(profile.groups):
        steps: float = math.prod(extents[each] for each in group.axes)
        if axis in group.axes:
            steps *= share
            cost += _HORIZONTAL * group.accumulators
        loading = 0.0
        for pattern in profile.patterns_in(index):
            still = (extents[i] for i in range(profile.loops) if pattern.strides[i] == 0)
            is_broadcast = is_parallel and pattern.strides[axis or 0] == 0
            reuse = math.prod(still) * (share if is_broadcast else 1)
            is_lone = pattern.widening and (axis is None or pattern.strides[axis] == 0)
            price = _LONE_WIDENING if is_lone else access_cost(pattern, axis, lanes)
            is_dense = is_parallel and not pattern.is_packed and pattern.strides[axis or 0] == 1
            if is_dense and any(0 < abs(pattern.strides[i] or 0) < lanes for i in group.axes):
                price *= 1 + lanes / _LINE  # A filter's taps shift vectors across cache lines.
            loading += price / max(min(reuse, _TYPICAL_REUSE), 1)
            # An operand that jumps at every step uses little of each cache line.
            if all(pattern.strides[i] != 1 for i in group.axes):
                reach = max(abs(pattern.strides[i] or 0) * extents[i] for i in group.axes)
                loading += 0.02 if reach < profile.cached_elements else 0.3
        cost += steps * (max(group.operations * ISSUE, loading) + 0.2 * loading)
    return positions * cost


@lru_cache(maxsize=4096)
def best_vector_axis(profile: Profile) -> tuple[float, int | None]:
    """The least cost, and the axis that gives it. The innermost axis wins a tie."""
    choices: list[int | None] = [*reversed(profile.vectorisable), None]
    return min(((vector_cost(profile, axis), axis) for axis in choices), key=lambda pair: pair[0])
