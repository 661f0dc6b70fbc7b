"""Transcendental functions for float32, as branch-free formulas that work on any vector width.

The coefficients are weighted minimax fits, lowest power first. Each function is within 4 ulp.
"""

import math
from collections.abc import Callable, Sequence

from loopwise.graph.types import FLOAT32, INT32
from loopwise.kernel.scalar import Const, Operand, Scalar, apply, maximum, minimum, select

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
# The high part has few bits, so its product with an exponent is exact even without fused adds.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves that plus the exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_EXP_UNDERFLOW = -104
_MANTISSA_BITS = 23
_SQRT_HALF_BITS = 0x3F3504F3


def _fma(left: Operand, right: Operand, addend: Operand) -> Scalar:
    return apply("fma", left, right, addend)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Even and odd terms form two chains, which halves the latency of Horner's rule."""
    square = x * x

    def chain(terms: Sequence[float]) -> Scalar:
        result: Scalar = Const(terms[-1], FLOAT32)
        for term in terms[-2::-1]:
            result = _fma(result, square, term)
        return result

    return _fma(chain(coefficients[1::2]), x, chain(coefficients[::2]))


def _reduce(x: Scalar) -> tuple[Scalar, Scalar]:
    """For `x = n * ln(2) + r`: `expm1(r)`, and an integer whose low bits are `n + 127`."""
    shifted = _fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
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


def sigmoid(x: Scalar) -> Scalar:
    fraction, biased = _reduce(minimum(maximum(-x, -87), 89))
    return 1 / _fma(fraction + 1, _power_of_two(biased), 1)


def tanh(x: Scalar) -> Scalar:
    """`expm1(2x) / (expm1(2x) + 2)`, which loses nothing near zero."""
    magnitude = minimum(abs(x), 10)
    fraction, biased = _reduce(magnitude + magnitude)
    scale = _power_of_two(biased)
    return apply("copysign", _fma(fraction, scale, scale - 1) / _fma(fraction, scale, scale + 1), x)


def log(x: Scalar) -> Scalar:
    is_denormal = x < 2.0**-126
    bits = select(is_denormal, x * 2.0**_MANTISSA_BITS, x).bits_as(INT32)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    fraction = (bits - (exponent << _MANTISSA_BITS)).bits_as(FLOAT32) - 1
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


FORMULAS: dict[str, Callable[[Scalar], Scalar]] = {
    formula.__name__: formula for formula in (exp, sigmoid, tanh, log, erf)
}
