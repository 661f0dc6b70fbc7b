"""Schedules a graph whose shapes are known, in terms of run-time sizes if not as numbers."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from loopwise.graph import Graph, Symbol, Value
from loopwise.kernel.builder import Builder, Item, Methods
from loopwise.kernel.program import Program, kernels
from loopwise.kernel.tensors import Buffer, Role
from loopwise.ops.decisions import decisive_values
from loopwise.ops.lowering import lower_graph, require_native_type
from loopwise.options import Options
from loopwise.rewrite.quantized import use_integer_products
from loopwise.runtime.state import StatePlace
from loopwise.schedule import loop_nest
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.fusion.blocking import run_in_blocks
from loopwise.schedule.fusion.inlining import Fusion
from loopwise.schedule.fusion.kernels import build_kernels
from loopwise.schedule.fusion.members import batch_members
from loopwise.schedule.memory.arena import plan_state, plan_weights
from loopwise.schedule.memory.planning import plan_memory, preserved_buffers
from loopwise.schedule.memory.updates import drop_unread_fills, update_in_place
from loopwise.schedule.tiling.layout import apply_layouts, choose_layouts, strides_of, trip_counts
from loopwise.schedule.tiling.packing import pack_constants
from loopwise.schedule.tiling.reuse import plan_reuse
from loopwise.schedule.tiling.sharing import share_among_threads
from loopwise.schedule.tiling.tiles import tile_kernel
from loopwise.targets.target import ALIGNMENT, Target

PASSES = ("fuse", "layout", "inplace", "order", "winograd", "fft", "block", "integer_products")


@dataclass(frozen=True, slots=True)
class Lowered:
    """A model or a stream in the tensor language, before any decision about kernels or memory."""

    graphs: Sequence[Graph]  # Those that it came from.
    items: Sequence[Item]
    inputs: list[Buffer]
    outputs: list[Buffer]
    estimate: Estimate
    sizes: list[Symbol]  # These and the controls become those of the `Program`.
    controls: list[Symbol] = field(default_factory=list)
    place_states: Callable[[Program], tuple[StatePlace, ...]] = lambda _: ()


def lower_model(graph: Graph, options: Options, target: Target) -> Lowered:
    if options.runs("integer_products"):
        use_integer_products(graph)
    assumptions = graph.context.assumptions
    example = assumptions.example if assumptions else {}
    estimate = Estimate(example)
    build = Builder(fast_methods(graph, options, target, estimate))
    inputs, outputs = list(map(input_buffer, graph.inputs)), []
    for port, tensor in zip(graph.ports, lower_graph(graph, build, inputs), strict=True):
        build.origin = f'output "{port.name}"'
        outputs.append(Buffer(tensor.dtype, tensor.shape, Role.OUTPUT, port.name))
        build.write(outputs[-1], tensor)
    return Lowered([graph], build.items, inputs, outputs, estimate, list(example))


def fast_methods(graph: Graph, options: Options, target: Target, estimate: Estimate) -> Methods:
    allowed = set(filter(options.runs, ("fft", "winograd")))
    return Methods(allowed, target, estimate, decisive_values(graph))


def input_buffer(value: Value) -> Buffer:
    return Buffer(require_native_type(value, "an input"), value.shape or (), Role.INPUT, value.name)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Scheduling makes many small objects and no large garbage. Scanning them is wasted time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def schedule_items(
    lowered: Lowered, options: Options, target: Target, members: int | None = None
) -> Program:
    """With `members`, one run does the work of that many, stacked on a new axis 0."""
    graphs, items, estimate = lowered.graphs, lowered.items, lowered.estimate
    inputs, outputs = lowered.inputs, lowered.outputs
    fuses = options.runs("fuse")
    commands = build_kernels(items, Fusion(items, estimate, fuses), fuses)
    kept = preserved_buffers(graphs, commands)
    if options.runs("inplace"):
        update_in_place(commands, kept, options.cycle_detection)
        drop_unread_fills(commands)
    if members is not None:
        batch_members(commands, [*inputs, *outputs], members)
    for kernel in kernels(commands):
        loop_nest.split_quotients(kernel)  # Blocks and layouts need linear addresses to judge.
        loop_nest.share_reduction_loops(kernel)
    if options.runs("block"):
        run_in_blocks(commands, estimate, target.caches)
    trips = trip_counts(commands, estimate)
    layouts = choose_layouts(trips, estimate, target) if options.runs("layout") else {}
    cycles, turn = {}, Symbol("turn")
    reuse = plan_reuse(commands, turn, target.caches)
    for kernel, count in trips.items():
        apply_layouts(kernel, layouts, loop_nest.all_axes(kernel))
        loop_nest.collapse_loops(kernel)
        cycles[kernel] = count * tile_kernel(kernel, estimate, target, reuse[kernel])
        pack_constants(kernel, target)  # After tiling, whose order of reads it follows.
    threads = min(options.threads or target.cores, target.cores)
    share_among_threads(commands, cycles, trips, estimate, threads)

    memory = plan_memory(commands, kept, estimate, options)
    has_turns = any(kernel.tiling.pace is turn for kernel in trips)
    weights, weight_bytes = plan_weights(commands)
    state, state_bytes = plan_state(commands)
    program = Program(
        inputs,
        outputs,
        commands,
        memory.offsets | weights | state,
        memory.arena_bytes + ALIGNMENT * has_turns,
        weight_bytes,
        state_bytes,
        work=int(sum(cycles[kernel] for kernel in kernels(commands))),
        live_bytes=memory.live_bytes,
        guests=memory.guests,
        turn=turn if has_turns else None,
        own=memory.own,
        own_bytes=memory.own_bytes,
        state_strides={buffer: strides_of(buffer.shape, layouts.get(buffer)) for buffer in state},
        sizes=lowered.sizes,
        controls=lowered.controls,
    )
    program.states = lowered.place_states(program)
    return program
