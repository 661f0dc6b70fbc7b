"""Exponentials, logarithms, and the functions that are made of them."""

import math

from loopwise.codegen.vector_math.formats import (
    FORMATS,
    LN2,
    clamp,
    copysign,
    cut,
    fma,
    halves_of_power,
    horner,
    polynomial,
    power_of_two,
    split,
)
from loopwise.graph.types import FLOAT32, FLOAT64, INT32
from loopwise.kernel.scalar import Apply, Const, Scalar, apply, maximum, minimum, select

# log2(erfc(t)) / t. The result is within 2e-8, and is flushed to zero from the limit on.
_LOG2_ERFC = (
    *(-1.62790859, -0.918416393, -0.148481616, 0.0282536822),
    *(-0.000774631092, -0.00148944067, 0.000445507322, -4.53585556e-05),
)
_ERFC_UNDERFLOW = 7.051
# 2^r for |r| <= 1/2.
_EXP2 = (1, 0.693146978, 0.24022242, 0.0555073375, 0.00967151667, 0.00132647387)
_LN2_TERMS = {FLOAT32: cut(LN2, 9), FLOAT64: cut(LN2, 32)}
_DENORMAL_LIFT = 24
_LARGE = 2.0**28  # Its square swallows a 1, and does not overflow.


def _reduce(x: Scalar, lift: int = 0) -> tuple[Scalar, Scalar]:
    """`expm1(r)` and an integer whose low bits are `n + bias + lift`, where `x = n * ln(2) + r`."""
    own, (high, low) = FORMATS[x.dtype], _LN2_TERMS[x.dtype]
    rounder = own.whole + own.bias + lift
    shifted = fma(x, 1 / math.log(2), rounder)
    whole = shifted - rounder
    rest = fma(whole, -low, fma(whole, -high, x))
    return fma(polynomial(rest, own.expm1), rest * rest, rest), shifted.bits_as(own.bits)


def exp(x: Scalar) -> Scalar:
    own = FORMATS[x.dtype]
    fraction, biased = _reduce(clamp(x, *own.exp_limits))
    first, second = halves_of_power(biased, own.bias)
    # Reaching zero through an underflow is slow, and masked scores would do it all the time.
    return fma(fraction, first, first) * select(x < own.exp_limits[0], 0, second)


def expm1(x: Scalar) -> Scalar:
    """Half of it comes first, since the power of two alone may overflow."""
    own = FORMATS[x.dtype]
    fraction, biased = _reduce(clamp(x, -own.mantissa, own.exp_limits[1]), -1)
    scale = power_of_two(biased)
    return select(abs(x) < 2.0**-60, x, 2 * fma(fraction, scale, scale - 0.5))


def _lift(gradual: Scalar | None) -> int:
    """The binary places by which a formula works away from the denormals, if it keeps them."""
    return _DENORMAL_LIFT if gradual else 0


def decay(x: Scalar, gradual: Scalar | None = None) -> Scalar:
    """`exp(x)` for float32 up to 0. Unless it is `gradual`, denormal results become zero."""
    lift = _lift(gradual)
    fraction, biased = _reduce(maximum(x, -88 - lift * math.log(2)), lift)
    scale = power_of_two(biased)
    result = fma(fraction, scale, scale)
    return result * 2.0**-lift if lift else result


def _pade(rest: Scalar, scale: float) -> tuple[Scalar, Scalar]:
    """`even` and `odd`, such that `exp(scale * rest)` is `(even + odd) / (even - odd)` in float32.

    `odd` still lacks a factor of `rest`. A formula that divides anyway gets this quotient for free,
    which shortens the wait for it in a recurrence.
    """
    square = rest * rest
    return fma(square, scale**2 / 10, 1), fma(square, scale**3 / 120, scale / 2)


def sigmoid(x: Scalar, gradual: Scalar | None = None) -> Scalar:
    """The logistic function. Unless it is `gradual`, most denormal results become zero."""
    if x.dtype != FLOAT32:
        return 1 / (1 + exp(-x))
    lift, own, (high, low) = _lift(gradual), FORMATS[FLOAT32], _LN2_TERMS[FLOAT32]
    x = clamp(x, *(limit - lift * math.log(2) for limit in (-89, 87)))
    rounder = own.whole + own.bias - lift
    shifted = fma(x, -1 / math.log(2), rounder)
    whole = shifted - rounder
    rest = fma(whole, low, fma(whole, high, x))
    even, odd = _pade(rest, 1)
    above, below = fma(rest, odd, even), fma(-rest, odd, even)
    above = above * 2.0**-lift if lift else above
    return above / fma(below, power_of_two(shifted.bits_as(INT32)), above)


def tanh(x: Scalar) -> Scalar:
    """`expm1(2x) / (expm1(2x) + 2)`, which loses nothing near zero."""
    if x.dtype != FLOAT32:
        grown = expm1(2 * minimum(abs(x), 20))
        return copysign(grown / (grown + 2), x)
    x, rounder = clamp(x, -10, 10), FORMATS[FLOAT32].whole + FORMATS[FLOAT32].bias
    shifted = fma(x, 2 / math.log(2), rounder)
    rest = fma(shifted - rounder, -math.log(2) / 2, x)
    (even, odd), scale = _pade(rest, 2), power_of_two(shifted.bits_as(INT32))
    less, more, odd = 1 - scale, 1 + scale, odd * rest
    return fma(more, odd, -(less * even)) / fma(-less, odd, more * even)


def _hyperbolic(x: Scalar, is_odd: bool) -> Scalar:
    """Near overflow, the exponential is taken as a square."""
    is_huge = abs(x) > FORMATS[x.dtype].exp_limits[1] - 1
    grown = expm1(select(is_huge, abs(x) / 2, abs(x)))
    half, shrunk = grown / 2, grown / (grown + 1)
    return select(is_huge, half * grown, fma(shrunk, 0.5, half) if is_odd else fma(shrunk, half, 1))


def sinh(x: Scalar) -> Scalar:
    return copysign(_hyperbolic(x, is_odd=True), x)


def cosh(x: Scalar) -> Scalar:
    return _hyperbolic(x, is_odd=False)


def log(x: Scalar) -> Scalar:
    (factor, whole), (high, low) = split(x), _LN2_TERMS[x.dtype]
    fraction = factor - 1
    curve = polynomial(fraction, FORMATS[x.dtype].log1p)
    small = fma(curve, fraction * fraction, whole * low) + fraction
    result = select(x < math.inf, fma(whole, high, small), x)
    return select(x <= 0, select(x < 0, Const(math.nan, x.dtype), -math.inf), result)


def log1p(x: Scalar) -> Scalar:
    """The quotient makes up for the rounding of `1 + x`."""
    rounded = 1 + x
    is_inside = (x > -1) & (x < math.inf)
    return copysign(log(rounded) + select(is_inside, (x - (rounded - 1)) / rounded, 0), x)


def _area(x: Scalar, excess: Scalar) -> Scalar:
    """`log1p(excess)`, which is `log(2x)` for a large `x`."""
    is_large = x > _LARGE
    return log1p(select(is_large, x - 1, excess)) + select(is_large, Const(math.log(2), x.dtype), 0)


def asinh(x: Scalar) -> Scalar:
    excess = abs(x) + x * x / (1 + apply("sqrt", fma(x, x, 1)))
    return copysign(_area(abs(x), excess), x)


def acosh(x: Scalar) -> Scalar:
    return select(x < 1, math.nan, _area(x, x - 1 + apply("sqrt", (x - 1) * (x + 1))))


def atanh(x: Scalar) -> Scalar:
    doubled = log1p(2 * abs(x) / (1 - abs(x)))
    return select(abs(x) > 1, math.nan, copysign(doubled / 2, x))


def erf(x: Scalar) -> Scalar:
    own = FORMATS[x.dtype]
    magnitude = minimum(abs(x), 4 if x.dtype == FLOAT32 else 6)
    near = fma(polynomial(x * x, own.erf), x, x)
    fraction, biased = _reduce(polynomial(magnitude - 1, own.log_erfc))
    scale = power_of_two(biased)
    return select(magnitude < 1, near, copysign(fma(-fraction, scale, 1 - scale), x))


def _one_plus_erf(x: Scalar) -> Scalar:
    """`1 + erf(x)`. It needs no digits of a small `erf`, which halves the work of a GELU."""
    if isinstance(x, Apply) and x.op == "div" and isinstance(divisor := x.args[1], Const):
        x = x.args[0] * (1 / divisor.value) if 1 / 16 < abs(divisor.value) < 16 else x
    rounder = FORMATS[FLOAT32].whole + FORMATS[FLOAT32].bias
    magnitude = minimum(abs(x), _ERFC_UNDERFLOW)
    logarithm = horner(magnitude, _LOG2_ERFC)
    shifted = fma(logarithm, magnitude, rounder)
    rest = fma(logarithm, magnitude, rounder - shifted)
    tail = horner(rest, _EXP2) * power_of_two(shifted.bits_as(INT32))
    return select(x < 0, tail, 2 - tail)


def fused(node: Apply) -> Scalar | None:
    """One formula for several float32 operations, if there is one."""
    for term, one in (node.args, node.args[::-1]) if node.op == "add" else ():
        if isinstance(one, Const) and one.value == 1 and isinstance(term, Apply):
            return _one_plus_erf(term.args[0]) if term.op == "erf" else None
    return None
