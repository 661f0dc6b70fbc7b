"""Each element of a value that is computed from positions and lengths, as one exact formula.

Less(Range(T), T)[i]    =>    1

Operators say what they compute by lowering, so their meaning is not written again here. Where
`positions` bounds a value far along time, this gives it exactly, at every length.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array, Dim, DType, Node, Symbol, Value, dims
from loopwise.kernel.builder import Builder, Methods
from loopwise.kernel.scalar import Apply, Const, Index, Reduce, Scalar
from loopwise.kernel.tensors import (
    Assembly,
    Computed,
    Load,
    Position,
    Tensor,
    bind,
    extent,
    fresh_axes,
    move,
)
from loopwise.ops import definition
from loopwise.ops.base import Undetermined
from loopwise.ops.elements import GatherElements, GatherND
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.framing import Trilu
from loopwise.ops.generators import ConstantOfShape, Range
from loopwise.ops.indexing import grid_of
from loopwise.ops.lowering import known_tensor
from loopwise.ops.operands import shape_of
from loopwise.ops.reduction import Cumulative, Reduction
from loopwise.ops.slicing import Pad
from loopwise.streaming.lengths import TimeAxis
from loopwise.targets.native import native_target

_PICKING = Pad | GatherElements | GatherND
_COUNTING = Elementwise | Range | ConstantOfShape | Trilu | Reduction | Cumulative
_LARGEST_TABLE = 1 << 16
_DEEPEST, _MOST_TERMS = 6, 16  # Proofs on larger formulas are slow, and do not succeed.
_WHOLE = 1 << 24  # Float32 holds every integer up to here.


def _quotient(left: Dim, right: Dim) -> Dim:
    """Truncation is the floor only where nothing is negative."""
    _expect(dims.at_most(0, left) and dims.at_most(1, right))
    return left // right


# A truth value is 0 or 1.
_ARITHMETIC: Mapping[str, Callable[..., Dim]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: dims.maximum(a, -a),
    "min": dims.minimum,
    "max": dims.maximum,
    "lt": dims.is_less,
    "le": lambda a, b: dims.is_less(a, b + 1),
    "eq": dims.is_equal,
    **dict.fromkeys(("floor", "ceil", "round", "cast"), lambda a: a),
}
_ON_INTEGERS: Mapping[str, Callable[..., Dim]] = {
    "div": _quotient,
    "rem": lambda a, b: a - b * _quotient(a, b),
}
_LOGIC: Mapping[str, Callable[..., Dim]] = {
    "and": dims.minimum,
    "or": dims.maximum,
    "xor": lambda a, b: 1 - dims.is_equal(a, b),
    "not": lambda a: 1 - a,
    "cast": lambda a: 1 - dims.is_equal(a, 0),
}


class Formula(NamedTuple):
    axes: Position  # A symbol for each axis, or 0 for one of a single element.
    dim: Dim

    def at(self, position: Position) -> Dim:
        return dims.substitute(self.dim, bind(self.axes, position))


class _Unlowered(Tensor):
    """Stands for a value while its reader is lowered."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        if value.dtype is None:
            raise Undetermined
        super().__init__(value.dtype, shape_of(value))
        self.value = value


def _expect(condition: object) -> None:
    if not condition:
        raise Undetermined


def moves_data(node: Node) -> bool:
    op = definition(node)
    return op is not None and (op.moves_data or isinstance(op, _PICKING))


class Formulas:
    """Methods raise `Undetermined` where there is no formula.

    Formulas count the length from `shortest`, so that proofs may rely on there being frames.
    """

    def __init__(self, time: TimeAxis, shortest: int) -> None:
        self.time, self.shortest = time, shortest
        self.surplus = Symbol("surplus")  # Of the length over `shortest`.
        self._found: dict[Value, Formula | None] = {}
        self._build = Builder(Methods(native_target(), False, {}))

    def inward(self, dim: Dim) -> Dim:
        return dims.substitute(dim, {self.time.symbol: self.surplus + self.shortest})

    def outward(self, dim: Dim) -> Dim:
        return dims.substitute(dim, {self.surplus: self.time.symbol - self.shortest})

    def axes_of(self, value: Value) -> Position:
        return fresh_axes(tuple(map(self.inward, shape_of(value))))

    def of(self, value: Value) -> Formula | None:
        pending = [value]
        while pending:
            if pending[-1] in self._found:
                pending.pop()
            elif missing := [x for x in self._needs(pending[-1]) if x not in self._found]:
                pending += missing
            else:
                self._found[pending[-1]] = self._derive(pending[-1])
        return self._found[value]

    def source(self, value: Value, at: Position) -> tuple[Value, Position]:
        """The operand's element that an element of `value` is a copy of."""
        _expect(value.producer and moves_data(value.producer))
        tensor: Tensor = self._lowered(value)
        while not isinstance(tensor, _Unlowered):
            if isinstance(tensor, Assembly):
                inside = [part for part in self._parts(tensor, at) if part[0] == 1]
                _expect(inside)
                _, tensor, at = inside[0]
            else:
                element = tensor.body_at(at) if isinstance(tensor, Computed) else None
                if not isinstance(element, Load):
                    raise Undetermined
                tensor, at = element.tensor, self._position(element)
        return tensor.value, at

    def _needs(self, value: Value) -> list[Value]:
        node = value.producer
        if node is None or _is_known(value):
            return []
        return [x for x in node.inputs if x and not _is_known(x)]

    def _derive(self, value: Value) -> Formula | None:
        node = value.producer
        if not _is_known(value):
            if node is None or not (moves_data(node) or isinstance(definition(node), _COUNTING)):
                return None
            if not all(self._found[x] for x in self._needs(value)):
                return None
        with suppress(Undetermined):
            axes = self.axes_of(value)
            tensor = self._tensor(value) if _is_known(value) else self._lowered(value)
            dim = self._element(tensor, axes)
            # Any other symbol is a size that only a run knows.
            _expect(dims.symbols(dim) <= {*axes, self.surplus, self.time.batch})
            return Formula(axes, dim)
        return None

    def _tensor(self, value: Value) -> Tensor:
        is_table = value.weights and math.prod(value.weights.shape) > _LARGEST_TABLE
        is_plain = value.dtype is not None and value.dtype.kind in "biuf"
        if _is_known(value) and is_plain and not is_table:
            return known_tensor(value, self._build)
        return _Unlowered(value)

    def _lowered(self, value: Value) -> Tensor:
        node, self._build.items = value.producer, []
        op = node and definition(node)
        assert node and op
        _expect(all(self.time.is_sized(each) for each in (*node.inputs, value) if each))
        results = op.lower(node, self._build, *(x and self._tensor(x) for x in node.inputs))
        return results if isinstance(results, Tensor) else results[node.outputs.index(value)]

    def _position(self, load: Load) -> Position:
        position = []
        for index, size in zip(load.index, load.tensor.shape, strict=True):
            if isinstance(index, Scalar):
                index = self._scalar(index)
                _expect(dims.at_most(0, index) and dims.at_most(index + 1, self.inward(size)))
            position.append(self.inward(index))
        return tuple(position)

    def _element(self, tensor: Tensor, at: Position) -> Dim:
        _expect(_holds_integers(tensor.dtype))
        if isinstance(tensor, _Unlowered):
            formula = None if tensor.value.weights else self.of(tensor.value)
            if formula is None:
                raise Undetermined
            return formula.at(at)
        if isinstance(tensor, Assembly):
            return self._joined(tensor, at)
        element = tensor.body_at(at) if isinstance(tensor, Computed) else tensor[at]
        if isinstance(element, Load) and element.tensor is tensor:
            return _entry(element.data, at)
        return self._scalar(element)

    def _parts(self, whole: Assembly, at: Position) -> list[tuple[Dim, Tensor, Position]]:
        """Each part that may hold that element: whether it does, and where."""
        found = []
        for start, part in whole.parts:
            inner = tuple(a - self.inward(first) for a, first in zip(at, start, strict=True))
            holds: Dim = 1
            for a, size, all_of_it in zip(inner, part.shape, whole.shape, strict=True):
                if size != all_of_it:
                    holds *= dims.is_less(-1, a) * dims.is_less(a, self.inward(size))
            found += [(holds, part, inner)] * (holds != 0)
        return found

    def _joined(self, whole: Assembly, at: Position) -> Dim:
        parts = self._parts(whole, at)
        if len(parts) > 1:
            # One formula may cover them all, as for -1 in front of a Range.
            for start, part in whole.parts:
                with suppress(Undetermined):
                    axes = fresh_axes(tuple(map(self.inward, whole.shape)))
                    inner = tuple(a - self.inward(n) for a, n in zip(axes, start, strict=True))
                    guess = Formula(axes, self._element(part, inner))
                    if all(self._agrees(guess, *other) for other in whole.parts):
                        return guess.at(at)
        return dims.total(holds * self._element(part, inner) for holds, part, inner in parts)

    def _agrees(self, formula: Formula, start: Position, part: Tensor) -> bool:
        axes = fresh_axes(tuple(map(self.inward, part.shape)))
        outer = tuple(a + self.inward(first) for a, first in zip(axes, start, strict=True))
        return formula.at(outer) == self._element(part, axes)

    def _scalar(self, x: Scalar) -> Dim:
        _expect(_holds_integers(x.dtype))
        if isinstance(x, Const):
            _expect(x.dtype.kind != "f" or (abs(x.value) <= _WHOLE and x.value % 1 == 0))
            return int(x.value)
        if isinstance(x, Index):
            return self.inward(x.dim)
        if isinstance(x, Load):
            result = self._element(x.tensor, self._position(x))
        elif isinstance(x, Reduce):
            result = self._reduced(x)
        else:
            assert isinstance(x, Apply)
            result = self._applied(x)
        is_long = isinstance(result, dims.Expr) and len(result.terms) > _MOST_TERMS
        _expect(not is_long and dims.nesting(result) <= _DEEPEST)
        return result

    def _applied(self, x: Apply) -> Dim:
        if x.op == "select":
            holds = self._scalar(x.args[0])
            shares = zip((holds, 1 - holds), x.args[1:], strict=True)
            return dims.total(share * self._scalar(side) for share, side in shares if share != 0)
        own = {"b": _LOGIC, "i": _ON_INTEGERS}.get(x.dtype.kind, {})
        if (rule := own.get(x.op) or _ARITHMETIC.get(x.op)) is None:
            raise Undetermined
        return rule(*map(self._scalar, x.args))

    def _reduced(self, x: Reduce) -> Dim:
        _expect(not x.is_contraction and x.op != "mul")
        axes = [Symbol("k", self.inward(extent(axis))) for axis in x.axes]
        own = dict(zip(x.axes, axes, strict=True))
        term, counts = self._scalar(x.args[0]), [extent(axis) for axis in axes]
        if x.running:
            counts = [axis + 1 for axis in x.axes]
        if x.op == "add":
            _expect(dims.symbols(term).isdisjoint(own))
            return term * dims.product(counts)
        ends: dict[Symbol, Dim] = {}
        for axis, count in zip(x.axes, counts, strict=True):
            step = dims.stride(term, axis)
            _expect(isinstance(step, int) and dims.at_most(1, count))
            ends[axis] = count - 1 if dims.at_most(0, step or 0) == (x.op == "max") else 0
        return move((term,), ends)[0]


def _is_known(value: Value) -> bool:
    return value.weights is not None or value.known is not None


def _holds_integers(dtype: DType) -> bool:
    """Positions are taken to fit 32 bits and a sign, or float32, but nothing narrower."""
    return dtype.kind == "b" or (dtype.kind in "if" and dtype.itemsize >= 4)


def _entry(table: Array | None, at: Position) -> Dim:
    if table is None:
        raise Undetermined
    chosen = table[tuple(i if isinstance(i, int) else slice(None) for i in at)]
    is_whole = table.dtype.kind != "f" or ((abs(chosen) <= _WHOLE) & (chosen % 1 == 0)).all()
    grid = grid_of(np.asarray(chosen, np.int64)) if is_whole and chosen.size else None
    if grid is None:
        raise Undetermined
    moving = (i for i in at if not isinstance(i, int))
    return grid[0] + dims.total(i * step for i, step in zip(moving, grid[1], strict=True))
