"""Operators that move single elements or rows to and from positions that data gives."""

from loopwise.graph import Dim, Node, Shape, TensorType, dims
from loopwise.graph.types import INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.scalar import Scalar, as_scalar, maximum, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.indexing import checked_positions, require_reduction, scatter_updates
from loopwise.ops.labels import mixing
from loopwise.ops.operands import (
    agree,
    axis_index,
    dim_list,
    fixed,
    rank_of,
    require,
    require_order,
    require_shape,
    shape_of,
)
from loopwise.ops.windows import per_axis

Place = tuple[Dim | Scalar, ...]


def along(at: Position, axis: int, index: Scalar) -> Place:
    """`at`, with an index from data on one axis."""
    return (*at[:axis], index, *at[axis + 1 :])


def _require_within(node: Node, build: Builder, numbers: Tensor, most: Dim, slot: int) -> None:
    build.forbid(
        numbers.shape,
        lambda at: (numbers[at] < 0) | (numbers[at] > as_scalar(most)),
        f"{node} is given a position out of range: {node.input(slot)} holds one that is negative "
        "or reaches past the end.",
    )


def _element_axis(node: Node) -> int:
    """The axis that the indices choose on. On all others, they must lie within the data."""
    shape = shape_of(node.input(0), at_least=1)
    axis = axis_index(node.get("axis"), len(shape))
    for at, size in enumerate(shape_of(node.input(1), len(shape))):
        if at != axis:
            require_order(node, size, shape[at], f"its indices outgrow its data on axis {at}")
    return axis


@operator()
class GatherElements(Op):
    def infer(self, node: Node) -> Types:
        if node.input(0).shape is not None:
            _element_axis(node)
        return TensorType(node.input(0).dtype, node.input(1).shape)

    def axis_labels(self, node: Node) -> AxisLabels:
        labels = mixing(node, [node.get("axis")], "picks frames from")
        return labels._replace(operands=[*labels.operands, *labels.results])

    def lower(self, node: Node, build: Builder, x: Tensor, indices: Tensor) -> Tensors:
        axis, table = _element_axis(node), build.addressable(x)
        positions = checked_positions(node, build, indices, x.shape[axis], axis)
        return build.compute(indices.shape, lambda at: Load(table, along(at, axis, positions[at])))


@operator("ScatterElements", "Scatter")
class ScatterElements(Op):
    def infer(self, node: Node) -> Types:
        require_reduction(node)
        if node.input(0).shape is not None and node.input(1).shape is not None:
            _element_axis(node)
            require_shape(node, node.input(2), shape_of(node.input(1)))
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        """Indices do not broadcast: where they are short, only the first elements are written."""
        pairs = enumerate(zip(shape_of(node.input(0)), shape_of(node.input(1)), strict=True))
        short = [axis for axis, (whole, part) in pairs if isinstance(part, int) and part != whole]
        return mixing(node, [node.get("axis"), *short], "indexes", operands=3)

    def lower(
        self, node: Node, build: Builder, x: Tensor, indices: Tensor, updates: Tensor
    ) -> Tensors:
        axis = _element_axis(node)
        positions = checked_positions(node, build, indices, x.shape[axis], axis)
        return scatter_updates(node, build, x, updates, lambda at: along(at, axis, positions[at]))


@operator()
class GatherND(Op):
    @staticmethod
    def indexed_axes(node: Node) -> range:
        shape, indices = (shape_of(node.input(slot), at_least=1) for slot in range(2))
        first, depth = node.get("batch_dims", 0), fixed(indices[-1])
        require(0 <= first < len(indices), f"it cannot have {first} batch axes")
        require(first + depth <= len(shape), "its indices have more entries than there are axes")
        for ours, theirs in zip(shape[:first], indices, strict=False):
            if ours != 1:  # ONNX Runtime repeats a single member.
                agree(node, ours, theirs, "the batch sizes of its data and indices")
        return range(first, first + depth)

    def infer(self, node: Node) -> Types:
        rest = shape_of(node.input(0))[self.indexed_axes(node).stop :]
        return TensorType(node.input(0).dtype, (*shape_of(node.input(1))[:-1], *rest))

    def axis_labels(self, node: Node) -> AxisLabels:
        axes, outer = self.indexed_axes(node), rank_of(node.input(1)) - 1
        result = range(rank_of(node.outputs[0]))
        data = [*range(axes.start), *[None] * len(axes), *result[outer:]]
        return AxisLabels([data, range(outer)], [result], "picks frames from")

    def lower(self, node: Node, build: Builder, x: Tensor, indices: Tensor) -> Tensors:
        axes, outer, table = self.indexed_axes(node), indices.rank - 1, build.addressable(x)
        columns = [
            checked_positions(node, build, views.pick(build, indices, outer, k), x.shape[at], at)
            for k, at in enumerate(axes)
        ]

        def element(at: Position) -> Scalar:
            batch = (0 if x.shape[axis] == 1 else at[axis] for axis in range(axes.start))
            return Load(table, (*batch, *(column[at[:outer]] for column in columns), *at[outer:]))

        return build.compute(shape_of(node.outputs[0]), element)


@operator()
class TensorScatter(Op):
    def infer(self, node: Node) -> Types:
        require(node.get("mode") in ("linear", "circular"), f'it has no mode "{node.get("mode")}"')
        shape = node.input(0).shape
        if shape is not None and node.input(1).shape is not None:
            axis = axis_index(node.get("axis"), len(shape))
            length = shape_of(node.input(1), len(shape))[axis]
            require(axis > 0, "its axis is that of the batch")
            require_shape(node, node.input(1), views.replaced(shape, axis, length))
            require_shape(node, node.optional(2), shape[:1])
            require_order(node, length, shape[axis], "its update is longer than its cache")
        return node.input(0).type

    def lower(
        self, node: Node, build: Builder, x: Tensor, update: Tensor, starts: Tensor | None = None
    ) -> Tensors:
        axis = node.get("axis") % x.rank
        room, length = x.shape[axis], update.shape[axis]
        if starts is None:
            return views.overwrite(build, x, (0,) * x.rank, update)
        if node.get("mode") == "linear":
            _require_within(node, build, starts, room - length, 2)

        def position(at: Position) -> Scalar:
            if node.get("mode") == "linear":
                return starts[at[:1]] + as_scalar(at[1])
            period = maximum(as_scalar(room), 1)
            return (starts[at[:1]] % period + period + as_scalar(at[1])) % period

        positions = build.compute((x.shape[0], length), position)
        return scatter_updates(
            node, build, x, update, lambda at: along(at, axis, positions[at[0], at[axis]])
        )


@operator()
class ReverseSequence(Op):
    def infer(self, node: Node) -> Types:
        batch = node.get("batch_axis")
        require({batch, node.get("time_axis")} == {0, 1}, "its two axes must be 0 and 1")
        if node.input(0).shape is not None:
            require_shape(node, node.input(1), (shape_of(node.input(0), at_least=2)[batch],))
        return node.input(0).type

    def lower(self, node: Node, build: Builder, x: Tensor, lengths: Tensor) -> Tensors:
        batch, time, table = node.get("batch_axis"), node.get("time_axis"), build.addressable(x)
        _require_within(node, build, lengths, x.shape[time], 1)

        def source(at: Position) -> Scalar:
            length, step = lengths[at[batch],], as_scalar(at[time])
            return select(
                (step < length) & (length <= as_scalar(x.shape[time])), length - step - 1, step
            )

        sources = build.compute(x.shape[:2], source)
        return build.compute(x.shape, lambda at: Load(table, along(at, time, sources[at[:2]])))


@operator()
class MaxUnpool(Op):
    static_operands = (2,)

    def infer(self, node: Node) -> Types:
        shape, kernel = shape_of(node.input(0), at_least=3), node.get("kernel_shape")
        require_shape(node, node.input(1), shape)
        rank, wanted = len(shape) - 2, dim_list(node, "", 2)
        require(len(kernel) == rank and min(kernel) > 0, "its kernel does not fit its input")
        pads, strides = per_axis(node, "pads", 2 * rank, 0), per_axis(node, "strides", rank, 1)
        spatial: Shape = tuple(
            (shape[2 + at] - 1) * strides[at] + kernel[at] - pads[at] - pads[rank + at]
            for at in range(rank)
        )
        require(wanted is None or len(wanted) == len(shape), "its output_shape has another rank")
        return TensorType(node.input(0).dtype, wanted or (*shape[:2], *spatial))

    def lower(self, node: Node, build: Builder, x: Tensor, indices: Tensor, *_: Tensor) -> Tensors:
        shape = shape_of(node.outputs[0])
        zeros = filled((dims.product(shape),), 0, x.dtype)
        _require_within(node, build, indices, zeros.shape[0] - 1, 1)
        flat = scatter_updates(node, build, zeros, x, lambda at: (indices[at].to(INT64),))
        return views.reshape(build, flat, shape)
