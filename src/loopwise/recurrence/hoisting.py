"""Runs over all frames at once whatever is on no cycle, and splits what is left into loops.

Scan { h = tanh(x @ W + h @ U); y = h @ V }    =>    p = X @ W; Scan { h = tanh(p + h @ U) }; H @ V

The parts of a body are put in phases. Even phases run over whole sequences, odd ones are loops.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from loopwise.graph import Node, Value
from loopwise.ops import definition
from loopwise.ops.emitter import END, Emitter, elements
from loopwise.ops.recurrent import Recurrent
from loopwise.recurrence.cycles import Cycles, Vertex
from loopwise.recurrence.form import Recurrence, extract_body
from loopwise.recurrence.sequence_forms import SequenceForm, sequence_form

Writer: TypeAlias = Callable[[Emitter, Recurrence], list[Value]]

# Storing frames of more elements than this costs more than a step of any runtime does.
_WIDE_FRAME = 2048
_WEIGHTED = frozenset({"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"})


class Tracks:
    """The values outside a loop that stand for those of its body."""

    def __init__(self, emit: Emitter, loop: Recurrence) -> None:
        self.emit, self.loop = emit, loop
        self.fixed = dict(zip(loop.body.captures, loop.captures, strict=True))
        self.sequences = dict(zip(loop.frames, loop.sequences, strict=True))
        self._inputs = set(loop.body.inputs)

    def varies(self, value: Value | None) -> bool:
        return value is not None and (value.producer is not None or value in self._inputs)

    def outside(self, value: Value) -> Value:
        """What stands for `value` outside the loop: a sequence, if it varies."""
        if self.varies(value):
            return self.sequences[value]
        if value not in self.fixed:
            self.fixed[value] = value.copy()
        return self.fixed[value]

    def sequence(self, value: Value) -> Value:
        found = self.outside(value)
        return found if self.varies(value) else self.emit.repeat(found, self.loop.steps)

    def form_of(self, node: Node) -> SequenceForm | None:
        return sequence_form(self.emit, node, list(map(self.varies, node.inputs)), self.loop.steps)

    def run(self, node: Node, form: SequenceForm) -> None:
        results = form([value and self.outside(value) for value in node.inputs])
        listed = [results] if isinstance(results, Value) else results
        self.sequences.update(zip(node.outputs, listed, strict=True))


class Phases:
    def __init__(self, emit: Emitter, loop: Recurrence, *, native: bool) -> None:
        self.emit, self.loop, self.native = emit, loop, native
        self.tracks, self.cycles = Tracks(emit, loop), Cycles(loop)
        self.phase: dict[Vertex, int] = {}
        self.hoisted: dict[Node, SequenceForm] = {}
        self._wide: set[Value] = set()  # Values that should not be stored for every step.
        for component in self.cycles.components:
            sources = (s for vertex in component for s in self.cycles.sources[vertex])
            earliest = max((self.phase.get(source, 0) for source in sources), default=0)
            stays = len(component) > 1 or not self._leaves(component[0])
            self.phase.update(dict.fromkeys(component, earliest + (earliest % 2 != stays)))
            for vertex in component if stays else ():
                results = vertex.outputs if isinstance(vertex, Node) else (vertex,)
                self._wide.update(v for v in results if elements(v) > _WIDE_FRAME)

    def _leaves(self, vertex: Vertex) -> bool:
        """Whether a vertex on no cycle should run over all frames at once."""
        if isinstance(vertex, Value):
            update = self.cycles.updates[vertex]
            return update is vertex or (update.shape == vertex.shape and update not in self._wide)
        may_be_empty = self.loop.limit is not None and not self.native
        if may_be_empty and isinstance(definition(vertex), Recurrent):
            return False  # ONNX Runtime aborts on an empty batch.
        form = self.tracks.form_of(vertex)
        if form is None:
            return False
        varying = [value for value in vertex.inputs if value and self.tracks.varies(value)]
        if vertex.op_type not in _WEIGHTED or all(map(self.tracks.varies, vertex.inputs[:2])):
            # With no weights to reuse, a step's large results are best consumed where they arise.
            size = sum(map(elements, vertex.outputs))
            grows = size > sum(map(elements, varying)) and (self.native or size > _WIDE_FRAME)
            if grows or not self._wide.isdisjoint(varying):
                if grows:
                    self._wide.update(vertex.outputs)
                return False
        self.hoisted[vertex] = form
        return True

    @property
    def moves_anything(self) -> bool:
        return any(phase != 1 for phase in self.phase.values())

    @property
    def stored_elements(self) -> float:
        """The elements that each step adds to the sequences that hoisting makes."""
        read = {value for node in self.hoisted for value in node.inputs if value and value.producer}
        return sum(map(elements, read.union(*(node.outputs for node in self.hoisted))))

    def write(self, write_loop: Writer) -> list[Value]:
        members: dict[int, list[Vertex]] = defaultdict(list)
        for vertex, phase in self.phase.items():
            members[phase].append(vertex)
        initial = dict(zip(self.loop.states, self.loop.initial, strict=True))
        last: dict[Value, Value] = {}
        for phase, vertices in sorted(members.items()):
            if phase % 2:
                last |= self._write_loop(phase, vertices, initial, write_loop)
                continue
            for vertex in vertices:
                if isinstance(vertex, Node):
                    self.tracks.run(vertex, self.hoisted[vertex])
                else:
                    last[vertex] = self._shift(vertex, initial[vertex])
        results = [self.tracks.sequence(value) for value in self.loop.results]
        return [last[state] for state in initial] + results

    def _shift(self, state: Value, initial: Value) -> Value:
        """A state on no cycle is its update, one step late. Gives its last value."""
        emit, update = self.emit, self.cycles.updates[state]
        if update is state:
            self.tracks.sequences[state] = emit.repeat(initial, self.loop.steps)
            return initial
        parts = [emit.unsqueeze(initial, 0), self.tracks.sequence(update)]
        if self.loop.is_backward:
            joined, cuts = emit.concat(parts[::-1]), ((1, END), (0, 1))
        else:
            joined, cuts = emit.concat(parts), ((0, -1), (-1, END))
        self.tracks.sequences[state], final = (emit.cut(joined, *cut) for cut in cuts)
        return emit.squeeze(final, 0)

    def _write_loop(
        self, phase: int, vertices: list[Vertex], initial: dict[Value, Value], write_loop: Writer
    ) -> dict[Value, Value]:
        loop, tracks, cycles = self.loop, self.tracks, self.cycles
        nodes = sorted((v for v in vertices if isinstance(v, Node)), key=lambda node: node.rank)
        states = [vertex for vertex in vertices if isinstance(vertex, Value)]
        defined = dict.fromkeys([*states, *(value for node in nodes for value in node.outputs)])
        read = dict.fromkeys(value for vertex in vertices for value in cycles.operands(vertex))
        frames = [value for value in read if tracks.varies(value) and value not in defined]
        all_states = loop.states

        def is_read_outside(reader: Node, slot: int) -> bool:
            if reader is not loop.body.sink:
                return self.phase[reader] != phase
            return slot >= len(all_states) or self.phase[all_states[slot]] != phase

        stacked = [value for value in defined if any(is_read_outside(*use) for use in value.uses)]
        outputs = [cycles.updates[state] for state in states] + stacked
        body, free = extract_body(self.emit.graph, nodes, states + frames, outputs, loop.ports)
        part = replace(
            loop,
            body=body,
            initial=[initial[state] for state in states],
            sequences=[tracks.outside(frame) for frame in frames],
            captures=[tracks.outside(value) for value in free],
        )
        results = write_loop(self.emit, part) if outputs else []
        tracks.sequences.update(zip(stacked, results[len(states) :], strict=True))
        return dict(zip(states, results, strict=False))
