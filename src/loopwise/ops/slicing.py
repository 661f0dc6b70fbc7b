"""Operators that cut tensors apart, join them, or add margins."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from loopwise.graph import Array, Dim, Node, Shape, Symbol, TensorType, dims
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.scalar import Const
from loopwise.kernel.tensors import Tensor
from loopwise.kernel.views import replaced
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, Undetermined, operator
from loopwise.ops.labels import mixing
from loopwise.ops.operands import (
    agree,
    axis_index,
    axis_indexes,
    dim_list,
    int_list,
    require,
    require_order,
    require_single,
    shape_of,
    unknown_shape,
)

_BEYOND_ANY_SIZE = 1 << 60


class AxisCut(NamedTuple):
    """The elements that a slice takes along one axis."""

    axis: int
    first: Dim
    length: Dim
    step: int


@operator()
class Slice(Op):
    moves_data = True
    static_operands = (1, 2, 3, 4)

    @staticmethod
    def spans(node: Node) -> list[AxisCut]:
        shape = shape_of(node.input(0))
        starts, ends = dim_list(node, "starts", 1) or (), dim_list(node, "ends", 2) or ()
        axes = axis_indexes(int_list(node, "axes", 3) or range(len(starts)), len(shape))
        steps = int_list(node, "steps", 4) or (1,) * len(starts)
        require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
        require(all(steps), "it has a step of 0")
        return [
            _span(node, axis, shape[axis], start, end, step)
            for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
        ]

    def infer(self, node: Node) -> Types:
        x = node.input(0)
        shape = list(shape_of(x))
        try:
            for span in self.spans(node):
                shape[span.axis] = span.length
        except Undetermined:
            axes = node.optional(3)
            named = axes.array.tolist() if axes and axes.array is not None else range(len(shape))
            for axis in axis_indexes(np.ravel(named).tolist(), len(shape)):
                shape[axis] = Symbol()
        return TensorType(x.dtype, tuple(shape))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [span.axis for span in self.spans(node)])

    def evaluate(self, node: Node, x: Array, *_: Any) -> Arrays:
        for axis, first, length, step in self.spans(node):
            x = x[(slice(None),) * axis + (slice(first, None, step),)]
            x = x[(slice(None),) * axis + (slice(length),)]
        return x

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Any) -> Tensors:
        for span in self.spans(node):
            x = views.cut(build, x, *span[:3], span.step if span.length != 1 else 1)
        return x


def _span(node: Node, axis: int, size: Dim, start: Dim, end: Dim, step: int) -> AxisCut:
    assumptions = node.context.assumptions

    def clamp(position: Dim, low: int, high: Dim) -> Dim:
        if isinstance(position, int) and abs(position) >= _BEYOND_ANY_SIZE:
            return high if position > 0 else low
        # The first or last element then has the size 1, which may broadcast.
        is_edge = step > 0 and assumptions and (end == 1 or start == -1)
        if is_edge and position in (1, -1) and node.context.at_most(1, size):
            return 1 if position == 1 else size - 1
        if assumptions and assumptions.slices_fit and dims.symbols(position):
            if assumptions.add(position, high - position):
                return position
            if assumptions.add(-1 - position, position + size - low):
                return position + size
        if node.context.at_most(0, position):
            return position if position == 0 and high == size else dims.minimum(position, high)
        if node.context.at_most(position, -1):
            return dims.maximum(position + size, low)
        raise Undetermined

    if isinstance(size, int) and size == 0:
        return AxisCut(axis, 0, 0, 1)
    if window := step == 1 and assumptions and assumptions.window(size, start, end):
        return AxisCut(axis, window[0], window[1] - window[0], 1)
    if step > 0:
        first, stop = clamp(start, 0, size), clamp(end, 0, size)
        reach = stop - first
    else:
        first, stop = clamp(start, 0, size - 1), clamp(end, -1, size - 1)
        reach = dims.minimum(first - stop, size)
    is_size = reach == size or (node.context.assumptions is None and reach in node.context.sizes)
    is_size = is_size or bool(assumptions and assumptions.slices_fit and assumptions.add(reach))
    reach = reach if is_size else dims.maximum(reach, 0)
    return AxisCut(axis, first, dims.ceil_div(reach, abs(step)), step)


@operator()
class Split(Op):
    moves_data = True
    static_operands = (1,)

    @staticmethod
    def spans(node: Node) -> list[AxisCut]:
        shape = shape_of(node.input(0))
        axis, count = axis_index(node.get("axis"), len(shape)), len(node.outputs)
        size, lengths = shape[axis], dim_list(node, "split", 1)
        if not lengths and node.version >= 18:
            require(node.get("num_outputs") == count, "num_outputs is not its number of outputs")
            most = dims.ceil_div(size, count)
            lengths = (*[most] * (count - 1), size - most * (count - 1))
        lengths = lengths or (size // count,) * count
        require(len(lengths) == count, "it needs one length for each output")
        agree(node, dims.total(lengths), size, "the lengths of the parts and of the whole")
        firsts = accumulate(lengths[:-1], initial=0)
        return [AxisCut(axis, *pair, 1) for pair in zip(firsts, lengths, strict=True)]

    def infer(self, node: Node) -> Types:
        x = node.input(0)
        shape, lengths = shape_of(x), node.optional(1)
        if lengths and lengths.content is None and lengths.weights is None:
            axis = axis_index(node.get("axis"), len(shape))
            return [TensorType(x.dtype, replaced(shape, axis, Symbol())) for _ in node.outputs]
        return [TensorType(x.dtype, replaced(shape, s.axis, s.length)) for s in self.spans(node)]

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [node.get("axis")], "works on")

    def evaluate(self, node: Node, x: Array, *_: Any) -> Arrays:
        spans = self.spans(node)
        return np.split(x, dims.static(span.first for span in spans[1:]) or [], spans[0].axis)

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Any) -> Tensors:
        return [views.cut(build, x, *span) for span in self.spans(node)]


@operator()
class Concat(Op):
    moves_data = True

    def infer(self, node: Node) -> Types:
        values = [value for value in node.inputs if value]
        shape = shape_of(values[0])
        axis = axis_index(node.get("axis"), len(shape))
        for value in values[1:]:
            pairs = enumerate(zip(shape, shape_of(value, len(shape)), strict=True))
            shape = tuple(
                a + b if at == axis else a if a == b else agree(node, a, b, f"sizes on axis {at}")
                for at, (a, b) in pairs
            )
        return TensorType(values[0].dtype, shape)

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [node.get("axis")], "joins", operands=len(node.inputs))

    def evaluate(self, node: Node, *parts: Array) -> Arrays:
        return np.concatenate(parts, node.get("axis"))

    def lower(self, node: Node, build: Builder, *parts: Tensor) -> Tensors:
        return views.concatenate(build, parts, node.get("axis") % parts[0].rank)


@operator()
class Pad(Op):
    static_operands = (1, 3)

    @staticmethod
    def margins(node: Node) -> list[tuple[Dim, Dim]]:
        """What is added before and after each axis. A negative margin removes elements."""
        rank = len(shape_of(node.input(0)))
        pads = dim_list(node, "pads", 1) or ()
        named = int_list(node, "axes", 3)
        axes = axis_indexes(range(rank) if named is None else named, rank)
        require(len(pads) == 2 * len(axes), "it needs two margins for each axis")
        margins: list[tuple[Dim, Dim]] = [(0, 0)] * rank
        for position, axis in enumerate(axes):
            margins[axis] = pads[position], pads[position + len(axes)]
        return margins

    def infer(self, node: Node) -> Types:
        x, mode, fill = node.input(0), node.get("mode"), node.optional(2)
        require(mode in ("constant", "reflect", "edge", "wrap"), f'it has no mode "{mode}"')
        require_single(node, fill)
        try:
            margins = self.margins(node)
        except Undetermined:
            return TensorType(x.dtype, unknown_shape(len(shape_of(x))))
        shape: Shape = ()
        for size, (before, after) in zip(shape_of(x), margins, strict=True):
            kept = size + dims.minimum(before, 0) + dims.minimum(after, 0)
            copies = not (dims.at_most(before, 0) and dims.at_most(after, 0))
            if mode != "constant":
                require_order(node, int(copies), kept, "too few elements are left to pad")
            shape += (size + before + after,)
        return TensorType(x.dtype, shape)

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [at for at, pair in enumerate(self.margins(node)) if pair != (0, 0)])

    def evaluate(self, node: Node, x: Array, _: Any = None, fill: Any = None, *__: Any) -> Arrays:
        margins = np.array(self.margins(node), np.int64).reshape(-1, 2)
        if node.get("mode") != "constant" or (margins < 0).any() or not x.ndim:
            return None
        number = node.get("value", 0) if fill is None else fill.reshape(())
        return np.pad(x, margins, constant_values=number)

    def lower(
        self, node: Node, build: Builder, x: Tensor, _: Any = None, fill: Any = None, *__: Any
    ) -> Tensors:
        margins: list[tuple[Dim, Dim]] = []
        crops = []
        for margin in self.margins(node):
            before, after = (
                n if node.context.at_most(0, n) else _cropping(node, n) for n in margin
            )
            margins.append((before, after))
            crops.append((before - margin[0], after - margin[1]))

        def cropped(y: Tensor) -> Tensor:
            for axis, (first, last) in enumerate(crops):
                y = views.cut(build, y, axis, first, y.shape[axis] - first - last)
            return y

        if node.get("mode") == "constant":
            number = fill[(0,) * fill.rank] if fill else Const(node.get("value", 0), x.dtype)
            return cropped(views.pad(build, x, margins, number))
        x = cropped(x)
        for axis, (before, after) in enumerate(margins):
            if (before, after) != (0, 0):
                head = _copied_margin(node, x, axis, -before, before, is_before=True)
                tail = _copied_margin(node, x, axis, x.shape[axis], after, is_before=False)
                x = views.concatenate(build, [head, x, tail], axis)
        return x


def _cropping(node: Node, margin: Dim) -> int:
    """What a margin adds if it is not positive: nothing."""
    if not node.context.at_most(margin, 0):
        raise Undetermined
    return 0


def _copied_margin(
    node: Node, x: Tensor, axis: int, first: Dim, length: Dim, *, is_before: bool
) -> Tensor:
    size, mode = x.shape[axis], node.get("mode")

    def source(position: Dim) -> Dim:
        if mode == "edge" or size == 1:
            return 0 if is_before else size - 1
        if mode == "wrap":
            return position % size
        if node.context.at_most(length + 1, size):
            return -position if is_before else 2 * (size - 1) - position
        if not node.context.at_most(2, size):
            raise Undetermined
        phase = position % (2 * size - 2)
        return dims.minimum(phase, 2 * size - 2 - phase)

    shape = replaced(x.shape, axis, length)
    return view(shape, lambda at: x[replaced(at, axis, source(at[axis] + first))])
