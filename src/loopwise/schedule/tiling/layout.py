"""Chooses which axis of each scratch buffer is innermost, and gives each load a flat address.

Kernels first choose in order, each for the buffers that it is the first to touch. Then each buffer
tries its other axes against all the kernels that use it, until none gains.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from operator import mul

from loopwise.graph import Dim, Shape, Symbol, dims
from loopwise.kernel.program import Command, Kernel, Loop, blocks
from loopwise.kernel.scalar import Scalar, as_scalar
from loopwise.kernel.tensors import Access, Buffer, Load, Role, Tensor, extent
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.loop_nest import all_axes
from loopwise.schedule.tiling.costs import AccessPattern, best_vector_axis
from loopwise.schedule.tiling.packing import is_packable
from loopwise.schedule.tiling.profiles import Profiler
from loopwise.targets.target import ALIGNMENT, Target

_SWEEPS = 3
_FEW_AXES = 3
_SHORT_AXIS = 8
# An L1 cache holds only so many lines that lie a multiple of so many bytes apart.
_WAYS, _WAY_BYTES = 8, 4096


def strides_of(shape: Shape, innermost: int | None) -> Shape:
    if innermost is None:
        return dims.row_major(shape)
    others = dims.row_major((*shape[:innermost], *shape[innermost + 1 :], shape[innermost]))
    return (*others[:innermost], 1, *others[innermost:-1])


def flat_address(load: Load, strides: Shape) -> Dim:
    return dims.total(at * stride for at, stride in zip(load.position, strides, strict=True))


def trip_counts(
    commands: Sequence[Command], estimate: Estimate, trips: int = 1
) -> dict[Kernel, int]:
    """How often each kernel runs."""
    counts: dict[Kernel, int] = {}
    for command in commands:
        if isinstance(command, Kernel):
            counts[command] = trips
        more = estimate.volume([extent(command.counter)]) if isinstance(command, Loop) else 1
        for block in blocks(command):
            counts |= trip_counts(block, estimate, trips * more)
    return counts


class _Usage:
    """One kernel's cost under the layouts of the moment."""

    def __init__(self, profiler: Profiler, trips: float, layouts: dict[Tensor, int]) -> None:
        self.profiler, self.trips, self.layouts = profiler, trips, layouts
        self.tensors = [load.tensor for load, _, _ in profiler.accesses]
        self.free = dict.fromkeys(filter(_choices, self.tensors))  # Their layout is a choice.
        self.patterns: dict[tuple[int, int | None], AccessPattern] = {}
        self.costs: dict[tuple[int | None, ...], float] = {}  # By the layouts of `free`.

    def cost(self) -> float:
        """The cycles of all its trips, without the accesses whose layout is still to be chosen."""
        key = tuple(map(self.layouts.get, self.free))
        if key not in self.costs:
            self.costs[key] = self._cost()
        return self.costs[key]

    def _cost(self) -> float:
        patterns = []
        for index, tensor in enumerate(self.tensors):
            key = (index, self.layouts.get(tensor))
            if tensor in self.layouts or tensor not in self.free:
                if key not in self.patterns:
                    self.patterns[key] = self.profiler.pattern(index, self._address)
                patterns.append(self.patterns[key])
        return self.trips * best_vector_axis(self.profiler.profile(patterns))[0]

    def _address(self, load: Load) -> Dim:
        return flat_address(load, strides_of(load.tensor.shape, self.layouts.get(load.tensor)))


def _choices(tensor: Tensor) -> list[int]:
    if not isinstance(tensor, Buffer) or not tensor.role.is_private:
        return []
    axes = [axis for axis in reversed(range(tensor.rank)) if tensor.shape[axis] != 1]
    if len(axes) > _FEW_AXES:
        axes[1:] = [axis for axis in axes[1:] if not dims.at_most(tensor.shape[axis], _SHORT_AXIS)]
    return axes if len(axes) > 1 else []


def choose_layouts(
    trips: dict[Kernel, int], estimate: Estimate, target: Target
) -> dict[Tensor, int]:
    layouts: dict[Tensor, int] = {}
    users: defaultdict[Tensor, list[_Usage]] = defaultdict(list)
    for kernel, count in trips.items():
        usage = _Usage(Profiler(kernel, estimate, target), count * kernel.activity, layouts)
        for tensor in usage.free:
            users[tensor].append(usage)

    def settle(tensor: Tensor) -> bool:
        before = layouts.get(tensor)
        costs = {}
        for axis in _choices(tensor):
            layouts[tensor] = axis
            costs[axis] = sum(usage.cost() for usage in users[tensor])
        best = min(costs, key=costs.__getitem__)
        layouts[tensor] = before if before is not None and costs[before] <= costs[best] else best
        return layouts[tensor] != before

    for tensor in users:
        settle(tensor)
    pending = list(users)
    for _ in range(_SWEEPS):
        changed = [tensor for tensor in pending if settle(tensor)]
        near = (t for tensor in changed for usage in users[tensor] for t in usage.free)
        pending = list(dict.fromkeys(near))
    return layouts


def apply_layouts(kernels: Sequence[Kernel], layouts: dict[Tensor, int]) -> None:
    """Turn each load into an `Access`, but for the constants that will be packed.

    A buffer that gets gaps between its rows becomes flat.
    """
    written = dict.fromkeys(load.tensor for kernel in kernels for load in kernel.targets)
    spread = {each: found for each in written if (found := _spread(each, layouts.get(each)))}
    for kernel in kernels:
        kernel.change_loads(partial(_access, all_axes(kernel), layouts, spread))
    for tensor, strides in spread.items():
        tensor.shape = (reduce(dims.maximum, map(mul, tensor.shape, strides)),)


def _spread(tensor: Tensor, innermost: int | None) -> Shape | None:
    """Strides with a gap of one cache line, if many rows would else compete for one cache set."""
    shape = dims.static(tensor.shape)
    if not isinstance(tensor, Buffer) or tensor.role is not Role.SCRATCH or not shape or 0 in shape:
        return None
    strides, stride, rows = [0] * len(shape), 1, math.prod(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != innermost, -axis)):
        if shape[axis] > 1 and rows >= _WAYS and stride * tensor.dtype.itemsize % _WAY_BYTES == 0:
            stride += ALIGNMENT // tensor.dtype.itemsize
        strides[axis], stride, rows = stride, stride * shape[axis], rows // shape[axis]
    return tuple(strides) if stride > math.prod(shape) else None


def _access(
    axes: list[Symbol], layouts: dict[Tensor, int], spread: dict[Tensor, Shape], load: Load
) -> Load:
    if isinstance(load, Access) or is_packable(load, axes):
        return load
    strides = spread.get(load.tensor) or strides_of(load.tensor.shape, layouts.get(load.tensor))
    offsets = [
        at if stride == 1 else at * as_scalar(stride)
        for at, stride in zip(load.index, strides, strict=True)
        if isinstance(at, Scalar)
    ]
    offset = (sum(offsets[1:], offsets[0]),) if offsets else ()
    return Access(load.tensor, (flat_address(load, strides), *offset))
