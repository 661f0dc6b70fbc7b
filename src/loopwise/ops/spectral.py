"""The discrete Fourier transform, and the mel filter bank that usually follows it."""

import math
from typing import Any

import numpy as np

from loopwise import limits
from loopwise.graph import Array, Dim, DType, Node, TensorType, dims
from loopwise.graph.types import DTYPE_OF_CODE, FLOAT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, constant
from loopwise.kernel.scalar import Const, Scalar, as_scalar
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, Undetermined, operator
from loopwise.ops.fft import fourier
from loopwise.ops.labels import mixing
from loopwise.ops.matmul import operand
from loopwise.ops.open_fft import open_fourier
from loopwise.ops.operands import axis_index, dim_list, int_list, require, require_order, shape_of
from loopwise.ops.reduction import converted


@operator("DFT")
class Fourier(Op):
    static_operands = (1, 2)

    @staticmethod
    def geometry(node: Node) -> tuple[int, Dim]:
        """The axis, and the length of the whole transform."""
        shape = shape_of(node.input(0), at_least=2)
        axes = int_list(node, "", 2) or (node.get("axis", -2),)
        axis = axis_index(axes[0], len(shape))
        require(axis < len(shape) - 1, "its axis is that of the real and imaginary parts")
        is_half = node.get("onesided") and node.get("inverse")
        lengths = dim_list(node, "", 1) or (2 * (shape[axis] - 1) if is_half else shape[axis],)
        require(len(axes) == len(lengths) == 1, "its axis and its length must be numbers")
        require_order(node, 1, lengths[0], "its length must be positive")
        return axis, lengths[0]

    def infer(self, node: Node) -> Types:
        shape, (axis, length) = shape_of(node.input(0)), self.geometry(node)
        require_order(node, 1, shape[-1], "its signal must be real or complex")
        require_order(node, shape[-1], 2, "its signal must be real or complex")
        is_half, is_inverse = node.get("onesided"), node.get("inverse")
        bins = length // 2 + 1 if is_half and not is_inverse else length
        parts = 1 if is_half and is_inverse else 2
        return TensorType(node.input(0).dtype, (*views.replaced(shape[:-1], axis, bins), parts))

    def axis_labels(self, node: Node) -> AxisLabels:
        remedy = "Transform frames of a fixed size, or filter with a Conv or a recurrence"
        return mixing(node, [self.geometry(node)[0], -1], "transforms", remedy)

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Any) -> Tensors:
        (axis, length), shape = self.geometry(node), shape_of(node.outputs[0])
        if dims.static((x.shape[-1],)) is None:
            raise Undetermined
        is_real, sign, bins = shape[-1] == 1, 1 if node.get("inverse") else -1, shape[axis]
        most = length // 2 + 1 if is_real else length
        samples = dims.minimum(x.shape[axis], most)
        perm = [*(at for at in range(x.rank - 1) if at != axis), axis, x.rank - 1]
        z = views.transpose(build, views.cut(build, operand(build, x), axis, 0, samples), perm)
        if node.get("inverse"):
            z = _averaged(build, z, length, is_half=is_real)
        if not (isinstance(length, int) and isinstance(bins, int)):
            z = open_fourier(build, z, length, bins, sign)
        else:
            missing = 0 if isinstance(samples, int) else most - samples
            margins = [(0, missing if at == x.rank - 2 else 0) for at in range(x.rank)]
            z = fourier(build, views.pad(build, z, margins, Const(0, z.dtype)), length, bins, sign)
        z = converted(build, views.cut(build, z, x.rank - 1, 0, shape[-1]), x.dtype)
        return views.transpose(build, z, [perm.index(at) for at in range(x.rank)])


def _averaged(build: Builder, z: Tensor, length: Dim, *, is_half: bool) -> Tensor:
    """[..., bin, part] over `length`. In half a spectrum, a bin stands for its mirror image too."""

    def factor(at: Position) -> Scalar:
        is_doubled = ~(as_scalar(2 * at[0]) % as_scalar(length)).equals(0) & is_half
        return ((is_doubled.to(FLOAT64) + 1) / as_scalar(length, FLOAT64)).to(z.dtype)

    factors = build.compute(z.shape[-2:-1], factor)
    return build.compute(z.shape, lambda at: z[at] * factors[at[-2],])


@operator()
class MelWeightMatrix(Op):
    static_operands = (0, 1, 2, 3, 4)

    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [DTYPE_OF_CODE.get(node.get("output_datatype"))]

    @staticmethod
    def corners(node: Node) -> tuple[int, Array]:
        """The number of bins, and those at which the triangles start, peak and end."""
        given = [int_list(node, "", slot) or () for slot in range(3)]
        edges: list[Any] = [dim_list(node, "", slot) or () for slot in (3, 4)]
        require(all(len(each) == 1 for each in given + edges), "its inputs must be numbers")
        if any(isinstance(edge, dims.Expr) for (edge,) in edges):
            raise Undetermined
        (filters,), (length,), (rate,) = given
        require(min(filters, length, rate - 1) >= 0, "its sizes and its rate must be positive")
        limits.WINDOW.check(node, max(filters, length))
        is_inside = all(0 <= (length + 1) * edge // rate <= length // 2 for (edge,) in edges)
        require(is_inside, "its edges must lie between 0 and half of its sample rate")
        low, high = (math.log1p(edge / 700) for (edge,) in edges)
        hertz = 700 * np.expm1(low + np.arange(filters + 2) * (high - low) / (filters + 2))
        return length // 2 + 1, ((length + 1) * hertz // rate).astype(np.int64)

    def infer(self, node: Node) -> Types:
        bins, corners = self.corners(node)
        return TensorType(self.result_dtypes(node)[0], (bins, len(corners) - 2))

    def matrix(self, node: Node) -> Array:
        bins, corners = self.corners(node)
        at, start, peak, end = np.arange(bins)[:, None], corners[:-2], corners[1:-1], corners[2:]
        rising = (at - start) / np.maximum(peak - start, 1)
        falling = (end - at) / np.maximum(end - peak, 1)
        weights = np.where(at == peak, 1, np.where(at < peak, rising, falling).clip(0))
        return weights.astype(node.outputs[0].dtype)

    def evaluate(self, node: Node, *_: Array) -> Arrays:
        return self.matrix(node)

    def lower(self, node: Node, *_: Any) -> Tensors:
        return constant(self.matrix(node))
