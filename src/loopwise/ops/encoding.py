"""Operators that spell numbers another way, or mark places: OneHot, EyeLike, BitCast."""

import math
from typing import Any

import numpy as np

from loopwise.graph import Array, DType, Node, TensorType, dims
from loopwise.graph.types import BOOL, DTYPE_OF_CODE, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.scalar import Scalar, as_scalar, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, Undetermined, operator
from loopwise.ops.lowering import require_native_type
from loopwise.ops.operands import axis_index, dim_list, rank_of, require, require_shape, shape_of

_NEGATIVE_ONE_HOT = 11


@operator()
class OneHot(Op):
    static_operands = (1,)

    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [node.input(2).dtype]

    def infer(self, node: Node) -> Types:
        shape = shape_of(node.input(0))
        axis = axis_index(node.get("axis"), len(shape) + 1)
        require_shape(node, node.input(2), (2,))
        try:
            depths: Any = dim_list(node, "", 1)
        except Undetermined:
            depths = (dims.Symbol(),)
        require(len(depths) == 1, "its depth must be one number")
        (depth,) = depths
        if isinstance(depth, float):
            require(math.isfinite(depth), "its depth must be finite")
            depth = int(depth)
        return TensorType(node.input(2).dtype, (*shape[:axis], depth, *shape[axis:]))

    def axis_labels(self, node: Node) -> AxisLabels:
        result = range(rank_of(node.outputs[0]))
        return AxisLabels([[at for at in result if at != result[node.get("axis")]]], [result])

    def lower(self, node: Node, build: Builder, x: Tensor, _: Tensor, values: Tensor) -> Tensors:
        shape = shape_of(node.outputs[0])
        axis = node.get("axis") % len(shape)

        def element(at: Position) -> Scalar:
            index = x[views.replaced(at, axis)].to(INT64)
            is_hot = index.equals(as_scalar(at[axis]))
            if node.version >= _NEGATIVE_ONE_HOT and x.dtype.kind != "u":
                is_hot |= index.equals(as_scalar(at[axis] - shape[axis]))
            return select(is_hot, values[1,], values[0,])

        return build.compute(shape, element)


@operator()
class EyeLike(Op):
    def result_dtypes(self, node: Node) -> list[DType | None]:
        code = node.get("dtype")
        return [DTYPE_OF_CODE.get(code) if code else node.input(0).dtype]

    def infer(self, node: Node) -> Types:
        return TensorType(self.result_dtypes(node)[0], shape_of(node.input(0), 2))

    def evaluate(self, node: Node, x: Array) -> Arrays:
        return np.eye(x.shape[0], x.shape[1], node.get("k"))

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        dtype = require_native_type(node.outputs[0], node)
        return build.compute(
            x.shape, lambda at: as_scalar(at[1] - at[0]).equals(node.get("k")).to(dtype)
        )


@operator()
class BitCast(Op):
    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [DTYPE_OF_CODE.get(node.get("to"))]

    def infer(self, node: Node) -> Types:
        old, (new,) = node.input(0).dtype, self.result_dtypes(node)
        is_same_width = old is None or new is None or old.itemsize == new.itemsize
        require(is_same_width, f"{old} and {new} differ in width")
        return TensorType(new, node.input(0).shape)

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        dtype = require_native_type(node.outputs[0], node)
        if BOOL in (x.dtype, dtype):  # In registers, a boolean is one bit.
            return build.compute(x.shape, lambda at: x[at].to(dtype))
        return build.compute(x.shape, lambda at: x[at].bits_as(dtype))
