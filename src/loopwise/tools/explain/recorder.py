"""Listens to the pipeline, and has it build code with probes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loopwise.codegen.assembler import Assembler
from loopwise.codegen.probes import CallSite, ProbedGenerator
from loopwise.codegen.program import executable_of
from loopwise.graph import Array, Dim, Graph, Node, Symbol, dims
from loopwise.kernel.program import Program
from loopwise.ops import definition
from loopwise.ops.recurrent import Recurrent
from loopwise.pass_runner import Form, Observer
from loopwise.recurrence import LoopChange
from loopwise.runtime.executable import Executable
from loopwise.targets.target import Target
from loopwise.tools.explain import work
from loopwise.tools.explain.records import LoopWork, Pass

# Passes are reported in groups: by the name of its last pass, the title of each.
_GROUPS = {
    "read": "read",
    "remove dead code": "standardize",
    "restore phases": "expand functions",
    **{name: name for name in ("fold", "merge and rewrite", "settle loops", "end stage")},
}


@dataclass(eq=False, slots=True)
class Build:
    passes: list[Pass]
    loops: list[LoopWork]
    program: Program
    sizes: Mapping[Symbol, int]  # The run-time sizes of the run that it was compiled in.
    sites: list[CallSite]
    switch: Array
    tallies: Array


@dataclass(slots=True)
class _Log:
    passes: list[Pass] = field(default_factory=list)
    counts: Counter[str] | None = None

    def add(self, name: str, graph: Graph, rules: Mapping[str, int] | None = None) -> None:
        after, is_first = _counts(graph), self.counts is None
        before, self.counts = after if self.counts is None else self.counts, after
        changes = {op: after[op] - before[op] for op in before | after if after[op] != before[op]}
        if changes or rules or is_first:
            found = map(_largest_first, (changes, rules or {}))
            self.passes.append(Pass(name, before.total(), after.total(), *found))


def _counts(graph: Graph) -> Counter[str]:
    return Counter(node.op_type for node in _nodes(graph))


def _largest_first(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda pair: -abs(pair[1])))


def _nodes(graph: Graph) -> list[Node]:
    return [node for each in graph.walk() for node in each.nodes()]


class Recorder(Observer):
    def __init__(self, is_stream: bool) -> None:
        self._is_stream = is_stream
        self.builds: list[Build] = []
        self.front, self._log = _Log(), _Log()
        self._source: Graph | None = None
        self._graph: Graph | None = None
        self._loops: list[LoopWork] = []
        self._layers: list[LoopWork] = []

    def began(self, graph: Graph) -> None:
        self._graph, self._log = graph, _Log(counts=_counts(graph))
        if self._is_stream and not self.builds:
            self._log = _Log(counts=self.front.counts)
            self._log.add("make a stream", graph)

    def passed(self, name: str, form: Form, result: Any) -> None:
        if not isinstance(form, Graph):
            return
        if name == "read":
            self._source = self._source or form
            # Passes hand on the names of nodes, but not those of the values between them.
            for node in _nodes(form):
                node.name = node.name or next((v.name for v in node.outputs if v.name), "")
        if form is self._source and name in _GROUPS:
            self.front.add(_GROUPS[name], form)
        elif form is self._graph and name in _GROUPS:
            self._log.add(_GROUPS[name], form, result if name == "merge and rewrite" else None)
            # Noted early: later, a long layer is cut into blocks.
            self._layers = [self._layer(n) for n in _nodes(form) if _is_layer(n)]
        elif form is self._graph and name == "hoist from loops":
            self._log.add(name, form)
            self._loops = self._layers + list(map(self._loop, result))

    def _loop(self, change: LoopChange) -> LoopWork:
        nodes = change.invariant, change.batched, change.sequential
        return LoopWork(change.loop, self._size(change.steps), *map(tuple, nodes))

    def _layer(self, node: Node) -> LoopWork:
        shape = node.input(0).shape
        steps = self._size(shape[node.get("layout", 0)]) if shape else None
        return LoopWork(str(node), steps, (), ("the input's projection",), ("the recurrent cell",))

    @property
    def _sizes(self) -> Mapping[Symbol, int]:
        assert self._graph and self._graph.context.assumptions
        return self._graph.context.assumptions.example

    def _size(self, dim: Dim | None) -> int | None:
        is_known = dim is not None and dims.symbols(dim) <= self._sizes.keys()
        return int(dims.evaluate(dim or 0, self._sizes)) if is_known else None

    def generate(
        self, program: Program, conditions: Sequence[Dim], target: Target, flushes_denormals: bool
    ) -> Executable:
        generator = ProbedGenerator(program, conditions, target, flushes_denormals, work.amounts)
        executable = executable_of(generator, Assembler(target))
        views = generator.views(executable.weights.block)
        log = self._log.passes, self._loops
        self.builds.append(Build(*log, program, self._sizes, generator.sites, *views))
        return executable


def _is_layer(node: Node) -> bool:
    return isinstance(definition(node), Recurrent)
