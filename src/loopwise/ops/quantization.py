"""Linear quantization, and the products of quantized tensors. Their sums are exact, in int32."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from loopwise.errors import UnsupportedError
from loopwise.graph import DType, Node, Shape, TensorType, Value, dims
from loopwise.graph.types import DTYPE_OF_CODE, FLOAT32, FLOAT64, INT32, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.reductions import fold
from loopwise.kernel.scalar import Const, Scalar, maximum, minimum, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.kernel.views import broadcast_at
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.byte_products import byte_convolution, byte_matrix_product
from loopwise.ops.convolution import convolution_shapes
from loopwise.ops.labels import mixing, mixing_all_but_batch
from loopwise.ops.lowering import require_native_type
from loopwise.ops.matmul import product_labels
from loopwise.ops.operands import (
    agree,
    axis_index,
    broadcast,
    rank_of,
    require,
    require_broadcast_to,
    require_shape,
    require_single,
    shape_of,
)
from loopwise.ops.windows import SlidingWindow, sliding_windows

UINT8 = np.dtype(np.uint8)


def _is_single(shape: Shape) -> bool:
    return all(size == 1 for size in shape)


def _quantized(steps: Scalar, zero: Scalar | None, dtype: DType) -> Scalar:
    """Rounds to even, shifts and saturates. NaN becomes the lowest number, as in ONNX Runtime."""
    zero, limits = zero or Const(0, dtype), np.iinfo(dtype)
    low, high = (
        bound - zero.value if isinstance(zero, Const) else bound - zero.to(steps.dtype)
        for bound in (limits.min, limits.max)
    )
    # A sum in which the last bit is worth 1 rounds, and its low bits are then the integer.
    anchor = 1.5 * 2.0 ** np.finfo(steps.dtype).nmant
    total = minimum(select(steps > low, steps, low), high) + anchor
    bits = total.bits_as(INT32 if steps.dtype == FLOAT32 else INT64)
    return (bits if _equals(zero, 0) else bits + zero.to(bits.dtype)).to(dtype)


def _equals(x: Scalar, number: int) -> bool:
    return isinstance(x, Const) and x.value == number


def _rounded_to(x: Scalar, dtype: DType) -> Scalar:
    """`x` at the precision of `dtype`, in a type that is fit for arithmetic."""
    return x.to(dtype).to(FLOAT32 if dtype == np.float16 else dtype)


class Scaling(Op):
    """Has one scale and zero point for the tensor, for each place on an axis, or for each block."""

    def infer(self, node: Node) -> Types:
        shape = node.input(0).shape
        for value in node.inputs[1:] if shape is not None else ():
            if shape is not None and value and value.shape and not _is_single(value.shape):
                axis, block = axis_index(node.get("axis", 1), len(shape)), node.get("block_size", 0)
                require(block >= 0, "its block size is negative")
                blocks = views.replaced(shape, axis, dims.ceil_div(shape[axis], block or 1))
                if dims.static(value.shape) is not None or node.context.assumptions:
                    require_shape(node, value, blocks if block else (shape[axis],))
        return TensorType(self.result_dtypes(node)[0], shape)

    def axis_labels(self, node: Node) -> AxisLabels:
        axes = range(rank_of(node.input(0))) if node.get("block_size") else [node.get("axis", 1)]
        return mixing(node, [] if node.input(1).shape in ((), (1,)) else axes, "scales")

    @staticmethod
    def parameter(node: Node, tensor: Tensor, at: Position) -> Scalar:
        if _is_single(tensor.shape):
            return tensor[(0,) * tensor.rank]
        axis, block = node.get("axis", 1) % len(at), node.get("block_size", 0)
        return tensor[views.replaced(at, axis, at[axis] // block) if block else (at[axis],)]


@operator()
class QuantizeLinear(Scaling):
    def result_dtypes(self, node: Node) -> list[DType | None]:
        zero = node.optional(2)
        return [zero.dtype if zero else DTYPE_OF_CODE.get(node.get("output_dtype") or 2)]

    def lower(
        self, node: Node, build: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None
    ) -> Tensors:
        code, dtype = node.get("precision"), node.outputs[0].dtype
        precision = DTYPE_OF_CODE.get(code) if code else scale.dtype
        if precision is None or dtype is None:
            raise UnsupportedError(
                f"Cannot compile {node}: it divides in a number type that NumPy lacks.\n  "
                "Export it with a precision of float16 or float32."
            )
        real = precision if precision.kind == "f" else FLOAT64

        def element(at: Position) -> Scalar:
            steps, unit = (_rounded_to(v, real) for v in (x[at], self.parameter(node, scale, at)))
            steps = steps if _equals(unit, 1) else steps / unit
            shift = self.parameter(node, zero, at) if zero else None
            return _quantized(_rounded_to(steps, real), shift, dtype)

        return build.compute(x.shape, element)


@operator()
class DequantizeLinear(Scaling):
    def result_dtypes(self, node: Node) -> list[DType | None]:
        code = node.get("output_dtype")
        return [DTYPE_OF_CODE.get(code) if code else node.input(1).dtype]

    def lower(
        self, node: Node, build: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None
    ) -> Tensors:
        dtype = require_native_type(node.outputs[0], node)

        def element(at: Position) -> Scalar:
            steps = x[at].to(INT32)
            steps = steps - self.parameter(node, zero, at).to(INT32) if zero else steps
            return (steps.to(FLOAT32) * self.parameter(node, scale, at).to(FLOAT32)).to(dtype)

        return build.compute(x.shape, element)


@operator()
class DynamicQuantizeLinear(Op):
    def result_dtypes(self, node: Node) -> list[DType]:
        return [UINT8, FLOAT32, UINT8]

    def infer(self, node: Node) -> Types:
        shapes = (node.input(0).shape, (), ())
        return list(map(TensorType, self.result_dtypes(node), shapes))

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        low = build.compute((), lambda _: minimum(fold("min", x.shape, x.__getitem__), 0))[()]
        high = build.compute((), lambda _: maximum(fold("max", x.shape, x.__getitem__), 0))[()]
        scale = build.compute((), lambda _: select(low.equals(high), 1, (high - low) / 255))
        zero = build.compute((), lambda _: _quantized(-low / scale[()], None, UINT8))
        y = build.compute(x.shape, lambda at: _quantized(x[at] / scale[()], zero[()], UINT8))
        return [y, scale, zero]


class IntegerProduct(Op):
    """Takes (x, w, x_zero, w_zero), or if it requantizes, three (tensor, scale, zero) in a row."""

    @staticmethod
    def requantizes(node: Node) -> bool:
        return node.op_type.startswith("QLinear")

    def sides(self, node: Node) -> list[tuple[int, int | None, int]]:
        """For each factor, the slots of itself, its scale and its zero point."""
        return [(0, 1, 2), (3, 4, 5)] if self.requantizes(node) else [(0, None, 2), (1, None, 3)]

    def factors(self, node: Node) -> list[Value]:
        return [node.input(slot) for slot, _, _ in self.sides(node)]

    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [node.input(7).dtype if self.requantizes(node) else INT32]

    def require_single(self, node: Node, *slots: int | None) -> None:
        require_single(node, *(node.optional(slot) for slot in slots if slot is not None))

    @staticmethod
    def requantized(build: Builder, sums: Tensor, scales: list[Tensor], zero: Tensor) -> Tensor:
        """`scales` are those of the two factors and of the result."""

        def ratio(at: Position) -> Scalar:
            left, right, result = (broadcast_at(scale, at).to(FLOAT32) for scale in scales)
            return left * right / result

        def element(at: Position) -> Scalar:
            steps = sums[at].to(FLOAT32) * broadcast_at(ratios, at)
            return _quantized(steps, zero[(0,) * zero.rank], zero.dtype)

        spans = (
            any(axis >= -scale.rank and scale.shape[axis] != 1 for scale in scales)
            for axis in range(-sums.rank, 0)
        )
        shape = tuple(
            size if spanned else 1 for size, spanned in zip(sums.shape, spans, strict=True)
        )
        ratios = build.compute(shape, ratio)
        return build.compute(sums.shape, element)


def _placed(parameter: Tensor, trailing: int) -> Tensor:
    """One number as a scalar, and a vector with `trailing` axes after it."""
    if _is_single(parameter.shape):
        return view((), lambda _: parameter[(0,) * parameter.rank])
    if parameter.rank > 1:
        return parameter
    return view((*parameter.shape, *[1] * trailing), lambda at: parameter[at[:1]])


@operator("MatMulInteger", "QLinearMatMul")
class IntegerMatMul(IntegerProduct):
    """The left factor may have parameters for each row, and the right one for each column."""

    def infer(self, node: Node) -> Types:
        left, right = (shape_of(value, at_least=1) for value in self.factors(node))
        agree(node, left[-1], right[-min(len(right), 2)], "the sizes that it sums over")
        columns = right[-1:] if len(right) > 1 else ()
        layouts = ((left[-2:-1], (*left[:-1], 1)), (columns, (*right[:-2], 1, *columns)))
        for (_, *slots), (vector, stack) in zip(self.sides(node), layouts, strict=True):
            for value in (node.optional(slot) for slot in slots if slot is not None):
                if value and dims.static(value.shape) != (1,) * (value.rank or 0):
                    require_broadcast_to(node, value, vector if value.rank == 1 else stack)
        self.require_single(node, 6, 7)
        batch = broadcast(node, [left[:-2], right[:-2]])
        return TensorType(self.result_dtypes(node)[0], (*batch, *left[-2:-1], *columns))

    def axis_labels(self, node: Node) -> AxisLabels:
        """An axis along which the scales or zero points differ counts as mixed."""
        labels, mixed = product_labels(*self.factors(node)), set[Hashable]()
        operands: list[Sequence[Hashable]] = [()] * len(node.inputs)
        sides = zip(self.sides(node), labels.operands, ("row", "column"), strict=True)
        for (factor, *slots), own, vector in sides:
            operands[factor] = own
            for value in filter(None, (node.optional(slot) for slot in slots if slot)):
                axes = [vector] if value.rank == 1 else own[::-1]
                pairs = zip(axes, shape_of(value)[::-1], strict=False)
                mixed.update(label for label, size in pairs if size != 1)
        operands = [[None if label in mixed else label for label in own] for own in operands]
        return labels._replace(operands=operands)

    def lower(self, node: Node, build: Builder, *given: Any) -> Tensors:
        operands: list[Any] = [*given, None, None]
        matrices, zeros, scales = [], [], []
        for is_left, (slot, scale, zero) in zip((1, 0), self.sides(node), strict=True):
            x = operands[slot]
            if x.rank == 1:
                x = views.reshape(build, x, (1, *x.shape) if is_left else (*x.shape, 1))
            matrices.append(x)
            zeros.append(operands[zero] and _placed(operands[zero], is_left))
            scales += [] if scale is None else [_placed(operands[scale], is_left)]
        y = byte_matrix_product(node, build, matrices, zeros)
        if scales:
            y = self.requantized(build, y, [*scales, _placed(operands[6], 0)], operands[7])
        return views.reshape(build, y, shape_of(node.outputs[0]))


@operator("ConvInteger", "QLinearConv")
class IntegerConv(IntegerProduct):
    """The weights may have parameters for each filter."""

    def windows(self, node: Node) -> list[SlidingWindow]:
        shape, weights = convolution_shapes(node, self.sides(node)[1][0])
        agree(node, shape[1], weights[1] * node.get("group"), "its input's and weights' channels")
        return sliding_windows(node, shape[2:], weights[2:])

    def infer(self, node: Node) -> Types:
        spatial = [window.outputs for window in self.windows(node)]
        (batch, *_), (filters, *_) = map(shape_of, self.factors(node))
        (_, *of_input), (_, *of_weights) = self.sides(node)
        self.require_single(node, *of_input, 6, 7)
        for slot in of_weights:
            require_broadcast_to(node, None if slot is None else node.optional(slot), (filters,))
        require_shape(node, node.optional(8), (filters,))
        return TensorType(self.result_dtypes(node)[0], (batch, filters, *spatial))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing_all_but_batch(node)

    def lower(self, node: Node, build: Builder, *given: Any) -> Tensors:
        operands: list[Any] = [*given, None, None]
        rank = operands[0].rank
        factors = [operands[slot] for slot, _, _ in self.sides(node)]
        zeros = [operands[slot] for _, _, slot in self.sides(node)]
        placed = [zero and _placed(zero, rank - 2) for zero in zeros]
        sums = byte_convolution(build, factors, placed, self.windows(node), node.get("group"))
        if not self.requantizes(node):
            return sums
        bias = operands[8]
        y = build.compute(sums.shape, lambda at: sums[at] + bias[at[1:2]]) if bias else sums
        scales = [_placed(operands[slot], rank - 2) for slot in (1, 4, 6)]
        return self.requantized(build, y, scales, operands[7])
