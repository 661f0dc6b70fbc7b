"""Writes chunk graphs. Their opset is 13 or later."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from loopwise.graph import Dim, DType, Graph, Node, Shape, Symbol, Value, dims
from loopwise.graph.core import CONTENT_LIMIT, Twins, copy_node
from loopwise.graph.types import FLOAT32, INT32, INT64
from loopwise.kernel.views import replaced
from loopwise.ops import evaluate_node
from loopwise.ops.emitter import Emitter, Operand
from loopwise.rewrite.folding import infer, nbytes
from loopwise.streaming.timeline import constant_count

_FOLDING_GROWTH = 64 << 20  # In bytes. A larger constant stays a computation.
# The types for which runtimes implement Where.
_SELECTABLE = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64", "uint8")))


def sizes(value: Value) -> Shape:
    """The shape of a value of a chunk graph. It is static, unless the stream has a capacity."""
    assert value.shape is not None, value
    return value.shape


def static_sizes(value: Value) -> tuple[int, ...]:
    return tuple(map(constant_count, sizes(value)))


def _between(low: Dim, dim: Dim, high: Dim) -> Dim:
    return dims.minimum(dims.maximum(dim, low), high)


class ChunkEmitter(Emitter):
    """Makes equal nodes once, and appends them in the order asked for, which orders the state."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.copies: dict[Value, Value] = {}  # Of the values of another graph.
        self.symbols: dict[Symbol, Value] = {}  # The value of each that spans may depend on.
        self.has_open_shapes = False  # Shapes may depend on them too, as only native code allows.
        self._made: dict[Hashable, list[Value]] = {}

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

    def insert(self, node: Node) -> list[Value]:
        return self._once(node, (node.op_type, *node.attributes.items()))

    def like(self, node: Node, operands: Iterable[Operand], **changes: Any) -> list[Value]:
        """A node of another graph, with its names and subgraphs, on new operands."""
        twin = copy_node(node, self.graph, Twins())
        twin.inputs = self.values(operands)
        for value in twin.outputs:
            value.origin = value.weights = value.known = None
        if changes:
            merged = {**twin.attributes, **changes}
            twin.attributes = {name: item for name, item in merged.items() if item is not None}
            twin.origin = None
        return self._once(twin, (node, *changes.items()))

    def _once(self, node: Node, kind: Hashable) -> list[Value]:
        key = (kind, *node.inputs)
        if key not in self._made:
            infer(node, for_file=True)
            growth = sum(map(nbytes, node.outputs)) - sum(nbytes(v) for v in node.inputs if v)
            if arrays := growth <= _FOLDING_GROWTH and evaluate_node(node):
                return [self.constant(array) for array in arrays]
            self.graph.append(node)
            self._made[key] = list(node.outputs)
        return self._made[key]

    def scalar(self, dim: Dim) -> Value:
        if isinstance(dim, int) or not self.has_open_shapes:
            return self.formula(dim, self.symbols)
        return self("Known", next(iter(self.symbols.values())), size=dim)

    def _size(self, size: Dim) -> Value:
        return self.reshape(self.scalar(size), [1])

    def numbers(self, start: Dim, count: Dim, step: int = 1) -> Value:
        """`start`, `start + step`, and so on."""
        if isinstance(count, int):
            offsets = self.constant(np.arange(count), INT64)
        else:
            offsets = self("Range", 0, self.scalar(count), 1)
        offsets = self.affine(offsets, step)
        return offsets if start == 0 else self("Add", offsets, self.scalar(start))

    def take(self, x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
        """`count` frames of `x`, which must all exist."""
        stop = start + (count - 1) * step + 1
        assert dims.at_most(0, start) and dims.at_most(stop, sizes(x)[axis]), (x, start, stop)
        return self.cut(x, start, stop, axis, step)

    def window(self, x: Value, axis: int, start: Dim, count: Dim) -> Value:
        """As `take`, with zeros for the frames that lie beyond either end."""
        shape = sizes(x)
        first, stop = (_between(0, edge, shape[axis]) for edge in (start, start + count))
        before = _between(0, -start, count)
        head, tail = (
            [self.zeros(replaced(shape, axis, frames), x.dtype)] if frames != 0 else []
            for frames in (before, count - before - (stop - first))
        )
        inside = [self.cut(x, first, stop, axis)] if first != stop else []
        return self.concat([*head, *inside, *tail], axis)

    def zeros(self, shape: Shape, dtype: DType | None) -> Value:
        return self.full(shape, 0, dtype)

    def full(self, shape: Shape, number: float, dtype: DType | None) -> Value:
        if (fixed := dims.static(shape)) is not None:
            return self.constant(np.full(fixed, number, dtype))
        return self("Expand", self.constant(number, dtype), self.sizes(shape))

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else super().reshape(x, shape)

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(vector, (*sizes(vector), *[1] * (rank - 1 - axis)))

    def select(self, condition: Value, chosen: Value, other: Value) -> Value:
        dtype = chosen.dtype
        assert dtype is not None
        wide = dtype
        if dtype not in _SELECTABLE:
            wide = FLOAT32 if dtype.kind == "f" else INT32 if dtype.itemsize < 4 else INT64
        pair = self.cast(chosen, wide), self.cast(other, wide)
        return self.cast(self("Where", condition, *pair), dtype)

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        """Clip for int64, of which some runtimes compare only 32 bits in Clip, Min and Max."""
        return self.smaller(self.larger(value, low), high)

    def larger(self, left: Operand, right: Operand) -> Value:
        return self("Where", self("Less", left, right), right, left)

    def smaller(self, left: Operand, right: Operand) -> Value:
        return self("Where", self("Less", left, right), left, right)
