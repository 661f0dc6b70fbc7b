"""Packed weights. A process holds each large table once, however many executables read it."""

import mmap
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from loopwise.runtime.fingerprint import digest
from loopwise.runtime.memory import SLACK, Array, aligned_bytes, bytes_of
from loopwise.runtime.system import system
from loopwise.targets.target import ALIGNMENT

LEAST_SHARED = 1 << 16  # Bytes. A smaller table is not worth a file of its own in the cache.
_HUGE_PAGE = 1 << 21


class Table:
    """Bytes that never change, aligned and with slack. `name` is their `table_name`."""

    def __init__(self, name: str, data: Array) -> None:
        self.name, self.data = name, data
        data.flags.writeable = False
        _held[name] = self


_held: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
# What a compile has packed, until it is a table. Layers that share weights pack them alike.
_fresh: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()


def table_name(data: Array) -> str:
    return digest(bytes_of(data).data)


def held_table(name: str) -> Table | None:
    return _held.get(name)


def deduplicated(data: Array) -> Array:
    """`data`, which has one axis, or the same elements in memory that the process already holds."""
    if data.nbytes < LEAST_SHARED:
        return data
    table = held_table(name := table_name(data))
    return table.data.view(data.dtype) if table else _fresh.setdefault((name, data.dtype), data)


def room_for_tables(sizes: Sequence[int]) -> list[Array]:
    """Places side by side, so that they fill huge pages. Each is given back when it is dropped."""
    if not sizes:
        return []
    *starts, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=SLACK)
    block = system.new_pages(end + SLACK)
    if end >= _HUGE_PAGE:
        system.advise_huge_pages(_address(block), len(block))
    places = []
    for start, size in zip(starts, sizes, strict=True):
        # Every view of this array keeps it alive, since its own base is no array.
        places.append(np.frombuffer(block, np.uint8, size, start))
        weakref.finalize(places[-1], _give_back, block, start, start + size).atexit = False
    return places


def _give_back(block: mmap.mmap, start: int, end: int) -> None:
    """Frees the pages that lie wholly in a range. They stay readable, as a neighbour's slack."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        system.discard_pages(_address(block) + start, end - start)


def _address(block: mmap.mmap) -> int:
    return np.frombuffer(block, np.uint8).ctypes.data


def directory_bytes(tables: int) -> int:
    return 8 * tables + -8 * tables % ALIGNMENT


class PackedWeights:
    """The weights of one executable.

    Its code is given `block`. That begins with a directory, which has the distance in bytes from
    the block to each of `tables`, and goes on with the `small` tables.
    """

    def __init__(self, small: Array, tables: Sequence[Table]) -> None:
        self.tables, start = tuple(tables), directory_bytes(len(tables))
        self.block = aligned_bytes(start + small.size)
        self.small = self.block[start:]
        self.small[:] = small
        distances = [table.data.ctypes.data - self.block.ctypes.data for table in tables]
        self.block[: 8 * len(tables)].view(np.int64)[:] = distances

    @property
    def nbytes(self) -> int:
        return self.small.size + sum(table.data.size for table in self.tables)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedWeights, (self.small, self.tables)

    def __repr__(self) -> str:
        """It covers the contents and no address, so that it can be part of a key."""
        return f"PackedWeights({digest((self.small, [table.name for table in self.tables]))})"
