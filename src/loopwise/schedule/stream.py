"""Lowers the graphs of a chunk model as one program, whose state stays in native memory."""

import math

from loopwise.graph import Graph, Symbol, dims
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.program import Program
from loopwise.kernel.protocol import StreamProtocol
from loopwise.kernel.scalar import as_scalar
from loopwise.kernel.state import Carry, Past
from loopwise.kernel.tensors import Buffer, Role, Tensor
from loopwise.ops.lowering import lower_graph
from loopwise.options import Options
from loopwise.runtime.state import StatePlace
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.program import Lowered, fast_methods, input_buffer
from loopwise.streaming import ChunkModel
from loopwise.streaming.chunks import State
from loopwise.targets.target import Target


def lower_stream(model: ChunkModel, options: Options, target: Target) -> Lowered:
    controls = [Symbol("chunks"), Symbol("steady", 2), Symbol("frames")]
    chunks, is_steady, real_frames = controls
    # Passes replace buffers but keep their origins, so each state is found again by its name.
    names = [f"{each.source} (state {index})" for index, each in enumerate(model.states)]
    states = [
        Carry(each.dtype, each.shape, chunks, name)
        if each.axis is None
        else Past(each.dtype, each.shape, each.axis, chunks, name)
        for each, name in zip(model.states, names, strict=True)
    ]
    inputs = list(map(input_buffer, model.general.inputs[: -1 - len(states)]))
    given: list[Tensor] = [*inputs, view((), lambda _: as_scalar(real_frames))]
    given += [state.now if isinstance(state, Carry) else state for state in states]

    # Layouts are shared, and should suit the path that runs nearly always.
    estimate = Estimate({is_steady: 1})
    # The general path is too rare for transformed copies of the weights.
    build = Builder(fast_methods(model.steady, options, target, estimate))
    outputs: dict[str, Buffer] = {}

    def lower(graph: Graph) -> None:
        results = lower_graph(graph, build, given)
        for name, tensor in zip(model.outputs, results, strict=False):
            build.origin = f'output "{name}"'
            outputs.setdefault(name, Buffer(tensor.dtype, tensor.shape, Role.OUTPUT, name))
            build.write(outputs[name], tensor)
        nexts = results[len(results) - len(states) :]
        pasts = graph.inputs[len(graph.inputs) - len(states) :]
        for state, each, past, tensor in zip(states, model.states, pasts, nexts, strict=True):
            if isinstance(state, Carry) or (graph is model.opening and not past.uses):
                build.origin = f'state of "{each.source}"'
                state.replace(build, tensor)

    if model.steady is model.general:
        lower(model.steady)
    else:
        counts = [is_steady, 1 - is_steady]
        if model.opening:
            opens = dims.minimum(dims.is_equal(chunks, model.first), 1 - is_steady)
            counts = [is_steady, dims.maximum(1 - is_steady - opens, 0), opens]
        for graph, count in zip(model.graphs, counts, strict=True):
            with build.repeat("path", count):
                lower(graph)
    for state, each in zip(states, model.states, strict=True):
        if isinstance(state, Past):
            build.origin = f'history of "{each.source}"'
            state.slide(build)

    def protocol_of(program: Program) -> StreamProtocol:
        stored, lengths = {buffer.origin: buffer for buffer in program.state_strides}, model.lengths
        places = zip(model.states, states, map(stored.get, names), strict=True)
        return StreamProtocol(
            model.chunk,
            model.lead,
            math.ceil(model.lookahead),
            model.warmup,
            dict(model.inputs),
            tuple(model.outputs.values()),
            tuple(_place(*each, program) for each in places),
            lengths.symbol,
            lengths.conditions,
            lengths.maximum,
            str(lengths),
        )

    buffers = list(outputs.values())
    return Lowered(model.graphs, build.items, inputs, buffers, estimate, {}, controls, protocol_of)


def _place(each: State, state: Carry | Past, buffer: Buffer | None, program: Program) -> StatePlace:
    if buffer is None:
        return StatePlace(each.dtype, each.shape)
    offset, steps = program.offsets[buffer], dims.static(program.state_strides[buffer])
    assert isinstance(offset, int) and steps is not None
    strides = tuple(step * each.dtype.itemsize for step in steps)
    advance, period = 0, 1
    if isinstance(state, Past):
        advance, period = strides[state.axis] * state.step, state.period
    elif buffer is state.slots:  # Otherwise it is updated in place.
        advance, period, strides = strides[0], 2, strides[1:]
    return StatePlace(each.dtype, each.shape, offset, strides, advance, period)
