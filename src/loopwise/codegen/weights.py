"""Where generated code finds each constant, and the memory that then holds them."""

import numpy as np

from loopwise.graph import Array
from loopwise.kernel.program import Program
from loopwise.kernel.tensors import Buffer
from loopwise.runtime.mapping import release_sources
from loopwise.runtime.memory import bytes_of
from loopwise.runtime.weights import (
    LEAST_SHARED,
    PackedWeights,
    Table,
    directory_bytes,
    held_table,
    room_for_tables,
    table_name,
)
from loopwise.targets.target import ALIGNMENT


class WeightLayout:
    """Small tables have `offsets` in the block, and large ones `rows` in its directory."""

    def __init__(self, program: Program, shares_tables: bool) -> None:
        """Without `shares_tables`, all lie in the block."""
        equal: dict[object, list[Buffer]] = {}
        for buffer, offset in program.offsets.items():
            if buffer.data is not None:
                equal.setdefault((offset, buffer.data.nbytes), []).append(buffer)
        self._large: list[list[Buffer]] = []
        self._small: list[list[Buffer]] = []
        for twins in equal.values():
            is_large = shares_tables and _data(twins).nbytes >= LEAST_SHARED
            (self._large if is_large else self._small).append(twins)
        self.rows = {buffer: row for row, twins in enumerate(self._large) for buffer in twins}
        self.offsets: dict[Buffer, int] = {}
        self.block_bytes = directory_bytes(len(self._large))
        for twins in self._small:
            self.offsets |= dict.fromkeys(twins, self.reserve(_data(twins).nbytes))

    def reserve(self, size: int) -> int:
        """The offset of `size` further bytes in the block. They start as zeros."""
        start = self.block_bytes
        self.block_bytes += size + -size % ALIGNMENT
        return start

    def take_small(self) -> Array:
        """The block after its directory. The program's small tables are used up."""
        start = directory_bytes(len(self._large))
        small = np.zeros(self.block_bytes - start, np.uint8)
        for twins in self._small:
            _move(twins, small[self.offsets[twins[0]] - start :])
        return small

    def take(self) -> PackedWeights:
        """The program's tables are used up. Only those that the process lacks take new memory."""
        names = [table_name(_data(twins)) for twins in self._large]
        tables = {name: table for name in names if (table := held_table(name))}
        lacking = {n: twins for n, twins in zip(names, self._large, strict=True) if n not in tables}
        places = room_for_tables([_data(twins).nbytes for twins in lacking.values()])
        for (name, twins), place in zip(lacking.items(), places, strict=True):
            _move(twins, place)
            tables[name] = Table(name, place)
            release_sources()
        for buffer in self.rows:
            buffer.data = None
        weights = PackedWeights(self.take_small(), [tables[name] for name in names])
        release_sources()
        return weights


def _data(twins: list[Buffer]) -> Array:
    assert twins[0].data is not None
    return twins[0].data


def _move(twins: list[Buffer], place: Array) -> None:
    """Each table is let go as it is copied, so none is held twice."""
    data = bytes_of(_data(twins))
    place[: data.size] = data
    for buffer in twins:
        buffer.data = None
