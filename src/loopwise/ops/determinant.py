"""The determinant, by Gaussian elimination with partial pivoting."""

from collections.abc import Sequence

from loopwise.graph import Dim, Node, TensorType
from loopwise.graph.types import FLOAT64, INT64
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.reductions import fold
from loopwise.kernel.scalar import Scalar, as_scalar, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.ops.base import Op, Tensors, Types, operator
from loopwise.ops.operands import agree, shape_of
from loopwise.ops.reduction import converted


@operator()
class Det(Op):
    def infer(self, node: Node) -> Types:
        *batch, rows, columns = shape_of(node.input(0), at_least=2)
        agree(node, rows, columns, "the sides of its matrices")
        return TensorType(node.input(0).dtype, tuple(batch))

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        batch, size = x.shape[:-2], x.shape[-2]

        def eliminate(step: Dim, old: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            matrix, now = build.addressable(old[0]), as_scalar(step, INT64)

            def height(at: Position, row: Dim) -> Scalar:
                return select(as_scalar(row) < now, -1, abs(matrix[*at, row, step]))

            def pivot_row(at: Position) -> Scalar:
                def candidate(k: Position) -> Scalar:
                    return select(height(at, k[0]).equals(peak[at]), as_scalar(k[0]), now)

                return fold("max", (size,), candidate)

            def swapped(at: Position) -> Scalar:
                row, pivot = as_scalar(at[-2]), chosen[at[:-2]]
                source = select(row.equals(now), pivot, select(row.equals(pivot), now, row))
                return Load(matrix, (*at[:-2], source, at[-1]))

            def reduced(at: Position) -> Scalar:
                *stack, row, column = at
                pivot = ready[*stack, step, step]
                factor = ready[*stack, row, step] / select(pivot.equals(0), 1, pivot)
                return ready[at] - factor * ready[*stack, step, column]

            def product(at: Position) -> Scalar:
                pivot = ready[*at, step, step]
                return old[1][at] * select(chosen[at].equals(now), pivot, -pivot)

            peak = build.compute(batch, lambda at: fold("max", (size,), lambda k: height(at, k[0])))
            chosen = build.compute(batch, pivot_row)
            ready = build.compute(x.shape, swapped)
            return [build.compute(x.shape, reduced), build.compute(batch, product)], []

        ones = filled(batch, 1, FLOAT64)
        if size == 0:
            return converted(build, ones, x.dtype)
        last = build.loop(size, [converted(build, x, FLOAT64), ones], eliminate)[0]
        return converted(build, last[1], x.dtype)
