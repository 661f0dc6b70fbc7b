"""Turns an operator on one frame into the same on a whole sequence, with time on a new axis 0.

A rule looks at a node and at which of its operands vary with time. It gives a function that emits
the sequence form, or None if there is none. Operands that do not vary come without a time axis.

Any operator that leaves an axis unmixed has such a form: time joins that axis. The rules by name
are shorter spellings, which also serve where no axis is free.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from string import ascii_lowercase
from typing import Any, TypeAlias

import numpy as np

from loopwise.graph import Dim, Node, Shape, Value, dims
from loopwise.kernel.views import replaced
from loopwise.ops import definition
from loopwise.ops.base import AxisLabels, Undetermined
from loopwise.ops.einsum import Equation
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.emitter import Emitter, elements, integers
from loopwise.ops.labels import axis_labels
from loopwise.ops.normalization import Softmax
from loopwise.ops.operands import fixed, int_list, rank_of, shape_of
from loopwise.ops.reduction import Cumulative, Reduction
from loopwise.ops.reshaping import Reshaping, Transpose
from loopwise.ops.slicing import Pad

Operands: TypeAlias = Sequence[Any]  # A value for each slot, or None where it is left out.
SequenceForm: TypeAlias = Callable[[Operands], Value | list[Value]]

_LITERAL_ZEROS = 14  # The opset from which Reshape has `allowzero`.


@dataclass(slots=True)
class _Site:
    """A node of a loop's body, and which of its operands vary with time."""

    emit: Emitter
    node: Node
    varies: list[bool]
    steps: Dim

    @property
    def rank(self) -> int:
        """The rank of a frame of the first operand."""
        return rank_of(self.node.input(0))

    @property
    def axis(self) -> int:
        """The node's `axis`, in a sequence."""
        return int(self.node.get("axis") % self.rank + 1)

    def aligned(self, x: Value, varies: bool, rank: int) -> Value:
        """`x`, ready to broadcast against a sequence whose frames have `rank` axes."""
        return self.emit.unsqueeze(x, *range(1, rank + 2 - rank_of(x))) if varies else x


def sequence_form(emit: Emitter, node: Node, varies: list[bool], steps: Dim) -> SequenceForm | None:
    op = definition(node)
    values = [value for value in (*node.inputs, *node.outputs) if value]
    if op is None or not op.pure or not any(varies) or any(v.shape is None for v in values):
        return None
    site = _Site(emit, node, varies, steps)
    try:
        if isinstance(op, Elementwise):
            return _elementwise(site)
        if node.op_type in _ANY_OPERAND:
            return _ANY_OPERAND[node.op_type](site)
        if any(varies[1:]):
            return _in_unmixed_axis(site)
        if isinstance(op, Reshaping):
            return _reshape(site)
        if isinstance(op, Reduction) and node.op_type.startswith("Reduce"):
            return _reduce(site, op)
        return _FIRST_OPERAND.get(node.op_type, _in_unmixed_axis)(site)
    except Undetermined:
        return None


def _in_unmixed_axis(site: _Site) -> SequenceForm | None:
    """Conv(x[2, C, W])    =>    Reshape(Conv(Reshape(x, [T * 2, C, W])), [T, 2, C, W])"""
    node, labels = site.node, axis_labels(site.node)
    shapes = [shape_of(value) for value in (*node.inputs, *node.outputs) if value]
    if labels is None or labels.sized_by is not None or any(0 in shape for shape in shapes):
        return None
    forms = (_joining(site, labels, label) for label in labels.results[0] if label is not None)
    return next(filter(None, forms), None)


def _joining(site: _Site, labels: AxisLabels, label: Hashable) -> SequenceForm | None:
    """The form in which time joins the axes that have `label`."""
    emit, node = site.emit, site.node
    results = [(y, list(labels.of_result(index))) for index, y in enumerate(node.outputs)]
    if any(label not in own or len(own) != y.rank for y, own in results):
        return None
    size = shape_of(node.outputs[0])[results[0][1].index(label)]
    joined: dict[int, int] = {}  # The axis of each operand that takes time in.
    for slot, x in enumerate(node.inputs):
        axes = labels.axes_with(slot, label) if x else []
        sizes = [shape_of(node.input(slot))[axis] for axis in axes]
        # A fixed operand is repeated for each step, which must not cost more than the results.
        is_cheap = x and (site.varies[slot] or elements(x) <= sum(map(elements, node.outputs)))
        if sizes == [size] and is_cheap:
            joined[slot] = axes[0]
        elif site.varies[slot] or sizes not in ([], [1]) or size in sizes:
            return None
    reshaped = [*map(node.input, joined), *node.outputs]
    if size != 1 and any(dims.static(value.shape) is None for value in reshaped):
        return None

    def merged(x: Value, slot: int) -> Value:
        axis, shape = joined[slot], shape_of(node.input(slot))
        x = x if site.varies[slot] else emit.repeat(x, site.steps)
        if size == 1:
            return emit.move_axis(emit.squeeze(x, axis + 1), 0, axis)
        return emit.reshape(emit.move_axis(x, 0, axis), replaced(shape, axis, -1))

    def parted(y: Value, shape: Shape, axis: int) -> Value:
        if size == 1:
            return emit.unsqueeze(emit.move_axis(y, axis, 0), axis + 1)
        return emit.move_axis(emit.reshape(y, replaced(shape, axis, -1, size)), axis, 0)

    def form(xs: Operands) -> list[Value]:
        ys = emit.like(node, [merged(x, at) if at in joined else x for at, x in enumerate(xs)])
        pairs = zip(ys, results, strict=True)
        return [parted(y, shape_of(frame), own.index(label)) for y, (frame, own) in pairs]

    return form


def _einsum(site: _Site) -> SequenceForm | None:
    terms, result = Equation.terms(site.node)
    time = next((letter for letter in ascii_lowercase if letter not in "".join(terms)), None)
    if time is None:
        return None
    given = ",".join(time * varies + term for term, varies in zip(terms, site.varies, strict=True))
    return lambda xs: site.emit.like(site.node, xs, equation=f"{given}->{time}{result}")


def _elementwise(site: _Site) -> SequenceForm | None:
    node, rank = site.node, rank_of(site.node.outputs[0])
    if node.op_type in ("Clip", "PRelu") and any(site.varies[1:]):
        return None
    return lambda xs: site.emit.like(
        node, [site.aligned(*pair, rank) for pair in zip(xs, site.varies, strict=True)]
    )


def _product(site: _Site, left: Value, right: Value) -> Value:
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


def _matmul(site: _Site) -> SequenceForm:
    return lambda xs: _product(site, *xs)


def _gemm(site: _Site) -> SequenceForm | None:
    emit, node, dtype = site.emit, site.node, site.node.outputs[0].dtype
    if dtype is None or dtype.kind != "f" or not any(site.varies[:2]):
        return None

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else emit("Mul", x, np.array(factor, dtype))

    def form(xs: Operands) -> Value:
        left, right = (
            emit.move_axis(x, rank_of(x) - 1, rank_of(x) - 2) if node.get(flag) else x
            for x, flag in zip(xs, ("transA", "transB"), strict=False)
        )
        product = scaled(_product(site, left, right), node.get("alpha"))
        if not node.optional(2) or not node.get("beta"):
            return product
        bias = site.aligned(scaled(xs[2], node.get("beta")), site.varies[2], 2)
        return emit("Add", product, bias)

    return form


def _concat(site: _Site) -> SequenceForm:
    def form(xs: Operands) -> list[Value]:
        pairs = zip(xs, site.varies, strict=True)
        parts = [x if varies else site.emit.repeat(x, site.steps) for x, varies in pairs]
        return site.emit.like(site.node, parts, axis=site.axis)

    return form


def _gather(site: _Site) -> SequenceForm | None:
    emit, node = site.emit, site.node
    if not site.varies[1]:
        return _along_axis(site)
    if site.varies[0]:
        return None
    return lambda xs: emit.move_axis(emit.like(node, xs)[0], site.axis - 1, 0)


def _reshape(site: _Site) -> SequenceForm | None:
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

    def form(xs: Operands) -> Value:
        steps = emit.cut(emit("Shape", xs[0]), 0, 1)
        return emit("Reshape", xs[0], emit.concat([steps, emit.sizes(shape)]), allowzero=1)

    return form


def _reduce(site: _Site, op: Reduction) -> SequenceForm | None:
    node, axes = site.node, [axis + 1 for axis in op.axes(site.node)]
    if not axes:
        return None
    return lambda xs: site.emit.with_axes(node.op_type, xs[0], axes, keepdims=node.get("keepdims"))


def _along_axis(site: _Site) -> SequenceForm:
    return lambda xs: site.emit.like(site.node, xs, axis=site.axis)


def _softmax(site: _Site) -> SequenceForm:
    return lambda xs: site.emit.like(site.node, xs, axis=Softmax.axes(site.node)[0] + 1)


def _transpose(site: _Site) -> SequenceForm:
    perm = [0, *(axis + 1 for axis in Transpose.perm(site.node))]
    return lambda xs: site.emit.transpose(xs[0], perm)


def _slice(site: _Site) -> SequenceForm | None:
    starts, axes = site.node.input(1), int_list(site.node, "axes", 3)
    count = dims.product(shape_of(starts)) if starts.rank == 1 else None
    if not isinstance(count, int):
        return None
    moved = np.array([axis % site.rank + 1 for axis in axes or range(count)], starts.dtype)
    return lambda xs: site.emit.like(site.node, [*xs[:3], moved, *xs[4:]])


def _pad(site: _Site) -> SequenceForm | None:
    before, after = zip((0, 0), *Pad.margins(site.node), strict=True)
    pads = dims.static(before + after)
    if pads is None or site.node.version < 11:
        return None
    return lambda xs: site.emit.like(site.node, [xs[0], pads, *xs[2:3]])


def _cumulative(site: _Site) -> SequenceForm:
    axis = Cumulative.axis(site.node) + 1
    return lambda xs: site.emit.like(site.node, [xs[0], axis])


def _spread(site: _Site) -> SequenceForm:
    """Expand and Tile, which leave the time axis alone if their list starts with a 1."""
    emit, rank = site.emit, rank_of(site.node.outputs[0])
    (count,) = map(fixed, shape_of(site.node.input(1)))

    def form(xs: Operands) -> list[Value]:
        sizes = emit.concat([integers([1] * (rank + 1 - count)), xs[1]])
        return emit.like(site.node, [site.aligned(xs[0], True, rank), sizes])

    return form


_Rule: TypeAlias = Callable[[_Site], SequenceForm | None]
_ANY_OPERAND: dict[str, _Rule] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Concat": _concat,
    "Gather": _gather,
}
_FIRST_OPERAND: dict[str, _Rule] = {
    **dict.fromkeys(("Split", "LayerNormalization", "ArgMax", "ArgMin"), _along_axis),
    **dict.fromkeys(("TopK", "LpNormalization"), _along_axis),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("CumSum", "CumProd"), _cumulative),
    **dict.fromkeys(("Expand", "Tile"), _spread),
    "Transpose": _transpose,
    "Slice": _slice,
    "Pad": _pad,
    "Trilu": lambda site: partial(site.emit.like, site.node),  # It takes stacks of matrices.
}
