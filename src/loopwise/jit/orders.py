"""What the JIT asks of the compiler, and what it gets. The cache holds all of these."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from loopwise.jit.stages import Handover
from loopwise.runtime.executable import LARGEST_SIZE, Executable, Sizes, element_sizes
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

# By input, a label for each of its sizes: None if it is fixed, and equal for those of one name.
Labels: TypeAlias = Mapping[str, tuple[int | None, ...]]


class ModelOutline(NamedTuple):
    """What is known of a model before any code is made."""

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    key: str | None  # The input that random operators need.
    deciding: Mapping[str, str]  # Inputs whose values are compiled in, with a node that needs each,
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

    def covers(self, exact: "Order") -> bool:
        """Whether all that this one fixes is as in `exact`. Its code may assume more."""
        return (
            self.is_like(exact)
            and all(size < 0 or size == given for size, given in self.beside(exact))
            and not self.changed_values(exact)
        )

    def beside(self, other: "Order") -> Iterator[tuple[int, int]]:
        """Each size of this order, and that of one like it."""
        for own, others in ((self.shapes, other.shapes), (self.elements, other.elements)):
            for name, sizes in own.items():
                yield from zip(sizes, others[name], strict=True)

    def changed_values(self, other: "Order") -> list[str]:
        own, others = (
            {name: (array.shape, array.tobytes()) for name, array in each.values.items()}
            for each in (self, other)
        )
        return [name for name in own | others if own.get(name) != others.get(name)]

    def code_for(self, executable: Executable) -> Executable:
        """What was compiled for this order, told which integers are sizes and which are fixed."""
        slots = (x._replace(elements=self.elements.get(x.name, ())) for x in executable.inputs)
        return replace(executable, inputs=tuple(slots), fixed=self.values)

    def with_fixed(self, places: set[int]) -> "Order":
        """The order in which these run-time sizes are fixed at their examples."""
        kept = [at for at in range(len(self.example)) if at not in places]
        new = {~at: size for at, size in enumerate(self.example)}
        new |= {~old: ~at for at, old in enumerate(kept)}
        shapes, elements = (
            {name: tuple(new.get(n, n) for n in sizes) for name, sizes in part.items()}
            for part in (self.shapes, self.elements)
        )
        return Order(shapes, elements, self.values, tuple(self.example[at] for at in kept))


def exact_order(feeds: Mapping[str, Array], outline: ModelOutline) -> Order:
    """The order for just these feeds."""
    values = {
        name: array.copy()
        for name, array in feeds.items()
        if name in outline.deciding and array.size <= outline.content_limit
    }
    shapes = {name: array.shape for name, array in feeds.items() if name not in values}
    elements = {n: element_sizes(x) for n, x in feeds.items() if n in outline.elements}
    return Order(shapes, elements, values)


class Code(NamedTuple):
    """The result of one compile."""

    order: Order
    executable: Executable
    handover: Handover | None  # To the later stage, if there is one.
    identity: str  # Later stages may follow any first one of the same identity.


class Fixing(IntEnum):
    """Which of the sizes that the model leaves open an order fixes all the same."""

    NOTHING = 0
    ONES = 1  # Those that have always been 1, such as a batch. Code for a 1 is far simpler.
    LATEST = 2  # Those that are 1 in the latest run, and fed integers that have not changed.
    UNCHANGED = 3


def general_order(examples: Sequence[Order], outline: ModelOutline, level: Fixing) -> Order:
    """Sizes of one label that changed in step across `examples` become one run-time size."""
    found: dict[tuple[tuple[int, ...], Hashable], int] = {}

    def is_fixed(history: tuple[int, ...], label: Hashable, is_element: bool) -> bool:
        is_constant = len(set(history)) == 1
        if history[-1] > LARGEST_SIZE:
            return True
        if label is None or level == Fixing.UNCHANGED:
            return is_constant
        if is_element:
            return level == Fixing.LATEST and is_constant
        if history[-2:] == (0, 1):
            return False  # It is a cache that has begun to grow.
        return history[-1] == 1 and level >= (Fixing.ONES if is_constant else Fixing.LATEST)

    def opened(seen: Sequence[Sizes], labels: Labels, name: str, is_element: bool) -> Iterator[int]:
        histories = list(zip(*(each[name] for each in seen), strict=True))
        for at, history in enumerate(histories):
            # An input of unknown rank has no labels. Its sizes are the last to be opened.
            unlabelled = (name, at) if level <= Fixing.ONES else None
            label: Hashable = labels[name][at] if labels.get(name) else unlabelled
            # An integer keeps its sign until it is seen to change it. A 0 counts as positive.
            if is_element and not any(history) and (at % 2 or any(histories[at + 1])):
                label = None
            is_open = not is_fixed(history, label, is_element)
            yield ~found.setdefault((history, label), len(found)) if is_open else history[-1]

    shapes, elements = (
        {name: tuple(opened(seen, labels, name, is_element)) for name in seen[-1]}
        for seen, labels, is_element in (
            ([each.shapes for each in examples], outline.shapes, False),
            ([each.elements for each in examples], outline.elements, True),
        )
    )
    return Order(shapes, elements, examples[-1].values, tuple(history[-1] for history, _ in found))
