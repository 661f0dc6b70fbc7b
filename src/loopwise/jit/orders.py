"""What the JIT asks of the compiler, and what it gets. The cache holds all of these."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from loopwise.jit.stages import Handover
from loopwise.runtime.executable import Executable, Sizes
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

# By input, a label for each of its sizes: None if it is fixed, and equal for those of one name.
Labels: TypeAlias = Mapping[str, tuple[int | None, ...]]


class ModelOutline(NamedTuple):
    """What is known of a model before any code is made."""

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    key: str | None  # The input that random operators need.
    deciding: frozenset[str]  # Inputs whose values are compiled in,
    content_limit: int  # up to this many elements.
    shapes: Labels
    elements: Labels  # Only of the inputs whose integers are sizes, as in `Slot.elements`.


class Order(NamedTuple):
    """What one compile is for. In `shapes` and `elements`, `~k` stands for run-time size `k`."""

    shapes: Sizes
    elements: Sizes
    values: Mapping[str, Array]  # Of the inputs that are compiled in.
    example: tuple[int, ...] = ()  # Of the run-time sizes.

    def is_like(self, other: "Order") -> bool:
        """Whether the two differ only in their numbers."""
        return all(
            {name: len(sizes) for name, sizes in own.items()}
            == {name: len(sizes) for name, sizes in others.items()}
            for own, others in ((self.shapes, other.shapes), (self.elements, other.elements))
        )


class Code(NamedTuple):
    """The result of one compile."""

    order: Order
    executable: Executable
    handover: Handover | None  # To the later stage, if there is one.
    identity: str  # Later stages may follow any first one of the same identity.


def general_order(examples: Sequence[Order], outline: ModelOutline | None) -> Order:
    """Sizes that changed in step across `examples` become one run-time size.

    With `outline`, so do those that it leaves open, even if they have not changed yet.
    """
    found: dict[tuple[tuple[int, ...], int | None], int] = {}

    def size(history: tuple[int, ...], label: int | None, may_be_empty: bool) -> int:
        is_usual = history[0] > 1 or (history[0] == 0 and may_be_empty)  # A 1 may broadcast.
        if len(set(history)) == 1 and (label is None or not is_usual):
            return history[0]
        return ~found.setdefault((history, label), len(found))

    def opened(seen: Sequence[Sizes], labels: Labels, *, are_elements: bool) -> Sizes:
        # A first axis may be empty, and an integer may be 0 with no sign of turning negative.
        return {
            name: tuple(
                size(
                    history,
                    labels[name][at] if labels.get(name) else None,
                    may_be_empty=(at % 2 if are_elements else at) == 0,
                )
                for at, history in enumerate(zip(*(each[name] for each in seen), strict=True))
            )
            for name in seen[-1]
        }

    labels = (outline.shapes, outline.elements) if outline else ({}, {})
    shapes = opened([each.shapes for each in examples], labels[0], are_elements=False)
    elements = opened([each.elements for each in examples], labels[1], are_elements=True)
    return Order(shapes, elements, examples[-1].values, tuple(history[-1] for history, _ in found))
