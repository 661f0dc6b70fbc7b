"""Spells an RNN, GRU or LSTM as a Scan, so that its products can be integer ones.

The input's projection stays ahead of the loop. A single step needs no loop at all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from loopwise.frontends.onnx.vendor.base import Expander
from loopwise.frontends.onnx.vendor.fused import activated
from loopwise.graph import Array, Graph, Node, Port, Value
from loopwise.ops import definition
from loopwise.ops.operands import fixed, shape_of
from loopwise.ops.recurrent import Recurrent, named_activations

# Multiplies a value by some rows of the weights of one direction, given the operand in their slot.
Product: TypeAlias = Callable[[Expander, Value, Value, int, slice], Value]

_ALL = slice(None)


class _Step(NamedTuple):
    emit: Expander
    frame: Value  # The projected input with its biases: [batch, gates * units].
    recur: Callable[[Value, slice], Value]
    functions: Sequence[Callable[[Value], Value]]
    late_bias: Array  # What a GRU adds inside its reset gate.

    def split(self, x: Value, count: int) -> list[Value]:
        return self.emit.add("Split", [x], {"axis": 1, "num_outputs": count}, count)


def _rnn(step: _Step, hidden: Value) -> list[Value]:
    return [step.functions[0](step.emit("Add", step.frame, step.recur(hidden, _ALL)))]


def _gru(step: _Step, hidden: Value) -> list[Value]:
    emit, (gate, squash), units = step.emit, step.functions, len(step.late_bias)
    *given, fresh = step.split(step.frame, 3)
    is_linear = emit.node.get("linear_before_reset")
    sums = step.split(step.recur(hidden, _ALL if is_linear else slice(2 * units)), 2 + is_linear)
    update, reset = (gate(emit("Add", *pair)) for pair in zip(given, sums, strict=False))
    if is_linear:
        recalled = emit("Mul", reset, emit("Add", sums[2], step.late_bias))
    else:
        recalled = step.recur(emit("Mul", reset, hidden), slice(2 * units, None))
    new = emit(
        "Mul", emit("Sub", emit.real(1, hidden), update), squash(emit("Add", fresh, recalled))
    )
    return [emit("Add", new, emit("Mul", update, hidden))]


def _lstm(step: _Step, hidden: Value, old: Value) -> list[Value]:
    emit, (gate, squash, show) = step.emit, step.functions
    admit, reveal, keep, news = step.split(emit("Add", step.frame, step.recur(hidden, _ALL)), 4)
    memory = emit("Add", emit("Mul", gate(keep), old), emit("Mul", gate(admit), squash(news)))
    return [emit("Mul", gate(reveal), show(memory)), memory]


CELLS: dict[str, Callable[..., list[Value]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def can_spell(node: Node) -> bool:
    """Not with lengths, peepholes or other rare options, or with a bias that is fed."""
    bias = node.optional(3)
    has_options = any(map(node.get, ("clip", "input_forget", "layout")))
    return not (has_options or node.optional(4) or node.optional(7) or (bias and not bias.weights))


def spell_recurrence(emit: Expander, project: Product, recur: Product) -> list[Value]:
    """What stands for the outputs of `emit.node`."""
    op = definition(emit.node)
    assert isinstance(op, Recurrent)
    runs = [
        _direction(emit, op, project, recur, index, is_backward)
        for index, is_backward in enumerate(op.directions(emit.node))
    ]
    return [emit.concat(parts, int(not at)) for at, parts in enumerate(zip(*runs, strict=True))]


def _direction(
    emit: Expander, op: Recurrent, project: Product, recur: Product, index: int, is_backward: bool
) -> list[Value]:
    node = emit.node
    x, weights, recurrence = map(node.input, range(3))
    units = fixed(node.get("hidden_size") or shape_of(recurrence)[2])
    bias = node.input(3).array if node.optional(3) else None
    early, late = np.split(
        np.zeros(2 * op.gates * units, x.dtype) if bias is None else bias[index], 2
    )
    is_early = np.arange(len(late)) < (op.gates - op.late_bias(node)) * units
    frames = emit("Add", project(emit, x, weights, index, _ALL), early + late * is_early)
    count = len(op.default_activations)
    named = named_activations(node, op.default_activations, index + 1)[-count:]

    def advance(
        emit: Expander, weights: Value, frame: Value, states: Sequence[Value]
    ) -> list[Value]:
        functions = [
            partial(activated, emit, name=name, numbers=tuple(numbers.values()))
            for name, numbers in named
        ]

        def product(hidden: Value, rows: slice) -> Value:
            return recur(emit, hidden, weights, index, rows)

        return CELLS[node.op_type](_Step(emit, frame, product, functions, late[-units:]), *states)

    def first_state(given: Value | None) -> Value:
        if given:
            return emit("Gather", given, index)
        return emit(
            "Expand", emit.real(0, x), emit.concat([emit.extent(x, 1), emit.sizes([units])])
        )

    initial = [first_state(node.optional(5 + at)) for at in range(op.states)]
    if x.shape and x.shape[0] == 1:
        last = advance(emit, recurrence, emit.squeeze(frames, 0), initial)
        sequence = emit.unsqueeze(last[0], 0)
    else:
        body = Graph(emit.context, "step")
        body.inputs = [Value("", x.dtype) for _ in range(op.states + 1)]
        body.captures = [Value("", *recurrence.type)]
        new = advance(Expander(node, body), body.captures[0], body.inputs[-1], body.inputs[:-1])
        for result in (*new, new[0]):
            body.add_output(result, Port(""))
        ways = (1,) if is_backward else None
        attributes = {
            "body": body,
            "num_scan_inputs": 1,
            "scan_input_directions": ways,
            "scan_output_directions": ways,
        }
        operands = [*initial, frames, recurrence]
        *last, sequence = emit.add("Scan", operands, attributes, op.states + 1, captured=1)
    return [emit.unsqueeze(sequence, 1), *(emit.unsqueeze(state, 0) for state in last)]
