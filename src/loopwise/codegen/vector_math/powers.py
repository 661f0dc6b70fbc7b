"""Powers. Twice the precision is used, so that a result which a float can hold is exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from loopwise.codegen.vector_math.formats import (
    FORMATS,
    LN2,
    clamp,
    copysign,
    fma,
    halves_of_power,
    polynomial,
    split,
)
from loopwise.graph import DType
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.kernel.scalar import Const, Scalar, apply, select

# Of the series for the logarithm, and of that for the exponential.
_TERMS = {FLOAT32: (7, 10), FLOAT64: (14, 17)}
_LEADING_TERMS = 5  # The rounding of later ones is too small to matter.


@dataclass(frozen=True, slots=True)
class _TwoFloats:
    """A number as a float, and what that lacks."""

    high: Scalar
    low: Scalar

    @staticmethod
    def of(number: Scalar | Fraction, dtype: DType) -> _TwoFloats:
        if isinstance(number, Scalar):
            return _TwoFloats(number, Const(0, dtype))
        high = Const(float(number), dtype)
        return _TwoFloats(high, Const(float(number - Fraction(high.value)), dtype))

    @staticmethod
    def ordered(large: Scalar, small: Scalar) -> _TwoFloats:
        total = large + small
        return _TwoFloats(total, small - (total - large))

    def to(self, dtype: DType) -> Scalar:
        return self.high.to(dtype)

    def __add__(self, other: _TwoFloats) -> _TwoFloats:
        total = self.high + other.high
        taken = total - self.high
        lost = (self.high - (total - taken)) + (other.high - taken)
        return _TwoFloats.ordered(total, lost + (self.low + other.low))

    def __sub__(self, other: _TwoFloats) -> _TwoFloats:
        return self + _TwoFloats(-other.high, -other.low)

    def __mul__(self, other: _TwoFloats) -> _TwoFloats:
        product, (a, b), (c, d) = self.high * other.high, _halves(self.high), _halves(other.high)
        lost = fma(b, d, fma(b, c, fma(a, d, fma(a, c, -product))))
        return _TwoFloats.ordered(
            product, fma(self.high, other.low, fma(self.low, other.high, lost))
        )

    def __truediv__(self, other: _TwoFloats) -> _TwoFloats:
        first = self.high / other.high
        rest = self - other * _TwoFloats.of(first, first.dtype)
        return _TwoFloats.ordered(first, rest.high / other.high)


def _halves(x: Scalar) -> tuple[Scalar, Scalar]:
    """Two terms whose products need no rounding."""
    own = FORMATS[x.dtype]
    top = (x.bits_as(own.bits) & -1 << own.mantissa // 2 + 1).bits_as(x.dtype)
    return top, x - top


Wide = TypeVar("Wide", Scalar, _TwoFloats)


def _series(x: Wide, coefficients: Sequence[Fraction]) -> Wide:
    if isinstance(x, Scalar):
        return polynomial(x, list(map(float, coefficients)))
    dtype = x.high.dtype
    result = _TwoFloats.of(
        polynomial(x.high, list(map(float, coefficients[_LEADING_TERMS:]))), dtype
    )
    for term in reversed(coefficients[:_LEADING_TERMS]):
        result = result * x + _TwoFloats.of(term, dtype)
    return result


def _magnitude(base: Scalar, exponent: Scalar, wide: Callable[[Scalar | Fraction], Wide]) -> Scalar:
    """For a base that is positive and finite."""
    dtype, own, one = base.dtype, FORMATS[base.dtype], wide(Fraction(1))
    (factor, whole), (odd_terms, terms) = split(base), _TERMS[dtype]
    ratio = (wide(factor) - one) / (wide(factor) + one)
    series = _series(ratio * ratio, [Fraction(2, 2 * n + 1) for n in range(odd_terms)])
    huge = 2.0 ** (own.mantissa + 12)  # With this exponent, each base but 1 leaves the range.
    logarithm = (series * ratio + wide(whole) * wide(LN2)) * wide(clamp(exponent, -huge, huge))
    rough, (least, most) = logarithm.to(dtype), own.exp_limits
    shifted = fma(rough, 1 / math.log(2), own.whole + own.bias)
    rest = logarithm - wide(shifted - (own.whole + own.bias)) * wide(LN2)
    first, second = halves_of_power(shifted.bits_as(own.bits), own.bias)
    result = _series(rest, [Fraction(1, math.factorial(n)) for n in range(terms)]).to(dtype)
    return select(rough < least, 0, select(rough > most, math.inf, result * first * second))


def _power(base: Scalar, exponent: Scalar, wide: Callable[[Scalar | Fraction], Wide]) -> Scalar:
    """With the special cases of C's `pow`."""
    size = abs(base)
    is_ordinary = (size > 0) & (size < math.inf)
    extreme = select(exponent < 0, 1 / size, select(exponent > 0, size, exponent))
    result = select(is_ordinary, _magnitude(size, exponent, wide), extreme)
    is_whole, is_even = (apply("round", x).equals(x) for x in (exponent, exponent / 2))
    result = select(is_whole & ~is_even, copysign(result, base), result)
    result = select(is_ordinary & (base < 0) & ~is_whole, math.nan, result)
    return select(base.equals(1) | exponent.equals(0), 1, result)


def in_float64(base: Scalar, exponent: Scalar) -> Scalar:
    def wide(x: Scalar | Fraction) -> Scalar:
        return x.to(FLOAT64) if isinstance(x, Scalar) else Const(float(x), FLOAT64)

    return _power(base, exponent, wide)


def in_two_floats(base: Scalar, exponent: Scalar) -> Scalar:
    return _power(base, exponent, lambda x: _TwoFloats.of(x, base.dtype))


def root(x: Scalar) -> Scalar:
    return select(x < 0, math.nan, copysign(apply("pow", x, 0.5), x))
