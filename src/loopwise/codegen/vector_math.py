"""Transcendental functions for float32, as branch-free formulas that work on any vector width.

The coefficients are weighted minimax fits, lowest power first. Each function is within 4 ulp.
"""

import math
from collections.abc import Callable, Sequence

from loopwise.graph.types import FLOAT32, FLOAT64, INT32, INT64
from loopwise.kernel.scalar import Apply, Const, Operand, Scalar, apply, maximum, minimum, select

# (expm1(r) - r) / r^2 for |r| <= ln(2) / 2.
_EXPM1 = (0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825101)
# (log1p(f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2).
_LOG1P = (
    *(-0.499999883, 0.333333257, -0.250015831, 0.200019746, -0.166090814),
    *(0.141818142, -0.13242985, 0.12904494, -0.0762185593),
)
# erf(x) / x - 1 as a polynomial in x^2, for x <= 1.
_ERF = (
    *(0.128379166, -0.376126258, 0.112835851, -0.0268538119),
    *(0.00518832768, -0.000801019357, 7.85386116e-05),
)
# log(erfc(1 + t)) for 0 <= t <= 3.
_LOG_ERFC = (
    *(-1.84960552, -2.63896682, -0.843118336, -0.0415006883),
    *(0.00989089202, -0.0018261633, 0.000185574025),
)
# log2(erfc(t)) / t. The result is within 2e-8, and is flushed to zero from the limit on.
_LOG2_ERFC = (
    *(-1.62790859, -0.918416393, -0.148481616, 0.0282536822),
    *(-0.000774631092, -0.00148944067, 0.000445507322, -4.53585556e-05),
)
_ERFC_UNDERFLOW = 7.051
# 2^r for |r| <= 1/2.
_EXP2 = (1, 0.693146978, 0.24022242, 0.0555073375, 0.00967151667, 0.00132647387)
# (sin(r) - r) / r^3 as a polynomial in r^2, for |r| <= 1.6.
_SIN = (-0.166666584, 0.00833303444, -0.000198071586, 2.60017055e-06)
# (atan(x) - x) / x^3 as a polynomial in x^2, for x <= 1.
_ATAN = (
    *(-0.333331527, 0.199937728, -0.142110551, 0.106660035),
    *(-0.0755221164, 0.0432118265, -0.016367905, 0.00292068604),
)
# The high part has few bits, so its product with an exponent is exact even without fused adds.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = round(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # The sine is what `math.pi` lacks.
# Adding this rounds to an integer, and leaves that plus the exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_WIDE_ROUNDER = 1.5 * 2**52 + 1023
_WHOLE = 1.5 * 2**23
_EXP_UNDERFLOW = -104
_MANTISSA_BITS = 23
_DENORMAL_LIFT = _MANTISSA_BITS + 1
_SQRT_HALF_BITS = 0x3F3504F3


def _fma(left: Operand, right: Operand, addend: Operand) -> Scalar:
    return apply("fma", left, right, addend)


def _horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result: Scalar = Const(coefficients[-1], x.dtype)
    for term in coefficients[-2::-1]:
        result = _fma(result, x, term)
    return result


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """A polynomial as two chains, even and odd, which halves the latency of Horner's rule."""
    square = x * x
    return _fma(_horner(square, coefficients[1::2]), x, _horner(square, coefficients[::2]))


def _reduce(x: Scalar, lift: int = 0) -> tuple[Scalar, Scalar]:
    """`expm1(r)` and an integer whose low bits are `n + 127 + lift`, where `x = n * ln(2) + r`."""
    shifted = _fma(x, 1 / math.log(2), _ROUNDER + lift)
    whole = shifted - (_ROUNDER + lift)
    rest = _fma(whole, -_LN2_LOW, _fma(whole, -_LN2_HIGH, x))
    return _fma(_polynomial(rest, _EXPM1), rest * rest, rest), shifted.bits_as(INT32)


def _power_of_two(biased: Scalar) -> Scalar:
    return (biased << _MANTISSA_BITS).bits_as(FLOAT32)


def exp(x: Scalar) -> Scalar:
    fraction, biased = _reduce(minimum(maximum(x, _EXP_UNDERFLOW), 89))
    # Two factors, so that results near overflow and denormal ones are right.
    half = (biased + 127) >> 1
    first = _power_of_two(half)
    # Reaching zero through an underflow is slow, and masked scores would do it all the time.
    second = select(x < _EXP_UNDERFLOW, 0, _power_of_two(biased + 127 - half))
    return _fma(fraction, first, first) * second


def _lift(gradual: Scalar | None) -> int:
    """The binary places by which a formula works away from the denormals, if it keeps them."""
    return _DENORMAL_LIFT if gradual else 0


def decay(x: Scalar, gradual: Scalar | None = None) -> Scalar:
    """`exp(x)` for `x <= 0`. Unless it is `gradual`, zero takes the place of denormal results."""
    lift = _lift(gradual)
    fraction, biased = _reduce(maximum(x, -88 - lift * math.log(2)), lift)
    scale = _power_of_two(biased)
    result = _fma(fraction, scale, scale)
    return result * 2.0**-lift if lift else result


def sigmoid(x: Scalar, gradual: Scalar | None = None) -> Scalar:
    """The logistic function. Unless it is `gradual`, most denormal results become zero."""
    lift = _lift(gradual)
    low, high = (limit + lift * math.log(2) for limit in (-87, 89))
    fraction, biased = _reduce(minimum(maximum(-x, low), high), -lift)
    unit = 2.0**-lift
    return unit / _fma(fraction + 1, _power_of_two(biased), unit)


def tanh(x: Scalar) -> Scalar:
    """`expm1(2x) / (expm1(2x) + 2)`, which loses nothing near zero."""
    magnitude = minimum(abs(x), 10)
    fraction, biased = _reduce(magnitude + magnitude)
    scale = _power_of_two(biased)
    return apply("copysign", _fma(fraction, scale, scale - 1) / _fma(fraction, scale, scale + 1), x)


def _split(bits: Scalar) -> tuple[Scalar, Scalar]:
    """A normal number as a factor between sqrt(1/2) and sqrt(2), and a power of two."""
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    return (bits - (exponent << _MANTISSA_BITS)).bits_as(FLOAT32), exponent


def log(x: Scalar) -> Scalar:
    is_denormal = x < 2.0**-126
    bits = select(is_denormal, x * 2.0**_MANTISSA_BITS, x).bits_as(INT32)
    mantissa, exponent = _split(bits)
    fraction = mantissa - 1
    whole = select(is_denormal, exponent - _MANTISSA_BITS, exponent).to(FLOAT32)
    small = _fma(_polynomial(fraction, _LOG1P), fraction * fraction, whole * _LN2_LOW) + fraction
    result = select(x < math.inf, _fma(whole, _LN2_HIGH, small), x)
    return select(x <= 0, select(x < 0, Const(math.nan, FLOAT32), -math.inf), result)


def erf(x: Scalar) -> Scalar:
    magnitude = minimum(abs(x), 4)
    near = _fma(_polynomial(x * x, _ERF), x, x)
    fraction, biased = _reduce(_polynomial(magnitude - 1, _LOG_ERFC))
    scale = _power_of_two(biased)
    return select(magnitude < 1, near, apply("copysign", _fma(-fraction, scale, 1 - scale), x))


def _one_plus_erf(x: Scalar) -> Scalar:
    """`1 + erf(x)`. It needs no digits of a small `erf`, which halves the work of a GELU."""
    if isinstance(x, Apply) and x.op == "div" and isinstance(divisor := x.args[1], Const):
        x = x.args[0] * (1 / divisor.value) if 1 / 16 < abs(divisor.value) < 16 else x
    magnitude = minimum(abs(x), _ERFC_UNDERFLOW)
    logarithm = _horner(magnitude, _LOG2_ERFC)
    shifted = _fma(logarithm, magnitude, _ROUNDER)
    rest = _fma(logarithm, magnitude, _ROUNDER - shifted)
    tail = _horner(rest, _EXP2) * _power_of_two(shifted.bits_as(INT32))
    return select(x < 0, tail, 2 - tail)


def fused(node: Apply) -> Scalar | None:
    """One formula for several float32 operations, if there is one."""
    for term, one in (node.args, node.args[::-1]) if node.op == "add" else ():
        if isinstance(one, Const) and one.value == 1 and isinstance(term, Apply):
            return _one_plus_erf(term.args[0]) if term.op == "erf" else None
    return None


def atan(x: Scalar) -> Scalar:
    is_steep = abs(x) > 1
    ratio = select(is_steep, 1 / abs(x), abs(x))
    angle = _fma(_polynomial(ratio * ratio, _ATAN), ratio * ratio * ratio, ratio)
    return apply("copysign", select(is_steep, math.pi / 2 - angle, angle), x)


def _wave(x: Scalar, lag: float) -> Scalar:
    """`sin(x + lag * pi)`. Whole half turns are taken off in double precision."""
    shifted = _fma(x, 1 / math.pi, lag) + _WHOLE
    turns = (shifted - _WHOLE - lag).to(FLOAT64)
    rest = _fma(turns, -_PI_LOW, _fma(turns, -_PI_HIGH, x.to(FLOAT64))).to(FLOAT32)
    value = _fma(_polynomial(rest * rest, _SIN), rest * rest * rest, rest)
    return (value.bits_as(INT32) ^ shifted.bits_as(INT32) << 31).bits_as(FLOAT32)


def sin(x: Scalar) -> Scalar:
    return select(x.equals(0), x, _wave(x, 0))


def cos(x: Scalar) -> Scalar:
    return _wave(x, 0.5)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    """The power, in double precision, so that a result which float32 can hold is exact."""
    fraction, whole = _split(base.bits_as(INT32))
    ratio = (fraction.to(FLOAT64) - 1) / (fraction.to(FLOAT64) + 1)
    series = _polynomial(ratio * ratio, [2 / n for n in range(1, 14, 2)])
    logarithm = _fma(series, ratio, whole.to(FLOAT64) * math.log(2)) * exponent.to(FLOAT64)
    logarithm = minimum(maximum(logarithm, -110), 90)
    shifted = _fma(logarithm, 1 / math.log(2), _WIDE_ROUNDER)
    rest = _fma(shifted - _WIDE_ROUNDER, -math.log(2), logarithm)
    scale = (shifted.bits_as(INT64) << 52).bits_as(FLOAT64)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(10)]) * scale
    return select(base.equals(0), 0, result.to(FLOAT32))


def _is_plain_angle(x: Scalar) -> Scalar:
    return abs(x) < 2**16


def _is_plain_power(base: Scalar, exponent: Scalar) -> Scalar:
    is_normal = (base >= 2.0**-126) & (base < math.inf)
    return (is_normal | (base.bits_as(INT32).equals(0) & (exponent > 0))) & (abs(exponent) < 2**10)


FORMULAS: dict[str, Callable[..., Scalar]] = {
    formula.__name__: formula for formula in (exp, decay, sigmoid, tanh, log, erf, atan, sin, cos)
} | {"pow": power}
# Where the formulas that do not hold everywhere do. The C library takes over beyond.
DOMAINS: dict[str, Callable[..., Scalar]] = {
    "sin": _is_plain_angle,
    "cos": _is_plain_angle,
    "pow": _is_plain_power,
}
