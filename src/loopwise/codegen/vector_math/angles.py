"""The circular functions and their inverses."""

import math
from itertools import pairwise

import numpy as np

from loopwise.codegen.vector_math.formats import FORMATS, PI, copysign, cut, fma, polynomial
from loopwise.graph import DType
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.kernel.scalar import Const, Scalar, apply, select

_WORD, _WIDE = np.dtype(np.uint32), np.dtype(np.uint64)
_MASK = 2**32 - 1
# By the types of an angle and of the arithmetic: the largest angle from which whole half turns
# can be taken with a few terms of pi, and those terms.
_NEAR = {
    (FLOAT32, FLOAT32): (2**11, cut(PI, 10, 23, 36)),
    (FLOAT32, FLOAT64): (2**16, cut(PI, 30)),
    (FLOAT64, FLOAT64): (2**19, cut(PI, 31, 64)),
}
_PLACES = 1216
_INVERSE_PI = int(  # To so many binary places.
    "517cc1b727220a94fe13abe8fa9a6ee06db14acc9e21c820ff28b1d5ef5de2b0db92371d2126e970"
    "0324977504e8c90e7f0ef58e5894d39f74411afa975da24274ce38135a2fbf209cc8eb1cc1a99cfa"
    "4e422fc5defc941d8ffc4bffef02cc07f79788c5ad05368fb69b3f6793e584dba7a31fb34f2ff516"
    "ba93dd63f5f2f8bd9e839cfbc529497535fdafd88fc6ae842b0198237e3db5d5",
    16,
)


def _sine(rest: Scalar, half_turns: Scalar) -> Scalar:
    """`sin(rest + half_turns * pi)`. Only the last bit of that integer counts."""
    value = fma(polynomial(rest * rest, FORMATS[rest.dtype].sin), rest * rest * rest, rest)
    sign = half_turns << (8 * rest.dtype.itemsize - 1)
    return (value.bits_as(sign.dtype) ^ sign).bits_as(rest.dtype)


def is_near(x: Scalar, wide: DType) -> Scalar:
    return abs(x) < _NEAR[x.dtype, wide][0]


def near_wave(x: Scalar, lag: float, wide: DType) -> Scalar:
    """`sin(x + lag * pi)`, where `is_near`. Whole half turns are taken off in the type `wide`."""
    own = FORMATS[x.dtype]
    shifted = fma(x, 1 / math.pi, lag) + own.whole
    turns, rest = (shifted - own.whole - lag).to(wide), x.to(wide)
    for term in _NEAR[x.dtype, wide][1]:
        rest = fma(turns, -term, rest)
    value = _sine(rest.to(x.dtype), shifted.bits_as(own.bits))
    return value if lag else select(x.equals(0), x, value)


def _half_turns(x: Scalar) -> list[Scalar]:
    """`|x| / pi` modulo 2 in 32-bit digits, the least first. The top bit is the unit.

    This is Payne and Hanek's method: only a window of the digits of 1 / pi matters, and the
    exponent of `x` says which.
    """
    own, count = FORMATS[x.dtype], 3 * x.dtype.itemsize // 4
    bits = abs(x).bits_as(own.bits).to(_WIDE)
    mantissa = bits & (2**own.mantissa - 1) | 2**own.mantissa
    distance = 2 * own.bias - (bits >> own.mantissa)  # From the largest exponent.
    table = _INVERSE_PI >> _PLACES + 1 - 32 * count - own.bias + own.mantissa
    room = (own.bias + 1) // 32
    words: list[Scalar] = [Const(table >> 32 * at & _MASK, _WIDE) for at in range(room + count)]
    while room := room // 2:
        stays = (distance & 32 * room).equals(0)
        words = [select(stays, *pair) for pair in zip(words, words[room:], strict=False)]
    window = [(high << 32 | low) >> (distance & 31) & _MASK for low, high in pairwise(words)]
    carry: Scalar = Const(0, _WIDE)
    digits = []
    for before, word in pairwise([carry, *window]):
        first = word * (mantissa & _MASK) + carry
        second = before * (mantissa >> 32) + (first & _MASK)
        digits.append(second.to(_WORD))
        carry = (first >> 32) + (second >> 32)
    return digits


def far_wave(x: Scalar, lag: float) -> Scalar:
    """`sin(x + lag * pi)` for any `x` that is not small."""
    *lower, top = _half_turns(x)
    top += int(lag * 2**31)
    is_past = top >> 30 & 1  # The nearest half turn is the next one.
    rest: Scalar = x - x  # NaN, if it is not finite.
    for digit in lower:
        rest = (rest + (digit ^ -is_past).to(x.dtype)) * 2.0**-32
    rest = (rest + ((top ^ -is_past) & 2**30 - 1).to(x.dtype)) * (math.pi / 2**31)
    value = _sine(rest, (top >> 31).to(FORMATS[x.dtype].bits))
    return value if lag else select(x < 0, -value, value)


def tan(x: Scalar) -> Scalar:
    return apply("sin", x) / apply("cos", x)


def atan(x: Scalar) -> Scalar:
    is_steep = abs(x) > 1
    ratio = select(is_steep, 1 / abs(x), abs(x))
    angle = fma(polynomial(ratio * ratio, FORMATS[x.dtype].atan), ratio * ratio * ratio, ratio)
    return copysign(select(is_steep, math.pi / 2 - angle, angle), x)


def asin(x: Scalar) -> Scalar:
    return atan(x / apply("sqrt", (1 - x) * (1 + x)))


def acos(x: Scalar) -> Scalar:
    return 2 * atan(apply("sqrt", (1 - x) / (1 + x)))
