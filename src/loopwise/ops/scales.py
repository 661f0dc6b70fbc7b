"""What a float32 scale means, and the size that it gives.

Float32 does not hold 0.2. Read to the letter, that scale puts output 1 at 4.99999993, and so on
input 4. PyTorch and ONNX Runtime compute in float32, where the quotient rounds to 5.
"""

from fractions import Fraction

import numpy as np

from loopwise.graph import Dim, dims
from loopwise.graph.context import Context
from loopwise.ops.base import Undetermined

_DIGITS = 24  # Of a float32, in bits.
_LEAST_ROUNDING = Fraction(1, 2 << _DIGITS)  # Half an ulp is at least this share of a number.
# While a size times the numerator is below this, rounding carries nothing across an integer.
_SAFE_PRODUCT = 1 << (_DIGITS - 1)
_SHORT_PERIOD = 8  # Up to this numerator, that covers a million elements.
_PLAIN_DENOMINATOR = 64


def stored(ratio: Fraction) -> Fraction:
    """The float32 that is nearest to `ratio`."""
    return Fraction(float(np.float32(ratio)))


def meant_ratio(scale: Fraction) -> Fraction:
    """A simple fraction that rounds to `scale`, such as 1/5. It is `scale` if there is none."""
    candidates = (scale.limit_denominator(10**digits) for digits in range(1, 6))
    return next((ratio for ratio in candidates if stored(ratio) == scale), scale)


def keeps_ties(ratio: Fraction) -> bool:
    """Whether float32 arithmetic with `ratio` gives exactly each result that float32 can hold."""
    return abs(stored(ratio) / ratio - 1) <= _LEAST_ROUNDING


def exact_ratio(scale: Fraction, *, interpolates: bool) -> Fraction | None:
    """The fraction that may replace `scale` at any length. None if its rounding shows."""
    if scale.denominator <= _PLAIN_DENOMINATOR:
        return scale
    ratio = meant_ratio(scale)
    if ratio.numerator > _SHORT_PERIOD or not keeps_ties(ratio):
        return None
    # Weights show all of a coordinate, and float32 holds only those that are binary fractions.
    return None if interpolates and ratio.numerator.bit_count() > 1 else ratio


def rounded_size(context: Context, size: Dim, scale: Fraction) -> Dim:
    """The integer part of the float32 product of `size` and `scale`."""
    if isinstance(size, int):
        product = float(np.float32(size)) * float(scale)
        return int(np.float32(product) if product < 2**63 else product)
    assumptions = context.assumptions
    if assumptions is None or not dims.symbols(size) <= assumptions.example.keys():
        raise Undetermined
    ratio = meant_ratio(scale)
    scaled = size * ratio.numerator
    may_fall_short = ratio > scale and not keeps_ties(ratio)  # Of a whole product.
    is_safe = not may_fall_short or dims.at_most(1, scaled % ratio.denominator)
    if is_safe and ratio.numerator <= _SHORT_PERIOD and assumptions.add(_SAFE_PRODUCT - 1 - scaled):
        return scaled // ratio.denominator
    # Rounding is adding half an ulp, which doubles with each power of two that the product reaches.
    scaled = size * scale.numerator
    if not assumptions.add((1 << _DIGITS) - size, _SAFE_PRODUCT * scale.denominator - 1 - scaled):
        raise Undetermined
    flags = dims.bit_flags(scaled // (1 << _DIGITS), _DIGITS)
    half_ulp = dims.total(flag * (1 << max(bit - 1, 0)) for bit, flag in enumerate(flags))
    return (scaled + half_ulp) // scale.denominator
