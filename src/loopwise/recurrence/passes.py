"""The loop passes in order, applied to every loop from the innermost out."""

from dataclasses import dataclass, field, replace
from functools import partial

from loopwise.graph import Dim, Graph, Node, Value
from loopwise.ops import definition, infer_graph
from loopwise.ops.emitter import Emitter
from loopwise.ops.loops import LoopParts, ScanAxis
from loopwise.ops.recurrent import Recurrent
from loopwise.options import Options
from loopwise.recurrence.blocks import (
    block_size,
    can_regroup,
    shortest_delay,
    write_at_once,
    write_in_blocks,
)
from loopwise.recurrence.delays import resolve_delays
from loopwise.recurrence.form import Recurrence, has_preserved, write_loop
from loopwise.recurrence.hoisting import Phases
from loopwise.recurrence.invariants import hoist_invariants
from loopwise.recurrence.layers import layer_in_blocks
from loopwise.recurrence.lists import replace_lists
from loopwise.recurrence.projections import split_projections
from loopwise.recurrence.reading import read_counted, read_scan
from loopwise.recurrence.stages import is_sized
from loopwise.rewrite.dead_code import is_preserved
from loopwise.targets.target import TYPICAL_CACHES, Caches

PASS_NAMES = ("hoist_invariants", "split_projections", "hoist", "widen_steps", "block_loops")

# The oldest opsets that have what the rewrites emit: Slice with steps, and Range.
_OLDEST_OPSET = {"Scan": 10, "Loop": 11}


@dataclass(slots=True)
class LoopChange:
    """Where the work of one loop went. Nodes are given as in messages."""

    loop: str
    steps: Dim | None = None
    invariant: list[str] = field(default_factory=list)  # Now computed once, before the loop.
    batched: list[str] = field(default_factory=list)  # Now computed for many steps at once.
    sequential: list[str] = field(default_factory=list)


def standardize_loops(graph: Graph, *, for_file: bool = False) -> None:
    """Replace what no later pass understands: delays, and lists of frames."""
    resolve_delays(graph)
    replace_lists(graph, for_file=for_file)


def optimize_loops(
    graph: Graph, options: Options, *, native: bool = False, caches: Caches = TYPICAL_CACHES
) -> list[LoopChange]:
    """Leave in each loop only what is sequential. With `native`, the result is not for export."""
    standardize_loops(graph, for_file=not native)
    rewriter = _LoopRewriter(options, native=native, scans_only=native, caches=caches)
    rewriter.run(graph)
    if native and options.runs("block_loops"):
        for node in graph.nodes():
            if isinstance(definition(node), Recurrent) and not is_preserved(node):
                emit = Emitter(graph, node.inputs)
                _replace(emit, node, layer_in_blocks(emit, node, caches))
    return rewriter.changes


def convert_to_scans(graph: Graph) -> None:
    """Turn Delay cycles and counted Loops into Scans, and move nothing else."""
    standardize_loops(graph)
    _LoopRewriter(Options(skip=frozenset({"all"})), native=False, scans_only=True).run(graph)


def has_loops(graph: Graph) -> bool:
    return any(_is_loop(node) for each in graph.walk() for node in each.members)


def _is_loop(node: Node) -> bool:
    return node.op_type in _OLDEST_OPSET and node.schema is not None


@dataclass(slots=True)
class _LoopRewriter:
    options: Options
    native: bool
    scans_only: bool
    caches: Caches = TYPICAL_CACHES
    changes: list[LoopChange] = field(default_factory=list)

    def run(self, root: Graph) -> None:
        graphs = [graph for graph in root.walk() if any(map(_is_loop, graph.members))]
        if not graphs:
            return
        infer_graph(root)
        faulty = {each for graph in root.walk() if graph.fault for each in graph.walk()}
        for graph in reversed([graph for graph in graphs if graph not in faulty]):
            graph.reorder(graph.nodes())
            for node in filter(_is_loop, graph.nodes()):
                if graph.context.opset >= _OLDEST_OPSET[node.op_type] and not has_preserved(node):
                    self._rewrite(node)
        infer_graph(root)

    def _rewrite(self, node: Node) -> None:
        if node.op_type == "Loop" and LoopParts.of(node).steps == 0:
            return
        emit = Emitter(node.graph, node.inputs)
        change = LoopChange(str(node), sequential=list(map(str, node.get("body").members)))
        self.changes.append(change)
        results = self._restructure(emit, node, change)
        if results is None and self.options.runs("hoist_invariants"):
            results = _without_invariants(emit, node, change)
        _replace(emit, node, results)

    def _restructure(self, emit: Emitter, node: Node, change: LoopChange) -> list[Value] | None:
        is_scan = node.op_type == "Scan"
        found = read_scan(emit, node) if is_scan else read_counted(emit, node)
        if found is None:
            return None
        loop, writes = found
        if not is_scan and emit.context.assumptions is not None:
            values = [loop.clock, *(value for each in loop.body.members for value in each.outputs)]
            if not all(is_sized(value, emit.context) for value in values):
                return None  # It is unrolled, or has its turn in a stage that knows its sizes.
        if self.scans_only or emit.context.at_most(1, loop.steps):
            loop.limit = None
        if self.native and loop.is_backward:
            loop = replace(loop, sequences=list(map(emit.flip, loop.sequences)), is_backward=False)
            writes = [ScanAxis(axis, not flag) for axis, flag in writes]
        earlier = len(emit.added)
        has_moved = self._prepare(emit, loop)
        change.steps, change.invariant = loop.steps, list(map(str, emit.added[earlier:]))
        phases = Phases(emit, loop, native=self.native) if self.options.runs("hoist") else None
        hoisted = phases.hoisted if phases else {}
        change.batched = list(map(str, hoisted))
        change.sequential = [str(each) for each in loop.body.nodes() if each not in hoisted]
        if phases and phases.moves_anything:
            outputs = self._write_hoisted(emit, loop, phases)
        elif has_moved or self.native or (not is_scan and loop.limit is None):
            outputs = self._write_cycles(emit, loop)
        else:
            return None
        states = len(loop.initial)
        return outputs[:states] + [
            emit.move_axis(emit.flip(result) if track.is_backward else result, 0, track.axis)
            for result, track in zip(outputs[states:], writes, strict=True)
        ]

    def _prepare(self, emit: Emitter, loop: Recurrence) -> bool:
        runs = self.options.runs
        hoist = partial(hoist_invariants, emit, loop.body, loop.captures, loop.steps)
        has_moved = runs("hoist_invariants") and hoist()
        if runs("hoist") and runs("split_projections"):
            split_projections(loop)
            has_moved |= runs("hoist_invariants") and hoist()
        return has_moved

    def _write_hoisted(self, emit: Emitter, loop: Recurrence, phases: Phases) -> list[Value]:
        may_block = self.native and self.options.runs("block_loops") and can_regroup(emit, loop)
        if size := may_block and block_size(loop.steps, phases.stored_elements, self.caches):
            return write_in_blocks(emit, loop, size, self._write_block, self._write_block)
        return phases.write(self._write_cycles)

    def _write_block(self, emit: Emitter, loop: Recurrence) -> list[Value]:
        return Phases(emit, loop, native=True).write(self._write_cycles)

    def _write_cycles(self, emit: Emitter, loop: Recurrence) -> list[Value]:
        if self.native and self.options.runs("widen_steps"):
            delay = shortest_delay(emit, loop)
            if delay > 1 and emit.context.at_most(delay, loop.steps):
                return write_in_blocks(emit, loop, delay, write_at_once, write_loop)
        return write_loop(emit, loop)


def _without_invariants(emit: Emitter, node: Node, change: LoopChange) -> list[Value] | None:
    """Move only the invariants out of a loop with no other form, such as an early exit."""
    body, captures = node.get("body").clone(emit.context), node.captures
    steps = LoopParts.of(node).steps if node.op_type == "Loop" else None
    earlier = len(emit.added)
    if not hoist_invariants(emit, body, captures, steps):
        return None
    change.invariant = list(map(str, emit.added[earlier:]))
    change.sequential = list(map(str, body.nodes()))
    inputs, attributes = [*node.operands, *captures], {**node.attributes, "body": body}
    return emit.add(node.op_type, inputs, attributes, len(node.outputs), node.name, len(captures))


def _replace(emit: Emitter, node: Node, results: list[Value] | None) -> None:
    if results is not None:
        for old, new in zip(node.outputs, results, strict=True):
            if new.producer in emit.added and not new.name:
                new.name = old.name
        emit.editor.replace_node(node, results)
    emit.sweep()
