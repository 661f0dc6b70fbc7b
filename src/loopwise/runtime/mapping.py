"""Read-only mappings of files. Unlike `mmap.mmap`, they hold no descriptor, of which few exist."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator

import numpy as np

from loopwise.runtime.memory import Array

PIECE = 1 << 22  # Bytes that are read, written or hashed at a time.

_libc = ctypes.CDLL(None, use_errno=True)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = (*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = _RANGE
_libc.madvise.argtypes = (*_RANGE, ctypes.c_int)


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.range = address, size
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # Threads may still run.


_sources: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()


def map_table(descriptor: int, size: int) -> Array:
    """The bytes of a file that kernels read in each run."""
    mapping = _Mapping(descriptor, size)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(*mapping.range, mmap.MADV_HUGEPAGE)
    return np.asarray(mapping)


def map_source(descriptor: int, size: int) -> memoryview:
    """The bytes of a file that only a compile reads."""
    mapping = _Mapping(descriptor, size)
    _sources[id(mapping)] = mapping
    return np.asarray(mapping).data


def release_sources() -> None:
    """Takes the pages of all sources out of this process. They come back when they are read."""
    for reference in _sources.valuerefs():
        if mapping := reference():
            _libc.madvise(*mapping.range, mmap.MADV_DONTNEED)


def pieces(data: bytes | memoryview, overlap: int = 0) -> Iterator[memoryview]:
    """`data` in parts, so that one pass over a source never has all of it in memory."""
    for start in range(0, len(data), PIECE):
        yield memoryview(data)[start : start + PIECE + overlap]
        if len(data) > PIECE:
            release_sources()
