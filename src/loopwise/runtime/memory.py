"""Blocks of memory that generated code may use."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopwise.runtime.system import system

Array: TypeAlias = NDArray[Any]

_ALIGNMENT = 64
_LARGE = 1 << 18
SLACK = 1024  # Kernels may read, and ignore, a few vectors beyond either end.


def aligned_bytes(size: int) -> Array:
    """Zeroed, aligned to a cache line, and with readable memory on both sides."""
    block = np.zeros(size + 2 * SLACK + _ALIGNMENT, np.uint8)
    start = SLACK + -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def sparse_bytes(size: int, dense: int = 0) -> Array:
    """As `aligned_bytes`, but past the first `dense`, only pages that are touched take memory."""
    try:
        pages = np.frombuffer(system.new_pages(size + 2 * SLACK), np.uint8)
    except OSError:
        raise MemoryError from None
    system.advise_huge_pages(pages.ctypes.data, pages.size, are_wanted=False)
    system.advise_huge_pages(pages.ctypes.data, min(dense, pages.size))
    return pages[SLACK : SLACK + size]


def bytes_of(array: Array) -> Array:
    """The elements in order as bytes, with no copy where they already lie that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def transient_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A large array gets pages of its own, which go back to the system when it is dropped."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LARGE:
        return np.zeros(shape, dtype)
    return np.frombuffer(system.new_pages(nbytes), dtype).reshape(shape)
