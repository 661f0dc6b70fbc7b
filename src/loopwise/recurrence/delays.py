"""Finds the loops that cycles through Delay make, and writes them with standard operators.

h = tanh(p + Delay(h))    =>    h = Scan(zeros, p) { state, frame: tanh(frame + state) }
y = Delay(x)              =>    y = Concat(zeros, x)[:-1]
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from loopwise.errors import ModelError
from loopwise.graph import Dim, Editor, Graph, Node, Port, Value
from loopwise.graph.components import is_cycle, strong_components
from loopwise.graph.core import Twins, copy_node
from loopwise.ops.emitter import END, Emitter
from loopwise.ops.operands import shape_of
from loopwise.recurrence.form import Recurrence, add_capture, write_loop
from loopwise.recurrence.framewise import sequence_slots

# Up to this delay, each past frame is a state of its own, which later passes can see through.
_LONGEST_CHAIN = 32
_NAMED_NODES = 12


@dataclass(slots=True)
class DelayLoop:
    nodes: list[Node]  # In the order of one step. The delays come first.
    is_backward: bool

    @property
    def delays(self) -> list[Node]:
        return [node for node in self.nodes if node.is_delay]

    @property
    def shortest_delay(self) -> int:
        return int(min(delay.get("steps") for delay in self.delays))


def order_loops(graph: Graph) -> list[Node | DelayLoop]:
    """Rank the nodes in an order that can run. Gives it, with each loop as one block."""
    blocks = [
        _as_loop(component) if is_cycle(component, _sources) else component[0]
        for component in strong_components(graph.nodes(), _sources)
    ]
    graph.reorder(n for each in blocks for n in ([each] if isinstance(each, Node) else each.nodes))
    return blocks


def _sources(node: Node) -> Iterator[Node]:
    return (value.producer for value in node.inputs if value and value.producer)


def _as_loop(members: list[Node]) -> DelayLoop:
    inside = set(members)
    members.sort(key=lambda node: (not node.is_delay, node.rank))

    def same_step(node: Node) -> list[Node]:
        return [source for source in node.predecessors() if source in inside]

    delays = [node for node in members if node.is_delay]
    for delay in delays:
        if same_step(delay):
            raise ModelError(
                f"The initial state of {delay} depends on its own loop: {_path(members, ', ')}.\n  "
                "Compute it from values that are known before the loop starts."
            )
    order = strong_components(members, same_step)
    for group in order:
        if is_cycle(group, same_step):
            raise ModelError(
                f"The graph has a cycle with no delay: {_path(_cycle_in(group))}.\n  "
                "A value cannot depend on itself at the same step. Read its past or its future."
            )
    directions = {delay.get("direction"): delay for delay in delays}
    if len(directions) > 1:
        raise ModelError(
            f"A loop runs in both directions: {directions['past']} reads the past and "
            f"{directions['future']} the future.\n  Its nodes are {_path(members, ', ')}.\n  "
            "No step could come first. Give each direction a loop of its own."
        )
    return DelayLoop([group[0] for group in order], "future" in directions)


def _cycle_in(component: list[Node]) -> list[Node]:
    inside, node = set(component), component[0]
    path: dict[Node, int] = {}
    while node not in path:
        path[node] = len(path)
        node = next(source for source in node.predecessors() if source in inside)
    return [node, *reversed(list(path)[path[node] :])]


def _path(nodes: list[Node], joint: str = " -> ") -> str:
    more = len(nodes) - _NAMED_NODES
    return joint.join(map(str, nodes[:_NAMED_NODES])) + (f" and {more} more" if more > 0 else "")


def resolve_delays(graph: Graph) -> None:
    """Replace every Delay, given a graph whose values have their types."""
    if not any(node.is_delay for node in graph.members):
        return
    for block in order_loops(graph):
        if isinstance(block, DelayLoop):
            _LoopWriter(graph, block).write()
        elif block.is_delay:
            _write_shift(block)


def _history(emit: Emitter, delay: Node) -> Value:
    """The frames that lie beyond the edge of the sequence, in the order of time."""
    result = delay.outputs[0]
    shape = (delay.get("steps"), *shape_of(result)[1:])
    if not emit.can_spell(shape):
        raise ModelError(
            f"{delay} gives {result}, but nothing that its loop reads has those sizes.\n  "
            "Give it an initial state of the full size of a frame."
        )
    initial = delay.optional(1) or Value.constant(np.zeros((), result.dtype))
    return emit("Expand", initial, emit.sizes(shape))


def _take_over(editor: Editor, old: Value, new: Value, inside: Iterable[Node] = ()) -> None:
    new.name, new.shape = new.name or old.name, old.shape
    for reader, slot in list(old.uses):
        if reader not in inside:
            editor.set_input(reader, slot, new)


def _write_shift(delay: Node) -> None:
    emit, steps = Emitter(delay.graph, delay.inputs), delay.get("steps")
    parts = [_history(emit, delay), delay.input(0)]
    if delay.get("direction") == "past":
        shifted = emit.cut(emit.concat(parts), 0, -steps)
    else:
        shifted = emit.cut(emit.concat(parts[::-1]), steps, END)
    _take_over(emit.editor, delay.outputs[0], shifted)
    emit.editor.remove(delay)


class _LoopWriter:
    """The nodes of the loop run unchanged, on sequences that are `width` frames long."""

    def __init__(self, graph: Graph, loop: DelayLoop) -> None:
        self.loop, self.inside = loop, set(loop.nodes)
        read = [
            v for node in loop.nodes for v in node.inputs if v and v.producer not in self.inside
        ]
        self.emit = Emitter(graph, [*read, *graph.inputs])
        self.length: Dim = shape_of(loop.nodes[0].outputs[0])[0]
        shortest = loop.shortest_delay
        self.width = shortest if shortest > _LONGEST_CHAIN else 1
        self.is_flipped = loop.is_backward and self.width > 1
        self.body = Graph(graph.context, "step")
        self.inner = Emitter(self.body)
        self.twins = Twins()
        self.frames: dict[Value, Value] = {}
        self.fixed: dict[Value, Value] = {}
        self.captures: list[Value] = []

    def write(self) -> None:
        emit, loop, body = self.emit, self.loop, self.body
        states = {delay: self._states(delay) for delay in loop.delays}
        for node in loop.nodes[len(states) :]:
            self._copy(node)
        for delay, chain in states.items():
            for update in self._updates(delay, list(chain)):
                body.add_output(update, Port(""))
        results = [value for node in loop.nodes for value in node.outputs]
        results = [v for v in results if any(reader not in self.inside for reader, _ in v.uses)]
        for value in results:
            body.add_output(self.twins[value], Port(""))
        initial = {state: first for chain in states.values() for state, first in chain.items()}
        body.inputs = [*initial, *self.frames.values()]
        sequences = [self._blocks(value) for value in self.frames]
        clock = sequences[0] if sequences else self._clock()
        form = Recurrence(body, list(initial.values()), sequences, self.captures, clock)
        form.name = loop.nodes[0].name
        form.is_backward = loop.is_backward and not self.is_flipped
        for old, stack in zip(results, write_loop(emit, form)[len(initial) :], strict=True):
            _take_over(emit.editor, old, self._unblocked(stack), self.inside)
        for node in loop.nodes:
            emit.graph.unlink(node)
        emit.sweep()

    def _states(self, delay: Node) -> dict[Value, Value]:
        """The states of one delay, from the oldest frames to the newest, and their first values."""
        emit, steps, history = self.emit, delay.get("steps"), _history(self.emit, delay)
        history = emit.flip(history) if self.loop.is_backward else history
        size = 1 if steps <= _LONGEST_CHAIN else steps
        firsts = [emit.cut(history, at, at + size) for at in range(0, steps, size)]
        states = {Value("", first.dtype, first.shape): first for first in firsts}
        self.twins[delay.outputs[0]] = self.inner.cut(next(iter(states)), 0, self.width)
        return states

    def _updates(self, delay: Node, states: list[Value]) -> list[Value]:
        newest = self.twins[delay.input(0)]
        if _frame_shape(delay.input(0)) != _frame_shape(delay.outputs[0]):
            raise ModelError(f"{delay} reads {delay.input(0)}, but gives {delay.outputs[0]}.")
        if shape_of(states[0])[0] == self.width:
            return [*states[1:], newest]
        return [self.inner.concat([self.inner.cut(states[0], self.width, END), newest])]

    def _copy(self, node: Node) -> None:
        slots = sequence_slots(node, lambda value: value.producer in self.inside, self.length)
        twins = Twins()
        for slot, value in enumerate(node.inputs):
            if value is None:
                continue
            if value.producer in self.inside:
                twins[value] = self.twins[value]
            elif slot in slots:
                if value not in self.frames:
                    shape = (self.width, *_frame_shape(value))
                    self.frames[value] = Value(value.name, value.dtype, shape)
                twins[value] = self.frames[value]
            else:
                if value not in self.fixed:
                    self.fixed[value] = add_capture(self.body, self.captures, value)
                twins[value] = self.fixed[value]
        if node.op_type == "Reshape":
            outer = self.emit.sizes((0, *_frame_shape(node.outputs[0])))
            sizes = add_capture(self.body, self.captures, outer)
            results = [self.inner("Reshape", twins[node.input(0)], sizes)]
        else:
            results = self.inner.insert(copy_node(node, self.body, twins))
        self.twins.update(zip(node.outputs, results, strict=True))

    def _clock(self) -> Value:
        """A sequence for a loop that reads none."""
        if not self.emit.can_spell([self.length]):
            raise ModelError(
                f"The loop through {self.loop.nodes[0]} takes {self.length} steps, "
                "but no input has that size.\n  Declare its length as that of an input."
            )
        return self._blocks(self.emit.repeat(Value.constant(np.zeros((), np.float32)), self.length))

    def _blocks(self, sequence: Value) -> Value:
        emit, width = self.emit, self.width
        if width == 1:
            return emit.unsqueeze(sequence, 1)
        # Ones are safe to divide by. What is computed from them is dropped.
        ones, frame = Value.constant(np.ones((), sequence.dtype)), _frame_shape(sequence)
        filler = emit("Expand", ones, emit.sizes((width - 1, *frame)))
        padded = emit.concat([emit.flip(sequence) if self.is_flipped else sequence, filler])
        blocks = emit.whole_blocks(padded, width)
        return emit.reshape(emit.cut(padded, 0, blocks * width), (-1, width, *frame))

    def _unblocked(self, stack: Value) -> Value:
        emit = self.emit
        if self.width == 1:
            return emit.squeeze(stack, 1)
        sequence = emit.cut(emit.reshape(stack, (-1, *shape_of(stack)[2:])), 0, self.length)
        return emit.flip(sequence) if self.is_flipped else sequence


def _frame_shape(sequence: Value) -> tuple[Dim, ...]:
    return shape_of(sequence)[1:]
