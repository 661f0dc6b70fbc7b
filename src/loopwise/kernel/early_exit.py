"""A loop that data can end, built from counted loops and branches.

The step is a number of several digits, each of them a loop that tests a flag before it goes on.
So an exit costs a few hundred idle tests at most, however high the limit is.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeAlias

from loopwise.graph import dims
from loopwise.graph.dims import Dim
from loopwise.graph.types import BOOL, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, Item, filled, view
from loopwise.kernel.program import Branch
from loopwise.kernel.scalar import Scalar, as_scalar
from loopwise.kernel.tensors import Buffer, Load, Tensor

# Gives whether to go on, the next states and this step's results.
Body: TypeAlias = Callable[
    [Dim, Sequence[Tensor]], tuple[Scalar, Sequence[Tensor], Sequence[Tensor]]
]

_RADIX = 64
_MOST_DIGITS = 8  # At a step a nanosecond, that is more than three days.


def loop_while(
    build: Builder, enters: Scalar, most: Dim | None, initial: Sequence[Tensor], body: Body
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `body` until it says to stop, and no more than `most` times if that is given.

    Returns the last states, and the results stacked with room for `most` steps.
    """

    def within_limit(goes_on: Scalar, step: Dim) -> Tensor:
        allowed = goes_on if most is None else goes_on & (as_scalar(step) < as_scalar(most))
        return view((), lambda _: allowed)

    flag, current = build.scratch(BOOL, ()), build.scratch(INT64, ())
    slots = build.state_slots(initial)
    build.write(flag, within_limit(enters, 0), final=False)
    build.write(current, filled((), 0, INT64), final=False)
    reach = dims.bounds(most)[1] if most is not None else float("inf")
    digits = next((n for n in range(1, _MOST_DIGITS) if _RADIX**n >= reach), _MOST_DIGITS)
    step: Dim = 0
    with ExitStack() as nest:
        for _ in range(digits):
            step = step * _RADIX + nest.enter_context(build.repeat("step", _RADIX))
            branch: Branch[Item] = Branch(flag, [], [])
            build.items.append(branch)
            nest.enter_context(build.inside(branch.if_true))
        old = [views.pick(build, slot, 0, step % 2) for slot in slots]
        goes_on, states, results = body(step, old)
        build.advance(slots, states, step)
        assert most is not None or not results
        stacks = [build.stacked(result, most or 0, step) for result in results]
        build.write(flag, within_limit(goes_on, step + 1), final=False)
        build.write(current, view((), lambda _: as_scalar(1 - step % 2)), final=False)

    def last(slot: Buffer) -> Tensor:
        return build.compute(slot.shape[1:], lambda at: Load(slot, (current[()], *at)))

    return list(map(last, slots)), stacks
