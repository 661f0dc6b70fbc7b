"""Prepares for native code the Loops whose length or shapes are not fixed before they start.

y = Loop(most, go) { ... }    =>    padded, n = Loop(most, go) { ...; i + 1 }; y = padded[:n]

What is left depends on data only through `n`, and so belongs to the next stage of the program.
"""

import numpy as np

from loopwise.graph import Graph, Node, Port, Symbol, Value, dims
from loopwise.graph.types import INT64
from loopwise.ops import infer_graph, infer_node
from loopwise.ops.emitter import Emitter, elements, integers
from loopwise.ops.loops import PADDED, LoopParts, not_empty
from loopwise.recurrence.counters import assume_number
from loopwise.recurrence.form import drop_unused
from loopwise.recurrence.reading import window_of
from loopwise.recurrence.stages import is_sized, is_sized_throughout

_MOST_PADDING = 1 << 22  # In elements. Beyond this, the steps are counted in a pass of their own.
_MOST_UNROLLED_NODES = 4096


def settle_loops(root: Graph) -> None:
    has_changed = False
    for graph in reversed(list(root.walk())):
        for node in graph.nodes() if graph.fault is None else ():
            if has_changed:
                infer_node(node)
            if node.op_type == "Loop" and node.schema:
                has_changed |= _settle(node)


def _settle(node: Node) -> bool:
    if not all(is_sized(value, node.context) for value in node.inputs if value):
        return False  # It belongs to a later stage.
    if is_sized_throughout(node):
        return False
    emit, parts = Emitter(node.graph, node.inputs), LoopParts.of(node)
    if parts.runs_to_limit and not parts.is_counted:
        limit = emit("Where", parts.condition, parts.limit, 0)
        emit.editor.set_input(node, 0, limit)
        emit.editor.set_input(node, 1, Value.constant(np.array(True)))
    _gather_windows(node)
    if results := _settled(emit, node):
        for old, new in results.items():
            emit.editor.replace(old, new)
        emit.editor.remove(node)
    return True


def _gather_windows(node: Node) -> None:
    """`x[i : i + k]` as a Gather, whose shape is plain. The limit shows that it stays in range."""
    parts = LoopParts.of(node)
    body, emit = parts.body, Emitter(parts.body)
    if parts.most is None or not any(each.op_type == "Slice" for each in body.members):
        return
    counter, step = body.inputs[0], Symbol("step", parts.most or 1)
    assume_number(counter, step)
    for state, first in zip(body.inputs[2:], parts.initial, strict=True):
        state.shape = first.shape
    for inner in body.captures if parts.most == 0 else ():
        inner.learn_from(not_empty(inner))
    infer_graph(body)
    for each in body.nodes():
        # A state's shape is only assumed here, so windows of what varies must stay as they are.
        is_fixed = each.op_type == "Slice" and each.schema and not each.input(0).producer
        window = is_fixed and each.input(0) not in body.inputs and window_of(each)
        if window and step in dims.symbols(window[1]):
            axis, start, length = window
            stride, offset = dims.split_linear(start, step)
            if isinstance(stride, int) and isinstance(offset, int):
                places = emit("Add", emit("Mul", counter, stride), range(offset, offset + length))
                emit.editor.replace_node(each, [emit("Gather", each.input(0), places, axis=axis)])
    infer_node(node)


def _settled(emit: Emitter, node: Node) -> dict[Value, Value] | None:
    parts, context = LoopParts.of(node), node.context
    states = len(parts.initial)
    inner = (value for each in parts.body.members for value in each.outputs)
    if not all(is_sized(value, context) for value in (*parts.body.inputs, *inner)):
        return _unrolled(emit, node, parts)
    if parts.steps is not None or len(node.outputs) == states:
        return None
    stacks = [value for value in node.outputs[states:] if value.uses]
    if parts.is_counted and stacks:
        return None  # A stage will end at its limit.
    room = parts.most is not None and all(
        not isinstance(parts.most, int) or parts.most * elements(value) <= _MOST_PADDING
        for value in stacks
    )
    if room or not stacks:
        results, count = _counting(emit, node, stacks)
        for value in stacks:
            results[value] = emit("Slice", results[value], [0], count, [0])
        return results
    # Random nodes have their keys by now, so both passes draw the same numbers.
    count = _counting(emit, node, [])[1]
    body = parts.body.clone(context)
    Emitter(body).editor.set_input(body.sink, 0, body.inputs[1])
    inputs = [count, Value.constant(np.array(True)), *node.inputs[2:]]
    again = emit.add("Loop", inputs, {"body": body}, len(node.outputs), node.name, node.captured)
    return dict(zip(node.outputs, again, strict=True))


def _counting(emit: Emitter, node: Node, stacks: list[Value]) -> tuple[dict[Value, Value], Value]:
    """The loop with only `stacks` of its results, padded. Also gives its steps, as a vector."""
    body, captures = node.get("body").clone(emit.context), node.captures
    kept = [*node.outputs[: len(body.inputs) - 2], *stacks]
    frames = dict(zip(node.outputs, body.outputs[1:], strict=True))
    again = body.outputs[0]
    body.inputs.insert(2, Value("steps", INT64, (1,)))
    count = Emitter(body)("Add", body.inputs[2], [1])
    body.set_outputs((y, Port(y.name)) for y in (again, count, *map(frames.__getitem__, kept)))
    drop_unused(body, captures)
    inputs = [node.optional(0), node.optional(1), integers([0]), *node.operands[2:], *captures]
    attributes = {"body": body, PADDED: 1}
    steps, *results = emit.add("Loop", inputs, attributes, len(kept) + 1, node.name, len(captures))
    return dict(zip(kept, results, strict=True)), steps


def _unrolled(emit: Emitter, node: Node, parts: LoopParts) -> dict[Value, Value] | None:
    """One copy of the body for each step, so that each may have shapes of its own."""
    steps, body, states = parts.steps, parts.body, parts.initial
    if not isinstance(steps, int) or steps * len(body.members) > _MOST_UNROLLED_NODES:
        return None
    if not steps and len(node.outputs) > len(states):
        return None
    counter, flag = (dims.static(value.shape) or () for value in body.inputs[:2])
    stacks: list[list[Value]] = [[] for _ in node.outputs[len(states) :]]
    for step in range(steps):
        given = [Value.constant(np.full(counter, step, INT64)), Value.constant(np.ones(flag, bool))]
        results = emit.inline(body, [*given, *states, *node.captures])[1:]
        states = results[: len(states)]
        for stack, frame in zip(stacks, results[len(states) :], strict=True):
            stack.append(emit.unsqueeze(frame, 0))
    return dict(zip(node.outputs, [*states, *map(emit.concat, stacks)], strict=True))
