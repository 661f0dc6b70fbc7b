"""Rounding to whole numbers, for processors that have no instruction for it."""

from loopwise.codegen.vector_math.formats import FORMATS, copysign
from loopwise.kernel.scalar import Scalar, select


def nearest(x: Scalar) -> Scalar:
    """Ties go to the even side."""
    whole = 2.0 ** FORMATS[x.dtype].mantissa
    return select(abs(x) < whole, copysign(abs(x) + whole - whole, x), x)


def floor(x: Scalar) -> Scalar:
    near = nearest(x)
    return select(near > x, near - 1, near)


def ceil(x: Scalar) -> Scalar:
    return -floor(-x)
