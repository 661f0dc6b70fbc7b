"""Where one operator puts the rows of a batch, if it keeps them apart.

x: [B, T, 64] has its rows on axis 0;  Reshape(x, [B * T, 64]) keeps them apart, each a block.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from loopwise.graph import Dim, Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.base import AxisLabels, Undetermined
from loopwise.ops.labels import axis_labels, mixing, mixing_all_but_batch
from loopwise.ops.operands import int_list, shape_of
from loopwise.ops.reshaping import Reshaping
from loopwise.ops.resize import Resize
from loopwise.ops.slicing import Slice, Split
from loopwise.streaming.errors import Refusal
from loopwise.streaming.lengths import BatchSize

# What these do along the batch is told better by "mixes" than by their words for time.
_PLAIN_ACTIONS = {"runs backwards through": "runs through", "picks frames from": "picks from"}
_SPREADING = ("Expand", "ConstantOfShape", "Tile")


class Rows(NamedTuple):
    """The rows lie along `axis`, which holds `[outer, batch, inner]` in row-major order."""

    axis: int
    outer: Dim | None = 1  # None: the axis holds copies, so it can be split in several ways.
    period: Dim = 1  # The size of a copy, which must not straddle rows.


def row_labels(node: Node) -> AxisLabels | None:
    """`axis_labels`, and those that streaming has no use for: it has rules of its own there."""
    op = definition(node)
    with suppress(Undetermined):
        if isinstance(op, Resize):
            axes = [each.axis for each in op.stretches(node) if not each.is_idle]
            return mixing(node, axes, "resizes")._replace(sized_by=3)
        if isinstance(op, Slice) and (named := int_list(node, "axes", 3)):
            return mixing(node, named)  # Its bounds may be fed.
        if op and node.op_type in ("TensorScatter", "GridSample"):
            return mixing_all_but_batch(node)._replace(operands=[[0]] * len(node.inputs))
    return axis_labels(node)


def _exact_quotient(whole: Dim, part: Dim) -> Dim | None:
    quotient = whole // part if part != 0 else None
    return quotient if quotient is not None and quotient * part == whole else None


class RowPlaces:
    """Its methods raise `Refusal` for a node that mixes rows."""

    def __init__(self, batch: BatchSize) -> None:
        self.batch = batch

    def has_batch(self, size: Dim) -> bool:
        return self.batch in dims.symbols(size)

    def counts_rows(self, value: Value | None) -> bool:
        """Whether the elements depend on the size of the batch."""
        known = None if value is None else value.known
        return known is not None and any(map(self.has_batch, known.flat))

    def require_in_shape(self, value: Value, fact: Rows | None) -> None:
        if not value.uses:
            return
        shape = shape_of(value)
        if [at for at, n in enumerate(shape) if self.has_batch(n)] != ([fact.axis] if fact else []):
            raise Refusal(f"gives {value}, which does not have the batch on exactly one axis")
        if fact and self.inner(shape[fact.axis], fact.outer or 1) is None:
            raise Refusal(f"gives {value}, in which rows do not take equal shares")

    def inner(self, size: Dim, outer: Dim) -> Dim | None:
        inner = _exact_quotient(size, outer * self.batch)
        return None if inner is None or self.has_batch(inner) else inner

    def moved(self, node: Node, labels: AxisLabels, rows: Mapping[int, Rows]) -> Sequence[Rows]:
        op = definition(node)
        if not rows and node.op_type in _SPREADING:
            return [self._spread(node)]
        if isinstance(op, Reshaping) and list(rows) == [0]:
            return [self._reshaped(node, rows[0])]
        cuts_rows = list(rows) == [0] and labels.of_operand(0)[rows[0].axis :][:1] == [None]
        if (
            isinstance(op, Slice | Split)
            and list(rows) == [0]
            and (cuts_rows or any(map(self.counts_rows, node.inputs)))
        ):
            return self._cut(node, op, rows[0])
        if not rows:
            raise Refusal("uses the size of the batch as a number")
        axis = next(iter(rows.values())).axis
        if node.op_type in ("Concat", "Tile") and labels.of_operand(0)[axis] is None:
            return [self._joined(node, rows, axis)]
        return self._unmixed(node, labels, rows)

    def _unmixed(self, node: Node, labels: AxisLabels, rows: Mapping[int, Rows]) -> list[Rows]:
        found: dict[Hashable, int] = {}
        for slot, (axis, *_) in rows.items():
            label = next(iter(labels.of_operand(slot)[axis:]), None)
            if label is None or label not in labels.results[0]:
                action = _PLAIN_ACTIONS.get(labels.action, labels.action)
                raise Refusal(f"{action} {node.input(slot)} over axis {axis}, which is the batch")
            found[label] = slot
        (label, first), *others = found.items()
        size = shape_of(node.input(first))[rows[first].axis]
        split = None if others else self._common(node, size, list(rows.values()))
        if split is None:
            raise Refusal(f"pairs each row of {node.input(first)} with other rows")
        for slot, value in enumerate(node.inputs):
            for axis in labels.axes_with(slot, label) if value else ():
                own = shape_of(node.input(slot))[axis]
                if not (node.context.equal(own, size) if slot in rows else own == 1):
                    raise Refusal(f"pairs the batch with {value}, which is made for {own} rows")
        results = [list(labels.of_result(index)) for index in range(len(node.outputs))]
        if not all(label in own for own in results):
            raise Undetermined
        return [split._replace(axis=own.index(label)) for own in results]

    def _common(self, node: Node, size: Dim, facts: Sequence[Rows]) -> Rows | None:
        """A way to split an axis of `size` that holds for all of `facts`."""
        outers = [each.outer for each in facts if each.outer is not None]
        periods = {each.period for each in facts} - {1}
        if not outers and len(periods) <= 1:
            return Rows(facts[0].axis, None, *periods)
        outer = outers[0] if outers else 1
        fits = all(self.inner(size, outer * period) is not None for period in periods)
        agree = all(node.context.equal(outer, each) for each in outers)
        return Rows(facts[0].axis, outer) if fits and agree else None

    def _spread(self, node: Node) -> Rows:
        """Copies of a value that has no rows."""
        shape = shape_of(node.outputs[0])
        axis = next((at for at, size in enumerate(shape) if self.has_batch(size)), None)
        if axis is None:
            raise Undetermined
        return Rows(axis, None, shape_of(node.input(0))[axis] if node.op_type == "Tile" else 1)

    def _reshaped(self, node: Node, rows: Rows) -> Rows:
        """As many elements must lie before each row as did."""
        old, new = shape_of(node.input(0)), shape_of(node.outputs[0])
        axis = next((at for at, size in enumerate(new) if self.has_batch(size)), None)
        if axis is None:
            raise Undetermined
        before, now = dims.product(old[: rows.axis]), dims.product(new[:axis])
        if rows.outer is None and (before, old[rows.axis]) == (now, new[axis]):
            return rows._replace(axis=axis)
        share = old[rows.axis] // (self.batch * rows.period)
        for outer in [1, share] if rows.outer is None else [rows.outer]:
            moved = _exact_quotient(before * outer, now)
            moved = 1 if moved is None and node.context.equal(before * outer, now) else moved
            if moved is not None and self.inner(new[axis], moved) is not None:
                return Rows(axis, moved)
        raise Refusal(f"spreads the rows of {node.input(0)} over several axes of {node.outputs[0]}")

    def _cut(self, node: Node, op: Slice | Split, rows: Rows) -> list[Rows]:
        """Along the batch, only whole copies of it may be taken."""
        size, spans, parts = shape_of(node.input(0))[rows.axis], op.spans(node), []
        block = size // (rows.outer or 1)
        for span in spans:
            if span.axis != rows.axis:
                if self.has_batch(span.first) or self.has_batch(span.length):
                    raise Refusal("uses the size of the batch as a number")
                continue
            first, count = (_exact_quotient(n, block) for n in (span.first, span.length))
            if first is None or count is None or span.step != 1:
                raise Refusal(f"takes some of the rows of {node.input(0)}, or reorders them")
            parts.append(rows if span.length == size else Rows(rows.axis, count))
        return parts or [rows] * len(node.outputs)

    def _joined(self, node: Node, rows: Mapping[int, Rows], axis: int) -> Rows:
        """Whole copies of the batch, one after the other."""
        parts = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        if [each.axis for each in rows.values()] == [axis] * len(parts):
            block, *others = {
                shape_of(node.input(slot))[axis] // (each.outer or 1) for slot, each in rows.items()
            }
            outer = _exact_quotient(shape_of(node.outputs[0])[axis], block)
            if not others and outer is not None and not self.has_batch(outer):
                return Rows(axis, outer)
        raise Refusal(f"adds other rows to {node.input(min(rows))} on axis {axis}, the batch")
