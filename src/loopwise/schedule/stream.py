"""Schedules the two graphs of a chunk model as one program, whose state stays in native memory."""

from collections.abc import Mapping

from loopwise.graph import Graph, Symbol
from loopwise.kernel.builder import Builder, Item, view
from loopwise.kernel.program import Loop, Program
from loopwise.kernel.scalar import as_scalar
from loopwise.kernel.state import Carry, Past
from loopwise.kernel.target import Target
from loopwise.kernel.tensors import Buffer, Role, Tensor
from loopwise.ops.lowering import lower_graph
from loopwise.options import Options
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.program import input_buffer, schedule_items
from loopwise.streaming import ChunkModel


def schedule_stream(model: ChunkModel, options: Options, target: Target) -> Program:
    chunks, is_steady, real_frames = controls = [Symbol(n) for n in ("chunks", "steady", "frames")]
    states = [
        Carry(each.dtype, each.shape, chunks, each.source)
        if each.axis is None
        else Past(each.dtype, each.shape, each.axis, chunks, each.source)
        for each in model.states
    ]
    inputs = [input_buffer(v) for v in model.general.inputs if not v.name.startswith("stream.")]
    given: dict[str, Tensor] = {buffer.origin: buffer for buffer in inputs}
    given["stream.frames"] = view((), lambda _: as_scalar(real_frames))
    for index, state in enumerate(states):
        given[f"stream.state.{index}"] = state.now if isinstance(state, Carry) else state

    build, outputs = Builder(), dict[str, Buffer]()
    for graph, count in ((model.steady, is_steady), (model.general, 1 - is_steady)):
        path: Loop[Item] = Loop(Symbol("path", count), [])
        with build.inside(path.body):
            results = _lower(graph, build, given)
            for name in model.outputs:
                build.origin, tensor = f'output "{name}"', results[name]
                outputs.setdefault(name, Buffer(tensor.dtype, tensor.shape, Role.OUTPUT, name))
                build.write(outputs[name], tensor)
            for index, state in enumerate(states):
                if isinstance(state, Carry):
                    build.origin = f'state of "{model.states[index].source}"'
                    state.replace(build, results[f"stream.next.{index}"])
        build.items.append(path)
    for state in states:
        if isinstance(state, Past):
            build.origin = f'history of "{state.origin}"'
            state.slide(build)

    # Layouts are shared, and should suit the path that runs nearly always.
    estimate = Estimate({is_steady: 1})
    graphs, buffers = [model.steady, model.general], list(outputs.values())
    program = schedule_items(graphs, build.items, inputs, buffers, estimate, options, target)
    program.controls = controls
    return program


def _lower(graph: Graph, build: Builder, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    results = lower_graph(graph, build, [given[value.name] for value in graph.inputs])
    return {port.name: tensor for port, tensor in zip(graph.ports, results, strict=True)}
