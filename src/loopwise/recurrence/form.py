"""The one form of a loop: states, sequences with time on axis 0, and a body for one step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from loopwise.graph import Dim, Editor, Graph, Node, Port, Value
from loopwise.graph.core import Twins, copy_node
from loopwise.graph.types import BOOL, INT64
from loopwise.ops import infer_graph
from loopwise.ops.emitter import Emitter
from loopwise.rewrite.dead_code import is_preserved, remove_dead_code


@dataclass(slots=True)
class Recurrence:
    """The body takes the states and then one frame of each sequence.

    It gives the next states and then one frame of each result. So does the whole: the last
    states, and then the results with time on axis 0.
    """

    body: Graph
    initial: list[Value]
    sequences: list[Value]
    captures: list[Value]
    clock: Value  # Any sequence, for its length.
    name: str = ""
    is_backward: bool = False  # Frames are visited, and results filled, from the last to the first.
    # Set if it must be written as a Loop with this limit: runtimes reject a Scan of no steps.
    limit: Value | None = None
    ports: dict[Value, Port] = field(default_factory=dict)  # Declarations that inference lacks.

    @property
    def steps(self) -> Dim:
        assert self.clock.shape is not None
        return self.clock.shape[0]

    @property
    def states(self) -> list[Value]:
        return self.body.inputs[: len(self.initial)]

    @property
    def frames(self) -> list[Value]:
        return self.body.inputs[len(self.initial) :]

    @property
    def updates(self) -> dict[Value, Value]:
        """The next value of each state."""
        return dict(zip(self.states, self.body.outputs, strict=False))

    @property
    def results(self) -> list[Value]:
        return self.body.outputs[len(self.initial) :]

    def infer(self) -> None:
        for inner, outer in zip(self.body.captures, self.captures, strict=True):
            inner.learn_from(outer)
        infer_graph(self.body)


def frame_of(sequence: Value, name: str = "") -> Value:
    return Value(name, sequence.dtype, sequence.shape and sequence.shape[1:])


def add_capture(body: Graph, captures: list[Value], outer: Value) -> Value:
    inner = Value(outer.name)
    inner.learn_from(outer)
    body.captures.append(inner)
    captures.append(outer)
    return inner


def drop_unused(body: Graph, captures: list[Value]) -> None:
    remove_dead_code(body)
    captures[:] = [
        outer for inner, outer in zip(body.captures, captures, strict=True) if inner.uses
    ]
    body.captures = [inner for inner in body.captures if inner.uses]


def has_preserved(node: Node) -> bool:
    preserve = node.context.preserve
    bodies = [each for body in node.subgraphs for each in body.walk()] if preserve else []
    return is_preserved(node) or any(
        any(map(is_preserved, body.members))
        or any(value.name in preserve for value in body.inputs + body.spare)
        for body in bodies
    )


def bypass_identities(body: Graph) -> None:
    editor = Editor(body)
    for node in body.nodes():
        if node.op_type == "Identity" and node.schema and node.input(0).dtype is not None:
            editor.replace_node(node, [node.input(0)])


def extract_body(
    home: Graph,
    nodes: Iterable[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    ports: Mapping[Value, Port],
) -> tuple[Graph, list[Value]]:
    """Copy `nodes` into a body for a node of `home`. Also gives the other values that they read."""
    body, twins = Graph(home.context, "step"), Twins()
    body.inputs = [twins[value] for value in inputs]
    defined = set(inputs)
    for node in nodes:
        body.append(copy_node(node, body, twins))
        defined.update(node.outputs)
    for value in outputs:
        declared = ports.get(value) if value.dtype is None else None
        body.add_output(twins[value], declared or Port(value.name))
    free = [value for value in twins if value not in defined]
    body.captures = [twins[value] for value in free]
    return body, free


def write_loop(emit: Emitter, loop: Recurrence) -> list[Value]:
    """Emit `loop` as it stands. The node takes over its body."""
    if loop.limit is not None:
        return _write_counted(emit, loop)
    body, sequences = loop.body, loop.sequences
    if not sequences:
        sequences = [loop.clock]
        body.inputs.append(frame_of(loop.clock))
    attributes = {"body": body, "num_scan_inputs": len(sequences)}
    if loop.is_backward:
        attributes["scan_input_directions"] = (1,) * len(sequences)
        if results := len(body.outputs) - len(loop.initial):
            attributes["scan_output_directions"] = (1,) * results
    inputs = [*loop.initial, *sequences, *loop.captures]
    return emit.add("Scan", inputs, attributes, len(body.outputs), loop.name, len(loop.captures))


def _write_counted(emit: Emitter, loop: Recurrence) -> list[Value]:
    body = Graph(emit.context, loop.body.name)
    counter, again = Value("step", INT64, ()), Value("again", BOOL, ())
    states = [state.copy() for state in loop.states]
    body.inputs = [counter, again, *states]
    inner = Emitter(body)
    captures: list[Value] = []
    frames = [
        counter
        if sequence is loop.clock
        else inner("Gather", add_capture(body, captures, sequence), counter)
        for sequence in loop.sequences
    ]
    outer = [add_capture(body, captures, value) for value in loop.captures]
    outputs = inner.inline(loop.body, [*states, *frames, *outer])
    body.set_outputs(zip([again, *outputs], [Port("again"), *loop.body.ports], strict=True))
    inputs = [loop.limit, Value.constant(np.array(True)), *loop.initial, *captures]
    results = emit.add("Loop", inputs, {"body": body}, len(outputs), loop.name, len(captures))
    for slot, frame in enumerate(loop.results, len(states)):
        # After no steps, a runtime knows only the fixed sizes of a result.
        shape = frame.shape or ()
        if any(not isinstance(size, int) for size in shape) and emit.can_spell(shape):
            results[slot] = emit.reshape(results[slot], (0, *shape))
        if results[slot].shape is not None and frame.shape is not None:
            results[slot].shape = (loop.steps, *shape)
    return results


def count_to(emit: Emitter, limit: Value) -> Value:
    """The sequence of a Loop's counter."""
    return emit("Range", 0, emit.reshape(limit, ()), 1)
