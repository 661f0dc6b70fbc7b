"""Matrix products."""

from typing import Any

import numpy as np

from loopwise.graph import Array, Dim, Node, TensorType, Value, dims
from loopwise.graph.types import FLOAT64, INT32
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.reductions import contract
from loopwise.kernel.scalar import Apply, Scalar, maximum
from loopwise.kernel.tensors import Computed, Load, Position, Tensor
from loopwise.kernel.views import broadcast_at
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.block_products import block_product
from loopwise.ops.fourier_bases import analyse, find_basis, synthesise
from loopwise.ops.labels import broadcast_labels
from loopwise.ops.operands import (
    agree,
    broadcast,
    rank_of,
    require_broadcast_to,
    shape_of,
    unknown_shape,
)
from loopwise.ops.reduction import converted, if_stable, widened
from loopwise.ops.rounded_products import rounded_factors
from loopwise.ops.words import Factors

_GEMM_OF_ANY_RANK = 29
_TWO_ONES = 0x3F803F80  # In bfloat16.


def operand(build: Builder, x: Tensor) -> Tensor:
    """`x` in the type that its products are summed in."""
    return converted(build, x, widened(x).dtype)


def matrix_product(node: Node, build: Builder, left: Tensor, right: Tensor) -> Tensor:
    """The product of two stacks of matrices, whose leading axes broadcast."""
    if right.rank == 2 and (basis := find_basis(build, views.transpose(build, right, (1, 0)))):
        return analyse(build, left, basis)
    if right.rank == 2 and (basis := find_basis(build, right, is_inverse=True)):
        return synthesise(build, left, basis)
    return multiply(node, build, _matrix_factors(node, build, left, right))


def _matrix_factors(node: Node, build: Builder, left: Tensor, right: Tensor) -> Factors:
    batch = broadcast(node, [left.shape[:-2], right.shape[:-2]])

    def repeats(x: Tensor) -> Dim:
        own = (1,) * (len(batch) + 2 - x.rank) + x.shape[:-2]
        return dims.product(whole for whole, size in zip(batch, own, strict=True) if size == 1)

    uses = repeats(left) * right.shape[-1], repeats(right) * left.shape[-2]
    return rounded_factors(build, (left, right), (left.rank - 1, right.rank - 2), uses)


def multiply(node: Node, build: Builder, factors: Factors) -> Tensor:
    """A product of stacks of matrices, by the plain sum."""
    left, right, product = factors

    def element(at: Position) -> Scalar:
        *stack, row, column = at
        return contract(
            left.shape[-1:],
            lambda k: (
                broadcast_at(left, (*stack, row, *k)),
                broadcast_at(right, (*stack, *k, column)),
            ),
            product,
        )

    batch = broadcast(node, [left.shape[:-2], right.shape[:-2]])
    return build.compute((*batch, left.shape[-2], right.shape[-1]), element)


def _averaged(node: Node, build: Builder, powers: Tensor, scales: Tensor, right: Tensor) -> Tensor:
    """The product of a Softmax, given as `powers` times `scales`, and `right`."""
    factors = _matrix_factors(node, build, powers, right)
    sums = multiply(node, build, factors)
    if factors.product != "fma":
        # The rounded powers then add up to 1, and nothing needs the others any more.
        ones = filled((factors.left.shape[-1], 1), _TWO_ONES, INT32)
        totals = multiply(node, build, factors._replace(right=ones))
        scales = build.compute(totals.shape, lambda at: 1 / maximum(totals[at], 1))
    return build.compute(sums.shape, lambda at: sums[at] * broadcast_at(scales, at))


def _unnormalised(node: Node, left: Tensor) -> tuple[Tensor, Tensor | None]:
    """A Softmax as its powers and the scale of each row, which the product can take instead."""
    source = node.input(0).producer
    if (
        source
        and source.op_type == "Softmax"
        and type(left) is Computed
        and isinstance(left.body, Apply)
    ):
        factors = [arg.tensor for arg in left.body.args if isinstance(arg, Load)]
        if left.body.op == "mul" and [each.shape for each in factors] == [
            left.shape,
            (*left.shape[:-1], 1),
        ]:
            return factors[0], factors[1]
    return left, None


def product_labels(left: Value, right: Value) -> AxisLabels:
    """The labels of a matrix product, whose factors may be vectors or stacks of matrices."""
    first, second = rank_of(left) - 2, rank_of(right) - 2
    rows, columns = ["row"] * (first >= 0), ["column"] * (second >= 0)
    factors = [[*range(-first, 0), *rows, "sum"], [*range(-second, 0), "sum", *columns]]
    return AxisLabels(factors, [[*range(-max(first, second), 0), *rows, *columns]], "sums")


@operator()
class MatMul(Op):
    def infer(self, node: Node) -> Types:
        left, right = (shape_of(node.input(slot), at_least=1) for slot in range(2))
        agree(node, left[-1], right[-min(len(right), 2)], "the sizes that it sums over")
        batch = broadcast(node, [left[:-2], right[:-2]])
        columns = right[-1:] if len(right) > 1 else ()
        return TensorType(node.input(0).dtype, (*batch, *left[-2:-1], *columns))

    def axis_labels(self, node: Node) -> AxisLabels:
        return product_labels(node.input(0), node.input(1))

    def evaluate(self, node: Node, left: Array, right: Array) -> Arrays:
        return if_stable(np.matmul, left, right)

    def lower(self, node: Node, build: Builder, left: Tensor, right: Tensor) -> Tensors:
        rows = views.reshape(build, left, (1, *left.shape)) if left.rank == 1 else left
        columns = views.reshape(build, right, (*right.shape, 1)) if right.rank == 1 else right
        if product := block_product(build, rows, node.input(1), is_transposed=False):
            return views.reshape(build, product, shape_of(node.outputs[0]))
        rows, scales = _unnormalised(node, rows)
        rows, columns = operand(build, rows), operand(build, columns)
        if scales:
            product = _averaged(node, build, rows, scales, columns)
        else:
            product = matrix_product(node, build, rows, columns)
        return views.reshape(
            build, converted(build, product, left.dtype), shape_of(node.outputs[0])
        )


@operator()
class Gemm(Op):
    def infer(self, node: Node) -> Types:
        first, second = node.input(0), node.input(1)
        if node.version >= _GEMM_OF_ANY_RANK:
            left = shape_of(first, at_least=1)
        else:
            left = unknown_shape(2) if first.shape is None else shape_of(first, 2)
        right = unknown_shape(2) if second.shape is None else shape_of(second, 2)
        left = (*left[:-2], *left[-2:][::-1]) if node.get("transA") else left
        right = right[::-1] if node.get("transB") else right
        agree(node, left[-1], right[0], "the sizes that it sums over")
        require_broadcast_to(node, node.optional(2), (*left[:-1], right[1]))
        return TensorType(first.dtype, (*left[:-1], right[1]))

    def axis_labels(self, node: Node) -> AxisLabels | None:
        if rank_of(node.input(0)) != 2:
            return None
        left = [0, "sum"][:: -1 if node.get("transA") else 1]
        right = ["sum", 1][:: -1 if node.get("transB") else 1]
        return AxisLabels([left, right, broadcast_labels(node.optional(2), 2)], [range(2)], "sums")

    def evaluate(self, node: Node, left: Array, right: Array, bias: Array | None = None) -> Arrays:
        if left.dtype.kind != "f":
            return None

        def compute(rows: Array, columns: Array, *addends: Array) -> Any:
            product = rows @ columns * node.get("alpha")
            return sum((addend * node.get("beta") for addend in addends), product)

        rows = left.swapaxes(-1, -2) if node.get("transA") and left.ndim > 1 else left
        addends = [] if bias is None or node.get("beta") == 0 else [bias]
        return if_stable(compute, rows, right.T if node.get("transB") else right, *addends)

    def lower(
        self, node: Node, build: Builder, left: Tensor, right: Tensor, bias: Tensor | None = None
    ) -> Tensors:
        rows = left
        if left.rank == 1:
            rows = views.reshape(build, left, (1, *left.shape))
        elif node.get("transA"):
            rows = views.transpose(
                build, left, (*range(left.rank - 2), left.rank - 1, left.rank - 2)
            )
        columns = views.transpose(build, right, (1, 0)) if node.get("transB") else right
        product = block_product(build, rows, node.input(1), bool(node.get("transB")))
        product = product or matrix_product(
            node, build, operand(build, rows), operand(build, columns)
        )
        product = views.reshape(build, product, shape_of(node.outputs[0]))
        alpha, beta = node.get("alpha"), node.get("beta")
        is_exact = product.dtype.kind == "f" or alpha % 1 == beta % 1 == 0
        dtype = product.dtype if is_exact else FLOAT64

        def scaled(x: Scalar, factor: float) -> Scalar:
            return x.to(dtype) if factor == 1 else x.to(dtype) * factor

        def element(at: Position) -> Scalar:
            result = scaled(product[at], alpha)
            if bias and beta != 0:
                result += scaled(broadcast_at(bias, at), beta)
            return result.to(left.dtype)

        return build.compute(product.shape, element)
