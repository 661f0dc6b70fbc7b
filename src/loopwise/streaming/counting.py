"""Replaces values that are computed from positions and lengths by formulas that stream.

Less(Range(T), T)                    =>    Expand(true, [T])
Gather(Range(T), Mul(Range(N), 2))   =>    Mul(Range(N), 2)
ReduceSum(Expand(1, [T]))            =>    T
"""

import math
from collections.abc import Mapping

import numpy as np

from loopwise.graph import Dim, Graph, Node, Symbol, Value, dims
from loopwise.graph.core import CONTENT_LIMIT
from loopwise.graph.types import BOOL
from loopwise.kernel.tensors import loop_symbols
from loopwise.ops import definition, infer_node
from loopwise.ops.base import Undetermined
from loopwise.ops.emitter import END, Emitter
from loopwise.ops.framing import Trilu
from loopwise.ops.generators import OfShape
from loopwise.ops.labels import axis_labels
from loopwise.ops.operands import rank_of, shape_of
from loopwise.ops.reshaping import Expand, Reshaping
from loopwise.ops.slicing import Slice, Split
from loopwise.recurrence.form import count_to
from loopwise.streaming.formulas import Formula, Formulas
from loopwise.streaming.lengths import TimeAxis

_GATHERS = ("GatherND", "GatherElements")
# For each comparison: its operands, in the order and with the margin of `left < right + margin`.
_COMPARISONS = {
    "Less": (0, 1, 0),
    "LessOrEqual": (0, 1, 1),
    "Greater": (1, 0, 0),
    "GreaterOrEqual": (1, 0, 1),
}


def read_values(graph: Graph) -> set[Value]:
    """Those whose elements an output needs. Of any other, at most the shape is."""
    found = set(graph.outputs)
    for node in reversed(graph.nodes()):
        is_read = any(value in found and value.known is None for value in node.outputs)
        if is_read and not isinstance(definition(node), OfShape):
            found.update(filter(None, node.inputs))
    return found


class LengthEmitter(Emitter):
    """Spells functions of the input's length."""

    def __init__(self, graph: Graph, time: TimeAxis) -> None:
        super().__init__(graph)
        self.time = time

    def size(self, dim: Dim, positions: Mapping[Symbol, Value] | None = None) -> Value:
        values = dict(positions or {})
        for symbol in (self.time.symbol, self.time.batch):
            if symbol in dims.symbols(dim):
                x = next(x for x in self.graph.inputs if symbol in (x.shape or ()))
                values[symbol] = self.extent(x, shape_of(x).index(symbol))
        return self.formula(dim, values)

    def extent(self, x: Value, axis: int) -> Value:
        return self("Gather", self("Shape", x), axis)

    def along(self, vector: Value, axis: int, like: Value) -> Value:
        return self.unsqueeze(vector, *range(1, rank_of(like) - axis))

    def spread(self, x: Value, like: Value) -> Value:
        x, shape = self.cast(x, like.dtype), dims.static(like.shape)
        return self("Expand", x, self("Shape", like) if shape is None else shape)

    def spelled(self, formulas: Formulas, formula: Formula, like: Value) -> Value:
        """The value whose elements `formula` gives, with the type and shape of `like`."""
        positions = {}
        for axis, symbol in enumerate(formula.axes):
            if isinstance(symbol, Symbol) and symbol in dims.symbols(formula.dim):
                positions[symbol] = self.along(count_to(self, self.extent(like, axis)), axis, like)
        return self.spread(self.size(formulas.outward(formula.dim), positions), like)


def respell_counts(graph: Graph, time: TimeAxis) -> bool:
    """Returns whether anything changed. The graph is inferred, and stays so."""
    emit, formulas = LengthEmitter(graph, time), Formulas(time, time.shortest())
    read, has_changed = read_values(graph), False
    for node in graph.nodes():
        if has_changed:
            infer_node(node)
        if isinstance(definition(node), Trilu) and node.outputs[0] in read:
            has_changed |= _mask_triangle(emit, formulas, node)
        if node.op_type in _GATHERS and node.schema and node.outputs[0] in read:
            has_changed |= _gather_as_view(emit, formulas, node)
        if node.op_type in ("Min", "Clip") and node.schema and node.outputs[0] in read:
            has_changed |= _drop_idle_limit(emit, formulas, node)
        for value in node.outputs:
            if value in read and value.uses and value.weights is None and value.known is None:
                uses, formula = list(value.uses), formulas.of(value)
                if formula and (new := _Speller(emit, formulas, node, value).anew(formula)):
                    for reader, slot in uses:
                        emit.editor.set_input(reader, slot, new)
                    has_changed = True
    emit.sweep()
    return has_changed


def _gather_as_view(emit: LengthEmitter, formulas: Formulas, node: Node) -> bool:
    """`mask[rows, columns]` is `mask` itself, if those only count up along axes of the result."""
    x, result = node.input(0), node.outputs[0]
    if not emit.time.axes_of(x) or not emit.time.is_sized(result) or formulas.of(result):
        return False
    axes = formulas.axes_of(result)
    try:
        source, at = formulas.source(result, axes)
    except Undetermined:
        return False
    kept = [axis for axis, size in enumerate(shape_of(x)) if size != 1]
    if source is not x or not all(
        isinstance(at[axis], Symbol) and at[axis] in axes for axis in kept
    ):
        return False
    places = [axes.index(at[axis]) for axis in kept]
    sizes = [shape_of(x)[axis] for axis in kept]
    if len(set(places)) < len(places) or [shape_of(result)[place] for place in places] != sizes:
        return False
    view = emit.squeeze(x, *(axis for axis in range(rank_of(x)) if axis not in kept))
    view = emit.transpose(view, np.argsort(places).tolist())
    view = emit.unsqueeze(view, *(axis for axis in range(len(axes)) if axis not in places))
    uses, view = list(result.uses), emit("Expand", view, emit("Shape", result))
    for reader, slot in uses:
        emit.editor.set_input(reader, slot, view)
    return True


def _mask_triangle(emit: LengthEmitter, formulas: Formulas, node: Node) -> bool:
    """Trilu(x)    =>    Where(Trilu(ones), x, 0), whose mask does not depend on the data."""
    x = node.input(0)
    is_filled = x.producer and x.producer.op_type in ("ConstantOfShape", "Expand")
    if is_filled or len(emit.time.axes_of(x)) != 2 or formulas.of(x):
        return False
    ones = emit("Expand", np.ones((), np.int32), emit.cut(emit("Shape", x), -2, END))
    mask = emit.cast(emit.like(node, [ones, *node.inputs[1:]])[0], BOOL)
    emit.editor.replace(node.outputs[0], emit("Where", mask, x, emit.constant(0, x.dtype)))
    return True


def _drop_idle_limit(emit: LengthEmitter, formulas: Formulas, node: Node) -> bool:
    """`position < min(end, T)` is `position < end`, since no position reaches `T`."""
    for slot in (2,) if node.op_type == "Clip" else range(len(node.inputs)):
        limit = node.optional(slot)
        if not limit or limit.known is None or limit.known.size != 1 or len(node.inputs) == 1:
            continue
        if _meets_only_lower(formulas, node.outputs[0], formulas.inward(limit.known.item())):
            (free,) = emit.like(node, [*node.inputs[:slot], *node.inputs[slot + 1 :]])
            if free.shape == node.outputs[0].shape:
                emit.editor.replace(node.outputs[0], free)
                return True
    return False


def _meets_only_lower(formulas: Formulas, value: Value, limit: Dim) -> bool:
    """Whether all that `value` is used for is to be compared with numbers below `limit`."""

    def holds(reader: Node, slot: int) -> bool:
        if reader.op_type in _COMPARISONS:
            other = formulas.of(reader.input(1 - slot))
            return other is not None and dims.at_most(other.dim + 1, limit)
        is_view = slot == 0 and isinstance(definition(reader), Reshaping | Expand)
        return is_view and _meets_only_lower(formulas, reader.outputs[0], limit)

    return bool(value.uses) and all(holds(*use) for use in value.uses)


class _Speller:
    def __init__(self, emit: LengthEmitter, formulas: Formulas, node: Node, value: Value) -> None:
        self.emit, self.formulas, self.time = emit, formulas, emit.time
        self.node, self.value = node, value

    def anew(self, formula: Formula) -> Value | None:
        node, value = self.node, self.value
        if not self.time.axes_of(value):
            is_small = math.prod(dims.static(value.shape) or ()) <= CONTENT_LIMIT
            new = self._spelled(formula) if is_small else None
            return new if new and new.content is not None else None
        if isinstance(formula.dim, int):
            is_plain = node.op_type == "ConstantOfShape" or (
                node.op_type == "Expand" and node.input(0).weights
            )
            return None if is_plain else self._spelled(formula)
        if not self._has_length(formula):
            return self._spelled(formula) if self._seems_to_need_the_end() else None
        return self._before_an_end(formula) if node.op_type in _COMPARISONS else None

    def _has_length(self, formula: Formula | None) -> bool:
        return formula is not None and self.formulas.surplus in dims.symbols(formula.dim)

    def _seems_to_need_the_end(self) -> bool:
        op, labels = definition(self.node), axis_labels(self.node)
        if op is None or labels is None or isinstance(op, Reshaping | Slice | Split | Trilu):
            return False
        for slot, x in enumerate(self.node.inputs):
            if x and slot not in op.static_operands:
                own = labels.of_operand(slot)
                mixed = (axis >= len(own) or own[axis] is None for axis in self.time.axes_of(x))
                if any(mixed) or self._has_length(self.formulas.of(x)):
                    return True
        return False

    def _spelled(self, formula: Formula) -> Value:
        return self.emit.spelled(self.formulas, formula, self.value)

    def _before_an_end(self, formula: Formula) -> Value | None:
        """`position < end`, for an end that keeps near the last frame, is padding after it."""
        emit, (*slots, margin) = self.emit, _COMPARISONS[self.node.op_type]
        gap: Dim = margin
        for slot, sign in zip(slots, (-1, 1), strict=True):
            x = self.node.input(slot)
            if (own := self.formulas.of(x)) is None:
                return None
            gap += sign * own.at(formula.axes[len(formula.axes) - rank_of(x) :])
        moving = dims.symbols(gap).intersection(loop_symbols(formula.axes))
        step = dims.stride(gap, *moving) if len(moving) == 1 else None
        if step not in (-1, 1):
            return None
        (symbol,) = moving
        axis, start = formula.axes.index(symbol), dims.substitute(gap, {symbol: 0})
        end = dims.maximum(self.formulas.outward(start if step == -1 else 1 - start), 0)
        size = shape_of(self.value)[axis]
        if self.time.batch in dims.all_symbols([size, end]):
            return None
        if not self.time.rate(size) or self.time.rate(end) != self.time.rate(size):
            return None
        kept = dims.minimum(end, size)
        ones = emit("Expand", np.ones((), np.int64), emit.reshape(emit.size(kept), [1]))
        rest = emit.reshape(emit.size(size - kept), [1])
        inside = emit("Pad", ones, emit.concat([emit.sizes([0]), rest]))
        holds = emit("Equal", inside, int(step == -1))
        return emit.spread(emit.along(holds, axis, self.value), self.value)
