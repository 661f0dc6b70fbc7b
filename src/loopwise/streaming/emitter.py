"""Appends nodes to a graph. Constant results are folded, and equal nodes are made once."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from loopwise.graph import Array, Dim, DType, Graph, Node, Symbol, Value, dims
from loopwise.graph.core import CONTENT_LIMIT, Twins, copy_node
from loopwise.graph.types import CODE_OF_DTYPE, FLOAT32, INT32, INT64
from loopwise.ops import evaluate_node
from loopwise.rewrite.folding import infer, nbytes

Operand: TypeAlias = Value | int | Sequence[int] | Array | None

# The types for which runtimes implement Where.
_FOLDING_GROWTH = 64 << 20  # In bytes. A larger constant stays a computation.
_SELECTABLE = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64", "uint8")))


def sizes(value: Value) -> tuple[int, ...]:
    """The shape of a value of a chunk graph, where all shapes are static."""
    shape = dims.static(value.shape)
    assert shape is not None, value
    return shape


class Emitter:
    """Writes only operators that are the same in all opsets from 13 on."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.copies: dict[Value, Value] = {}  # Of the values of another graph.
        self._made: dict[Hashable, Sequence[Value]] = {}

    def take_inputs(self, other: Graph) -> None:
        for value in other.inputs:
            self.graph.inputs.append(self.copies.setdefault(value, value.copy()))
        self.graph.defaults = {self.copies[v]: weights for v, weights in other.defaults.items()}

    def copy_of(self, value: Value) -> Value:
        if value.weights is not None and value not in self.copies:
            self.copies[value] = Value.constant(value.weights, value.name)
        return self.copies[value]

    def operands_of(self, node: Node) -> list[Value | None]:
        return [value and self.copy_of(value) for value in node.inputs]

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        array = np.asarray(data, dtype)
        if array.size > CONTENT_LIMIT:
            return Value.constant(array)
        key = (array.dtype, array.shape, array.tobytes())
        return self._made.setdefault(key, [Value.constant(array)])[0]

    def _values(self, operands: Sequence[Operand]) -> list[Value | None]:
        return [
            operand
            if operand is None or isinstance(operand, Value)
            else self.constant(operand, None if isinstance(operand, np.ndarray) else INT64)
            for operand in operands
        ]

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.several(op_type, operands, attributes, 1)[0]

    def several(
        self, op_type: str, operands: Sequence[Operand], attributes: Mapping[str, Any], count: int
    ) -> Sequence[Value]:
        results = [Value() for _ in range(count)]
        node = Node(self.graph, op_type, self._values(operands), results, attributes)
        return self._add(node, (op_type, *attributes.items()))

    def like(self, node: Node, operands: Sequence[Operand], **changes: Any) -> Sequence[Value]:
        """A node of another graph, with new operands. A change to None drops the attribute."""
        twin = copy_node(node, self.graph, Twins())
        twin.inputs = self._values(operands)
        for value in twin.outputs:
            value.origin = value.weights = value.known = None
        if changes:
            merged = {**twin.attributes, **changes}
            twin.attributes = {name: item for name, item in merged.items() if item is not None}
            twin.origin = None
        return self._add(twin, (node, *changes.items()))

    def _add(self, node: Node, kind: Hashable) -> Sequence[Value]:
        key = (kind, *node.inputs)
        if key in self._made:
            return self._made[key]
        infer(node, for_file=True)
        growth = sum(map(nbytes, node.outputs)) - sum(nbytes(v) for v in node.inputs if v)
        arrays = evaluate_node(node) if growth <= _FOLDING_GROWTH else None
        if arrays is not None:
            return [self.constant(array) for array in arrays]
        self.graph.append(node)
        self._made[key] = node.outputs
        return node.outputs

    def cut(self, value: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
        if (start, size, step) == (0, sizes(value)[axis], 1):
            return value
        stop = start + (size - 1) * step + 1
        assert start >= 0 and stop <= sizes(value)[axis], (value, start, stop)
        return self("Slice", value, [start], [stop], [axis], [step])

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return value if sizes(value) == tuple(shape) else self("Reshape", value, list(shape))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(vector, (*sizes(vector), *[1] * (rank - 1 - axis)))

    def cast(self, value: Value, dtype: DType | None) -> Value:
        assert dtype is not None
        return value if value.dtype == dtype else self("Cast", value, to=CODE_OF_DTYPE[dtype])

    def select(self, condition: Value, chosen: Value, other: Value) -> Value:
        dtype = chosen.dtype
        assert dtype is not None
        wide = dtype
        if dtype not in _SELECTABLE:
            wide = FLOAT32 if dtype.kind == "f" else INT32 if dtype.itemsize < 4 else INT64
        pair = self.cast(chosen, wide), self.cast(other, wide)
        return self.cast(self("Where", condition, *pair), dtype)

    def affine(self, value: Value, scale: int = 1, offset: int = 0) -> Value:
        scaled = value if scale == 1 else self("Mul", value, scale)
        return self("Add", scaled, offset) if offset else scaled

    def size(self, dim: Dim, length: Value) -> Value:
        """The value of `dim`, whose one symbol stands for `length`."""
        if isinstance(dim, int):
            return self.constant(dim, INT64)
        if isinstance(dim, Symbol):
            return length
        if isinstance(dim, dims.Binary):
            left, right = self.size(dim.left, length), self.size(dim.right, length)
            if dim.kind != "//":
                return (self.smaller if dim.kind == "min" else self.larger)(left, right)
            if not isinstance(dim.right, int):  # It may be 0 at a length that is not exact.
                right = self("Where", self("Equal", right, 0), 1, right)
            if not dims.at_most(0, dim.left):  # Div rounds towards zero.
                left = self("Sub", left, self("Mod", left, right))
            return self("Div", left, right)
        terms = [
            self.affine(reduce(partial(self, "Mul"), [self.size(a, length) for a in atoms]), factor)
            for atoms, factor in dim.terms.items()
        ]
        return self.affine(reduce(partial(self, "Add"), terms), offset=dim.constant)

    def clamp(self, value: Value, low: int, high: int) -> Value:
        """Of int64. Some runtimes compare only 32 bits in Clip, Min and Max."""
        return self.smaller(self.larger(value, low), high)

    def larger(self, left: Operand, right: Operand) -> Value:
        return self("Where", self("Less", left, right), right, left)

    def smaller(self, left: Operand, right: Operand) -> Value:
        return self("Where", self("Less", left, right), left, right)
