"""Proves that a model treats each row of its batch alone, and all of them alike.

x: [B, T, 64] has its rows on axis 0;  Reshape(x, [T, B * 4, 16]) mixes them, and is refused.

The graph is inferred with the batch as a symbol, so the proof holds for every size of it.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from loopwise.graph import Dim, Graph, Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.base import AxisLabels, Undetermined
from loopwise.ops.control import Conditional
from loopwise.ops.elements import GatherND
from loopwise.ops.labels import axis_labels, mixing
from loopwise.ops.loops import ScanParts
from loopwise.ops.operands import int_list, rank_of, shape_of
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


class RowNumbers(NamedTuple):
    """Indexes that name their own row: all elements, or those in one column of the last axis."""

    rows: Rows
    column: int | None
    origin: "Mixed"  # What they are for any use but to index the batch.


class Mixed(NamedTuple):
    """An element may depend on several rows, on the number of its row, or on how many there are."""

    node: Node
    reason: str


Fact: TypeAlias = Rows | RowNumbers | Mixed | None  # None: the same for any batch.


def row_labels(node: Node) -> AxisLabels | None:
    """`axis_labels`, and those that streaming has no use for: it has rules of its own there."""
    op = definition(node)
    with suppress(Undetermined):
        if isinstance(op, Resize):
            axes = [each.axis for each in op.stretches(node) if not each.is_idle]
            return mixing(node, axes, "resizes")._replace(sized_by=3)
        if isinstance(op, Slice) and (named := int_list(node, "axes", 3)):
            return mixing(node, named)  # Its bounds may be fed.
    return axis_labels(node)


def _exact_quotient(whole: Dim, part: Dim) -> Dim | None:
    quotient = whole // part if part != 0 else None
    return quotient if quotient is not None and quotient * part == whole else None


class RowFinder:
    """Follows the rows from the inputs of a graph to its outputs.

    A value that is mixed does harm only if an output needs its elements, so it is only noted.
    """

    def __init__(self, batch: BatchSize) -> None:
        self.batch = batch
        self.facts: dict[Value, Fact] = {}
        self._sizes: set[dims.Symbol] = set()  # Those that no row can influence.

    def follow(self, graph: Graph, given: Sequence[Fact]) -> list[Fact]:
        """The facts of the outputs, from those of the inputs and captures."""
        for value, fact in zip((*graph.inputs, *graph.captures), given, strict=True):
            self._note(value, fact)
        for node in graph.nodes():
            for value, fact in zip(node.outputs, self._results(node), strict=True):
                self._note(value, fact)
        return [self._as_data(graph.sink, value) for value in graph.outputs]

    def _note(self, value: Value, fact: Fact) -> None:
        if not isinstance(fact, Mixed):
            self._sizes |= dims.all_symbols(value.shape or ())
        self.facts[value] = fact

    def _has_batch(self, size: Dim) -> bool:
        return self.batch in dims.symbols(size)

    def _counts_rows(self, value: Value | None) -> bool:
        return (
            bool(value) and value.known is not None and any(map(self._has_batch, value.known.flat))
        )

    def _as_data(self, node: Node, value: Value) -> Fact:
        fact = self.facts.get(value)
        if self._counts_rows(value):
            reader = value.producer if node is node.graph.sink and value.producer else node
            return Mixed(reader, f"uses the size of the batch as a number, in {value}")
        return fact.origin if isinstance(fact, RowNumbers) else fact

    def _is_told(self, value: Value) -> bool:
        """Whether the elements follow from sizes alone."""
        known = value.known
        return bool(value.weights) or (
            known is not None and dims.all_symbols(known.flat) <= self._sizes
        )

    def _results(self, node: Node) -> Sequence[Fact]:
        count = len(node.outputs)
        if all(map(self._is_told, node.outputs)):
            return [None] * count
        facts = [self.facts.get(value) if value else None for value in node.inputs]
        if mixed := next((fact for fact in facts if isinstance(fact, Mixed)), None):
            return [mixed] * count
        if not any(facts) and not any(map(self._counts_rows, node.inputs)):
            return [None] * count
        try:
            results = self._by_rule(node, facts)
            for value, fact in zip(node.outputs, results, strict=True):
                self._require_in_shape(value, fact.rows if isinstance(fact, RowNumbers) else fact)
        except Refusal as refusal:
            return [Mixed(node, refusal.reason)] * count
        except Undetermined:
            return [Mixed(node, "has a result whose shape cannot be told for every batch")] * count
        return results

    def _require_in_shape(self, value: Value, fact: Fact) -> None:
        if isinstance(fact, Mixed) or not value.uses:
            return
        shape = shape_of(value)
        if [at for at, n in enumerate(shape) if self._has_batch(n)] != (
            [fact.axis] if fact else []
        ):
            raise Refusal(f"gives {value}, which does not have the batch on exactly one axis")
        if fact and self._inner(shape[fact.axis], fact.outer or 1) is None:
            raise Refusal(f"gives {value}, in which rows do not take equal shares")

    def _inner(self, size: Dim, outer: Dim) -> Dim | None:
        inner = _exact_quotient(size, outer * self.batch)
        return None if inner is None or self._has_batch(inner) else inner

    def _by_rule(self, node: Node, facts: list[Fact]) -> Sequence[Fact]:
        op = definition(node)
        if op and node.op_type in ("If", "Scan"):
            return self._branches(node) if node.op_type == "If" else self._steps(node)
        if op and node.op_type == "Range":
            return [self._range(node)]
        if op and (numbered := self._by_numbers(node, facts)):
            return [numbered]
        labels = row_labels(node)
        if labels is None or (op and not op.pure):
            if op and not all(value.shape is not None for value in node.outputs):
                raise Undetermined
            raise Refusal("is not known to treat each row alone")
        sizes = range(1, 5) if isinstance(op, Slice | Split) else [labels.sized_by]
        rows = {}
        for slot, value in enumerate(node.inputs):
            if value and not (slot in sizes and facts[slot] is None):
                fact = self._as_data(node, value)
                if isinstance(fact, Mixed):
                    return [fact] * len(node.outputs)
                rows |= {slot: fact} if isinstance(fact, Rows) else {}
        return self._moved(node, labels, rows)

    def _moved(self, node: Node, labels: AxisLabels, rows: Mapping[int, Rows]) -> Sequence[Rows]:
        op = definition(node)
        if not rows and node.op_type in _SPREADING:
            return [self._spread(node)]
        if isinstance(op, Reshaping) and list(rows) == [0]:
            return [self._reshaped(node, rows[0])]
        cuts_rows = list(rows) == [0] and labels.of_operand(0)[rows[0].axis :][:1] == [None]
        if (
            isinstance(op, Slice | Split)
            and list(rows) == [0]
            and (cuts_rows or any(map(self._counts_rows, node.inputs)))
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
        fits = all(self._inner(size, outer * period) is not None for period in periods)
        agree = all(node.context.equal(outer, each) for each in outers)
        return Rows(facts[0].axis, outer) if fits and agree else None

    def _spread(self, node: Node) -> Rows:
        """Copies of a value that has no rows."""
        shape = shape_of(node.outputs[0])
        axis = next((at for at, size in enumerate(shape) if self._has_batch(size)), None)
        if axis is None:
            raise Undetermined
        return Rows(axis, None, shape_of(node.input(0))[axis] if node.op_type == "Tile" else 1)

    def _reshaped(self, node: Node, rows: Rows) -> Rows:
        """As many elements must lie before each row as did."""
        old, new = shape_of(node.input(0)), shape_of(node.outputs[0])
        axis = next((at for at, size in enumerate(new) if self._has_batch(size)), None)
        if axis is None:
            raise Undetermined
        before, now = dims.product(old[: rows.axis]), dims.product(new[:axis])
        if rows.outer is None and (before, old[rows.axis]) == (now, new[axis]):
            return rows._replace(axis=axis)
        share = old[rows.axis] // (self.batch * rows.period)
        for outer in [1, share] if rows.outer is None else [rows.outer]:
            moved = _exact_quotient(before * outer, now)
            moved = 1 if moved is None and node.context.equal(before * outer, now) else moved
            if moved is not None and self._inner(new[axis], moved) is not None:
                return Rows(axis, moved)
        raise Refusal(f"spreads the rows of {node.input(0)} over several axes of {node.outputs[0]}")

    def _cut(self, node: Node, op: Slice | Split, rows: Rows) -> list[Rows]:
        """Along the batch, only whole copies of it may be taken."""
        size, spans, parts = shape_of(node.input(0))[rows.axis], op.spans(node), []
        block = size // (rows.outer or 1)
        for span in spans:
            if span.axis != rows.axis:
                if self._has_batch(span.first) or self._has_batch(span.length):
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
            if not others and outer is not None and not self._has_batch(outer):
                return Rows(axis, outer)
        raise Refusal(f"adds other rows to {node.input(min(rows))} on axis {axis}, the batch")

    def _range(self, node: Node) -> RowNumbers:
        bounds = [
            value and value.content is not None and value.content.item() for value in node.inputs
        ]
        if any(value and value.content is None for value in node.inputs):
            raise Refusal("counts by a number that may differ between rows")
        if bounds != [0, self.batch, 1]:
            raise Refusal("uses the size of the batch as a number")
        return RowNumbers(Rows(0), None, Mixed(node, "numbers the rows, so they are not alike"))

    def _by_numbers(self, node: Node, facts: Sequence[Fact]) -> Fact:
        """Exporters spell `x[:, i]` as `x[arange(B), i]`. None if the node is no part of that."""
        numbered = [(at, fact) for at, fact in enumerate(facts) if isinstance(fact, RowNumbers)]
        if len(numbered) != 1:
            return None
        (slot, numbers), op = numbered[0], definition(node)
        if slot == 1 and node.op_type in ("Gather", "GatherND", "ScatterND"):
            return self._indexed(node, facts, numbers)
        labels, x, result = axis_labels(node), node.input(slot), node.outputs[0]
        column = numbers.column
        if node.op_type == "Concat" and node.get("axis") % rank_of(x) == rank_of(x) - 1:
            start = dims.total(shape_of(node.input(at))[-1] for at in range(slot))
            if not isinstance(start, int) or numbers.rows.axis == rank_of(x) - 1:
                return None
            column = start + (column or 0)
        elif slot or column is not None or not (
            isinstance(op, Reshaping)
            or node.op_type == "Expand"
            or (x.type == result.type
            and node.op_type == "Cast")
        ):
            return None
        rows = {at: fact for at, fact in enumerate(facts) if isinstance(fact, Rows)}
        if labels is None or (
            node.op_type == "Concat" and any(map(self._counts_rows, node.inputs))
        ):
            return None
        (moved,) = self._moved(node, labels, rows | {slot: numbers.rows})
        return numbers._replace(rows=moved, column=column)

    def _indexed(self, node: Node, facts: Sequence[Fact], numbers: RowNumbers) -> Rows | None:
        data, (axis, outer, _) = facts[0], numbers.rows
        if not isinstance(data, Rows) or shape_of(node.input(0))[data.axis] != self.batch:
            return None
        if node.op_type == "Gather":
            is_own = node.get("axis") % rank_of(node.input(0)) == data.axis
            return Rows(data.axis + axis, outer) if is_own and numbers.column is None else None
        first = GatherND.indexed_axes(node).start if node.op_type == "GatherND" else 0
        if first or (numbers.column or 0) != data.axis or axis == rank_of(node.input(1)) - 1:
            return None
        if numbers.column is None and shape_of(node.input(1))[-1] != 1:
            return None
        if node.op_type == "GatherND":
            return numbers.rows
        return Rows(data.axis) if facts[2] in (Rows(axis, outer), Rows(axis, None)) else None

    def _inside(self, node: Node, body: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        return self.follow(body, [*inputs, *map(self.facts.get, node.captures)])

    def _branches(self, node: Node) -> list[Fact]:
        if self._as_data(node, node.input(0)):
            raise Refusal(f"chooses for all rows at once, by {node.input(0)}")
        for branch in Conditional.branches(node):
            if branch.fault:
                raise Refusal(
                    f"has a branch that does not take these shapes:\n  {branch.fault[:-1]}"
                )
        results = (self._inside(node, each, []) for each in Conditional.branches(node))
        return [either(node, *pair) for pair in zip(*results, strict=True)]

    def _steps(self, node: Node) -> list[Fact]:
        body, initial, sequences, reads, writes = ScanParts.of(node)
        frames: list[Fact] = []
        for x, way in zip(sequences, reads, strict=True):
            fact, along = self._as_data(node, x), way.axis % rank_of(x)
            if isinstance(fact, Rows):
                if fact.axis == along:
                    raise Refusal(f"steps through {x} over axis {along}, which is the batch")
                fact = fact._replace(axis=fact.axis - (fact.axis > along))
            frames.append(fact)
        states, earlier = [self._as_data(node, x) for x in initial], None
        while states != earlier:
            results, earlier = self._inside(node, body, [*states, *frames]), states
            states = [either(node, *pair) for pair in zip(states, results, strict=False)]
        for fact, y, way in zip(
            results[len(states) :], node.outputs[len(states) :], writes, strict=True
        ):
            along = way.axis % rank_of(y)
            is_later = isinstance(fact, Rows) and fact.axis >= along
            states.append(
                fact._replace(axis=fact.axis + is_later) if isinstance(fact, Rows) else fact
            )
        return states


def either(node: Node, first: Fact, second: Fact) -> Fact:
    """What holds for a value that may be either of two."""
    for fact in (first, second):
        if isinstance(fact, Mixed):
            return fact
    if isinstance(first, Rows) and isinstance(second, Rows) and first.axis == second.axis:
        for copies, other in ((first, second), (second, first)):
            if copies.outer is None and (copies.period == 1 or other.outer == 1):
                return other
    return first if first == second else Mixed(node, "does not keep the rows in one place")
