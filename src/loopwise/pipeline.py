"""Every pass, by name and in order: from what a user gives to native code.

a model     prepare   specialize                schedule          schedule_items   generate
a batch     prepare   specialize   pack_state   schedule          schedule_items   generate
a decoder   prepare   specialize                compile_step      schedule_items   generate
a stream    prepare   streaming.to_chunks       schedule_chunks   schedule_items   generate

`run` runs a pass that works in place, and `passed` reports one that makes a new form. Under
LOOPWISE_DUMP, both write a file of that name.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from loopwise import recurrence, streaming
from loopwise.codegen.program import generate
from loopwise.frontends.sources import ModelSource, load_graph
from loopwise.graph import Array, Assumptions, Dim, Graph, Symbol, dims
from loopwise.graph.context import Proofs
from loopwise.kernel.program import Kernel, Program, kernels
from loopwise.options import Options
from loopwise.pass_runner import compiling, observer, passed, run
from loopwise.recurrence.draws import needs_key
from loopwise.recurrence.ranges import count_ranges
from loopwise.recurrence.stages import stale_nodes
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.deciding import deciding_inputs
from loopwise.rewrite.expansion import expand_functions, require_supported
from loopwise.rewrite.phases import restore_phases
from loopwise.rewrite.quantized import use_integer_products
from loopwise.rewrite.simplify import PASS_NAMES, simplify
from loopwise.rewrite.specialize import apply_options, fix_constants
from loopwise.rewrite.vendor import expand_vendor_operators
from loopwise.runtime.executable import Executable
from loopwise.schedule.fusion.blocking import run_in_blocks
from loopwise.schedule.fusion.inlining import Fusion
from loopwise.schedule.fusion.kernels import build_kernels
from loopwise.schedule.fusion.members import add_member_axis
from loopwise.schedule.fusion.outputs import shareable_ports
from loopwise.schedule.loop_nest import collapse_loops, share_reduction_loops, split_quotients
from loopwise.schedule.memory.planning import plan_memory, preserved_buffers
from loopwise.schedule.memory.updates import drop_unread_fills, update_in_place
from loopwise.schedule.program import Lowered, build_program, lower_model
from loopwise.schedule.step import StepLayout, lower_step
from loopwise.schedule.stream import lower_stream
from loopwise.schedule.tiling.layout import apply_layouts, choose_layouts, trip_counts
from loopwise.schedule.tiling.packing import pack_constants
from loopwise.schedule.tiling.sharing import share_among_threads
from loopwise.schedule.tiling.tiles import tile_kernels
from loopwise.schedule.tiling.widening import choose_widening
from loopwise.streaming import ChunkModel
from loopwise.streaming.packing import pack_state
from loopwise.streaming.preparation import in_recent_opset
from loopwise.streaming.timeless import split_prelude
from loopwise.targets.native import native_target
from loopwise.targets.target import Target

_SCHEDULING = ("fuse", "layout", "inplace", "order", "winograd", "fft", "block", "integer_products")
# What `skip` accepts.
PASSES = (*PASS_NAMES, *recurrence.PASS_NAMES, *streaming.PASS_NAMES, *_SCHEDULING)

# Index tables up to this size are worth computing: they often turn out to be plain slices.
_FOLDING_GROWTH = 1 << 20


def load(model: ModelSource, options: Options) -> Graph:
    """The model with the options applied, still in standard ONNX."""
    options.require_known_passes(PASSES)
    graph = passed("read", load_graph(model, snapshot=True))
    run("apply options", apply_options, graph, options)
    # No later pass understands a cycle through a Delay, or a list of frames.
    run("standardize loops", recurrence.standardize_loops, graph)
    # An operator that nothing reads must not get the model refused.
    run("remove dead code", remove_dead_code, graph)
    # Before a model is cut into sections, which takes the types of standard operators.
    run("expand vendor operators", expand_vendor_operators, graph)
    return graph


@compiling()
def prepare(model: ModelSource, options: Options, *, for_stream: bool = False) -> Graph:
    """The model after all the passes that do not depend on the shapes of a run."""
    graph = load(model, options)
    if for_stream:  # Before functions are expanded, since their bodies are of other opsets.
        graph = passed("upgrade opset", in_recent_opset(graph))
    run("expand functions", expand_functions, graph)
    require_supported(graph)
    # Before any rewrite changes the nodes by which a phase is recognised.
    run("restore phases", restore_phases, graph)
    return graph


def without_defaults(source: Graph, fed: Collection[str], states: Collection[str] = ()) -> Graph:
    """A copy in which each input with a default is either among `fed`, or a constant.

    Only the inputs among `states` keep their defaults, which are their first values.
    """
    graph, kept = source.clone(), {*fed, *states}
    fix_constants(graph, {v.name: w.array for v, w in graph.defaults.items() if v.name not in kept})
    graph.defaults = {v: weights for v, weights in graph.defaults.items() if v.name in states}
    return graph


@compiling()
def specialize(
    source: Graph,
    options: Options,
    shapes: Mapping[str, dims.Shape],
    values: Mapping[str, Array],
    example: Mapping[Symbol, int],
    slices_fit: bool = False,
) -> Graph:
    """A copy for inputs of `shapes` and of `values`. Any others take their defaults."""
    graph = without_defaults(source, [*shapes, *values])
    graph.context.assumptions = Assumptions(example, slices_fit)
    fix_constants(graph, values)
    for value in graph.inputs:
        value.shape = shapes[value.name]
    observer.get().began(graph)
    _simplify(graph, options)
    if recurrence.has_loops(graph):
        # After folding, which finds the counts of steps. A Scan's results then have shapes.
        run("convert to scans", recurrence.convert_to_scans, graph)
        run("settle loops", recurrence.settle_loops, graph)
        _simplify(graph, options)
    before = math.inf
    while 0 < (stale := stale_nodes(graph)) < before:
        _simplify(graph, options)
        before = stale
    run("count ranges", count_ranges, graph)  # Last, since it costs a stage.
    return graph


def _simplify(graph: Graph, options: Options) -> None:
    """Folding comes first, since most rules match only constant operands."""
    finished = iter(("start to simplify", "fold"))

    def report(_: str) -> None:
        passed(next(finished), graph)

    run(
        "merge and rewrite",
        simplify,
        graph,
        options,
        native=True,
        growth=_FOLDING_GROWTH,
        progress=report,
    )


def _hoist(graph: Graph, options: Options, target: Target) -> None:
    hoist = partial(recurrence.optimize_loops, native=True, caches=target.caches)
    run("hoist from loops", hoist, graph, options)


def _use_integers(graph: Graph, options: Options) -> None:
    """Last of the passes on a graph, since it hides products from the others."""
    if options.runs("integer_products"):
        run("integer products", use_integer_products, graph)


@compiling()
def schedule(graph: Graph, options: Options, target: Target, members: int | None = None) -> Program:
    """The program of one stage: `recurrence.end_stage` has cut off what its results give sizes."""
    passed("end stage", graph)
    _hoist(graph, options, target)
    _use_integers(graph, options)
    return schedule_items(lower_model(graph, options, target), options, target, members)


@compiling()
def schedule_chunks(model: ChunkModel, options: Options, target: Target) -> Program:
    """The program of a stream. The graphs of `model` are simplified in place."""
    observer.get().began(model.steady)
    for graph in model.graphs:
        graph.context.assumptions = Proofs(model.symbols)
        _simplify(graph, options)
        _hoist(graph, options, target)
        _use_integers(graph, options)
    feeds = model.general.inputs[: -1 - len(model.states)]
    # After loops have given up what no step changes.
    prelude = split_prelude(model.graphs, len(feeds), {x.name for x in feeds} - {*model.inputs})
    simplify(prelude.graph, options, native=True, growth=_FOLDING_GROWTH)
    return schedule_items(lower_stream(model, prelude, options, target), options, target)


def schedule_items(
    lowered: Lowered, options: Options, target: Target, members: int | None = None
) -> Program:
    """From tensors to a program. With `members`, one run does the work of that many."""
    passed("lower", lowered)  # Operators have chosen Winograd's method and the FFT by now.
    items, estimate, fuses = lowered.items, lowered.estimate, options.runs("fuse")
    commands = passed("fuse", build_kernels(items, Fusion(items, estimate, fuses)))

    shareable = shareable_ports(commands)

    def run_on_kernels(name: str, change: Callable[[Kernel], None]) -> None:
        for kernel in kernels(commands):
            change(kernel)
        passed(name, commands)

    kept = preserved_buffers(lowered.graphs, commands)
    if options.runs("inplace"):
        # Before layouts, since an update and its source must get the same one.
        run("update in place", update_in_place, commands, kept, options.cycle_detection)
        run("drop unread fills", drop_unread_fills, commands)
    if members is not None:
        # Before layouts and tiles, which then find matrix products in place of vector products.
        ports = [*lowered.inputs, *lowered.outputs]
        run("add member axis", add_member_axis, commands, ports, members)

    # Blocks and layouts can judge only linear addresses.
    run_on_kernels("split quotients", split_quotients)
    run_on_kernels("share reduction loops", share_reduction_loops)
    if options.runs("block"):  # Before layouts, since it shrinks buffers to one block.
        run("block", run_in_blocks, commands, estimate, target.caches)

    # After blocks, which change how often a kernel uses each weight, and before all costs.
    run("choose widening", choose_widening, commands, estimate, target)

    trips = trip_counts(commands, estimate)
    layouts = choose_layouts(trips, estimate, target) if options.runs("layout") else {}
    apply_layouts(list(kernels(commands)), layouts)
    passed("layout", commands)
    # Only flat addresses show which loops run on, and longer loops fill vectors better.
    run_on_kernels("collapse loops", collapse_loops)
    turn = Symbol("turn")
    cycles = run("tile", tile_kernels, commands, trips, estimate, target, turn)
    # Weights are stored in the order in which the tiles read them.
    run_on_kernels("pack constants", pack_constants)
    # It needs the tiles' costs, and memory must know which scratch each thread needs a copy of.
    threads = _threads(options, target)
    run("share among threads", share_among_threads, commands, cycles, trips, estimate, threads)

    # Last, since only the final addresses prove that a kernel may overwrite its operand.
    memory = run("plan memory", plan_memory, commands, kept, estimate, options)
    program = build_program(lowered, commands, layouts, cycles, memory, turn)
    program.shareable = shareable
    return passed("build program", program, sizes=lowered.example)


def _threads(options: Options, target: Target) -> int:
    return min(options.threads or target.cores, target.cores)


@compiling()
def _generate(
    program: Program,
    conditions: Sequence[Dim],
    options: Options,
    target: Target,
    flushes_denormals: bool,
) -> Executable:
    """Kernels become loop IR, then LLVM text, then machine code."""
    given = program, conditions, target, flushes_denormals
    return observer.get().generate(*given) or generate(*given, _threads(options, target))


def compile_graph(graph: Graph, options: Options) -> Executable:
    target = native_target()
    program = schedule(graph, options, target)
    assert graph.context.assumptions is not None
    conditions = list(graph.context.assumptions.nonnegative)
    return _generate(program, conditions, options, target, options.flushes_denormals)


def compile_stream(model: ChunkModel, options: Options) -> Executable:
    target = native_target()
    program = schedule_chunks(model, options, target)
    return _generate(program, [], options, target, model.flushes_denormals)


@compiling()
def compile_step(
    graph: Graph,
    options: Options,
    pairs: Mapping[str, str],
    capacity: int,
    timeless: Collection[str],
) -> tuple[Executable, StepLayout]:
    """Code that updates the caches among the states in place. `graph` is specialized."""
    target = native_target()
    _hoist(graph, options, target)
    _use_integers(graph, options)
    prelude = split_prelude([graph], len(graph.inputs), timeless)
    lowered, layout = lower_step(graph, prelude, pairs, capacity, options, target)
    program = schedule_items(lowered, options, target)
    assert graph.context.assumptions is not None
    conditions = list(graph.context.assumptions.nonnegative)
    return _generate(program, conditions, options, target, options.flushes_denormals), layout


def specialize_whole(
    source: Graph, options: Options, shapes: Mapping[str, dims.Shape]
) -> Graph | None:
    """None if a run needs Python: for fresh random keys, or for shapes that depend on data."""
    if needs_key(source) or deciding_inputs(source):
        return None
    graph = specialize(source, options, shapes, {}, {})
    return None if recurrence.end_stage(graph) else graph


@compiling()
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
    graph, target = specialize_whole(step, options, shapes), native_target()
    if graph is None:
        return None
    run("pack state", pack_state, graph, pairs, results)
    _simplify(graph, options)
    program = schedule(graph, options, target, members)
    return _generate(program, [], options, target, options.flushes_denormals)
