"""Turns an operator on one frame into the same on a whole sequence, with time on a new axis 0.

A rule looks at a node and at which of its operands vary with time. It gives a function that emits
the sequence form, or None if there is none. Operands that do not vary come without a time axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from loopwise.graph import Dim, Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.base import Undetermined
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.emitter import Emitter, integers
from loopwise.ops.normalization import Softmax
from loopwise.ops.operands import int_list, rank_of, shape_of
from loopwise.ops.reduction import Cumulative, Reduction
from loopwise.ops.reshaping import Reshaping, Transpose
from loopwise.ops.slicing import Pad

Operands: TypeAlias = Sequence[Any]  # A value for each slot, or None where it is left out.
Batched: TypeAlias = Callable[[Operands], Value | list[Value]]

_LITERAL_ZEROS = 14  # The opset from which Reshape has `allowzero`.


@dataclass(slots=True)
class Site:
    emit: Emitter
    node: Node
    varies: list[bool]
    steps: Dim

    @property
    def rank(self) -> int:
        """Of a frame of the first operand."""
        return rank_of(self.node.input(0))

    @property
    def axis(self) -> int:
        """The node's `axis`, in a sequence."""
        return int(self.node.get("axis") % self.rank + 1)

    def aligned(self, x: Value, varies: bool, rank: int) -> Value:
        """`x`, ready to broadcast against a sequence whose frames have `rank` axes."""
        return self.emit.unsqueeze(x, *range(1, rank + 2 - rank_of(x))) if varies else x


def batched_form(emit: Emitter, node: Node, varies: list[bool], steps: Dim) -> Batched | None:
    op = definition(node)
    values = [value for value in (*node.inputs, *node.outputs) if value]
    if op is None or not op.pure or not any(varies) or any(v.shape is None for v in values):
        return None
    site = Site(emit, node, varies, steps)
    try:
        if isinstance(op, Elementwise):
            return _elementwise(site)
        if node.op_type in _ANY_OPERAND:
            return _ANY_OPERAND[node.op_type](site)
        if any(varies[1:]):
            return None
        if isinstance(op, Reshaping):
            return _reshape(site)
        if isinstance(op, Reduction) and node.op_type.startswith("Reduce"):
            return _reduce(site, op)
        rule = _FIRST_OPERAND.get(node.op_type)
        return rule(site) if rule else None
    except Undetermined:
        return None


def _elementwise(site: Site) -> Batched | None:
    node, rank = site.node, rank_of(site.node.outputs[0])
    if node.op_type in ("Clip", "PRelu") and any(site.varies[1:]):
        return None
    return lambda xs: site.emit.like(
        node, [site.aligned(*pair, rank) for pair in zip(xs, site.varies, strict=True)]
    )


def _product(site: Site, left: Value, right: Value) -> Value:
    emit, varies = site.emit, site.varies
    ranks = rank_of(left) - varies[0], rank_of(right) - varies[1]

    def multiply(*operands: Value) -> Value:
        return emit.add("MatMul", operands, {}, name=site.node.name)[0]

    if not varies[1] and ranks[1] <= 2:
        return multiply(left, right)
    if not varies[0] and ranks[0] <= 2 and ranks[1] == 1:
        return multiply(right, emit.move_axis(left, 0, ranks[0] - 1))
    if not varies[0] and ranks == (2, 2) and shape_of(right)[2] == 1:
        rows = multiply(emit.squeeze(right, 2), emit.move_axis(left, 0, 1))
        return emit.unsqueeze(rows, 2)
    rank = max(*ranks, 2)
    left = emit.unsqueeze(left, int(varies[0])) if ranks[0] == 1 else left
    right = emit.unsqueeze(right, 1 + varies[1]) if ranks[1] == 1 else right
    product = multiply(site.aligned(left, varies[0], rank), site.aligned(right, varies[1], rank))
    return emit.squeeze(product, *(rank - 1 + side for side in (0, 1) if ranks[side] == 1))


def _matmul(site: Site) -> Batched:
    return lambda xs: _product(site, *xs)


def _gemm(site: Site) -> Batched | None:
    emit, node, dtype = site.emit, site.node, site.node.outputs[0].dtype
    if dtype is None or dtype.kind != "f" or not any(site.varies[:2]):
        return None

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else emit("Mul", x, Value.constant(np.array(factor, dtype)))

    def batched(xs: Operands) -> Value:
        left, right = (
            emit.move_axis(x, rank_of(x) - 1, rank_of(x) - 2) if node.get(flag) else x
            for x, flag in zip(xs, ("transA", "transB"), strict=False)
        )
        product = scaled(_product(site, left, right), node.get("alpha"))
        if not node.optional(2) or not node.get("beta"):
            return product
        bias = site.aligned(scaled(xs[2], node.get("beta")), site.varies[2], 2)
        return emit("Add", product, bias)

    return batched


def _concat(site: Site) -> Batched:
    def batched(xs: Operands) -> list[Value]:
        pairs = zip(xs, site.varies, strict=True)
        parts = [x if varies else site.emit.repeat(x, site.steps) for x, varies in pairs]
        return site.emit.like(site.node, parts, axis=site.axis)

    return batched


def _gather(site: Site) -> Batched | None:
    emit, node = site.emit, site.node
    if not site.varies[1]:
        return _along_axis(site)
    if site.varies[0]:
        return None
    return lambda xs: emit.move_axis(emit.like(node, xs)[0], site.axis - 1, 0)


def _reshape(site: Site) -> Batched | None:
    emit, node, shape = site.emit, site.node, shape_of(site.node.outputs[0])
    if node.op_type == "Identity":
        return lambda xs: [xs[0]]
    if node.op_type in ("Squeeze", "Unsqueeze") and (axes := int_list(node, "axes", 1)):
        moved = [axis % max(site.rank, len(shape)) + 1 for axis in axes]
        return lambda xs: emit.with_axes(node.op_type, xs[0], moved)
    if 0 in shape or not emit.can_spell(shape):
        return None
    old = shape_of(node.input(0))
    moved_sizes = (size for axis, size in enumerate(shape) if old[axis : axis + 1] != (size,))
    if all(emit.context.at_most(1, size) for size in moved_sizes):
        return lambda xs: emit.reshape(xs[0], (0, *shape))
    if emit.context.opset < _LITERAL_ZEROS:
        return None  # A size that turns out to be 0 would copy another.

    def batched(xs: Operands) -> Value:
        steps = emit.cut(emit("Shape", xs[0]), 0, 1)
        return emit("Reshape", xs[0], emit.concat([steps, emit.sizes(shape)]), allowzero=1)

    return batched


def _reduce(site: Site, op: Reduction) -> Batched | None:
    node, axes = site.node, [axis + 1 for axis in op.axes(site.node)]
    if not axes:
        return None
    return lambda xs: site.emit.with_axes(node.op_type, xs[0], axes, keepdims=node.get("keepdims"))


def _along_axis(site: Site) -> Batched:
    return lambda xs: site.emit.like(site.node, xs, axis=site.axis)


def _softmax(site: Site) -> Batched:
    return lambda xs: site.emit.like(site.node, xs, axis=Softmax.axes(site.node)[0] + 1)


def _transpose(site: Site) -> Batched:
    perm = [0, *(axis + 1 for axis in Transpose.perm(site.node))]
    return lambda xs: site.emit.transpose(xs[0], perm)


def _slice(site: Site) -> Batched | None:
    starts, axes = site.node.input(1), int_list(site.node, "axes", 3)
    count = dims.product(shape_of(starts)) if starts.rank == 1 else None
    if not isinstance(count, int):
        return None
    moved = np.array([axis % site.rank + 1 for axis in axes or range(count)], starts.dtype)
    return lambda xs: site.emit.like(site.node, [*xs[:3], Value.constant(moved), *xs[4:]])


def _pad(site: Site) -> Batched | None:
    before, after = zip((0, 0), *Pad.margins(site.node), strict=True)
    pads = dims.static(before + after)
    if pads is None or site.node.version < 11:
        return None
    return lambda xs: site.emit.like(site.node, [xs[0], integers(pads), *xs[2:3]])


def _cumulative(site: Site) -> Batched:
    axis = integers(Cumulative.axis(site.node) + 1)
    return lambda xs: site.emit.like(site.node, [xs[0], axis])


def _spread(site: Site) -> Batched:
    """Expand and Tile, which leave the time axis alone if their list starts with a 1."""
    emit, rank = site.emit, rank_of(site.node.outputs[0])
    (count,) = shape_of(site.node.input(1))
    if not isinstance(count, int):
        raise Undetermined

    def batched(xs: Operands) -> list[Value]:
        sizes = emit.concat([integers([1] * (rank + 1 - count)), xs[1]])
        return emit.like(site.node, [site.aligned(xs[0], True, rank), sizes])

    return batched


def _as_batch(site: Site) -> Batched | None:
    """Time joins the batch axis, of an operator that treats each member of a batch alike."""
    emit, node = site.emit, site.node
    before, after = shape_of(node.input(0)), shape_of(node.outputs[0])
    if len(node.outputs) > 1 or node.get("training_mode") or 0 in before + after:
        return None
    if before[0] == 1:
        return lambda xs: emit.unsqueeze(emit.like(node, [emit.squeeze(xs[0], 1), *xs[1:]])[0], 1)
    if dims.static(before + after) is None:
        return None

    def batched(xs: Operands) -> Value:
        merged = emit.reshape(xs[0], (-1, *before[1:]))
        return emit.reshape(emit.like(node, [merged, *xs[1:]])[0], (-1, *after))

    return batched


_Rule: TypeAlias = Callable[[Site], Batched | None]
PER_BATCH_MEMBER = (
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization"),
)
_ANY_OPERAND: dict[str, _Rule] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Concat": _concat,
    "Gather": _gather,
}
_FIRST_OPERAND: dict[str, _Rule] = {
    **dict.fromkeys(("Split", "LayerNormalization", "ArgMax", "ArgMin"), _along_axis),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("CumSum", "CumProd"), _cumulative),
    **dict.fromkeys(("Expand", "Tile"), _spread),
    **dict.fromkeys(PER_BATCH_MEMBER, _as_batch),
    "Transpose": _transpose,
    "Slice": _slice,
    "Pad": _pad,
}
