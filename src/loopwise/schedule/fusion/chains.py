"""Finds runs of kernels that can be cut into independent blocks along one axis."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.program import Command, Kernel
from loopwise.kernel.tensors import Load, Tensor, dependencies, extent, reductions
from loopwise.schedule.loop_nest import choice_axes, running_axis

_LONGEST_CHAIN = 18


class Cut(NamedTuple):
    axis: int
    share: Fraction  # Its length, relative to that of the first kernel's loop.


@dataclass(frozen=True, slots=True)
class KernelChain:
    loops: dict[Kernel, tuple[Symbol, Fraction]] = field(default_factory=dict)  # Each with a share.
    written: dict[Tensor, Cut | None] = field(default_factory=dict)
    uses: Counter[Tensor] = field(default_factory=Counter)  # How many of its kernels touch each.
    # The rows that the first kernel makes beyond each block, since the second one reads ahead.
    overlap: int = 0
    earlier: tuple[Kernel, ...] = ()  # Those from among its own that must run before it.

    @property
    def first(self) -> Kernel:
        return next(iter(self.loops))

    @property
    def length(self) -> Dim:
        """The rows that the blocks share out."""
        return extent(self.loops[self.first][0]) - self.overlap


class Footprint(NamedTuple):
    """The tensors of a kernel."""

    touched: set[Tensor]
    written: set[Tensor]

    @staticmethod
    def of(kernel: Kernel) -> "Footprint":
        return Footprint({a.tensor for a in kernel.accesses}, {t.tensor for t in kernel.targets})

    def commutes_with(self, other: "Footprint") -> bool:
        return self.touched.isdisjoint(other.written) and self.written.isdisjoint(other.touched)


def chains(
    commands: Sequence[Command], first: Symbol, footprints: Mapping[Kernel, Footprint]
) -> Iterator[KernelChain]:
    """The chains that start with the first command and its loop `first`, the shortest first.

    A chain passes over kernels of other branches, which must then run after it. Maps that make
    an operand for it run before it instead.
    """
    chain, passed, others = KernelChain(), Footprint(set(), set()), list[Kernel]()
    for kernel in commands:
        if not isinstance(kernel, Kernel) or len(chain.loops) == _LONGEST_CHAIN:
            return
        own = footprints[kernel]
        if chain.loops and own.touched.isdisjoint(chain.written):
            passed.touched.update(own.touched)
            passed.written.update(own.written)
            others.append(kernel)
            continue
        if kernel.ordered:
            return
        if not own.commutes_with(passed):
            if any(reductions(k.values) for k in others) or not passed.written.isdisjoint(
                chain.uses
            ):
                return
            chain = replace(chain, earlier=(*chain.earlier, *others))
            passed, others = Footprint(set(), set()), []
        link = _link(chain, kernel) if chain.loops else (first, Fraction(1))
        longer = link and _extended(chain, kernel, *link)
        if not longer:
            return
        yield (chain := longer)


class _Stride(NamedTuple):
    """The elements that one step of a loop covers, along the one axis on which it moves."""

    axis: int
    step: int
    beyond: int  # How many of them belong to later steps.


def _along(access: Load, loop: Symbol) -> _Stride | None:
    touched = [axis for axis, at in enumerate(access.position) if loop in dims.symbols(at)]
    if access.args or len(touched) != 1:
        return None
    at = access.position[touched[0]]
    step = dims.stride(at, loop)
    if not isinstance(step, int) or step < 1:
        return None
    low, high = dims.bounds(at - loop * step)
    if low < 0 or math.isinf(high):
        return None
    return _Stride(touched[0], step, max(int(high) + 1 - step, 0))


def _link(chain: KernelChain, kernel: Kernel) -> tuple[Symbol, Fraction] | None:
    """The loop of `kernel` that follows the chain's cut, and its share."""
    for access in kernel.accesses:
        if cut := chain.written.get(access.tensor):
            for loop in kernel.loops:
                if (along := _along(access, loop)) and along.axis == cut.axis:
                    return loop, cut.share / along.step
    return None


def _extended(
    chain: KernelChain, kernel: Kernel, loop: Symbol, share: Fraction
) -> KernelChain | None:
    """`chain` with `kernel`, if blocks stay independent: all that is written is cut alike."""

    def cut_by(target: Load) -> Cut | None:
        along = _along(target, loop)
        if (
            not along
            or along.beyond
            or target.tensor.shape[along.axis] != extent(loop) * along.step
        ):
            return None
        return Cut(along.axis, along.step * share)

    if loop in (running_axis(kernel), *choice_axes(kernel)):
        return None
    written, needs = dict(chain.written), dependencies(kernel.targets)
    for target in kernel.targets:
        was_only_read = target.tensor in chain.uses and target.tensor not in chain.written
        if was_only_read or loop not in needs[target]:
            return None
        written.setdefault(target.tensor, cut_by(target))
    touched, overlap = kernel.accesses, chain.overlap
    targets = {target.tensor for target in kernel.targets}
    for access in (each for each in touched if each.tensor in written):
        cut = written[access.tensor]
        if access.tensor in targets:
            is_alone = access in kernel.targets and access.tensor not in chain.uses
            if cut_by(access) != cut or not (cut or is_alone):
                return None
        elif not (along := _along(access, loop)) or cut != (along.axis, along.step * share):
            return None
        elif along.beyond:
            if len(chain.loops) > 1 or reductions(chain.first.values):
                return None  # Only a map is cheap enough to run twice for some rows.
            overlap = max(overlap, math.ceil(along.beyond / (along.step * share)))
    uses = chain.uses + Counter({access.tensor for access in touched})
    longer = KernelChain(
        chain.loops | {kernel: (loop, share)}, written, uses, overlap, chain.earlier
    )
    # A kernel may end early, as when it drops the end of the last tile.
    is_covered = dims.at_most(extent(loop) * share.denominator, longer.length * share.numerator)
    return longer if is_covered else None
