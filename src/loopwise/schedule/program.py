"""Schedules a graph whose shapes are known, in terms of run-time sizes if not as numbers."""

from loopwise.graph import Graph
from loopwise.kernel.builder import Builder
from loopwise.kernel.program import Program
from loopwise.kernel.target import Target
from loopwise.kernel.tensors import Buffer, Role
from loopwise.ops.lowering import lower_graph, require_native_type
from loopwise.options import Options
from loopwise.schedule import loop_nest
from loopwise.schedule.arena import plan_arena, plan_weights
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.fusion import Fusion
from loopwise.schedule.kernels import build_kernels
from loopwise.schedule.layout import apply_layouts, choose_layouts, trip_counts
from loopwise.schedule.packing import pack_constants
from loopwise.schedule.tiling import tile_kernel

PASSES = ("fuse", "layout")


def schedule(graph: Graph, options: Options, target: Target) -> Program:
    assumptions = graph.context.assumptions
    example = assumptions.example if assumptions else {}
    estimate = Estimate(example)

    build = Builder()
    inputs = [
        Buffer(require_native_type(value, "an input"), value.shape or (), Role.INPUT, value.name)
        for value in graph.inputs
    ]
    outputs = []
    for port, tensor in zip(graph.ports, lower_graph(graph, build, inputs), strict=True):
        build.origin = f'output "{port.name}"'
        outputs.append(Buffer(tensor.dtype, tensor.shape, Role.OUTPUT, port.name))
        build.write(outputs[-1], tensor)

    fuses = options.runs("fuse")
    commands = build_kernels(build.items, Fusion(build.items, estimate, fuses), fuses)
    trips = trip_counts(commands, estimate)
    for kernel in trips:
        loop_nest.split_quotients(kernel)  # Before layout, which needs linear addresses to judge.
        loop_nest.share_reduction_loops(kernel)
    layouts = choose_layouts(trips, estimate, target) if options.runs("layout") else {}
    work = 0.0
    for kernel, count in trips.items():
        apply_layouts(kernel, layouts, loop_nest.all_axes(kernel))
        loop_nest.collapse_loops(kernel)
        work += count * tile_kernel(kernel, estimate, target)
        pack_constants(kernel)  # After tiling, whose order of reads it follows.

    scratch, arena_bytes = plan_arena(commands, estimate)
    weights, weight_bytes = plan_weights(commands)
    return Program(
        list(example),
        inputs,
        outputs,
        commands,
        scratch | weights,
        arena_bytes,
        weight_bytes,
        int(work),
    )
