"""Operators that make tensors from attributes and shapes."""

import math
from typing import Any

import numpy as np

from loopwise.graph import Array, Dim, DType, Node, Symbol, TensorType, Value, Weights, dims
from loopwise.graph.types import FLOAT32, FLOAT64, INT64
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.casts import cast
from loopwise.kernel.scalar import apply, as_scalar, maximum
from loopwise.kernel.tensors import Tensor
from loopwise.ops.base import (
    Arrays,
    AxisLabels,
    Invalid,
    Op,
    Tensors,
    Types,
    Undetermined,
    operator,
)
from loopwise.ops.operands import dim_array, dim_list, rank_of, require, shape_of, unknown_shape

# An attribute of ours, on a Range that gives only its length. It names the model's own node.
COUNTS = "__counts"
_LONGEST_RANGE = 2.0**53  # Float64 counts exactly up to here.
_LITERAL_TYPES: dict[str, Any] = {"float": FLOAT32, "int": INT64, "string": object}


@operator()
class Constant(Op):
    def infer(self, node: Node) -> Types:
        require(len(node.attributes) == 1, "it must have exactly one value")
        ((name, content),) = node.attributes.items()
        if not isinstance(content, Weights):
            dtype = _LITERAL_TYPES[name.removeprefix("value_").removesuffix("s")]
            content = Weights.of(np.array(content, dtype))
        node.outputs[0].weights = content
        return TensorType(content.dtype, content.shape)


class OfShape(Op):
    """Reads only the shape of its operand."""

    def result_dtypes(self, node: Node) -> list[DType]:
        return [INT64]

    def content(self, node: Node) -> Array:
        raise NotImplementedError

    def infer(self, node: Node) -> Types:
        return TensorType(INT64, self.content(node).shape)

    def propagate(self, node: Node) -> Arrays:
        content = self.content(node)
        node.context.sizes.update(content.reshape(-1).tolist())
        return content


@operator("Shape")
class ShapeOf(OfShape):
    def content(self, node: Node) -> Array:
        return dim_array(shape_of(node.input(0))[node.get("start", 0) : node.get("end")])


@operator()
class Size(OfShape):
    def content(self, node: Node) -> Array:
        return dim_array([dims.product(shape_of(node.input(0)))]).reshape(())


@operator()
class ConstantOfShape(Op):
    static_operands = (0,)

    @staticmethod
    def fill(node: Node) -> Array:
        weights: Weights = node.get("value") or Weights.of(np.zeros(1, FLOAT32))
        require(math.prod(weights.shape) == 1, "its value must be one number")
        return weights.array.reshape(())

    def result_dtypes(self, node: Node) -> list[DType]:
        return [self.fill(node).dtype]

    def infer(self, node: Node) -> Types:
        (rank,) = shape_of(node.input(0), 1)
        if node.input(0).content is None and isinstance(rank, int):
            return TensorType(self.fill(node).dtype, unknown_shape(rank))
        return TensorType(self.fill(node).dtype, dim_list(node, "shape", 0))

    def axis_labels(self, node: Node) -> AxisLabels:
        return AxisLabels([], [range(rank_of(node.outputs[0]))], sized_by=0)

    def evaluate(self, node: Node, shape: Array) -> Arrays:
        return np.broadcast_to(self.fill(node), shape.tolist())

    def lower(self, node: Node, build: Builder, _: Tensor) -> Tensors:
        return filled(shape_of(node.outputs[0]), self.fill(node).item(), self.fill(node).dtype)


@operator()
class Range(Op):
    static_operands = (0, 1, 2)

    def static_values(self, node: Node) -> list[Value | None]:
        return [] if COUNTS in node.attributes else super().static_values(node)

    def infer(self, node: Node) -> Types:
        for slot in range(3):
            shape = node.input(slot).shape
            require(shape is None or dims.product(shape) == 1, "its operands must be numbers")
        if COUNTS in node.attributes:
            return TensorType(INT64, ())
        try:
            return TensorType(node.input(0).dtype, (self._length(node),))
        except Undetermined:
            return TensorType(node.input(0).dtype, (Symbol(),))

    @staticmethod
    def _length(node: Node) -> Dim:
        numbers: list[Any] = [(dim_list(node, "", slot) or (0,))[0] for slot in range(3)]
        if numbers[2] == 0 or any(isinstance(n, float) and not math.isfinite(n) for n in numbers):
            raise Invalid("it would never end")
        start, limit, step = (int(n) if isinstance(n, float) and n % 1 == 0 else n for n in numbers)
        if any(isinstance(n, float) for n in (start, limit, step)):
            if any(isinstance(n, dims.Expr) for n in numbers):
                raise Undetermined
            return max(math.ceil((limit - start) / step), 0)
        if not isinstance(step, int):
            raise Undetermined
        length = dims.ceil_div((limit - start) * (1 if step > 0 else -1), abs(step))
        return length if node.context.at_most(0, length) else dims.maximum(length, 0)

    def evaluate(self, node: Node, start: Array, _: Array, step: Array) -> Arrays:
        if COUNTS in node.attributes:
            return np.array(self._length(node))
        (length,) = dims.static(node.outputs[0].shape) or (0,)
        return cast(start.item() + np.arange(length) * step.item(), start.dtype)

    def lower(
        self, node: Node, build: Builder, start: Tensor, end: Tensor, step: Tensor
    ) -> Tensors:
        wide = FLOAT64 if start.dtype.kind == "f" else INT64
        first, limit, delta = (x[(0,) * x.rank].to(wide) for x in (start, end, step))
        if name := node.attributes.get(COUNTS):
            count = apply("ceil", (limit - first).to(FLOAT64) / delta.to(FLOAT64))
            is_endless = ~(abs(count) < _LONGEST_RANGE) | ~(abs(delta.to(FLOAT64)) < math.inf)
            build.forbid((), lambda _: is_endless, f"{name} would never end.")
            return build.compute((), lambda _: maximum(count, 0).to(INT64))
        return build.compute(
            shape_of(node.outputs[0]),
            lambda at: (first + as_scalar(at[0], wide) * delta).to(start.dtype),
        )
