"""Blocks of memory that generated code may use."""

import math
import mmap
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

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
        pages = mmap.mmap(-1, size + 2 * SLACK, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # The system has no huge pages.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
            pages.madvise(mmap.MADV_HUGEPAGE, 0, dense)
    return np.frombuffer(pages, np.uint8, size, SLACK)


def bytes_of(array: Array) -> Array:
    """The elements in order as bytes, with no copy where they already lie that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def transient_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A large array gets pages of its own, which go back to the system when it is dropped."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LARGE:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype).reshape(shape)
