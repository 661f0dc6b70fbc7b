"""Describes a kernel to the cost model."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Apply, Reduce, Scalar, split_scale, walk
from loopwise.kernel.tensors import Load, dependencies, extent, loads, reductions
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.loop_nest import all_axes, choice_axes, running_axis, summed_axes
from loopwise.schedule.tiling.costs import AccessPattern, Group, Profile
from loopwise.schedule.tiling.formats import Narrow
from loopwise.schedule.tiling.packing import is_packable
from loopwise.targets.target import NEAR_STRIDE, Target

# Instructions for each primitive that needs more than one.
_INSTRUCTIONS = {"div": 10, "rem": 40, "sqrt": 12, "exp": 18, "log": 24, "erf": 36, "pow": 80}
_INSTRUCTIONS |= {"tanh": 22, "sigmoid": 18, "select": 1, "bitcast": 0}
_INSTRUCTIONS |= {"sin": 24, "cos": 24, "atan": 26, "decay": 14, "pair": 3, "short": 2}
_INSTRUCTIONS |= {"log1p": 42, "expm1": 18}
_QUAD_PRODUCTS = frozenset({"u8*i8", "i8*i8", "short"})
_FAR = 1 << 10  # The least estimate for a stride that depends on a run-time size.


def instruction_count(roots: Sequence[Scalar]) -> int:
    nodes = walk(roots, into_reductions=False)
    return sum(_INSTRUCTIONS.get(node.op, 1) for node in nodes if isinstance(node, Apply))


class _Widening(NamedTuple):
    """What follows a load of weights, and serves all the rows of a tile. See `AccessPattern`."""

    bits: int = 32
    widening: int = 0
    registers: int = 1


def _widenings(operand: Scalar) -> Iterator[tuple[Load, _Widening]]:
    nodes = list(walk([split_scale(operand)[0]]))
    quads = [n.args[0] for n in nodes if isinstance(n, Apply) and n.op in _QUAD_PRODUCTS]
    for load in nodes:
        if isinstance(load, Load) and isinstance(load.tensor, Narrow):
            further = sum(load in walk(node.args) for node in nodes)
            yield (
                load,
                _Widening(load.tensor.format.bits, load.tensor.format.instructions + further),
            )
            return
        if isinstance(load, Load) and (own := [each for each in quads if load in walk([each])]):
            yield load, _Widening(widening=instruction_count(own), registers=len(own))


class Profiler:
    """Holds what does not depend on layouts, so that trying another layout is quick."""

    def __init__(self, kernel: Kernel, estimate: Estimate, target: Target) -> None:
        self.estimate = estimate
        groups = summed_axes(kernel)
        self.axes = all_axes(kernel)
        self.choices = choice_axes(kernel)
        self._needs = dependencies(kernel.roots)
        self.accesses: list[tuple[Load, int, bool]] = [(each, -1, True) for each in kernel.targets]
        folds = reductions(kernel.values)
        operands = [arg for fold in folds if fold.is_contraction for arg in fold.args]
        self._widening: dict[Scalar, _Widening] = {
            load: how for each in operands for load, how in _widenings(each)
        }
        native = target.dot_product("i16*i16")
        paired = (arg for fold in folds if fold.product == "i16*i16" for arg in fold.args)
        self._split = set() if native and not native.is_by_halves else set(paired)
        # The scale of a block is read once for all its terms.
        scales = set(walk(scale for _, scale in map(split_scale, operands) if scale))
        inside = {
            (load, groups.index(fold.axes) if fold and not fold.running else -1): None
            for load, fold in loads(kernel.sources)
        }
        self.accesses += [(load, -1 if load in scales else at, False) for load, at in inside]
        nodes = [node for node in walk(kernel.roots) if isinstance(node, Load | Reduce)]
        # Indexes are wide, but mostly stay scalar.
        indexes = set(walk(arg for node in nodes if isinstance(node, Load) for arg in node.args))
        data = [node for node in nodes if node not in indexes]
        self._template = Profile(
            tuple(max(estimate(extent(axis)), 1) for axis in self.axes),
            len(kernel.loops),
            self._vectorisable(kernel, len(groups)),
            tuple(self._group(axes, [f for f in folds if f.axes == axes]) for axes in groups),
            (),
            instruction_count([*kernel.sources, *(a for f in folds if f.running for a in f.args)])
            / estimate.volume(map(extent, self.choices)),
            max(target.vector_bytes // max(4, *(node.dtype.itemsize for node in data)), 4),
            bool(self.choices),
            target.caches.l2 // 2 // 4,  # Half of it, in float32.
        )

    def _vectorisable(self, kernel: Kernel, groups: int) -> tuple[int, ...]:
        axes = self.axes if groups == 1 else list(kernel.loops)
        banned = {running_axis(kernel), *self.choices}
        for target in kernel.targets if kernel.ordered else ():
            # Lanes must not collide, and a later store to one place must stay the later.
            banned.update(*(self._needs[arg] for arg in target.args))
            banned.update(set(axes) - self._needs[target])
        return tuple(index for index, axis in enumerate(axes) if axis not in banned)

    def _group(self, axes: tuple[Symbol, ...], folds: list[Reduce]) -> Group:
        args = [arg for fold in folds for arg in fold.args]
        # Widening is counted with the loads.
        widened = {n: self._widening[n] for n in walk(args) if n in self._widening}
        narrow = {
            load for load in widened if isinstance(load, Load) and isinstance(load.tensor, Narrow)
        }
        args = [arg for arg in args if narrow.isdisjoint(walk([arg]))] if narrow else args
        unpacking = sum(how.widening for load, how in widened.items() if load not in narrow)
        work = len(folds) + instruction_count(args) - unpacking
        spare = min(len(folds), 2) if work == len(folds) else 3 if unpacking else 6
        spare += any(fold.product == "i16*i16" for fold in folds)  # The product, until it is added.
        return Group(tuple(map(self.axes.index, axes)), len(folds), work, spare)

    def pattern(self, index: int, address_of: Callable[[Load], Dim]) -> AccessPattern:
        load, group, is_store = self.accesses[index]
        how = self._widening.get(load, _Widening())
        how = how._replace(registers=3) if load in self._split else how  # A word and its halves.
        if is_packable(load, self.axes):
            moves = tuple(int(axis in self._needs[load]) for axis in self.axes)
            return AccessPattern(moves, group, False, True, *how)
        address = address_of(load)
        irregular = frozenset[Symbol]().union(*(self._needs[arg] for arg in load.args))
        strides = (None if axis in irregular else self._stride(address, axis) for axis in self.axes)
        return AccessPattern(tuple(strides), group, is_store, registers=how.registers)

    def _stride(self, address: Dim, axis: Symbol) -> int | None:
        stride = dims.stride(address, axis)
        if stride is None or isinstance(stride, int):
            return stride
        guess = self.estimate(stride)
        return guess if abs(guess) > NEAR_STRIDE else _FAR

    def profile(self, patterns: Sequence[AccessPattern]) -> Profile:
        return self._template._replace(patterns=tuple(patterns))
