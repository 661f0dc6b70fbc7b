"""The structured loop IR that all kernels become, and the only thing that reaches a back end.

Its expressions are `Scalar` nodes, which here may hold several lanes; a single lane broadcasts
against many. A node is evaluated where it is first used, and that value serves its later uses in
the same block or in blocks within. A `Local` is read afresh each time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from loopwise.graph.dims import Dim, Symbol
from loopwise.graph.types import INT64, DType
from loopwise.kernel.printable import Printable
from loopwise.kernel.scalar import Scalar
from loopwise.kernel.tensors import Buffer


class Local(Scalar):
    """A variable in registers."""

    __slots__ = ("lanes",)

    def __init__(self, dtype: DType, lanes: int = 1) -> None:
        super().__init__(dtype)
        self.lanes = lanes


class Ramp(Scalar):
    """0, 1, 2, ... across the lanes."""

    __slots__ = ("lanes",)

    def __init__(self, lanes: int) -> None:
        super().__init__(INT64)
        self.lanes = lanes


class Memory(Scalar):
    """Lane `i` is the element `address + offset + i * stride`. Only `count` lanes are real."""

    __slots__ = ("address", "buffer", "count", "lanes", "stride")

    def __init__(
        self,
        buffer: Buffer,
        address: Dim,
        offset: Scalar | None = None,
        lanes: int = 1,
        stride: Dim = 1,
        count: Dim | None = None,
    ) -> None:
        super().__init__(buffer.dtype, () if offset is None else (offset,))
        self.buffer = buffer
        self.address = address
        self.lanes = lanes
        self.stride = stride
        self.count = lanes if count is None else count

    def rebuilt(self, args: tuple[Scalar, ...]) -> Scalar:
        return Memory(self.buffer, self.address, args[0], self.lanes, self.stride, self.count)


class Shuffle(Scalar):
    """Picks lanes from its arguments, one or two, laid end to end."""

    __slots__ = ("picks", "source_lanes")

    def __init__(self, args: tuple[Scalar, ...], picks: tuple[int, ...], source_lanes: int) -> None:
        super().__init__(args[0].dtype, args)
        self.picks = picks
        self.source_lanes = source_lanes

    def rebuilt(self, args: tuple[Scalar, ...]) -> Scalar:
        return Shuffle(args, self.picks, self.source_lanes)


@dataclass(slots=True)
class Assign:
    local: Local
    value: Scalar


@dataclass(slots=True)
class Let:
    """Gives a symbol a value from memory, for the rest of the block."""

    symbol: Symbol
    value: Scalar


@dataclass(slots=True)
class Prefetch:
    """Asks for a line to be brought into the L2 cache. Any address is harmless."""

    buffer: Buffer
    address: Dim


@dataclass(slots=True)
class ReadClock:
    """Sets an int64 to the ticks of a counter that runs at a steady rate."""

    local: Local


@dataclass(slots=True)
class Store:
    target: Memory
    value: Scalar


@dataclass(slots=True)
class For:
    counter: Symbol  # Runs from 0 up to its limit.
    body: list[Statement]


@dataclass(slots=True)
class If:
    condition: Scalar
    if_true: list[Statement]
    if_false: list[Statement]


@dataclass(slots=True)
class Call:
    function: str
    pointers: list[tuple[Buffer, Dim]]  # Each a buffer, and a distance into it in bytes.
    sizes: list[Dim]
    threads: Dim | None = None  # Set if the function takes a share.
    may_fail: bool = False  # Any status but 0 is then returned at once.


@dataclass(slots=True)
class Copy:
    """Copies bytes between places that do not overlap. With no source, it writes zeros."""

    target: tuple[Buffer, Dim]
    source: tuple[Buffer, Dim] | None
    size: Dim


@dataclass(slots=True)
class Compare:
    """Sets a boolean to whether the bytes at two places differ."""

    differs: Local
    first: tuple[Buffer, Dim]
    second: tuple[Buffer, Dim]
    size: Dim


@dataclass(slots=True)
class Return:
    status: int


Statement: TypeAlias = (
    Assign | Let | Prefetch | ReadClock | Store | For | If | Call | Copy | Compare | Return
)


@dataclass(slots=True)
class Function(Printable):
    """A function of loop IR. It returns a status, which is 0 unless a `Return` says otherwise."""

    buffers: list[Buffer]
    sizes: list[Symbol]
    body: list[Statement]
    share: tuple[Symbol, Symbol] | None = None  # Which part of the work it does, and of how many.
    computes: bool = False  # It runs a whole program, whose checks may give a status.
