"""Tensors as operators describe them, before anything decides which of them reach memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple, TypeAlias

from loopwise.graph import dims
from loopwise.graph.dims import Dim, Shape, Symbol
from loopwise.graph.types import Array, DType
from loopwise.kernel.printable import Printable
from loopwise.kernel.scalar import Apply, Index, Reduce, Scalar, as_scalar, transform, walk

Position: TypeAlias = tuple[Dim, ...]

_NO_SYMBOLS = frozenset[Symbol]()
PARTS_LIMIT = 64  # Beyond this many parts, looking through an assembly costs more than it saves.


class Tensor(Printable):
    """`tensor[i, j]` is the expression for one element."""

    __slots__ = ("dtype", "origin", "shape")

    def __init__(self, dtype: DType, shape: Shape, origin: str = "") -> None:
        self.dtype = dtype
        self.shape = shape
        self.origin = origin  # The node that it comes from, in the user's names.

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, position: Position) -> Scalar:
        return Load(self, position)


class Role(Enum):
    INPUT = "input"
    OUTPUT = "output"
    CONSTANT = "constant"
    SCRATCH = "scratch"
    STATE = "state"  # Of a stream: like scratch, but kept from run to run.
    CACHE = "cache"  # Like an output that each run finds as the last left it, and writes in part.

    @property
    def is_private(self) -> bool:
        """Whether the compiler may lay the buffer out, and write to it, as it likes."""
        return self in (Role.SCRATCH, Role.STATE)

    @property
    def outlives_run(self) -> bool:
        return self in (Role.OUTPUT, Role.STATE, Role.CACHE)


class Buffer(Tensor):
    """A tensor in memory."""

    __slots__ = ("data", "role")

    def __init__(
        self, dtype: DType, shape: Shape, role: Role, origin: str = "", data: Array | None = None
    ) -> None:
        super().__init__(dtype, shape, origin)
        self.role = role
        self.data = data

    @staticmethod
    def constant(data: Array) -> Buffer:
        return Buffer(data.dtype, data.shape, Role.CONSTANT, data=data)

    @property
    def nbytes(self) -> Dim:
        return dims.product(self.shape) * self.dtype.itemsize


class Computed(Tensor):
    """A tensor defined by a formula. Fusion decides whether it is stored or inlined."""

    __slots__ = ("axes", "body")

    def __init__(self, shape: Shape, axes: Position, body: Scalar, origin: str = "") -> None:
        super().__init__(body.dtype, shape, origin)
        self.axes = axes
        self.body = body

    def body_at(self, position: Position) -> Scalar:
        return substitute([self.body], bind(self.axes, position))[0]


class View(Computed):
    """Index arithmetic or a literal: so cheap that each reader takes the formula itself."""

    __slots__ = ()

    def __getitem__(self, position: Position) -> Scalar:
        return self.body_at(position)


class Part(NamedTuple):
    start: Position
    tensor: Tensor


class Assembly(Tensor):
    """A tensor tiled by boxes, each of them another tensor: a Concat, a Pad, an update."""

    __slots__ = ("parts",)

    def __init__(self, shape: Shape, parts: Sequence[Part], origin: str = "") -> None:
        super().__init__(parts[0].tensor.dtype, shape, origin)
        self.parts = parts

    def __getitem__(self, position: Position) -> Scalar:
        for start, tensor in self.parts if len(self.parts) <= PARTS_LIMIT else ():
            inner = tuple(at - first for at, first in zip(position, start, strict=True))
            if all(
                size == whole or (dims.at_most(0, at) and dims.at_most(at + 1, size))
                for at, size, whole in zip(inner, tensor.shape, self.shape, strict=True)
            ):
                return tensor[inner]
        return Load(self, position)


class Load(Scalar):
    """One element of a tensor. An index that comes from data is an int64 `Scalar`."""

    __slots__ = ("index", "position", "tensor")

    def __init__(self, tensor: Tensor, index: tuple[Dim | Scalar, ...]) -> None:
        super().__init__(tensor.dtype, tuple([at for at in index if isinstance(at, Scalar)]))
        self.tensor = tensor
        self.index = index
        # The index, with zero where it comes from data.
        self.position: Position = tuple([0 if isinstance(at, Scalar) else at for at in index])

    @property
    def buffer(self) -> Buffer:
        """The tensor, once fusion has given it a place in memory."""
        assert isinstance(self.tensor, Buffer)
        return self.tensor

    @property
    def data(self) -> Array | None:
        """The array that is read, if it is a constant."""
        return self.tensor.data if isinstance(self.tensor, Buffer) else None

    def rebuilt(self, args: tuple[Scalar, ...]) -> Scalar:
        rest = iter(args)
        index = tuple(next(rest) if isinstance(at, Scalar) else at for at in self.index)
        return type(self)(self.tensor, index)


class Access(Load):
    """A load once layouts are chosen. Its index is a flat address, then any offset from data."""

    __slots__ = ()

    @property
    def address(self) -> Dim:
        return self.position[0]

    @property
    def data(self) -> None:
        return None


def fresh_axes(shape: Shape) -> Position:
    """A loop variable for each dimension, or 0 where there is nothing to loop over."""
    return tuple(0 if size == 1 else Symbol("i", size) for size in shape)


def loop_symbols(axes: Position) -> tuple[Symbol, ...]:
    return tuple(axis for axis in axes if isinstance(axis, Symbol))


def extent(axis: Symbol) -> Dim:
    assert axis.limit is not None
    return axis.limit


def bind(axes: Position, position: Position) -> dict[Symbol, Dim]:
    return {axis: at for axis, at in zip(axes, position, strict=True) if isinstance(axis, Symbol)}


def move(position: Position, values: Mapping[Symbol, Dim]) -> Position:
    return tuple(dims.substitute(at, values) for at in position)


def renamed_loops(axes: Sequence[Symbol], values: Mapping[Symbol, Dim]) -> tuple[Symbol, ...]:
    """The loops that take the place of `axes` once `values` are substituted."""
    found = (s for axis in axes for s in dims.oldest_first(dims.symbols(values.get(axis, axis))))
    return tuple(dict.fromkeys(symbol for symbol in found if symbol.limit is not None))


def substitute(roots: Sequence[Scalar], values: Mapping[Symbol, Dim]) -> list[Scalar]:
    """The expressions with loop variables replaced, those that reductions run over too."""

    def change(node: Scalar) -> Scalar:
        if isinstance(node, Load):
            index = (i if isinstance(i, Scalar) else dims.substitute(i, values) for i in node.index)
            return type(node)(node.tensor, tuple(index))
        if isinstance(node, Index):
            return as_scalar(dims.substitute(node.dim, values))
        if isinstance(node, Reduce) and any(axis in values for axis in node.axes):
            return node.over(renamed_loops(node.axes, values))
        return node

    return transform(roots, Scalar, change) if values else list(roots)


def loads(roots: Sequence[Scalar]) -> Iterator[tuple[Load, Reduce | None]]:
    """Each load, with the reduction that it lies in."""
    for node in walk(roots, into_reductions=False):
        if isinstance(node, Load):
            yield node, None
        elif isinstance(node, Reduce):
            yield from ((inner, node) for inner in walk(node.args) if isinstance(inner, Load))


def dims_of(node: Scalar) -> Position:
    """The index arithmetic in one node, without that of its arguments."""
    if isinstance(node, Load):
        return node.position
    return (node.dim,) if isinstance(node, Index) else ()


def dependencies(roots: Sequence[Scalar]) -> dict[Scalar, frozenset[Symbol]]:
    """The symbols on which the value of each node depends."""
    found: dict[Scalar, frozenset[Symbol]] = {}
    for node in walk(roots):
        used = _NO_SYMBOLS
        for arg in node.args:
            used |= found[arg]
        for dim in dims_of(node):
            used |= dims.symbols(dim)
        if isinstance(node, Reduce):
            used = used.union(node.axes) if node.running else used.difference(node.axes)
        found[node] = used
    return found


def choices(roots: Sequence[Scalar]) -> frozenset[Symbol]:
    """The loops whose positions choose between formulas."""
    tests = (node.args[0] for node in walk(roots) if isinstance(node, Apply) and node.op == "eq")
    return dims.all_symbols(test.dim for test in tests if isinstance(test, Index))


def reductions(roots: Sequence[Scalar]) -> list[Reduce]:
    return list({fold: None for root in roots for fold in root.reductions})
