"""Sizes as functions of the input's length, and the lengths for which a stream is exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from loopwise.errors import ModelError
from loopwise.graph import Assumptions, Dim, Symbol, Value, dims
from loopwise.streaming.errors import Refusal

# Limits above this only say that a count fits the float32 or int32 that the model keeps it in.
_NO_REAL_LIMIT = 1 << 23
_CHUNKS_SEARCHED = _LENGTHS_SEARCHED = 4096
_EXAMPLE_BATCH = 7


class BatchSize(Symbol):
    """The number of rows, which may be any from 1 on."""

    __slots__ = ()

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._bounds = (1, _NO_REAL_LIMIT)  # So that a Slice up to 2**31 - 1 takes all rows.


class _LengthAssumptions(Assumptions):
    """Knows which limits on the length are no real ones."""

    def __init__(
        self, symbol: Symbol, example: int, extends_tables: bool, batch: BatchSize | None
    ) -> None:
        super().__init__({symbol: example, **({batch: _EXAMPLE_BATCH} if batch else {})})
        self.symbol, self.extends_tables, self.batch = symbol, extends_tables, batch
        self.tables: dict[Dim, None] = {}  # The conditions that extending them has left out.

    def add(self, *conditions: Dim) -> bool:
        """The input is taken to end before a limit that only floats or 32 bits impose."""
        own = (part for each in conditions for part in self._for_any_batch(each))
        near = [each for each in own if self._at_start(each) < _NO_REAL_LIMIT]
        return all(self._at_start(each) > -_NO_REAL_LIMIT for each in near) and super().add(*near)

    def _for_any_batch(self, condition: Dim) -> list[Dim]:
        """Conditions on the length alone that imply `condition`. Nothing limits the batch."""
        if self.batch is None or self.batch not in dims.symbols(condition):
            return [condition]
        slope, rest = dims.split_linear(condition, self.batch)
        if dims.at_most(0, condition) or dims.at_most(_NO_REAL_LIMIT, rest):
            return []
        return [-1] if self.batch in dims.all_symbols([slope, rest]) else [slope, slope + rest]

    def _at_start(self, condition: Dim) -> int:
        is_own = dims.symbols(condition) == {self.symbol}
        return int(dims.evaluate(condition, {self.symbol: 0})) if is_own else 0

    def window(self, size: Dim, start: Dim, end: Dim) -> tuple[Dim, Dim] | None:
        """A table of relative positions is cut from further and further back."""
        if not isinstance(size, int) or dims.all_symbols([start, end]) != {self.symbol}:
            return None
        near, far = (dims.evaluate(start, {self.symbol: n}) for n in (0, _NO_REAL_LIMIT))
        if near <= far or not dims.at_most(0, end):
            return None
        first = start + size if dims.at_most(start, 0) else start
        stop = min(end, size) if isinstance(end, int) else end
        if self.extends_tables:
            self.tables |= dict.fromkeys([first, size - stop])
        elif not self.add(first, size - stop):
            raise ModelError(f"A table of {size} positions is too short for the input.")
        return first, stop


class TimeAxis:
    """The input's length as a symbol. Sizes follow it in steps, apart from clamps at short ones.

    With `extends_tables`, tables of relative positions are taken to go on for ever. With `batch`,
    sizes may follow that too; such a graph serves for proofs, and is not cut into chunks.
    """

    def __init__(
        self,
        symbol: Symbol,
        example: int,
        extends_tables: bool = False,
        batch: BatchSize | None = None,
    ) -> None:
        self.symbol = symbol
        self.example = example
        self.batch = batch
        self.assumptions = _LengthAssumptions(symbol, example, extends_tables, batch)

    def is_sized(self, value: Value) -> bool:
        """Whether the length of the input tells the shape of `value`."""
        return value.shape is not None and all(map(self.is_told, value.shape))

    def is_told(self, dim: Dim) -> bool:
        return dims.symbols(dim) <= {self.symbol, self.batch}

    def shortest(self, *sizes: Dim) -> int:
        """No shorter input is accepted and gives each of `sizes` an element."""
        conditions = (*self.assumptions.nonnegative, *(size - 1 for size in sizes))
        lengths = np.arange(1, min(self.example, _LENGTHS_SEARCHED) + 1)
        fit = Lengths(self.symbol, conditions, self.example, 1).accepts(lengths)
        return int(lengths[fit].min(initial=lengths[-1]))

    def within_tables(self, size: Dim) -> float:
        """The most that `size` is for an input that needs no table extended."""
        if not self.assumptions.tables:
            return math.inf
        longest = Lengths(self.symbol, tuple(self.assumptions.tables), 1, 1).maximum
        return int(dims.evaluate(size, {self.symbol: longest})) if longest else math.inf

    def mentions(self, dim: object) -> bool:
        return isinstance(dim, dims.Expr) and self.symbol in dims.symbols(dim)

    def axes_of(self, value: Value) -> list[int]:
        return [axis for axis, dim in enumerate(value.shape or ()) if self.mentions(dim)]

    def at_example(self, dim: Dim) -> int:
        return int(dims.evaluate(dim, self.assumptions.example))

    def eventual(self, dim: Dim) -> Dim:
        """`dim` without the minima and maxima that only matter far from the example."""
        return _rebuilt(dim, self._winner)

    def _winner(self, kind: str, left: Dim, right: Dim) -> Dim | None:
        slower, faster = sorted((left, right), key=_slope)
        if _slope(slower) == _slope(faster):
            return None
        overtaken = not self.assumptions.add(slower - faster)
        return slower if overtaken == (kind == "min") else faster

    def period(self, dim: Dim) -> int:
        """A number of input frames after which the steps of `dim` repeat."""
        result = 1
        for atom in dims.atoms(dim):
            if isinstance(atom, dims.Binary) and dims.symbols(atom) == {self.symbol}:
                inner = math.lcm(self.period(atom.left), self.period(atom.right))
                if atom.kind == "//" and isinstance(atom.right, int):
                    later = dims.evaluate(atom.left, {self.symbol: self.example + inner})
                    inner *= atom.right // math.gcd(later - self.at_example(atom.left), atom.right)
                result = math.lcm(result, inner)
        return result

    def stride(self, dim: Dim) -> int:
        """The fewest input frames that add a whole number to `dim`, on average."""
        period = self.period(dim)
        if period == 1:
            return 1
        later = int(dims.evaluate(dim, {self.symbol: self.example + period}))
        return period // math.gcd(later - self.at_example(dim), period)

    def rate(self, dim: Dim) -> Fraction:
        """How much `dim` grows with each frame of input."""
        return _slope(self.eventual(dim))

    def largest(self, dim: Dim) -> int:
        """The largest value of a size that does not grow with the input."""
        settled = self.eventual(dim)
        lengths = self.example + np.arange(self.period(settled))
        return int(np.max(dims.evaluate(settled, {self.symbol: lengths})))

    def fix(self, dim: Dim, unless_empty: Dim = 1) -> int:
        """The value of an offset at the example. Lengths that give it another are not exact."""
        value = self.at_example(dim)
        self.assumptions.add((dim - value) * unless_empty, (value - dim) * unless_empty)
        return value

    def uncertain(self, length: Dim, chunk: int, lead: int) -> int:
        """By how many frames those known to exist trail a timeline of no delay."""
        frames = int(self.rate(length) * chunk)
        counts = np.arange(1, min(self.example // chunk, _CHUNKS_SEARCHED) + 1)
        early = counts * frames - dims.evaluate(length, {self.symbol: counts * chunk - lead})
        late = frames - dims.evaluate(self.eventual(length), {self.symbol: chunk - lead})
        return int(np.max(early, initial=late))

    def lengths(self) -> "Lengths":
        kept = tuple(self.assumptions.nonnegative)
        return Lengths(self.symbol, kept, self.example, math.lcm(*map(self.period, kept)))


def _rebuilt(dim: Dim, choose: Callable[[str, Dim, Dim], Dim | None]) -> Dim:
    """`dim` with the side of each minimum and maximum that `choose` gives, if it gives one."""
    if not isinstance(dim, dims.Expr) or isinstance(dim, Symbol):
        return dim
    if not isinstance(dim, dims.Binary):
        terms = (dims.product(_rebuilt(a, choose) for a in m) * f for m, f in dim.terms.items())
        return dims.total(terms) + dim.constant
    left, right = _rebuilt(dim.left, choose), _rebuilt(dim.right, choose)
    if dim.kind == "//":
        return left // right
    chosen = choose(dim.kind, left, right)
    both = dims.minimum if dim.kind == "min" else dims.maximum
    return both(left, right) if chosen is None else chosen


def unlimited(dim: Dim) -> Dim:
    """`dim` without the limits by which exporters say "to the end", such as 2**31 - 1."""

    def choose(kind: str, left: Dim, right: Dim) -> Dim | None:
        near = [side for side in (left, right) if not dims.at_most(_NO_REAL_LIMIT, side)]
        return near[0] if kind == "min" and len(near) == 1 else None

    return _rebuilt(dim, choose)


def _slope(dim: Dim) -> Fraction:
    if not isinstance(dim, dims.Expr):
        return Fraction(0)
    if isinstance(dim, Symbol):
        return Fraction(1)
    if isinstance(dim, dims.Binary) and dim.kind != "//":
        return _slope(dim.left)
    if isinstance(dim, dims.Binary) and isinstance(dim.right, int):
        return _slope(dim.left) / dim.right
    if isinstance(dim, dims.Binary) or any(len(monomial) > 1 for monomial in dim.terms):
        raise Refusal(f"has an axis of {dim} elements, which is no steady number per frame")
    return sum((_slope(m[0]) * factor for m, factor in dim.terms.items()), Fraction(0))


@dataclass(frozen=True)
class Lengths:
    """The lengths of input for which a stream equals the offline model."""

    symbol: Symbol
    conditions: tuple[Dim, ...]  # None of these may be negative.
    example: int
    period: int
    capacity: int | None = None  # Set if a cache holds no more.

    def accepts(self, length: Any) -> Any:
        """Whether a length is exact. An array of lengths gives an array of answers."""
        return self._fits(length) & (self.capacity is None or length <= self.capacity)

    def _fits(self, length: Any) -> Any:
        result = length >= 0
        for condition in self.conditions:
            result = result & (dims.evaluate(condition, {self.symbol: length}) >= 0)
        return result

    @cached_property
    def maximum(self) -> int | None:
        return min(filter(None, (self.capacity, self._longest_fit())), default=None)

    def _longest_fit(self) -> int | None:
        """Set if the model looks positions up in a table."""
        low, high = 0, _NO_REAL_LIMIT << 16
        if self._fits(self.example + high * self.period):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            is_accepted = self._fits(self.example + middle * self.period)
            low, high = (middle, high) if is_accepted else (low, middle)
        last = self.example + low * self.period + np.arange(self.period)
        return int(last[self._fits(last)].max())

    @cached_property
    def _pattern(self) -> tuple[int, tuple[int, ...]]:
        first = self.example - self.period + 1 if self.example >= self.period else self.example
        lengths = first + np.arange(self.period)
        accepted = lengths[self._fits(lengths)]
        for step in range(1, self.period + 1):
            if self.period % step == 0:
                remainders = np.unique(accepted % step)
                if len(remainders) * (self.period // step) == len(accepted):
                    break
        return step, tuple(remainders.tolist())

    @property
    def multiple(self) -> int:
        return self._pattern[0]

    @property
    def remainders(self) -> tuple[int, ...]:
        """What an exact length may leave when divided by `multiple`."""
        return self._pattern[1]

    @cached_property
    def minimum(self) -> int:
        """The length from which all those with the right remainder are exact."""
        lengths = np.arange(1, self.example + 1)
        lengths = lengths[np.isin(lengths % self.multiple, self.remainders)]
        refused = lengths[~self._fits(lengths)]
        return int(lengths[lengths > refused.max(initial=0)].min())

    @property
    def is_any(self) -> bool:
        """Whether every input that has a frame is exact."""
        return self.maximum is None and self.multiple == self.minimum == 1

    def __str__(self) -> str:
        text = "any length"
        if self.multiple > 1:
            text = f"multiples of {self.multiple}"
            if self.remainders != (0,):
                text += f" plus {' or '.join(map(str, self.remainders))}"
        text += f" from {self.minimum}" if self.minimum > self.multiple else ""
        return text + (f" up to {self.maximum}" if self.maximum else "")
