"""Operators that keep every element, and change only how they are arranged or repeated."""

from typing import Any

import numpy as np

from loopwise.graph import Array, Dim, Node, Shape, Symbol, TensorType, dims
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.tensors import Tensor
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, Undetermined, operator
from loopwise.ops.labels import broadcast_labels, mixing
from loopwise.ops.operands import (
    agree,
    axis_index,
    axis_indexes,
    broadcast,
    dim_list,
    fixed,
    int_list,
    rank_of,
    require,
    shape_of,
    unknown_shape,
)


class Reshaping(Op):
    """The elements keep their row-major order. Members say only what the new shape is."""

    moves_data = True
    static_operands: tuple[int, ...] = (1,)

    def new_shape(self, node: Node) -> Shape:
        raise NotImplementedError

    def infer(self, node: Node) -> Types:
        return TensorType(node.input(0).dtype, self.new_shape(node))

    def axis_labels(self, node: Node) -> AxisLabels:
        """The leading axes that keep their sizes, up to the first that is added or removed."""
        old, new = shape_of(node.input(0)), shape_of(node.outputs[0])
        kept = [axis for axis in range(len(new)) if old[: axis + 1] == new[: axis + 1]]
        if isinstance(self, Squeeze | Unsqueeze):
            named = int_list(node, "axes", 1) or (0,)
            kept = kept[: min(axis % max(len(old), len(new), 1) for axis in named)]
        sized_by = 1 if isinstance(self, Reshape) else None
        return AxisLabels([kept], [range(len(new))], sized_by=sized_by)

    def evaluate(self, node: Node, x: Array, *_: Any) -> Arrays:
        return x.reshape(dims.static(node.outputs[0].shape))

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Any) -> Tensors:
        return views.reshape(build, x, shape_of(node.outputs[0]))


@operator()
class Identity(Reshaping):
    def new_shape(self, node: Node) -> Shape:
        return shape_of(node.input(0))


def _length_of_list(node: Node, slot: int) -> int:
    return fixed(shape_of(node.input(slot), 1)[0])


def _quotient(count: Dim, given: Dim) -> Dim:
    """Cancels the sizes that both have first: `B * T // (B * 4)` is `T // 4`."""
    for atom in dims.atoms(given):
        (top, rest), (bottom, other) = (dims.split_linear(each, atom) for each in (count, given))
        if rest == other == 0:
            count, given = top, bottom
    return count // given


@operator()
class Reshape(Reshaping):
    def new_shape(self, node: Node) -> Shape:
        if node.input(1).content is None:
            return unknown_shape(_length_of_list(node, 1))
        wanted = dim_list(node, "shape", 1) or ()
        old = node.input(0).shape
        require(wanted.count(-1) <= 1, "its new shape has -1 twice")
        sizes = [self._size(node, axis, dim, old, -1 in wanted) for axis, dim in enumerate(wanted)]
        if old is None or None in sizes:
            return tuple(Symbol() if size in (None, -1) else size or 0 for size in sizes)
        given = dims.product(size for size in sizes if size is not None and size != -1)
        count, free = dims.product(old), 1 if -1 not in sizes else None
        require(free or given != 0, "its new shape has both -1 and 0")
        missing = free or _quotient(count, given)
        agree(node, count, missing * given, "the numbers of elements before and after")
        return tuple(missing if size == -1 else size or 0 for size in sizes)

    @staticmethod
    def _size(node: Node, axis: int, dim: Dim, old: Shape | None, has_rest: bool) -> Dim | None:
        """One entry of the new shape with 0 resolved, or None if it may be 0 or -1 in disguise."""
        copies_zero = not node.get("allowzero", 0)
        if isinstance(dim, int):
            require(dim >= -1, f"its new shape holds {dim}")
            if dim != 0 or not copies_zero:
                return dim
            require(old is None or axis < len(old), "its new shape copies a missing dimension")
            return None if old is None else old[axis]
        if old is not None and axis < len(old) and old[axis] == dim:
            return dim
        # A 0 would copy another size. Beside a -1 that is no error, so it cannot be ruled out.
        may_copy = old is None or axis < len(old)
        least = int(
            copies_zero and (node.context.assumptions is not None or (has_rest and may_copy))
        )
        return dim if node.context.at_most(least, dim) else None


@operator()
class Flatten(Reshaping):
    def new_shape(self, node: Node) -> Shape:
        shape, axis = shape_of(node.input(0)), node.get("axis")
        axis = axis if axis == len(shape) else axis_index(axis, len(shape))
        return dims.product(shape[:axis]), dims.product(shape[axis:])


@operator()
class Squeeze(Reshaping):
    def new_shape(self, node: Node) -> Shape:
        shape, named = shape_of(node.input(0)), int_list(node, "axes", 1)
        if not named:
            kept = tuple(size for size in shape if not node.context.equal(size, 1))
            if not all(size == 0 or node.context.at_most(2, size) for size in kept):
                raise Undetermined
            return kept
        axes = axis_indexes(named, len(shape))
        for axis in axes:
            agree(node, shape[axis], 1, f"the size of axis {axis} and 1")
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@operator()
class Unsqueeze(Reshaping):
    def new_shape(self, node: Node) -> Shape:
        shape, named = shape_of(node.input(0)), int_list(node, "axes", 1) or ()
        rank = len(shape) + len(named)
        axes, sizes = axis_indexes(named, rank), iter(shape)
        return tuple(1 if axis in axes else next(sizes) for axis in range(rank))


@operator()
class Transpose(Op):
    moves_data = True

    @staticmethod
    def perm(node: Node) -> tuple[int, ...]:
        rank = len(shape_of(node.input(0)))
        perm: tuple[int, ...] = node.get("perm", tuple(reversed(range(rank))))
        require(sorted(perm) == list(range(rank)), f"{list(perm)} does not permute {rank} axes")
        return perm

    def infer(self, node: Node) -> Types:
        x = node.input(0)
        if x.shape is None and "perm" in node.attributes:
            return TensorType(x.dtype, unknown_shape(len(node.get("perm"))))
        return TensorType(x.dtype, tuple(shape_of(x)[axis] for axis in self.perm(node)))

    def axis_labels(self, node: Node) -> AxisLabels:
        return AxisLabels([range(rank_of(node.input(0)))], [self.perm(node)])

    def evaluate(self, node: Node, x: Array) -> Arrays:
        return x.transpose(self.perm(node))

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        return views.transpose(build, x, self.perm(node))


@operator()
class Expand(Op):
    moves_data = True
    static_operands = (1,)

    def infer(self, node: Node) -> Types:
        x = node.input(0)
        if node.input(1).content is None:
            wanted = unknown_shape(_length_of_list(node, 1))
        else:
            wanted = dim_list(node, "shape", 1) or ()
        return TensorType(x.dtype, broadcast(node, [shape_of(x), wanted]))

    def axis_labels(self, node: Node) -> AxisLabels:
        rank = rank_of(node.outputs[0])
        return AxisLabels([broadcast_labels(node.input(0), rank)], [range(rank)], sized_by=1)

    def evaluate(self, node: Node, x: Array, _: Array) -> Arrays:
        return np.broadcast_to(x, dims.static(node.outputs[0].shape) or ())

    def lower(self, node: Node, build: Builder, x: Tensor, _: Tensor) -> Tensors:
        shape = shape_of(node.outputs[0])
        return x if shape == x.shape else view(shape, lambda at: views.broadcast_at(x, at))


@operator()
class Tile(Op):
    moves_data = True
    static_operands = (1,)

    def infer(self, node: Node) -> Types:
        x = node.input(0)
        shape = shape_of(x)
        if node.input(1).content is None:
            return TensorType(x.dtype, unknown_shape(len(shape)))
        repeats = dim_list(node, "repeats", 1) or ()
        require(len(repeats) == len(shape), "it needs one count of repeats for each axis")
        return TensorType(x.dtype, tuple(a * b for a, b in zip(shape, repeats, strict=True)))

    def axis_labels(self, node: Node) -> AxisLabels:
        pairs = enumerate(zip(shape_of(node.input(0)), shape_of(node.outputs[0]), strict=True))
        repeated = [axis for axis, (old, new) in pairs if old not in (1, new)]
        return mixing(node, repeated, "repeats")._replace(sized_by=1)

    def evaluate(self, node: Node, x: Array, repeats: Array) -> Arrays:
        return np.tile(x, repeats.reshape(-1))

    def lower(self, node: Node, build: Builder, x: Tensor, _: Tensor) -> Tensors:
        return view(
            shape_of(node.outputs[0]),
            lambda at: x[tuple(i % (size or 1) for i, size in zip(at, x.shape, strict=True))],
        )
