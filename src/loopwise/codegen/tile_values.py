"""A kernel's expressions as straight-line vector code, at each place of one tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from loopwise.codegen.shuffles import (
    fold_lanes,
    gather_columns,
    scatter_columns,
    tree,
)
from loopwise.graph import Dim, Symbol, dims
from loopwise.graph.dims import Binary
from loopwise.kernel.loops import (
    Local,
    Memory,
    Ramp,
    Statement,
    Store,
)
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import (
    Apply,
    Const,
    Index,
    Reduce,
    Scalar,
    apply,
    as_scalar,
    multiply_add,
    select,
    split_scale,
    walk,
)
from loopwise.kernel.tensors import Access, Buffer, Role, dependencies
from loopwise.targets.target import NEAR_STRIDE


class TileSpan(NamedTuple):
    """The part of one axis that a tile covers."""

    first: Dim
    copies: int  # Vectors along the vector axis, else elements.
    last_lanes: Dim | None = None  # How many lanes of the last vector are real, if not all.


Spans: TypeAlias = dict[Symbol, TileSpan]
Place: TypeAlias = dict[Symbol, int]  # For each axis, which of its copies.


class KernelFacts:
    """What all the tiles of a kernel have in common."""

    def __init__(self, kernel: Kernel, origins: dict[Buffer, Dim]) -> None:
        self.kernel, self.vector, self.lanes = kernel, kernel.tiling.vector, kernel.tiling.lanes
        self.needs = dependencies(kernel.roots)
        accesses = (node for node in self.needs if isinstance(node, Access))
        self.addresses = {each: each.address - origins[each.buffer] for each in accesses}


class TileValues:
    """The values of a kernel's expressions at the places of one tile."""

    def __init__(self, facts: KernelFacts, spans: Spans) -> None:
        self.facts, self.spans = facts, spans
        self.vector, self.lanes = facts.vector, facts.lanes
        self.spread = [axis for axis, span in spans.items() if span.copies > 1]
        self.values: dict[tuple[object, ...], Scalar] = {}
        self.lane = Symbol("lane", self.lanes)

    def places(self, axes: Sequence[Symbol] | None = None) -> list[Place]:
        """The tile's places, along the vector axis first, so that one broadcast serves a row."""
        order = sorted(self.spans if axes is None else axes, key=lambda axis: axis is self.vector)
        counts = (range(self.spans[axis].copies) for axis in order)
        return [dict(zip(order, place, strict=True)) for place in product(*counts)]

    def key(self, node: Scalar, place: Place) -> tuple[object, ...]:
        needs = self.facts.needs[node]
        return node, *[place[axis] for axis in self.spread if axis in needs]

    def real_lanes(self, place: Place) -> Dim:
        assert self.vector is not None
        span = self.spans[self.vector]
        is_partial = span.last_lanes is not None and place[self.vector] == span.copies - 1
        return span.last_lanes or 0 if is_partial else self.lanes

    def is_real(self, place: Place) -> Scalar:
        return Ramp(self.lanes) < as_scalar(self.real_lanes(place))

    def locate(self, dim: Dim, place: Place) -> Dim:
        at = {
            axis: self.spans[axis].first
            + (copy * self.lanes + self.lane if axis is self.vector else copy)
            for axis, copy in place.items()
            if axis in dims.symbols(dim)
        }
        return dims.substitute(dim, at)

    def value(self, node: Scalar, place: Place) -> Scalar:
        key = self.key(node, place)
        if key not in self.values:
            if isinstance(node, Access):
                row = self.contiguous_rows(node, place)
                memories = [self.memory(node, each) for each in row]
                loaded = gather_columns(memories) if len(row) > 1 else memories
                self.values.update(zip((self.key(node, each) for each in row), loaded, strict=True))
            elif isinstance(node, Index):
                self.values[key] = self.number(self.locate(node.dim, place))
            elif (side := self.chosen_side(node, place)) is not None:
                self.values[key] = self.value(side, place)
            else:
                args = tuple([self.value(arg, place) for arg in node.args])
                is_cast = isinstance(node, Apply) and node.op == "cast"
                self.values[key] = args[0].to(node.dtype) if is_cast else node.rebuilt(args)
        return self.values[key]

    def anywhere(self, condition: Scalar) -> Scalar:
        """Whether `condition` holds at any real place of the tile."""
        if self.vector not in self.spans:
            return tree("or", [self.value(condition, place) for place in self.places()])
        real = [self.value(condition, place) & self.is_real(place) for place in self.places()]
        return fold_lanes("or", tree("or", real), self.lanes)

    def chosen_side(self, node: Scalar, place: Place) -> Scalar | None:
        """The side of a selection that `place` decides on, if it decides."""
        test = node.args[0] if isinstance(node, Apply) and node.op == "select" else None
        if not isinstance(test, Apply) or test.op != "eq":
            return None
        left, right = (self.value(arg, place) for arg in test.args)
        if isinstance(left, Const) and isinstance(right, Const):
            return node.args[1 if left.value == right.value else 2]
        return None

    def number(self, dim: Dim) -> Scalar:
        """`dim` in each lane."""
        if not isinstance(dim, dims.Expr) or self.lane not in dims.symbols(dim):
            return as_scalar(dim)
        if dim is self.lane:
            return Ramp(self.lanes)
        if isinstance(dim, Binary):
            left, right = self.number(dim.left), self.number(dim.right)
            if dim.kind != "//":
                return apply(dim.kind, left, right)
            return select(left < 0, left - right + 1, left) / right
        fixed = dims.invariant_part(dim, frozenset([self.lane]))
        moving = dim - fixed
        assert isinstance(moving, dims.Expr)
        terms = [
            tree("mul", [as_scalar(factor), *map(self.number, monomial)])
            for monomial, factor in moving.terms.items()
        ]
        return tree("add", [as_scalar(fixed), *terms])

    def memory(self, access: Access, place: Place) -> Memory:
        address = self.locate(self.facts.addresses[access], place)
        offset = self.value(access.args[0], place) if access.args else None
        if self.vector not in self.facts.needs[access]:
            return Memory(access.buffer, address, offset)
        stride = dims.stride(address, self.lane)
        first = dims.invariant_part(address, frozenset([self.lane]))
        if stride is None:
            lanes = self.number(address - first)
            offset, stride = lanes if offset is None else offset + lanes, 0
        return Memory(access.buffer, first, offset, self.lanes, stride, self.real_lanes(place))

    def contiguous_rows(self, access: Access, place: Place) -> list[Place]:
        """If the lanes of `access` lie far apart: the places beside which they lie in memory."""
        if self.vector in place and not access.args and isinstance(self.real_lanes(place), int):
            assert self.vector is not None
            stride = dims.stride(access.address, self.vector)
            is_far = abs(stride) > NEAR_STRIDE if isinstance(stride, int) else stride is not None
            for axis in self.spread:
                copies = self.spans[axis].copies
                pays = is_far or (
                    stride == copies in (2, 4) and access in self.facts.kernel.targets
                )
                if pays and dims.stride(access.address, axis) == 1:
                    first = (
                        place[axis] - place[axis] % self.lanes
                    )  # A row fills one vector at most.
                    return [place | {axis: copy} for copy in range(copies)[first:][: self.lanes]]
        return [place]

    def distance(self, fold: Reduce, place: Place) -> int:
        """Orders terms so that those which read the same data come together."""
        accesses = (node for node in walk(fold.args) if isinstance(node, Access))
        data = min(accesses, key=lambda access: access.buffer.role is Role.CONSTANT)
        moves = ((dims.stride(data.address, axis) or 0) * copy for axis, copy in place.items())
        return int(dims.evaluate(dims.total(moves), defaultdict(lambda: 1 << 10)))

    def accumulate(
        self, fold: Reduce, total: Local, place: Place, is_scaled: bool = False
    ) -> Scalar:
        """`total` after one more term. If the sum `is_scaled` later, the term is not."""
        *others, last = fold.args
        last = split_scale(last)[0] if is_scaled else last
        args = [self.value(arg, place) for arg in (*others, last)]
        if fold.is_contraction:
            result = multiply_add(args[0], args[1], total, fold.product)
        else:
            result = apply(fold.op, total, *args)
        if self.vector in fold.axes and self.real_lanes(place) != self.lanes:
            return select(self.is_real(place), result, total)
        return result

    def stores(self) -> list[Statement]:
        kernel, code = self.facts.kernel, list[Statement]()
        done: set[tuple[object, ...]] = set()
        for place in self.places():
            for target, value in kernel.stores:
                assert isinstance(target, Access)
                if self.key(target, place) not in done:
                    row = self.contiguous_rows(target, place)
                    done.update(self.key(target, each) for each in row)
                    stores = [Store(self.memory(target, at), self.value(value, at)) for at in row]
                    code += scatter_columns(stores) if len(stores) > 1 else stores
        return code
