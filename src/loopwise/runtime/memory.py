"""Blocks of memory that generated code may use."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_ALIGNMENT = 64
_SLACK = 1024  # Kernels may read, and ignore, a few vectors beyond either end.


def aligned_bytes(size: int) -> Array:
    """Zeroed, aligned to a cache line, and with readable memory on both sides."""
    block = np.zeros(size + 2 * _SLACK + _ALIGNMENT, np.uint8)
    start = _SLACK + -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
