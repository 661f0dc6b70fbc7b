"""The two ends of scheduling: a graph lowered to tensors, and the `Program` that results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from loopwise.graph import Graph, Symbol, Value
from loopwise.kernel.builder import Builder, Item, Methods
from loopwise.kernel.program import Command, Kernel, Program, kernels
from loopwise.kernel.protocol import StreamProtocol
from loopwise.kernel.tensors import Buffer, Role, Tensor
from loopwise.ops.lowering import lower_graph, require_native_type
from loopwise.ops.winograd_plan import plan_tiles
from loopwise.options import Options
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.fusion.caches import AttendedCaches
from loopwise.schedule.memory.arena import plan_state, plan_weights
from loopwise.schedule.memory.planning import MemoryPlan
from loopwise.schedule.tiling.layout import strides_of
from loopwise.targets.target import ALIGNMENT, Target


@dataclass(frozen=True, slots=True)
class Lowered:
    """A model or a stream in the tensor language, before any decision about kernels or memory."""

    graphs: Sequence[Graph]  # Those that it came from.
    items: Sequence[Item]
    inputs: list[Buffer]
    outputs: list[Buffer]
    estimate: Estimate
    example: Mapping[Symbol, int]  # The run-time sizes of the run that it is compiled for.
    controls: list[Symbol] = field(default_factory=list)  # As in `Program`.
    protocol_of: Callable[[Program], StreamProtocol | None] = lambda _: None
    unsaved: Collection[str] = ()  # The origins of the states that lie behind the staged inputs.


def lower_model(graph: Graph, options: Options, target: Target) -> Lowered:
    assumptions = graph.context.assumptions
    example = assumptions.example if assumptions else {}
    estimate = Estimate(example)
    build = Builder(fast_methods(graph, options, target, estimate))
    caches = AttendedCaches(graph, build)
    build.homes = caches.homes
    estimate.expect_long(caches.lengths)
    inputs, outputs = list(map(input_buffer, graph.inputs)), []
    for port, tensor in zip(graph.ports, lower_graph(graph, build, inputs), strict=True):
        build.origin = f'output "{port.name}"'
        output = caches.outputs.get(port.name)
        outputs.append(output or Buffer(tensor.dtype, tensor.shape, Role.OUTPUT, port.name))
        build.store(outputs[-1], tensor)
    return Lowered([graph], build.items, inputs, outputs, estimate, example)


def fast_methods(graph: Graph, options: Options, target: Target, estimate: Estimate) -> Methods:
    rounds = options.precision == "bfloat16"
    plain_speed = 2 if rounds and target.dot_product("bf16*bf16") else 1
    tiles = plan_tiles(graph, target, estimate, plain_speed) if options.runs("winograd") else {}
    return Methods(target, options.runs("fft"), tiles, rounds, options.runs("integer_products"))


def input_buffer(value: Value) -> Buffer:
    return Buffer(require_native_type(value, "an input"), value.shape or (), Role.INPUT, value.name)


def build_program(
    lowered: Lowered,
    commands: list[Command],
    layouts: Mapping[Tensor, int],
    cycles: Mapping[Kernel, float],
    memory: MemoryPlan,
    turn: Symbol,
) -> Program:
    """Place the weights and the state, and join them with what the other passes decided."""
    has_turns = any(kernel.tiling.reverses_on is turn for kernel in cycles)
    weights, weight_bytes = plan_weights(commands)
    staged = lowered.inputs if lowered.controls else []
    state, staging, state_bytes = plan_state(commands, staged, lowered.unsaved)
    program = Program(
        lowered.inputs,
        lowered.outputs,
        commands,
        memory.offsets | weights | state,
        memory.arena_bytes + ALIGNMENT * has_turns,
        weight_bytes,
        state_bytes,
        work=int(sum(cycles[kernel] for kernel in kernels(commands))),
        live_bytes=memory.live_bytes,
        scratch_in_outputs=memory.scratch_in_outputs,
        turn=turn if has_turns else None,
        own=memory.own,
        own_bytes=memory.own_bytes,
        state_strides={buffer: strides_of(buffer.shape, layouts.get(buffer)) for buffer in state},
        sizes=list(lowered.example),
        controls=lowered.controls,
        staged=staging,
    )
    program.protocol = lowered.protocol_of(program)
    return program
