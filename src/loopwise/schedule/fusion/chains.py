"""Finds runs of kernels that can be cut into independent blocks along one axis."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from loopwise.graph import Symbol, dims
from loopwise.kernel.program import Command, Kernel
from loopwise.kernel.tensors import Load, Tensor, dependencies, extent
from loopwise.schedule.loop_nest import choice_axes, running_axis


class Cut(NamedTuple):
    axis: int
    share: Fraction  # Its length, relative to that of the first kernel's loop.


@dataclass(frozen=True, slots=True)
class KernelChain:
    loops: dict[Kernel, tuple[Symbol, Fraction]] = field(default_factory=dict)  # Each with a share.
    written: dict[Tensor, Cut | None] = field(default_factory=dict)
    uses: Counter[Tensor] = field(default_factory=Counter)  # How many of its kernels touch each.


def chains(commands: Sequence[Command], first: Symbol) -> Iterator[KernelChain]:
    """The chains that start with the first command and its loop `first`, the shortest first."""
    chain = KernelChain()
    for kernel in commands:
        if not isinstance(kernel, Kernel) or kernel.ordered:
            return
        link = _link(chain, kernel) if chain.loops else (first, Fraction(1))
        longer = link and _extended(chain, kernel, *link)
        if not longer:
            return
        yield (chain := longer)


def _along(access: Load, loop: Symbol) -> tuple[int, int] | None:
    """The one axis on which each step of `loop` has elements of its own, and how many."""
    touched = [axis for axis, at in enumerate(access.position) if loop in dims.symbols(at)]
    if access.args or len(touched) != 1:
        return None
    at = access.position[touched[0]]
    step = dims.stride(at, loop)
    if not isinstance(step, int) or access.tensor.shape[touched[0]] != extent(loop) * step:
        return None
    low, high = dims.bounds(at - loop * step)
    return (touched[0], step) if low >= 0 and high < step else None


def _link(chain: KernelChain, kernel: Kernel) -> tuple[Symbol, Fraction] | None:
    """The loop of `kernel` that follows the chain's cut, and its share."""
    for access in kernel.accesses:
        if cut := chain.written.get(access.tensor):
            for loop in kernel.loops:
                if (along := _along(access, loop)) and along[0] == cut.axis:
                    return loop, cut.share / along[1]
    return None


def _extended(
    chain: KernelChain, kernel: Kernel, loop: Symbol, share: Fraction
) -> KernelChain | None:
    """`chain` with `kernel`, if blocks stay independent: all that is written is cut alike."""

    def cut_by(access: Load) -> Cut | None:
        along = _along(access, loop)
        return Cut(along[0], along[1] * share) if along else None

    if loop in (running_axis(kernel), *choice_axes(kernel)):
        return None
    written, needs = dict(chain.written), dependencies(kernel.targets)
    for target in kernel.targets:
        was_only_read = target.tensor in chain.uses and target.tensor not in chain.written
        if was_only_read or loop not in needs[target]:
            return None
        written.setdefault(target.tensor, cut_by(target))
    touched = kernel.accesses
    for access in touched:
        if access.tensor in written:
            is_alone = access in kernel.targets and access.tensor not in chain.uses
            if cut_by(access) != written[access.tensor] or not (written[access.tensor] or is_alone):
                return None
    uses = chain.uses + Counter({access.tensor for access in touched})
    return KernelChain(chain.loops | {kernel: (loop, share)}, written, uses)
