"""The passes in order: from what a user gives to native code."""

import math
from collections.abc import Collection, Mapping

from loopwise import recurrence
from loopwise.codegen.program import generate
from loopwise.codegen.targets import native_target
from loopwise.formats.sources import ModelSource, load_graph
from loopwise.graph import Array, Assumptions, Graph, Symbol, dims
from loopwise.kernel.program import Program
from loopwise.kernel.target import Target
from loopwise.options import Options
from loopwise.rewrite import simplify as simplification
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.expansion import expand_functions, require_supported
from loopwise.rewrite.specialize import apply_options, fix_constants
from loopwise.runtime.executable import Executable, require_memory
from loopwise.schedule import program as scheduling
from loopwise.schedule.stream import schedule_stream
from loopwise.streaming import ChunkModel

PASSES = (*simplification.PASS_NAMES, *recurrence.PASS_NAMES, *scheduling.PASSES)

# Index tables up to this size are worth computing: they often turn out to be plain slices.
_FOLDING_GROWTH = 1 << 20


def load(model: ModelSource, options: Options) -> Graph:
    """The model with the options applied, still in standard ONNX."""
    options.require_known_passes(PASSES)
    graph = load_graph(model, snapshot=True, any_opset=True)
    apply_options(graph, options)
    recurrence.standardize_loops(graph)
    remove_dead_code(graph)
    return graph


def prepare(model: ModelSource, options: Options) -> Graph:
    """All that does not depend on the shapes of a run."""
    graph = load(model, options)
    expand_functions(graph)
    require_supported(graph)
    return graph


def without_defaults(source: Graph, fed: Collection[str]) -> Graph:
    """A copy in which each input with a default is either among `fed`, or a constant."""
    graph = source.clone()
    fix_constants(graph, {v.name: w.array for v, w in graph.defaults.items() if v.name not in fed})
    graph.defaults.clear()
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
    _simplify(graph, options)
    if recurrence.has_loops(graph):
        recurrence.convert_to_scans(graph)
        recurrence.settle_loops(graph)
        _simplify(graph, options)
    return graph


def _simplify(graph: Graph, options: Options) -> None:
    simplification.simplify(graph, options, native=True, growth=_FOLDING_GROWTH)


def schedule(graph: Graph, options: Options, target: Target) -> Program:
    """Of one stage: `recurrence.end_stage` has taken away all that is sized from its results."""
    recurrence.optimize_loops(graph, options, native=True)
    for node in graph.members:
        for value in node.outputs:
            if (shape := dims.static(value.shape)) is not None and math.prod(shape) >> 48:
                require_memory(math.prod(shape))
    return scheduling.schedule(graph, options, target)


def compile_graph(graph: Graph, options: Options) -> Executable:
    target = native_target()
    program = schedule(graph, options, target)
    assert graph.context.assumptions is not None
    conditions = list(graph.context.assumptions.nonnegative)
    return generate(program, conditions, target, options.flushes_denormals)


def schedule_chunks(model: ChunkModel, options: Options, target: Target) -> Program:
    """Both graphs of `model` are simplified in place."""
    for graph in (model.steady, model.general):
        graph.context.assumptions = Assumptions({})
        _simplify(graph, options)
        recurrence.optimize_loops(graph, options, native=True)
    return schedule_stream(model, options, target)


def compile_stream(model: ChunkModel, options: Options) -> Executable:
    target = native_target()
    return generate(schedule_chunks(model, options, target), [], target, flushes_denormals=True)
