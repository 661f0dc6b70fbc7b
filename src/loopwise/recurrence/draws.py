"""Hands each random node a key that differs from call to call and from iteration to iteration.

Loop { r = RandomUniform() }    =>    Loop { r = RandomUniform(key * M + i) }
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from loopwise.errors import UnsupportedError
from loopwise.graph import Editor, Graph, Node, Port, Value
from loopwise.graph.types import INT64
from loopwise.ops.emitter import Emitter
from loopwise.ops.random import NUMBER, draws
from loopwise.rewrite.dead_code import with_nested
from loopwise.runtime.keys import SPREAD, key_of

KEY = "<random key>"


def needs_key(graph: Graph) -> bool:
    return any(map(_lacks_key, graph.members))


def add_key_input(graph: Graph) -> None:
    """Each run must then feed `KEY` a new result of `key_of`."""
    graph.inputs.append(_new_key())
    _hand_down(graph, graph.inputs[-1], count())


def add_key_state(graph: Graph, seed: int) -> dict[str, str]:
    """Key a one-step model by a count of its steps. Gives that state's input and output."""
    emit, steps = Emitter(graph), _new_key()
    graph.inputs.append(steps)
    graph.add_output(emit("Add", steps, 1), Port(f"next {KEY}"))
    _hand_down(graph, emit("Add", steps, Value.constant(key_of(seed, 0))), count())
    return {KEY: graph.ports[-1].name}


def _new_key() -> Value:
    return Value(KEY, INT64, (2,))


def _lacks_key(node: Node) -> bool:
    return any(draws(each) and NUMBER not in each.attributes for each in with_nested(node))


def _hand_down(graph: Graph, key: Value, numbers: Iterator[int]) -> None:
    emit = Emitter(graph)
    for node in filter(_lacks_key, graph.nodes()):
        assert node.schema is not None
        if not node.subgraphs:
            node.attributes = {**node.attributes, NUMBER: next(numbers)}
            objection = node.schema.type_objection
            node.schema = replace(node.schema, type_objection=lambda t, o=objection: o(t[:-1]))  # type: ignore[misc]
            _append_input(node, key)
        elif node.op_type == "Scan":
            state = _add_counting_state(node, emit("Mul", key, SPREAD))
            _hand_down(node.get("body"), state, numbers)
        else:
            is_loop = node.op_type == "Loop"
            _append_input(node, emit("Mul", key, SPREAD) if is_loop else key)
            node.captured += 1
            for body in node.subgraphs:
                body.captures.append(inner := _new_key())
                inner = Emitter(body)("Add", inner, body.inputs[0]) if is_loop else inner
                _hand_down(body, inner, numbers)


def _append_input(node: Node, value: Value) -> None:
    node.inputs.append(None)
    Editor(node.graph).set_input(node, len(node.inputs) - 1, value)


def _add_counting_state(scan: Node, initial: Value) -> Value:
    if scan.version < 9:
        raise UnsupportedError(
            f"Cannot compile {scan}: it draws random numbers, in opset 8.\n  "
            "Export the model with a newer opset."
        )
    graph, body, state, last = scan.graph, scan.get("body"), _new_key(), _new_key()
    body.inputs.insert(0, state)
    outputs = list(zip(body.outputs, body.ports, strict=True))
    body.set_outputs([(Emitter(body)("Add", state, 1), Port(KEY)), *outputs])
    graph.unlink(scan)
    scan.inputs.insert(0, None)
    scan.outputs, last.producer = (last, *scan.outputs), scan
    graph.link(scan)
    Editor(graph).set_input(scan, 0, initial)
    return state
