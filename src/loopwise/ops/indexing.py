"""Operators that read or write at positions that another tensor gives."""

from collections.abc import Callable
from functools import partial

import numpy as np

from loopwise.graph import Array, Dim, Node, Shape, TensorType, dims
from loopwise.graph.types import BOOL, FLOAT64, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled, view
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.scalar import Scalar, as_scalar, select
from loopwise.kernel.small_weights import element_at, is_small
from loopwise.kernel.tensors import Load, Position, Tensor, fresh_axes, loop_symbols
from loopwise.ops.base import (
    Arrays,
    AxisLabels,
    Invalid,
    Op,
    Tensors,
    Types,
    operator,
)
from loopwise.ops.operands import axis_index, fixed, rank_of, require, require_shape, shape_of


def checked_positions(node: Node, build: Builder, indices: Tensor, size: Dim, axis: int) -> Tensor:
    """`indices` as int64 counted from the start. One outside `size` ends the run."""
    limit = as_scalar(size)

    def is_outside(at: Position) -> Scalar:
        return (indices[at].to(INT64) < -limit) | (indices[at].to(INT64) >= limit)

    build.forbid(
        indices.shape,
        is_outside,
        f"{node} is given an index out of range: {node.input(1)} holds a position "
        f"outside axis {axis} of {node.input(0)}.",
    )
    axes = fresh_axes(indices.shape)
    outside, loops = is_outside(axes), loop_symbols(axes)
    if is_constant(outside, loops) and tabulate(outside, loops).any():
        # No run gets past the check, but folding would read at constant positions right now.
        unknown = build.scratch(INT64, indices.shape)
        build.write(unknown, filled(indices.shape, 0, INT64), final=False)
        return unknown

    def position(at: Position) -> Scalar:
        index = indices[at].to(INT64)
        return select(index < 0, index + limit, index)

    return build.compute(indices.shape, position)


def regular_positions(node: Node, indices: Array, size: Dim) -> tuple[Dim, list[int]] | None:
    """If constant indices are in range and form a grid: the first, and the step on each axis."""
    if not indices.size:
        return None
    indices = indices.astype(np.int64)
    low, high = int(indices.min()), int(indices.max())
    if not node.context.at_most(max(-low, high + 1), size):
        return None
    if low < 0 <= high:
        if not isinstance(size, int):
            return None
        indices, high = indices % size, 0
    grid = grid_of(indices)
    return grid and (grid[0] + (size if high < 0 else 0), grid[1])


def grid_of(numbers: Array) -> tuple[int, list[int]] | None:
    """If integers rise evenly along each axis: the first, and the step on each."""
    first = int(numbers.flat[0])
    steps = [
        int(numbers.take([1], axis).flat[0]) - first if count > 1 else 0
        for axis, count in enumerate(numbers.shape)
    ]
    is_even = np.array_equal(numbers - first, np.tensordot(steps, np.indices(numbers.shape), 1))
    return (first, steps) if is_even else None


@operator()
class Gather(Op):
    moves_data = True

    def infer(self, node: Node) -> Types:
        shape = shape_of(node.input(0))
        axis = axis_index(node.get("axis"), len(shape))
        return TensorType(
            node.input(0).dtype, views.replaced(shape, axis, *shape_of(node.input(1)))
        )

    def axis_labels(self, node: Node) -> AxisLabels:
        rank, extra = rank_of(node.outputs[0]), rank_of(node.input(1))
        axis = node.get("axis") % rank_of(node.input(0))
        operands = [[*range(axis), None, *range(axis + extra, rank)], range(axis, axis + extra)]
        remedy = "Take frames with Slice, at a fixed distance from each output"
        return AxisLabels(operands, [range(rank)], "picks frames from", remedy)

    def evaluate(self, node: Node, x: Array, indices: Array) -> Arrays:
        size = x.shape[node.get("axis")]
        if indices.dtype == object or ((indices < -size) | (indices >= size)).any():
            return None
        return np.asarray(x.take(indices, node.get("axis")), x.dtype)

    def lower(self, node: Node, build: Builder, x: Tensor, indices: Tensor) -> Tensors:
        axis = node.get("axis") % x.rank
        end, shape = axis + indices.rank, shape_of(node.outputs[0])
        fixed = node.input(1).array
        grid = None if fixed is None else regular_positions(node, fixed, x.shape[axis])
        if grid is not None:
            first, steps = grid

            def origin_of(at: Position) -> Position:
                moved = dims.total(i * step for i, step in zip(at[axis:end], steps, strict=True))
                return (*at[:axis], first + moved, *at[end:])

            return views.reindex(build, x, shape, origin_of)
        positions = checked_positions(node, build, indices, x.shape[axis], axis)
        read = partial(element_at, x) if is_small(x) else partial(Load, build.addressable(x))
        return build.compute(
            shape, lambda at: read((*at[:axis], positions[at[axis:end]], *at[end:]))
        )


def scatter_updates(
    node: Node,
    build: Builder,
    x: Tensor,
    updates: Tensor,
    place_of: Callable[[Position], tuple[Dim | Scalar, ...]],
) -> Tensor:
    """`x` with each update combined into its place, by the node's reduction."""
    reduction = node.get("reduction", "none")
    if x.dtype == BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction != "mean":
        return build.scattered(node.outputs[0], x, updates, place_of, reduction)
    wide = FLOAT64 if x.dtype.kind == "f" else INT64
    scattered = partial(build.scattered, None, place_of=place_of, op="add")
    sums = scattered(view(x.shape, lambda at: x[at].to(wide)), updates)
    counts = scattered(filled(x.shape, 1, wide), filled(updates.shape, 1, wide))

    def mean(at: Position) -> Scalar:
        total = sums[at]
        if wide == INT64:  # Integers round down.
            total = select(total < 0, total - counts[at] + 1, total)
        return (total / counts[at]).to(x.dtype)

    return build.compute(x.shape, mean)


def require_reduction(node: Node) -> None:
    if node.get("reduction", "none") not in ("none", "add", "mul", "min", "max", "mean"):
        raise Invalid(f'it has no reduction "{node.get("reduction")}"')


@operator()
class ScatterND(Op):
    def infer(self, node: Node) -> Types:
        require_reduction(node)
        shape, indices = node.input(0).shape, node.input(1).shape
        if shape is not None and indices is not None:
            depth = shape_of(node.input(1), at_least=1)[-1]
            if isinstance(depth, int):
                require(depth <= len(shape), "its indices have more entries than there are axes")
                require_shape(node, node.input(2), indices[:-1] + shape[depth:])
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        (*outer, depth), rank = shape_of(node.input(1)), rank_of(node.input(0))
        rest = range(depth, rank) if isinstance(depth, int) else ()
        data, updates = ([*[None] * count, *rest] for count in (rank - len(rest), len(outer)))
        return AxisLabels([data, (), updates], [range(rank)], "indexes")

    def evaluate(self, node: Node, x: Array, indices: Array, updates: Array) -> Arrays:
        if node.get("reduction", "none") != "none" or not indices.size:
            return None
        sizes = np.array(x.shape[: indices.shape[-1]])
        if ((indices < -sizes) | (indices >= sizes)).any():
            return None
        result = x.copy()
        result[tuple(np.moveaxis(indices, -1, 0))] = updates
        return result

    def lower(
        self, node: Node, build: Builder, x: Tensor, indices: Tensor, updates: Tensor
    ) -> Tensors:
        depth, outer = fixed(indices.shape[-1]), indices.rank - 1
        box = self.box(node, x.shape)
        if box is not None:
            return views.overwrite(build, x, box[0], views.reshape(build, updates, box[1]))
        columns = [
            checked_positions(node, build, views.pick(build, indices, outer, axis), size, axis)
            for axis, size in enumerate(x.shape[:depth])
        ]
        return scatter_updates(
            node, build, x, updates, lambda at: (*(c[at[:outer]] for c in columns), *at[outer:])
        )

    @staticmethod
    def box(node: Node, shape: Shape) -> tuple[Position, Shape] | None:
        """The corner and size of the box that constant indices fill in order, if they do.

        Exporters spell `cache[:, 2:6] = update` this way.
        """
        indices = node.input(1).array
        if indices is None or not indices.size or node.get("reduction", "none") != "none":
            return None
        rows = indices.reshape(-1, indices.shape[-1])
        first, sizes = rows[0].tolist(), (rows[-1] - rows[0] + 1).tolist()
        if min(first) < 0 or min(sizes) < 1 or np.prod(sizes, dtype=object) != len(rows):
            return None
        if (rows != np.indices(sizes).reshape(len(sizes), -1).T + first).any():
            return None
        ends = zip(first, sizes, shape, strict=False)
        if not all(node.context.at_most(start + size, whole) for start, size, whole in ends):
            return None
        rest = shape[len(first) :]
        return (*first, *[0] * len(rest)), (*sizes, *rest)
