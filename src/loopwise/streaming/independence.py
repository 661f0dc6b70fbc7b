"""Proves that a model treats each row of its batch alone, and all of them alike.

x: [B, T, 64] has its rows on axis 0;  Reshape(x, [T, B * 4, 16]) mixes them, and is refused.

The graph is inferred with the batch as a symbol, so the proof holds for every size of it.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from loopwise.graph import Graph, Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.base import Undetermined
from loopwise.ops.control import Conditional
from loopwise.ops.elements import GatherND
from loopwise.ops.labels import axis_labels
from loopwise.ops.loops import ScanParts
from loopwise.ops.operands import rank_of, shape_of
from loopwise.ops.reshaping import Reshaping
from loopwise.ops.slicing import Slice, Split
from loopwise.streaming.errors import Refusal
from loopwise.streaming.formulas import Formulas
from loopwise.streaming.lengths import TimeAxis
from loopwise.streaming.row_places import RowPlaces, Rows, row_labels


class RowNumbers(NamedTuple):
    """Indexes that name their own row: all elements, or those in one column of the last axis."""

    rows: Rows
    column: int | None
    origin: "Entangled"  # What they are for any use but to index the batch.


class Entangled(NamedTuple):
    """An element may depend on several rows, on the number of its row, or on how many there are."""

    node: Node
    reason: str


Fact: TypeAlias = Rows | RowNumbers | Entangled | None  # None: the same for any batch.


class RowFinder:
    """Follows the rows from the inputs of a graph to its outputs.

    A value that is mixed does harm only if an output needs its elements, so it is only noted.
    """

    def __init__(self, time: TimeAxis) -> None:
        assert time.batch is not None
        self.batch, self.places = time.batch, RowPlaces(time.batch)
        self.formulas = Formulas(time, time.shortest())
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
        if not isinstance(fact, Entangled):
            self._sizes |= dims.all_symbols(value.shape or ())
        self.facts[value] = fact

    def _as_data(self, node: Node, value: Value) -> Fact:
        fact = self.facts.get(value)
        if self.places.counts_rows(value):
            reader = value.producer if node is node.graph.sink and value.producer else node
            return Entangled(reader, f"uses the size of the batch as a number, in {value}")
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
        if mixed := next((fact for fact in facts if isinstance(fact, Entangled)), None):
            return [self._within_rows(node, facts) or mixed] * count
        if not any(facts) and not any(map(self.places.counts_rows, node.inputs)):
            return [None] * count
        try:
            results = self._by_rule(node, facts)
            for value, fact in zip(node.outputs, results, strict=True):
                rows = fact.rows if isinstance(fact, RowNumbers) else fact
                if not isinstance(rows, Entangled):
                    self.places.require_in_shape(value, rows)
        except Refusal as refusal:
            return [Entangled(node, refusal.reason)] * count
        except Undetermined:
            return [
                Entangled(node, "has a result whose shape cannot be told for every batch")
            ] * count
        return results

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
        rows: dict[int, Rows] = {}
        for slot, value in enumerate(node.inputs):
            if value and not (slot in sizes and facts[slot] is None):
                fact = self._as_data(node, value)
                if isinstance(fact, Entangled):
                    return [fact] * len(node.outputs)
                rows |= {slot: fact} if isinstance(fact, Rows) else {}
        return self.places.moved(node, labels, rows)

    def _range(self, node: Node) -> RowNumbers:
        contents = [node.input(slot).content for slot in range(3)]
        bounds = [content.item() for content in contents if content is not None]
        if len(bounds) < len(contents):
            raise Refusal("counts by a number that may differ between rows")
        if bounds != [0, self.batch, 1]:
            raise Refusal("uses the size of the batch as a number")
        return RowNumbers(Rows(0), None, Entangled(node, "numbers the rows, so they are not alike"))

    def _by_numbers(self, node: Node, facts: Sequence[Fact]) -> Fact:
        """Exporters spell `x[:, i]` as `x[arange(B), i]`. None if the node is no part of that."""
        numbered = [(at, fact) for at, fact in enumerate(facts) if isinstance(fact, RowNumbers)]
        if len(numbered) != 1:
            return None
        (slot, numbers), labels = numbered[0], axis_labels(node)
        if slot == 1 and node.op_type in ("Gather", "GatherND", "ScatterND"):
            return self._indexed(node, facts, numbers)
        column, last = numbers.column, rank_of(node.input(slot)) - 1
        if node.op_type == "Concat" and node.get("axis") % (last + 1) == last != numbers.rows.axis:
            start = dims.total(shape_of(node.input(at))[-1] for at in range(slot))
            if not isinstance(start, int):
                return None
            column = start + (column or 0)
        elif slot or column is not None or not _copies(node):
            return None
        rows = {at: fact for at, fact in enumerate(facts) if isinstance(fact, Rows)}
        if labels is None:
            return None
        (moved,) = self.places.moved(node, labels, rows | {slot: numbers.rows})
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

    def _within_rows(self, node: Node, facts: Sequence[Fact]) -> Rows | None:
        """TorchScript spells `x[arange(B), i]` as `flatten(x)[arange(B) * T + i]`."""
        if node.op_type != "Gather" or not node.schema or not isinstance(data := facts[0], Rows):
            return None
        shape, formula = shape_of(node.input(0)), self.formulas.of(node.input(1))
        if formula is None or data != Rows(node.get("axis") % len(shape)):
            return None
        sizes = shape_of(node.input(1))
        axes = [at for at, size in enumerate(sizes) if self.places.has_batch(size)]
        if [sizes[at] for at in axes] != [self.batch]:
            return None
        row, share = formula.axes[axes[0]], self.formulas.inward(shape[data.axis] // self.batch)
        place = formula.dim - row * share
        others = dims.all_symbols([*formula.axes, self.formulas.surplus]) - dims.symbols(row)
        is_alike = dims.symbols(place) <= others
        is_inside = is_alike and dims.at_most(0, place) and dims.at_most(place + 1, share)
        return Rows(data.axis + axes[0]) if is_inside else None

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


def _copies(node: Node) -> bool:
    """Whether each element of the result is one of the first operand."""
    keeps_type = node.op_type == "Cast" and node.input(0).dtype == node.outputs[0].dtype
    return keeps_type or node.op_type == "Expand" or isinstance(definition(node), Reshaping)


def either(node: Node, first: Fact, second: Fact) -> Fact:
    """What holds for a value that may be either of two."""
    for fact in (first, second):
        if isinstance(fact, Entangled):
            return fact
    if isinstance(first, Rows) and isinstance(second, Rows) and first.axis == second.axis:
        for copies, other in ((first, second), (second, first)):
            if copies.outer is None and (copies.period == 1 or other.outer == 1):
                return other
    return first if first == second else Entangled(node, "does not keep the rows in one place")
