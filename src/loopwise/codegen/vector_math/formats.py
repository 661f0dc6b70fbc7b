"""What the formulas know of float32 and of float64, and the steps that they share."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from loopwise.graph import DType
from loopwise.graph.types import FLOAT32, FLOAT64, INT32, INT64
from loopwise.kernel.scalar import Const, Operand, Scalar, apply, maximum, minimum, select

PI = Fraction(0x3243F6A8885A308D313198A2E03707344A4093822, 2**160)
LN2 = Fraction(0xB17217F7D1CF79ABC9E3B39803F2F6AF40F34326, 2**160)


class FloatFormat(NamedTuple):
    """The coefficients are weighted minimax fits, lowest power first."""

    bits: DType  # An integer of the same width.
    mantissa: int
    bias: int
    sqrt_half: int  # As bits.
    expm1: Sequence[float]  # (expm1(r) - r) / r^2 for |r| <= ln(2) / 2.
    log1p: Sequence[float]  # (log1p(f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2).
    erf: Sequence[float]  # erf(x) / x - 1 as a polynomial in x^2, for x <= 1.
    log_erfc: Sequence[float]  # log(erfc(1 + t)), until erf(1 + t) rounds to 1.
    sin: Sequence[float]  # (sin(r) - r) / r^3 as a polynomial in r^2, for |r| <= 1.6.
    atan: Sequence[float]  # (atan(x) - x) / x^3 as a polynomial in x^2, for x <= 1.

    @property
    def whole(self) -> float:
        """Adding this rounds to an integer, and leaves that in the low bits."""
        return math.ldexp(1.5, self.mantissa)

    @property
    def exp_limits(self) -> tuple[int, int]:
        """Beyond these, the exponential is zero or infinite."""
        return -math.ceil((self.bias + self.mantissa) * LN2), math.ceil((self.bias + 1) * LN2)


FORMATS = {
    FLOAT32: FloatFormat(
        INT32,
        23,
        127,
        0x3F3504F3,
        expm1=(0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825101),
        log1p=(
            *(-0.499999883, 0.333333257, -0.250015831, 0.200019746, -0.166090814),
            *(0.141818142, -0.13242985, 0.12904494, -0.0762185593),
        ),
        erf=(
            *(0.128379166, -0.376126258, 0.112835851, -0.0268538119),
            *(0.00518832768, -0.000801019357, 7.85386116e-05),
        ),
        log_erfc=(
            *(-1.84960552, -2.63896682, -0.843118336, -0.0415006883),
            *(0.00989089202, -0.0018261633, 0.000185574025),
        ),
        sin=(-0.166666584, 0.00833303444, -0.000198071586, 2.60017055e-06),
        atan=(
            *(-0.333331527, 0.199937728, -0.142110551, 0.106660035),
            *(-0.0755221164, 0.0432118265, -0.016367905, 0.00292068604),
        ),
    ),
    FLOAT64: FloatFormat(
        INT64,
        52,
        1023,
        0x3FE6A09E667F3BCD,
        expm1=(
            *(0.5000000000000006, 0.16666666666666677, 0.041666666666573066),
            *(0.008333333333321336, 0.001388888893251491, 0.00019841269886838043),
            *(2.4801504314021216e-05, 2.7557243514090204e-06, 2.762637083800218e-07),
            2.5109274872112863e-08,
        ),
        log1p=(
            *(-0.5000000000000004, 0.33333333333333076, -0.24999999999972716),
            *(0.20000000000071136, -0.16666666671600802, 0.1428571428118813),
            *(-0.12499999591780266, 0.11111111010881755, -0.10000018272820302),
            *(0.090909302374881, -0.08332860174381117, 0.07691381321452703),
            *(-0.0714993282801671, 0.06686483177452618, -0.06194995490068255),
            *(0.05656052936131828, -0.056718859558242275, 0.06533693460234169),
            *(-0.060262405677232796, 0.026317063494356998),
        ),
        erf=(
            *(0.12837916709551256, -0.37612638903183543, 0.1128379167094513),
            *(-0.026866170643256995, 0.005223977607269946, -0.0008548325982543225),
            *(0.00012055295112667001, -1.4924740785377576e-05, 1.6447471190594618e-06),
            *(-1.6208829856810202e-07, 1.3721520406351094e-08, -7.798543850549947e-10),
        ),
        log_erfc=(
            *(-1.8496055099332482, -2.6389675142347855, -0.8431072563588291),
            *(-0.04156109803831108, 0.01003382533316575, -0.001977902279403357),
            *(0.0002373211775854987, 2.628189705555023e-05, -2.7167897143956312e-05),
            *(9.622826305397917e-06, -2.076045372368809e-06, 1.5700789832169057e-07),
            *(8.841633803975713e-08, -4.7677636067332464e-08, 1.3397533075445923e-08),
            *(-2.4933830896175248e-09, 3.077272511900921e-10, -2.2912481121612006e-11),
            7.793886946275091e-13,
        ),
        sin=(
            *(-0.16666666666666666, 0.008333333333333174, -0.00019841269841200919),
            *(2.755731920961585e-06, -2.5052106725190324e-08, 1.605893190940463e-10),
            *(-7.642779842142584e-13, 2.7188645725218528e-15),
        ),
        atan=(
            *(-0.3333333333333305, 0.1999999999994855, -0.14285714282424064),
            *(0.11111111002908444, -0.09090906934299949, 0.07692279074245308),
            *(-0.06666398043365475, 0.058804931641561475, -0.05253368385598884),
            *(0.04721823896886091, -0.04217898161524499, 0.036616259433876204),
            *(-0.029863789286330586, 0.021936255457721772, -0.01385529726495366),
            *(0.007164768162807663, -0.0028687225859010015, 0.0008256457423489527),
            *(-0.0001509397756197536, 1.3103537512510687e-05),
        ),
    ),
}


def cut(number: Fraction, *places: int) -> list[float]:
    """Terms that add up to `number`. Each but the last is a multiple of 2 to minus its place.

    Those have few bits, so that their products with small integers are exact.
    """
    terms = []
    for place in places:
        terms.append(round(number * 2**place) / 2**place)
        number -= Fraction(terms[-1])
    return [*terms, float(number)]


def fma(left: Operand, right: Operand, addend: Operand) -> Scalar:
    return apply("fma", left, right, addend)


def copysign(size: Operand, sign: Scalar) -> Scalar:
    return apply("copysign", size, sign)


def clamp(x: Scalar, low: float, high: float) -> Scalar:
    return minimum(maximum(x, low), high)


def horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result: Scalar = Const(coefficients[-1], x.dtype)
    for term in coefficients[-2::-1]:
        result = fma(result, x, term)
    return result


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """A polynomial as two chains, even and odd, which halves the latency of Horner's rule."""
    square = x * x
    return fma(horner(square, coefficients[1::2]), x, horner(square, coefficients[::2]))


def power_of_two(biased: Scalar) -> Scalar:
    """From an integer whose low bits are the exponent plus its bias."""
    dtype = FLOAT32 if biased.dtype == INT32 else FLOAT64
    return (biased << FORMATS[dtype].mantissa).bits_as(dtype)


def halves_of_power(biased: Scalar, bias: int) -> tuple[Scalar, Scalar]:
    """As `power_of_two` in two factors, so that results near overflow and denormals are right."""
    half = (biased + bias) >> 1
    return power_of_two(half), power_of_two(biased + bias - half)


def split(x: Scalar) -> tuple[Scalar, Scalar]:
    """A positive number as a factor between sqrt(1/2) and sqrt(2), and an exponent of two."""
    own = FORMATS[x.dtype]
    is_denormal = x < 2.0 ** (1 - own.bias)
    bits = select(is_denormal, x * 2.0**own.mantissa, x).bits_as(own.bits)
    exponent = (bits - own.sqrt_half) >> own.mantissa
    factor = (bits - (exponent << own.mantissa)).bits_as(x.dtype)
    return factor, select(is_denormal, exponent - own.mantissa, exponent).to(INT32).to(x.dtype)
