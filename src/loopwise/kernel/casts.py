"""Converts arrays as native code does. NumPy's own result out of range varies with the machine."""

import numpy as np

from loopwise.graph.types import FLOAT32, FLOAT64, INT32, Array, DType

NARROW_CAST_LIMIT = 2.0**31  # Floats reach integers of 8 and 16 bits through int32.


def cast(x: Array, dtype: DType) -> Array:
    """Floats saturate in integers of 32 and 64 bits, and wrap in narrower ones. NaN becomes 0."""
    if x.dtype == dtype:
        return x
    with np.errstate(all="ignore"):
        if dtype == np.float16:
            return x.astype(FLOAT32).astype(dtype)
        if x.dtype.kind != "f" or dtype.kind not in "iu":
            return x.astype(dtype)
        wide, limits = x.astype(FLOAT64), np.iinfo(dtype)
        if dtype.itemsize < 4:
            return np.where(abs(wide) < NARROW_CAST_LIMIT, wide, 0).astype(INT32).astype(dtype)
        is_low, is_high = wide <= float(limits.min), wide >= float(limits.max + 1)
        result = np.where(is_low | is_high | np.isnan(wide), 0, wide).astype(dtype)
        result[is_low], result[is_high] = limits.min, limits.max
        return result


def bfloat16_bits(x: Array) -> Array:
    """The bits of the bfloat16 nearest to each float32. A tie goes to the even one."""
    bits = np.asarray(x).view(np.uint32)
    with np.errstate(over="ignore"):
        nearest = bits + (bits >> 16 & 1) + 0x7FFF >> 16
    return np.where(np.isnan(x), 0x7FC0, nearest).astype(np.uint16)
