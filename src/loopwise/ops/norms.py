"""Operators built on the Lp norm: of a window, of an axis, or of neighbouring channels."""

import math

import numpy as np

from loopwise import limits
from loopwise.graph import Array, Node
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.reductions import fold
from loopwise.kernel.scalar import Const, Scalar, apply, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.kernel.views import broadcast_at
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.labels import mixing
from loopwise.ops.operands import axis_index, require, shape_of
from loopwise.ops.pooling import Pool, fold_window
from loopwise.ops.reduction import Reduction, reduce_axes, widened
from loopwise.ops.windows import WindowReader


def _order(node: Node) -> int:
    require(node.get("p") > 0, "its p must be positive")
    return int(node.get("p"))


def _power(x: Scalar, p: int) -> Scalar:
    return abs(x) if p == 1 else x * x if p == 2 else apply("pow", abs(x), p)


def _root(x: Scalar, p: int) -> Scalar:
    return x if p == 1 else apply("sqrt", x) if p == 2 else apply("pow", x, 1 / p)


@operator()
class LpPool(Pool):
    def infer(self, node: Node) -> Types:
        _order(node)
        return super().infer(node)

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        p, wide = _order(node), widened(x)
        powers = build.compute(x.shape, lambda at: _power(wide[at], p))
        reader = WindowReader(build, powers, self.windows(node), Const(0, wide.dtype))
        return build.compute(
            shape_of(node.outputs[0]),
            lambda at: _root(fold_window(reader, "add", at), p).to(x.dtype),
        )


@operator()
class GlobalLpPool(Reduction):
    def infer(self, node: Node) -> Types:
        _order(node)
        return super().infer(node)

    def compute(self, node: Node, x: Array) -> Array:
        p = _order(node)
        return np.asarray((abs(x) ** p).sum(self.axes(node)) ** (1 / p))

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Tensor) -> Tensors:
        p, wide = _order(node), widened(x)
        sums = reduce_axes(build, "add", x.shape, self.axes(node), lambda at: _power(wide[at], p))
        return build.compute(sums.shape, lambda at: _root(sums[at], p).to(x.dtype))


@operator()
class LpNormalization(Op):
    def infer(self, node: Node) -> Types:
        _order(node)
        if node.input(0).shape is not None:
            axis_index(node.get("axis"), len(shape_of(node.input(0))))
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [node.get("axis")], "works on")

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        p, axes, wide = _order(node), (node.get("axis") % x.rank,), widened(x)
        peak = reduce_axes(build, "max", x.shape, axes, lambda at: abs(wide[at]))
        # Measured in units of the largest element, no power overflows or vanishes.
        unit = build.compute(
            peak.shape, lambda at: select((peak[at] > 0) & (peak[at] < math.inf), peak[at], 1)
        )
        scaled = build.compute(x.shape, lambda at: wide[at] / broadcast_at(unit, at))
        sums = reduce_axes(build, "add", x.shape, axes, lambda at: _power(scaled[at], p))
        norm = build.compute(
            sums.shape, lambda at: select(sums[at].equals(0), 1, _root(sums[at], p))
        )
        return build.compute(x.shape, lambda at: (scaled[at] / broadcast_at(norm, at)).to(x.dtype))


@operator("LRN")
class LocalResponse(Op):
    def infer(self, node: Node) -> Types:
        require(node.get("size") > 0, "its size must be positive")
        limits.WINDOW.check(node, node.get("size"))
        shape_of(node.input(0), at_least=2)
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [1], "normalizes")

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        size, wide = node.get("size"), widened(x)
        margins = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
        squares = build.compute(x.shape, lambda at: _power(wide[at], 2))
        padded = views.pad(build, squares, margins, Const(0, wide.dtype))

        def element(at: Position) -> Scalar:
            energy = fold("add", (size,), lambda k: padded[at[0], at[1] + k[0], *at[2:]])
            level = energy * (node.get("alpha") / size) + node.get("bias")
            return (wide[at] / apply("pow", level, node.get("beta"))).to(x.dtype)

        return build.compute(x.shape, element)
