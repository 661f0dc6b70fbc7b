"""The passes in order: from what a user gives to native code."""

import math
from collections.abc import Mapping

from loopwise import recurrence
from loopwise.codegen.program import generate
from loopwise.codegen.targets import native_target
from loopwise.formats.sources import ModelSource, load_graph
from loopwise.graph import Array, Assumptions, Graph, Symbol, dims
from loopwise.kernel.program import Program
from loopwise.kernel.target import Target
from loopwise.ops import infer_graph
from loopwise.ops.lowering import require_native_type
from loopwise.options import Options
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.expansion import expand_functions, require_supported
from loopwise.rewrite.folding import fold_constants
from loopwise.rewrite.specialize import apply_options, fix_constants
from loopwise.runtime.executable import Executable, require_memory
from loopwise.schedule import program as scheduling

PASSES = ("fold", "dce", *recurrence.PASS_NAMES, *scheduling.PASSES)

# Index tables up to this size are worth computing: they often turn out to be plain slices.
_FOLDING_GROWTH = 1 << 20


def prepare(model: ModelSource, options: Options) -> Graph:
    """All that does not depend on the shapes of a run."""
    options.require_known_passes(PASSES)
    graph = load_graph(model, snapshot=True)
    apply_options(graph, options)
    recurrence.standardize_loops(graph)
    remove_dead_code(graph)
    expand_functions(graph)
    require_supported(graph)
    for value in graph.inputs:
        require_native_type(value, "the model's input")
    return graph


def specialize(
    source: Graph,
    options: Options,
    shapes: Mapping[str, dims.Shape],
    values: Mapping[str, Array],
    example: Mapping[Symbol, int],
) -> Graph:
    """A copy for inputs of `shapes` and of `values`. Any others take their defaults."""
    graph = source.clone()
    graph.context.assumptions = Assumptions(example)
    defaults = {v.name: w.array for v, w in graph.defaults.items() if v.name not in shapes}
    fix_constants(graph, {**defaults, **values})
    for value in graph.inputs:
        value.shape = shapes[value.name]
    _simplify(graph, options)
    if recurrence.has_loops(graph):
        recurrence.convert_to_scans(graph)
        recurrence.settle_loops(graph)
        _simplify(graph, options)
    return graph


def _simplify(graph: Graph, options: Options) -> None:
    if options.runs("fold"):
        fold_constants(graph, _FOLDING_GROWTH)
    else:
        infer_graph(graph)
    if options.runs("dce"):
        remove_dead_code(graph)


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
    return generate(program, list(graph.context.assumptions.nonnegative), target)
