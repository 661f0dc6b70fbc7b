"""Read-only mappings of files."""

import weakref
from collections.abc import Iterator

from loopwise.runtime.memory import Array
from loopwise.runtime.system import system

PIECE = 1 << 22  # Bytes that are read, written or hashed at a time.

_sources: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def map_table(descriptor: int, size: int) -> Array:
    """The bytes of a file that kernels read in each run."""
    data = system.map_file(descriptor, size)
    system.advise_huge_pages(data.ctypes.data, size)
    return data


def map_source(descriptor: int, size: int) -> memoryview:
    """The bytes of a file that only a compile reads."""
    data = system.map_file(descriptor, size)
    _sources[id(data)] = data
    return data.data


def release_sources() -> None:
    """Takes the pages of all sources out of this process. They come back when they are read."""
    for reference in _sources.valuerefs():
        if (data := reference()) is not None:
            system.page_out(data.ctypes.data, data.size)


def pieces(data: bytes | memoryview, overlap: int = 0) -> Iterator[memoryview]:
    """`data` in parts, so that one pass over a source never has all of it in memory."""
    for start in range(0, len(data), PIECE):
        yield memoryview(data)[start : start + PIECE + overlap]
        if len(data) > PIECE:
            release_sources()
