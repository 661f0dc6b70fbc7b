"""Turns the graph of one row into that of many, each of whose values gets a new axis 0.

Conv(x[1, C, W])    =>    Conv(x[B, C, W])        Gather(x, i)    =>    GatherElements(x, i)

Rows are to a chunk what steps are to a loop's body, so most forms are those of hoisting. What has
no such form, or has a shape that differs between rows, runs in a Scan over the rows.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from loopwise.graph import Dim, Graph, Node, Port, Value, dims
from loopwise.graph.core import Twins, copy_node
from loopwise.graph.types import BOOL, INT32, INT64
from loopwise.kernel.views import replaced
from loopwise.ops import definition
from loopwise.ops.control import Conditional
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.emitter import Emitter, Operand
from loopwise.ops.loops import ScanParts
from loopwise.ops.operands import int_list, rank_of, shape_of
from loopwise.ops.reshaping import Reshaping
from loopwise.ops.resize import has_sizes
from loopwise.recurrence.form import extract_body
from loopwise.recurrence.sequence_forms import sequence_form
from loopwise.rewrite.folding import infer
from loopwise.streaming.emitter import static_sizes
from loopwise.streaming.errors import StreamError
from loopwise.streaming.row_places import row_labels

Results: TypeAlias = Sequence[Value] | None  # None: the rule does not apply.


class _RowEmitter(Emitter):
    def insert(self, node: Node) -> list[Value]:
        if node.op_type == "STFT" and node.input(0).rank == 2:  # TorchScript's; not the standard's.
            node.inputs[0] = self.unsqueeze(node.input(0), 2)
        results = super().insert(node)
        if definition(node) is None:
            infer(node, for_file=True)
        return results

    def squeeze(self, x: Value, *axes: int) -> Value:
        """Undoes an Unsqueeze at once, so that the operators on its two sides stay neighbours."""
        node = x.producer
        if node and node.op_type == "Unsqueeze" and int_list(node, "axes", 1) == axes:
            return node.input(0)
        return super().squeeze(x, *axes)


class RowWriter:
    """Writes into `graph` the nodes of another graph, for `count` rows at once."""

    def __init__(self, graph: Graph, count: Dim) -> None:
        self.emit, self.count = _RowEmitter(graph), count
        self.stacks: dict[Value, Value] = {}  # For each value that differs between rows.
        self.shared = Twins()  # For each other value.
        self._ragged: set[Value] = set()  # Their shapes differ, so they cannot be stacked.

    def take(self, value: Value, given: Value, varies: bool) -> None:
        (self.stacks if varies else self.shared)[value] = given
        self.emit.measure([given] * varies)

    def varies(self, value: Value | None) -> bool:
        return value in self.stacks or value in self._ragged

    def of(self, value: Value) -> Value:
        return self.stacks.get(value) or self.shared[value]

    def stack(self, value: Value) -> Value:
        if value in self._ragged:
            raise StreamError(
                f"Cannot make a stream of each row: the shape of {value} differs between rows.\n  "
                "Give the batch a fixed size in `shapes`."
            )
        return self.stacks.get(value) or self.emit.repeat(self.shared[value], self.count)

    def write(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not any(map(self.varies, node.inputs)):
                self.emit.editor.insert(copy_node(node, self.emit.graph, self.shared))
            elif all(map(_is_constant, node.outputs)):
                self.shared.update((value, _constant(value)) for value in node.outputs)
            elif any(dims.static(value.shape) is None for value in node.outputs):
                self._ragged.update(node.outputs)
            else:
                results = self._at_once(node) or self._row_by_row(node)
                for value, result in zip(node.outputs, results, strict=True):
                    result.shape = (self.count, *shape_of(value))
                    self.stacks[value] = result

    def _at_once(self, node: Node) -> Results:
        if any(x and dims.static(x.shape) is None for x in node.inputs):
            return None
        rule = _RULES.get(node.op_type) if node.schema else None
        return self._in_first_axis(node) or (rule and rule(self, node)) or self._as_steps(node)

    def _as_steps(self, node: Node) -> Results:
        form = sequence_form(self.emit, node, list(map(self.varies, node.inputs)), self.count)
        results = form and form([x and self.of(x) for x in node.inputs])
        return [results] if isinstance(results, Value) else results

    def _in_first_axis(self, node: Node) -> Results:
        """Where the model has its own batch first, the node stays as the model has it."""
        op, labels = definition(node), row_labels(node)
        if not all(shape_of(y)[:1] == (1,) for y in node.outputs) or (op and not op.pure):
            return None
        slots = [slot for slot, x in enumerate(node.inputs) if self.varies(x)]
        if not all(shape_of(node.input(slot))[:1] == (1,) for slot in slots):
            return None
        if isinstance(op, Reshaping) and slots == [0]:
            rows = self.emit.squeeze(self.of(node.input(0)), 1)
            shape = shape_of(node.outputs[0])[1:]
            return [self.emit.unsqueeze(self.emit.reshape(rows, (0, *shape)), 1)]
        if labels is None or labels.sized_by is not None:
            return None
        label, *others = {labels.of_result(at)[0] for at in range(len(node.outputs))}
        own = [slot for slot, x in enumerate(node.inputs) if x and labels.axes_with(slot, label)]
        own = slots if isinstance(op, Elementwise) or node.op_type == "MatMul" else own
        if others or label is None or not {*slots} <= {*own}:
            return None
        if any(labels.axes_with(slot, label) != [0] for slot in own):
            return None
        operands = [
            x and (self.emit.squeeze(self.stack(x), 1) if slot in own else self.shared[x])
            for slot, x in enumerate(node.inputs)
        ]
        return [self.emit.unsqueeze(y, 1) for y in self.emit.like(node, operands)]

    def _row_by_row(self, last: Node) -> list[Value]:
        """A Scan over the rows, of `last` and of the ragged values that it needs."""
        nodes, pending = {last: None}, [last]
        while pending:
            for x in pending.pop().inputs:
                if x in self._ragged and x.producer and x.producer not in nodes:
                    nodes[x.producer] = None
                    pending.append(x.producer)
        order = sorted(nodes, key=lambda node: node.rank)
        rows = list(dict.fromkeys(x for node in order for x in node.inputs if x in self.stacks))
        body, free = extract_body(self.emit.graph, order, rows, last.outputs, {})
        attributes = {"body": body, "num_scan_inputs": len(rows)}
        operands = map(self.of, (*rows, *free))
        return self.emit.add("Scan", operands, attributes, len(last.outputs), captured=len(free))

    def inner(self, body: Graph, outer: Sequence[Value], count: Dim | None = None) -> "RowWriter":
        """A writer for a copy of `body`, which captures what stands for `outer`."""
        writer = RowWriter(Graph(self.emit.context, body.name), count or self.count)
        for capture, value in zip(body.captures, outer, strict=True):
            writer.emit.graph.captures.append(twin := self.of(value).copy())
            writer.take(capture, twin, self.varies(value))
        return writer

    def close(self, body: Graph) -> Graph:
        """Write all of `body`, with rows in every output."""
        self.write(body.nodes())
        self.emit.graph.set_outputs((self.stack(y), Port("")) for y in body.outputs)
        return self.emit.graph

    def control(self, node: Node, operands: Sequence[Value], **changes: Any) -> list[Value]:
        inputs, count = [*operands, *map(self.of, node.captures)], len(node.outputs)
        attributes = {**node.attributes, **changes}
        return self.emit.add(node.op_type, inputs, attributes, count, node.name, node.captured)

    def for_some(
        self, chosen: Value, body: Graph, outer: Sequence[Value], others: Sequence[Value]
    ) -> list[Value]:
        """The outputs of `body` in the rows where `chosen` holds, and `others` in the rest.

        Only those rows are computed: the rest would cost time, and might index out of range.
        """
        emit, count = self.emit, len(others)
        captures = [chosen, *others, *map(self.of, outer)]
        then, otherwise = Graph(emit.context, body.name), Graph(emit.context, "none")
        for branch in (then, otherwise):
            branch.captures = [value.copy() for value in captures]
        otherwise.set_outputs((y, Port("")) for y in otherwise.captures[1 : 1 + count])
        inside, (mask, *rest) = _RowEmitter(then), then.captures
        places = inside.transpose(inside("NonZero", mask), [1, 0])
        numbers = inside.squeeze(places, 1)
        some = RowWriter(then, shape_of(numbers)[0])
        some.emit.measure([numbers])
        for capture, x, given in zip(body.captures, outer, rest[count:], strict=True):
            varies = self.varies(x)
            some.take(capture, inside("Gather", given, numbers) if varies else given, varies)
        some.write(body.nodes())
        for old, new in zip(rest, body.outputs, strict=False):
            then.add_output(inside("ScatterND", old, places, some.stack(new)), Port(""))
        is_any = emit.cast(emit("ReduceMax", emit.cast(chosen, INT32), keepdims=0), BOOL)
        branches = {"then_branch": then, "else_branch": otherwise}
        return emit.add("If", [is_any, *captures], branches, count, captured=len(captures))

    def numbers(self) -> Value:
        """The number of each row."""
        return self.emit("Range", 0, self.emit.squeeze(self.emit.sizes([self.count]), 0), 1)


def _is_constant(value: Value) -> bool:
    return value.weights is not None or 0 in (dims.static(value.shape) or ())


def _constant(value: Value) -> Value:
    return Value.constant(value.weights or np.zeros(static_sizes(value), value.dtype))


def _scan(rows: RowWriter, node: Node) -> Results:
    body, initial, sequences, reads, writes = ScanParts.of(node)
    inner, count = rows.inner(body, node.captures), len(initial)
    varies = [True] * count + list(map(rows.varies, sequences))
    for x, has_rows in zip(body.inputs, varies, strict=True):
        given = Value(x.name, x.dtype, (*[rows.count] * has_rows, *shape_of(x)))
        inner.emit.graph.inputs.append(given)
        inner.take(x, given, has_rows)
    # Steps come first, since runtimes transpose any other axis there at each call anyway.
    steps = [
        rows.emit.move_axis(rows.of(x), way.axis % rank_of(x) + rows.varies(x), 0)
        for x, way in zip(sequences, reads, strict=True)
    ]
    results = rows.control(
        node,
        [*map(rows.stack, initial), *steps],
        body=inner.close(body),
        scan_input_axes=None,
        scan_output_axes=None,
    )
    stacks = zip(results[count:], node.outputs[count:], writes, strict=True)
    moved = [rows.emit.move_axis(y, 0, way.axis % rank_of(one) + 1) for y, one, way in stacks]
    return [*results[:count], *moved]


def _branches(rows: RowWriter, node: Node) -> Results:
    emit, branches = rows.emit, Conditional.branches(node)
    if any(branch.fault for branch in branches):
        return None
    if not rows.varies(node.input(0)):
        then, otherwise = (rows.inner(each, node.captures).close(each) for each in branches)
        return rows.control(node, [rows.of(node.input(0))], then_branch=then, else_branch=otherwise)
    holds = emit.reshape(rows.of(node.input(0)), [-1])
    results = [
        emit("Expand", emit.constant(0, y.dtype), emit.sizes((rows.count, *shape_of(y))))
        for y in node.outputs
    ]
    for chosen, branch in zip((holds, emit("Not", holds)), branches, strict=True):
        results = rows.for_some(chosen, branch, node.captures, results)
    return results


def _gather(rows: RowWriter, node: Node) -> Results:
    (x, indexes), emit = (node.input(0), node.input(1)), rows.emit
    if not (rows.varies(x) and rows.varies(indexes)):
        return None
    axis, count = node.get("axis") % rank_of(x), dims.product(shape_of(indexes))
    along = emit.reshape(rows.of(indexes), (0, *replaced((1,) * rank_of(x), axis, count)))
    places = emit("Expand", along, emit.sizes((1, *replaced(shape_of(x), axis, count))))
    picked = emit("GatherElements", rows.of(x), places, axis=axis + 1)
    return [emit.reshape(picked, (0, *shape_of(node.outputs[0]))) if indexes.rank != 1 else picked]


def _elements(rows: RowWriter, node: Node) -> Results:
    axis = node.get("axis") % rank_of(node.input(0)) + 1
    return rows.emit.like(node, [x and rows.stack(x) for x in node.inputs], axis=axis)


def _gather_nd(rows: RowWriter, node: Node) -> Results:
    x, indexes, shared = node.input(0), rows.stack(node.input(1)), node.get("batch_dims", 0)
    if not rows.varies(x) and not shared:
        return rows.emit.like(node, [rows.of(x), indexes])
    return rows.emit.like(node, [rows.stack(x), indexes], batch_dims=shared + 1)


def _scatter_nd(rows: RowWriter, node: Node) -> Results:
    emit, (x, indexes, updates) = rows.emit, (rows.stack(node.input(at)) for at in range(3))
    outer = shape_of(node.input(1))[:-1]
    numbers = emit.unsqueeze(rows.numbers(), *range(1, len(outer) + 2))
    column = emit("Expand", numbers, emit.sizes((1, *outer, 1)))
    return emit.like(node, [x, emit.concat([column, emit.cast(indexes, INT64)], -1), updates])


def _clip(rows: RowWriter, node: Node) -> Results:
    if not any(map(rows.varies, node.inputs[1:])):
        return None
    emit, y = rows.emit, rows.stack(node.input(0))
    for slot, limit in ((1, "Max"), (2, "Min")):
        if bound := node.optional(slot):
            shape = (0, *[1] * rank_of(node.input(0)))
            y = emit(limit, y, emit.reshape(rows.stack(bound), shape))
    return [y]


def _resize(rows: RowWriter, node: Node) -> Results:
    """Rows must be the images of a batch. ONNX Runtime interpolates along all of three axes or
    fewer, and a weight of 0 would let NaN through from the next row."""
    emit, labels, x = rows.emit, row_labels(node), node.input(0)
    if labels is None or any(map(rows.varies, node.inputs[1:])):
        return None
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    rank, has_batch = rank_of(x), labels.of_operand(0)[0] is not None
    added = max(4 - rank, 0 if has_batch else 2)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" or rank + added > 5:
        return None
    old, new = ((*[1] * added, *shape_of(each)) for each in (x, node.outputs[0]))
    operands: list[Operand] = [emit.reshape(rows.of(x), (-1, *old[1:])), None]
    if has_sizes(node):
        operands += [None, emit.sizes((rows.count * new[0], *new[1:]))]
    else:
        scales = np.ones(added + rank, np.float32)
        scales[added:][list(node.get("axes", range(rank)))] = node.input(2).array
        operands.append(scales)
    (y,) = emit.like(node, operands, axes=None)
    return [emit.reshape(y, (-1, *shape_of(node.outputs[0])))]


def _last_axes(rows: RowWriter, node: Node) -> Results:
    if any(map(rows.varies, node.inputs[1:])):
        return None
    axis = node.get("axis") % rank_of(node.input(0)) + 1
    return rows.emit.like(node, [x and rows.of(x) for x in node.inputs], axis=axis)


_RULES: dict[str, Callable[[RowWriter, Node], Results]] = {
    "Scan": _scan,
    "If": _branches,
    "Gather": _gather,
    "GatherElements": _elements,
    "ScatterElements": _elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Clip": _clip,
    "Resize": _resize,
    "RMSNormalization": _last_axes,
}
