"""The passes in order: from what a user gives to native code."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from loopwise import recurrence
from loopwise.codegen.program import generate
from loopwise.frontends.sources import ModelSource, load_graph
from loopwise.graph import Array, Assumptions, Dim, Graph, Symbol, dims
from loopwise.kernel.program import Program
from loopwise.options import Options
from loopwise.recurrence.draws import needs_key
from loopwise.rewrite import simplify as simplification
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.deciding import deciding_inputs
from loopwise.rewrite.expansion import expand_functions, require_supported
from loopwise.rewrite.phases import restore_phases
from loopwise.rewrite.specialize import apply_options, fix_constants
from loopwise.runtime.executable import Executable
from loopwise.schedule import program as scheduling
from loopwise.schedule.program import lower_model, schedule_items
from loopwise.schedule.stream import lower_stream
from loopwise.streaming import ChunkModel
from loopwise.streaming.packing import pack_state
from loopwise.streaming.preparation import in_recent_opset
from loopwise.targets.catalog import native_target
from loopwise.targets.target import Target

PASSES = (*simplification.PASS_NAMES, *recurrence.PASS_NAMES, *scheduling.PASSES)

# Index tables up to this size are worth computing: they often turn out to be plain slices.
_FOLDING_GROWTH = 1 << 20


class Observer:
    """Hears of each pass, and has the last step to itself. This one is deaf."""

    def loaded(self, name: str, graph: Graph) -> None:
        """After each step that does not depend on the shapes of a run."""

    def began(self, graph: Graph) -> None:
        """Before the passes that end in one executable."""

    def passed(self, name: str, graph: Graph, rules: Mapping[str, int] | None = None) -> None:
        """After each of them, with how often each rule applied."""

    def moved(self, graph: Graph, loops: Sequence[recurrence.LoopChange]) -> None:
        """After work has been moved out of loops."""

    def generate(
        self, program: Program, conditions: Sequence[Dim], target: Target, flushes_denormals: bool
    ) -> Executable:
        return generate(program, conditions, target, flushes_denormals)


_DEAF = Observer()
# Stages compile in the middle of a run, so no argument could carry this to all of them.
_observer = ContextVar("observer", default=_DEAF)


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """`observer` hears of all that this thread compiles meanwhile."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def load(model: ModelSource, options: Options) -> Graph:
    """The model with the options applied, still in standard ONNX."""
    options.require_known_passes(PASSES)
    graph = load_graph(model, snapshot=True)
    _observer.get().loaded("read", graph)
    apply_options(graph, options)
    recurrence.standardize_loops(graph)
    remove_dead_code(graph)
    _observer.get().loaded("standardize", graph)
    return graph


def prepare(model: ModelSource, options: Options, *, for_stream: bool = False) -> Graph:
    """All that does not depend on the shapes of a run."""
    graph = load(model, options)
    if for_stream:
        graph = in_recent_opset(graph)  # Now, since bodies bring nodes of other opsets.
    expand_functions(graph)
    require_supported(graph)
    restore_phases(graph)
    _observer.get().loaded("expand functions", graph)
    return graph


def without_defaults(source: Graph, fed: Collection[str], states: Collection[str] = ()) -> Graph:
    """A copy in which each input with a default is either among `fed`, or a constant.

    Only the inputs among `states` keep their defaults, which are their first values.
    """
    graph, kept = source.clone(), {*fed, *states}
    fix_constants(graph, {v.name: w.array for v, w in graph.defaults.items() if v.name not in kept})
    graph.defaults = {v: weights for v, weights in graph.defaults.items() if v.name in states}
    return graph


def specialize(
    source: Graph,
    options: Options,
    shapes: Mapping[str, dims.Shape],
    values: Mapping[str, Array],
    example: Mapping[Symbol, int],
) -> Graph:
    """A copy for inputs of `shapes` and of `values`. Any others take their defaults."""
    graph = without_defaults(source, [*shapes, *values])
    graph.context.assumptions = Assumptions(example)
    fix_constants(graph, values)
    for value in graph.inputs:
        value.shape = shapes[value.name]
    _observer.get().began(graph)
    _simplify(graph, options)
    if recurrence.has_loops(graph):
        recurrence.convert_to_scans(graph)
        recurrence.settle_loops(graph)
        _observer.get().passed("settle loops", graph)
        _simplify(graph, options)
    return graph


def _simplify(graph: Graph, options: Options) -> None:
    passed = _observer.get().passed
    rules = simplification.simplify(
        graph,
        options,
        native=True,
        growth=_FOLDING_GROWTH,
        progress=lambda _: passed("fold", graph),
    )
    passed("merge and rewrite", graph, rules)


def _optimize_loops(graph: Graph, options: Options) -> None:
    _observer.get().passed("end stage", graph)
    _observer.get().moved(graph, recurrence.optimize_loops(graph, options, native=True))


def schedule(graph: Graph, options: Options, target: Target) -> Program:
    """Of one stage: `recurrence.end_stage` has taken away all that is sized from its results."""
    _optimize_loops(graph, options)
    return schedule_items(lower_model(graph, options, target), options, target)


def compile_graph(graph: Graph, options: Options) -> Executable:
    target = native_target()
    program = schedule(graph, options, target)
    assert graph.context.assumptions is not None
    conditions = list(graph.context.assumptions.nonnegative)
    return _observer.get().generate(program, conditions, target, options.flushes_denormals)


def schedule_chunks(model: ChunkModel, options: Options, target: Target) -> Program:
    """Both graphs of `model` are simplified in place."""
    _observer.get().began(model.steady)
    for graph in (model.steady, model.general):
        graph.context.assumptions = Assumptions({})
        _simplify(graph, options)
        _optimize_loops(graph, options)
    return schedule_items(lower_stream(model, options, target), options, target)


def compile_stream(model: ChunkModel, options: Options) -> Executable:
    target = native_target()
    return _observer.get().generate(
        schedule_chunks(model, options, target), [], target, model.flushes_denormals
    )


def compile_batch(
    step: Graph,
    options: Options,
    shapes: Mapping[str, dims.Shape],
    pairs: Mapping[str, str],
    results: Collection[str],
    members: int,
) -> Executable | None:
    """Code that runs `step` for several members at once, with their states packed.

    None if a run needs Python: for fresh random keys, or for shapes that depend on data.
    """
    if needs_key(step) or deciding_inputs(step):
        return None
    graph, target = specialize(step, options, shapes, {}, {}), native_target()
    if recurrence.end_stage(graph):
        return None
    pack_state(graph, pairs, results)
    _simplify(graph, options)
    _optimize_loops(graph, options)
    program = schedule_items(lower_model(graph, options, target), options, target, members)
    return _observer.get().generate(program, [], target, options.flushes_denormals)
