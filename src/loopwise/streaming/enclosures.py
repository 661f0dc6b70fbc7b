"""Interval arithmetic over an unbounded region of positions. Nothing here knows of operators.

A point of the region is `t` chunks along time and `u` frames away from the diagonal, for any
`t, u >= 0`. A value is enclosed between two affine functions of these.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

Number: TypeAlias = Fraction | float  # Exact: a float is an infinity or NaN.
Affine: TypeAlias = tuple[Number, ...]  # A constant, and the factors of `t` and `u`.


class Enclosure(NamedTuple):
    low: Affine
    high: Affine
    # That many chunks later, the value is higher by exactly `period * drift`. 0: not known to be.
    period: int
    is_whole: bool  # It is an integer, which floats hold and add without rounding.

    @property
    def drift(self) -> Fraction:
        return Fraction(self.low[1])

    @property
    def least(self) -> Number:
        return self.low[0] if min(self.low[1:]) >= 0 else -math.inf

    @property
    def most(self) -> Number:
        return self.high[0] if max(self.high[1:]) <= 0 else math.inf

    @property
    def is_flat(self) -> bool:
        return not any(self.low[1:] + self.high[1:])

    @property
    def is_constant(self) -> bool:
        return self.is_flat and self.low == self.high


def _made(low: Iterable[Number], high: Iterable[Number], period: int, is_whole: bool) -> Enclosure:
    ends = []
    for bound, beyond in ((tuple(low), -math.inf), (tuple(high), math.inf)):
        period *= not (isinstance(bound[0], float) and bound[1])
        if isinstance(bound[0], float):  # An infinity swallows the other terms.
            bound = (beyond if math.isnan(bound[0]) else bound[0], 0, 0)
        ends.append(bound)
    result = Enclosure(ends[0], ends[1], period * (ends[0][1] == ends[1][1]), is_whole)
    return result._replace(period=1) if result.is_constant else result


def between(least: Number, most: Number, period: int = 1, is_whole: bool = False) -> Enclosure:
    low, high = (Fraction(end) if math.isfinite(end) else end for end in (least, most))
    return _made((low, 0, 0), (high, 0, 0), period, is_whole)


def exactly(number: int) -> Enclosure:
    return between(number, number, is_whole=True)


def position(start: int, per_chunk: int, per_step: int = 0) -> Enclosure:
    return Enclosure((start, per_chunk, per_step), (start, per_chunk, per_step), 1, True)


def _repeat(*parts: Enclosure) -> int:
    """A period of any function of `parts`."""
    return math.lcm(*(part.period * part.is_flat for part in parts))


def anything(*parts: Enclosure) -> Enclosure:
    """The enclosure of an unknown function of `parts`."""
    return between(-math.inf, math.inf, _repeat(*parts))


def flat(x: Enclosure) -> Enclosure:
    return x if x.is_flat else between(x.least, x.most, 0, x.is_whole)


def _each(pick: Callable[..., Number], bounds: Iterable[Affine]) -> list[Number]:
    return [pick(terms) for terms in zip(*bounds, strict=True)]


def _common(parts: tuple[Enclosure, ...]) -> tuple[int, bool]:
    return math.lcm(*(part.period for part in parts)), all(part.is_whole for part in parts)


def either(*parts: Enclosure) -> Enclosure:
    """The enclosure of elements taken from `parts`, in the same way in every chunk."""
    low, high = _each(min, (x.low for x in parts)), _each(max, (x.high for x in parts))
    return _made(low, high, *_common(parts))


def add(*parts: Enclosure) -> Enclosure:
    low, high = _each(sum, (x.low for x in parts)), _each(sum, (x.high for x in parts))
    return _made(low, high, *_common(parts))


def negate(x: Enclosure) -> Enclosure:
    return _made((-n for n in x.high), (-n for n in x.low), x.period, x.is_whole)


def subtract(left: Enclosure, right: Enclosure) -> Enclosure:
    return add(left, negate(right))


def multiply(left: Enclosure, right: Enclosure) -> Enclosure:
    x, factor = (left, flat(right)) if right.is_flat or not left.is_flat else (right, left)
    ends = factor.least, factor.most
    if x.is_flat and not all(map(math.isfinite, ends)):
        x, factor, ends = factor, x, (x.least, x.most)
    if not all(map(math.isfinite, ends)):
        return anything(left, right)
    corners = [tuple(n * end for n in bound) for bound in (x.low, x.high) for end in ends]
    if any(math.isnan(corner[0]) for corner in corners):
        return anything(left, right)
    return _made(_each(min, corners), _each(max, corners), *_common((x, factor)))


def divide(x: Enclosure, divisor: Enclosure) -> Enclosure:
    ends = divisor.least, divisor.most
    if not all(map(math.isfinite, ends)) or ends[0] <= 0 <= ends[1]:
        return anything(x, divisor)
    inverse = between(1 / Fraction(ends[1]), 1 / Fraction(ends[0]), _repeat(divisor))
    return multiply(x, inverse)


def floor(x: Enclosure) -> Enclosure:
    if x.is_whole:
        return x
    if x.is_flat and math.isfinite(x.least) and math.isfinite(x.most):
        return between(math.floor(x.least), math.floor(x.most), x.period, True)
    period = math.lcm(x.period, x.drift.denominator)
    return add(x, between(-1, 0))._replace(period=period, is_whole=True)


def ceiling(x: Enclosure) -> Enclosure:
    return negate(floor(negate(x)))


def truncate(x: Enclosure) -> Enclosure:
    if x.least >= 0 or x.most <= 0:
        return floor(x) if x.least >= 0 else ceiling(x)
    return choose(less(x, exactly(0)), ceiling(x), floor(x))


def remainder(x: Enclosure, divisor: Enclosure, *, keeps_sign: bool) -> Enclosure:
    if divisor.least <= 0 or not math.isfinite(divisor.most):
        return anything(x, divisor)
    is_signed = keeps_sign and x.least < 0
    period = _repeat(x, divisor)
    if divisor.is_constant and not (is_signed and x.most > 0):
        period = period or math.lcm(x.period, (x.drift / Fraction(divisor.most)).denominator)
    is_whole = x.is_whole and divisor.is_whole
    top = divisor.most - is_whole
    return between(-top if is_signed else 0, top, period, is_whole)


def _truth(is_true: bool, is_false: bool, gap: Enclosure) -> Enclosure:
    return between(int(is_true), int(not is_false), _repeat(gap), True)


def less(left: Enclosure, right: Enclosure) -> Enclosure:
    gap = subtract(left, right)
    return _truth(gap.most < 0, gap.least >= 0, gap)


def equal(left: Enclosure, right: Enclosure) -> Enclosure:
    gap = subtract(left, right)
    return _truth(gap.least == gap.most == 0, gap.least > 0 or gap.most < 0, gap)


def invert(truth: Enclosure) -> Enclosure:
    return subtract(exactly(1), truth)


def choose(condition: Enclosure, chosen: Enclosure, other: Enclosure) -> Enclosure:
    if condition.is_constant:
        return chosen if condition.least else other
    both = either(chosen, other)
    return _made(both.low, both.high, math.lcm(both.period, condition.period), both.is_whole)


def larger(left: Enclosure, right: Enclosure) -> Enclosure:
    gap = subtract(left, right)
    if gap.least >= 0 or gap.most <= 0:
        return left if gap.least >= 0 else right
    both = either(left, right)
    low = max(left.low, right.low, key=lambda bound: (sum(bound[1:]), bound[0]))
    return _made(low, both.high, both.period, both.is_whole)


def smaller(left: Enclosure, right: Enclosure) -> Enclosure:
    return negate(larger(negate(left), negate(right)))
