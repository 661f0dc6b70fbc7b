"""Searches for feeds that a model accepts, and that differ as much as it allows.

It finds one set of sizes that runs. It then gives each open axis a size of its own, and leaves
together only those that the model refuses to have apart.
"""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from loopwise.errors import FeedError
from loopwise.graph import Array, Graph, Value, Weights
from loopwise.graph.inputs import declared_inputs
from loopwise.runtime.feeds import Input
from loopwise.tools.made_up import can_make_up, choose_shapes, draw_feeds, is_long

Axis: TypeAlias = tuple[str, int]  # An input's name, and a position in its shape.
Sizes: TypeAlias = Mapping[Axis, int]
Feeds: TypeAlias = dict[str, Array]

_LENGTHS = (37, 64, 256, 512, 1024, 3840, 16_000, 16, 80, 224, 400, 576, 7, 2, 1)
_SHORT = 3  # For what looks like a batch.
_INTEGERS = (range(3), range(1, 2), range(1), None)  # None: the longest size, for fed lengths.
_MOST_ELEMENTS = 1 << 22
_MOST_CHOICES = 4  # Of the numbers that one input is compared with.
_MOST_PAIRED = 8  # With more tied axes than this, pairs of them are too many to try.
_SECONDS_TO_START = 60  # To find any feeds that the model accepts,
_SECONDS_TO_VARY = 20  # and then to find others.
_RATE = re.compile(r"^(sr|fs)$|rate$", re.IGNORECASE)
_PASSING = frozenset({"Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Gather"})
_COMPARING = frozenset({"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"})


@dataclass(frozen=True, slots=True)
class Guess:
    sizes: Sizes
    integers: range | None = _INTEGERS[0]
    is_positive: bool = False
    fixed: Mapping[str, int] = field(default_factory=dict)
    feeds_defaults: bool = False


class FeedSearch:
    def __init__(self, graph: Graph, accepts: Callable[[Feeds], bool]) -> None:
        """`accepts` runs the model, and says whether that gave results worth comparing."""
        self.accepts = accepts
        self.inputs = []
        for each in declared_inputs(graph):
            if can_make_up(each):
                self.inputs.append(each)
            elif not each.is_optional:
                raise FeedError(
                    f'no feed can be made up for "{each.name}" ({each}), which is no tensor of '
                    "numbers with a known rank"
                )
        required = [each for each in self.inputs if not each.is_optional]
        self.names = {
            (each.name, at): size
            for each in required
            for at, size in enumerate(each.shape or ())
            if isinstance(size, str)
        }
        by_name = {each.name: each for each in required}
        self.long = {(name, at) for name, at in self.names if is_long(by_name[name], at, {})}
        self.defaults = {value.name: weights for value, weights in graph.defaults.items()}
        self.choices = {value.name: _choices(value) for value in graph.inputs}
        self.deadline = time.monotonic() + _SECONDS_TO_START

    def run(self) -> None:
        found = next(filter(self._try, self._starts()), None)
        if found is None:
            return
        self.deadline = time.monotonic() + _SECONDS_TO_VARY
        found = self._separated(found)
        with_ones = [  # A size of 1 may broadcast.
            self._try(replace(found, sizes={**found.sizes, **dict.fromkeys(group, 1)}))
            for group in self._groups(list(self.names), with_pairs=False)
            if any(found.sizes[axis] > 1 for axis in group)
        ]
        if not any(with_ones):
            any(map(self._try, self._rescaled(found)))
        for name, numbers in self.choices.items():
            for number in numbers[name in found.fixed :]:
                other = replace(found, fixed={**found.fixed, name: number})
                # Another sample rate takes another length.
                any(map(self._try, (other, *self._rescaled(other))))
        if any(each.is_optional for each in self.inputs):
            self._try(replace(found, feeds_defaults=True))

    def _try(self, guess: Guess) -> bool:
        feeds = self._feeds(guess) if time.monotonic() < self.deadline else None
        return feeds is not None and self.accepts(feeds)

    def _starts(self) -> Iterator[Guess]:
        fixed = {name: n[0] for name, n in self.choices.items() if n and name not in self.defaults}
        has_integers = any(each.dtype.kind in "iu" for each in self.inputs)
        ranges = _INTEGERS if has_integers else _INTEGERS[:1]
        styles = [(ranges[0], False), *((each, True) for each in ranges)]
        for lengths in (_LENGTHS[:1], _LENGTHS[1:]):
            layouts = [sizes for length in lengths for sizes in self._layouts(length)]
            distinct = list({tuple(sizes.values()): sizes for sizes in layouts}.values())
            for (integers, is_positive), sizes in itertools.product(styles, distinct):
                yield Guess(sizes, integers, is_positive, fixed)
            if not self.names:
                return

    def _layouts(self, length: int) -> Iterator[Sizes]:
        def sized(long: Iterable[Axis], short: int) -> Sizes:
            return dict.fromkeys(self.names, short) | dict.fromkeys(long, length)

        if length == _LENGTHS[0]:
            yield {
                axis: at + (length if axis in self.long else _SHORT)
                for at, axis in enumerate(self.names)
            }
        yield sized(self.long, _SHORT)
        yield sized(self.long, 1)
        yield sized(self.names, 1)
        if length == _LENGTHS[0]:
            # A mask over a cache and the new frames is as long as both.
            for group in self._groups(sorted(self.long), with_pairs=False):
                yield {**sized(self.long, _SHORT), **dict.fromkeys(group, 2 * length)}

    def _rescaled(self, guess: Guess) -> Iterator[Guess]:
        axes = self.long or self.names
        for factor in (2, 0.5) if axes else ():
            scaled = {axis: math.ceil(guess.sizes[axis] * factor) for axis in axes}
            yield replace(guess, sizes={**guess.sizes, **scaled})

    def _separated(self, guess: Guess) -> Guess:
        for group in self._groups(list(self.names), with_pairs=True):
            sizes = guess.sizes
            size, taken = sizes[group[0]], set(sizes.values())
            tied = {axis for axis, other in sizes.items() if other == size}
            if not set(group) < tied:
                continue
            # The next free size, or else the next free multiple, which suits any stride.
            steps = (itertools.count(size, step) for step in dict.fromkeys((1, size)))
            free = dict.fromkeys(next(n for n in each if n not in taken) for each in steps)
            others = (replace(guess, sizes={**sizes, **dict.fromkeys(group, n)}) for n in free)
            guess = next(filter(self._try, others), guess)
        return guess

    def _groups(self, axes: Sequence[Axis], *, with_pairs: bool) -> list[tuple[Axis, ...]]:
        """Sets of axes that may have to change together, the likeliest first."""
        keys: list[Callable[[Axis], object]] = [
            lambda axis: (self.names[axis], axis in self.long),
            lambda axis: axis,
        ]
        groups = [
            tuple(other for other in axes if key(other) == key(axis))
            for key in keys
            for axis in axes
        ]
        if with_pairs and len(axes) <= _MOST_PAIRED:
            groups += itertools.combinations(axes, 2)
        return list(dict.fromkeys(groups))

    def _feeds(self, guess: Guess) -> Feeds | None:
        """The feeds for `guess`, or None if its open sizes would make them too large."""
        shapes = choose_shapes(self.inputs, lambda each, at: guess.sizes[each.name, at])
        for each in (each for each in self.inputs if each.is_optional):
            if each.name in guess.fixed or (guess.feeds_defaults and each.dtype.kind == "f"):
                shapes[each] = list(self.defaults[each.name].shape)
        opened = {name for name, _ in self.names}
        count = sum(math.prod(shape) for each, shape in shapes.items() if each.name in opened)
        if count > _MOST_ELEMENTS and max(guess.sizes.values()) > 1:
            return None
        longest = max(guess.sizes.values(), default=_SHORT)

        def integers(each: Input) -> range:
            if each.name not in guess.fixed and guess.integers:
                return guess.integers
            number = guess.fixed.get(each.name, longest)
            return range(number, number + 1)

        feeds = draw_feeds(shapes, integers)
        for name, array in feeds.items():
            if guess.is_positive and array.dtype.kind == "f":
                feeds[name] = np.asarray(abs(array) + 0.5, array.dtype)
        return feeds


def _choices(value: Value) -> list[int]:
    """The numbers that matter for an input of one integer: those that choose between branches."""
    if value.dtype is None or value.shape is None or any(size != 1 for size in value.shape):
        return []
    if value.dtype.kind not in "iu":
        return [1, 0] if value.dtype.kind == "b" else []
    numbers = [*[16_000] * bool(_RATE.search(value.name)), *_compared_numbers(value)]
    if numbers:
        likeliest = list(dict.fromkeys(numbers))[:_MOST_CHOICES]
        numbers = [*likeliest, min(numbers) // 2, max(numbers) + 1]
    limits = np.iinfo(value.dtype)
    return [number for number in dict.fromkeys(numbers) if limits.min <= number <= limits.max]


def _compared_numbers(value: Value) -> Iterator[int]:
    pending = [value]
    while pending:
        for node, slot in pending.pop().uses:
            if slot >= len(node.operands):
                pending += [body.captures[slot - len(node.operands)] for body in node.subgraphs]
            elif node.op_type in _PASSING and slot == 0:
                pending += node.outputs
            elif node.op_type in _COMPARING and len(node.inputs) == 2:
                number = _number(node.input(1 - slot))
                if number is not None and abs(number) <= _MOST_ELEMENTS:
                    yield int(number)


def _number(value: Value) -> Any:
    content: Any = value.weights
    if (node := value.producer) and node.op_type == "Constant":
        content = next(iter(node.attributes.values()), None)
    if isinstance(content, Weights) and math.prod(content.shape) == 1:
        content = content.array.item()
    return content if isinstance(content, int | float) else None
