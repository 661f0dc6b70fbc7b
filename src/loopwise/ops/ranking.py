"""Operators that order elements: TopK and Hardmax."""

from collections.abc import Sequence

import numpy as np

from loopwise.graph import Dim, DType, Node, TensorType, dims
from loopwise.graph.types import INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, constant, filled, view
from loopwise.kernel.scalar import Scalar, as_scalar, identity, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.kernel.views import broadcast_at
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, Undetermined, operator
from loopwise.ops.elements import along
from loopwise.ops.labels import mixing
from loopwise.ops.normalization import Softmax
from loopwise.ops.operands import axis_index, dim_list, require, require_order, shape_of
from loopwise.ops.reduction import reduce_axes, reduced_shape, widened

_MOST_SELECTED = 64  # One pass for each result is cheaper than a sort, up to about this many.
_MOST_BITS = 40  # Of the length of an axis.


def _key(x: Scalar, descending: bool) -> Scalar:
    """An integer that sorts as `x` does. NaN is the largest number, and the two zeros tie."""
    if x.dtype.kind == "f":
        integer = np.dtype(f"i{x.dtype.itemsize}")
        size = abs(x).bits_as(integer)
        x = select(x.is_nan(), identity("min", integer), select(x < 0, -size, size))
    return ~x if descending else x


def _precedes(key: Scalar, place: Scalar, other_key: Scalar, other_place: Scalar) -> Scalar:
    return (key < other_key) | (key.equals(other_key) & (place < other_place))


def _selected(build: Builder, keys: Tensor, axis: int, count: Dim) -> Tensor:
    """The places of the smallest keys, found one at a time."""

    def step(_: Dim, last: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def is_left(at: Position) -> Scalar:
            key, place = (broadcast_at(each, at) for each in last)
            return _precedes(key, place, keys[at], as_scalar(at[axis]))

        def key(at: Position) -> Scalar:
            return select(is_left(at), keys[at], identity("min", keys.dtype))

        def place(at: Position) -> Scalar:
            wins = is_left(at) & keys[at].equals(broadcast_at(best, at))
            return select(wins, as_scalar(at[axis]), identity("min", INT64))

        best = reduce_axes(build, "min", keys.shape, (axis,), key)
        found = reduce_axes(build, "min", keys.shape, (axis,), place)
        return [best, found], [found]

    shape = reduced_shape(keys.shape, (axis,))
    before_all = [view(shape, lambda _: identity("max", keys.dtype)), filled(shape, -1, INT64)]
    (stack,) = build.loop(count, before_all, step)[1]
    return view(
        views.replaced(shape, axis, count), lambda at: stack[at[axis], *views.replaced(at, axis, 0)]
    )


def _sorted(node: Node, build: Builder, keys: Tensor, axis: int, runs: Dim = 1) -> Tensor:
    """The places of all keys in order, by a bitonic network. It does nothing if `runs` is 0.

    Every comparator puts the smaller key first, so those that reach past the end can be left out.
    """
    size = keys.shape[axis]
    most = min(dims.bounds(size)[1], 1 << _MOST_BITS)
    bits = max(int(most) - 1, 1).bit_length()
    if not node.context.at_most(size, 1 << bits):
        raise Undetermined
    rounds = [[(2 << bit) - 1, *(1 << low for low in reversed(range(bit)))] for bit in range(bits)]
    masks = constant(np.concatenate(rounds).astype(INT64))

    def step(turn: Dim, old: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        key, place = map(build.addressable, old)

        def source(at: Position) -> Scalar:
            own = as_scalar(at[axis])
            other = own ^ masks[turn,]
            other = select(other < as_scalar(size), other, own)
            there = along(at, axis, other)
            is_first = _precedes(key[at], place[at], Load(key, there), Load(place, there))
            return select(is_first ^ (own < other), other, own)

        sources = build.compute(keys.shape, source)
        return [_taken(build, each, axis, sources) for each in (key, place)], []

    places = view(keys.shape, lambda at: as_scalar(at[axis]))
    needed = dims.bit_flags(dims.maximum(size - 1, 0), bits)
    count = dims.total(flag * len(each) for flag, each in zip(needed, rounds, strict=True))
    return build.loop(count * runs, [keys, places], step)[0][1]


def _first_places(node: Node, build: Builder, keys: Tensor, axis: int, count: Dim) -> Tensor:
    """The places of the `count` least keys, in order. A run-time count has code for both ways."""
    if dims.at_most(count, _MOST_SELECTED):
        return _selected(build, keys, axis, count)
    sorts = dims.minimum(count // (_MOST_SELECTED + 1), 1)
    many = views.cut(build, _sorted(node, build, keys, axis, sorts), axis, 0, count)
    if sorts == 1:
        return many
    few = _selected(build, keys, axis, most := dims.minimum(count, _MOST_SELECTED))

    def place(at: Position) -> Scalar:
        early = few[views.replaced(at, axis, dims.minimum(at[axis], most - 1))]
        return select(as_scalar(sorts) > 0, many[at], early)

    return build.compute(many.shape, place)


def _taken(build: Builder, x: Tensor, axis: int, places: Tensor) -> Tensor:
    table = build.addressable(x)
    return build.compute(places.shape, lambda at: Load(table, along(at, axis, places[at])))


@operator()
class TopK(Op):
    """The results are always sorted. Of equal elements, the earlier comes first."""

    static_operands = (1,)

    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [node.input(0).dtype, INT64]

    def infer(self, node: Node) -> Types:
        shape = shape_of(node.input(0))
        axis = axis_index(node.get("axis"), len(shape))
        try:
            counts = (node.get("k"),) if "k" in node.attributes else dim_list(node, "", 1) or ()
        except Undetermined:
            counts = (dims.Symbol(),)
        require(len(counts) == 1, "its K must be one number")
        require_order(node, counts[0], shape[axis], "its K is larger than its axis")
        result = views.replaced(shape, axis, *counts)
        return [TensorType(dtype, result) for dtype in self.result_dtypes(node)]

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [node.get("axis")], "works on")

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Tensor) -> Tensors:
        axis, shape, wide = node.get("axis") % x.rank, shape_of(node.outputs[0]), widened(x)
        if 0 in shape:
            return [filled(shape, 0, x.dtype), filled(shape, 0, INT64)]
        keys = build.compute(x.shape, lambda at: _key(wide[at], node.get("largest", 1)))
        places = _first_places(node, build, keys, axis, shape[axis])
        return [_taken(build, x, axis, places), places]


@operator()
class Hardmax(Op):
    def infer(self, node: Node) -> Types:
        if node.input(0).shape is not None:
            Softmax.axes(node)
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, Softmax.axes(node), "works on")

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        axes, wide, strides = Softmax.axes(node), widened(x), dims.row_major(x.shape)
        peak = reduce_axes(build, "max", x.shape, axes, wide.__getitem__)

        def place(at: Position) -> Scalar:
            return as_scalar(dims.total(at[axis] * strides[axis] for axis in axes))

        def candidate(at: Position) -> Scalar:
            wins = wide[at].equals(broadcast_at(peak, at)) | wide[at].is_nan()
            return select(wins, place(at), identity("min", INT64))

        first = reduce_axes(build, "min", x.shape, axes, candidate)
        return build.compute(
            x.shape, lambda at: place(at).equals(broadcast_at(first, at)).to(x.dtype)
        )
