"""Lowers the graphs of a chunk model as one program, whose state stays in native memory."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from loopwise.graph import Dim, Graph, Symbol, Value, dims
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.program import Program
from loopwise.kernel.protocol import Controls, RunLengths, StreamProtocol
from loopwise.kernel.scalar import as_scalar
from loopwise.kernel.state import Carry, GrowingPast, Past
from loopwise.kernel.tensors import Buffer, Role, Tensor
from loopwise.ops.lowering import lower_graph, require_native_type
from loopwise.ops.operands import shape_of
from loopwise.options import Options
from loopwise.runtime.state import StatePlace
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.program import Lowered, fast_methods, input_buffer
from loopwise.streaming import ChunkModel
from loopwise.streaming.chunks import State
from loopwise.streaming.timeless import Prelude
from loopwise.targets.target import Target

_STEADY_RUNS = (
    64  # For each run of many chunks. Layouts are shared, and should suit the usual path.
)

_Stored: TypeAlias = Carry | Past | GrowingPast


def lower_stream(model: ChunkModel, prelude: Prelude, options: Options, target: Target) -> Lowered:
    return _StreamLowering(model, options, target).lowered(prelude)


def lower_prelude(
    prelude: Prelude, build: Builder, inputs: Sequence[Buffer | None], is_stale: Symbol, role: Role
) -> dict[Value, Buffer]:
    """Gives the buffer that stands for each of its readers."""
    if not prelude.readers:
        return {}
    buffers: dict[Value, Buffer] = {}
    with build.repeat("prelude", is_stale):
        results = lower_graph(prelude.graph, build, inputs)
        for value, tensor in dict(zip(prelude.graph.outputs, results, strict=True)).items():
            build.origin = f"{value.name} (derived {len(buffers)})"
            buffers[value] = Buffer(tensor.dtype, tensor.shape, role, build.origin)
            build.write(buffers[value], tensor)
    return dict(zip(prelude.readers, map(buffers.__getitem__, prelude.graph.outputs), strict=True))


class _StreamLowering:
    def __init__(self, model: ChunkModel, options: Options, target: Target) -> None:
        self.model, growing = model, model.growing
        chunks = growing.chunks if growing else Symbol("chunks")
        self.more = growing.more if growing else 0
        more = self.more if isinstance(self.more, Symbol) else Symbol("more")
        is_steady = Symbol("steady", 2)
        self.controls = Controls(chunks, is_steady, Symbol("frames"), more, Symbol("stale", 2))
        typical = {is_steady: _STEADY_RUNS if self.more else 1}
        if growing:
            typical |= {chunks: growing.room // 2, more: model.runs.most - 1}
        self.estimate = Estimate(typical)
        # The general path is too rare for transformed copies of the weights.
        self.build = Builder(fast_methods(model.steady, options, target, self.estimate))
        # Passes replace buffers but keep their origins, so each state is found again by its name.
        self.names = [f"{each.source} (state {at})" for at, each in enumerate(model.states)]
        self.states = list(map(partial(_stored, chunks, model.runs), model.states, self.names))
        self.inputs = list(map(input_buffer, model.general.inputs[: -1 - len(self.states)]))
        self.outputs = [
            Buffer(require_native_type(y, "an output"), shape_of(y), Role.OUTPUT, name)
            for name, y in zip(model.outputs, model.general.outputs, strict=False)
        ]
        self.derived: dict[Value, Buffer] = {}

    def lowered(self, prelude: Prelude) -> Lowered:
        model, controls = self.model, self.controls
        self.derived = lower_prelude(
            prelude, self.build, self.inputs, controls.is_stale, Role.STATE
        )
        if model.steady is model.general:
            self._lower(model.steady)
        else:
            for graph, count in self._paths():
                with self.build.repeat("path", count):
                    self._lower(graph)
        caches = (name for name, each in zip(self.names, model.states, strict=True) if each.growth)
        return Lowered(
            [prelude.graph, *model.graphs],
            self.build.items,
            self.inputs,
            self.outputs,
            self.estimate,
            {},
            list(controls),
            self._protocol,
            {*caches, *(buffer.origin for buffer in self.derived.values())},
        )

    def _paths(self) -> list[tuple[Graph, Dim]]:
        """Each graph, with 1 if this run takes it. The steady one comes first, and sets layouts."""
        model, (chunks, is_steady, frames, more, _) = self.model, self.controls
        others: list[tuple[Graph, Dim]] = []
        if model.running:
            is_full = dims.is_equal(frames, model.chunk * (more + 1))
            others.append(
                (model.running, dims.minimum(dims.is_less(model.warmup, chunks + 1), is_full))
            )
        if model.opening:
            others.append((model.opening, dims.is_equal(chunks, model.first)))
        others = [(graph, dims.minimum(count, 1 - is_steady)) for graph, count in others]
        rest = dims.maximum(1 - is_steady - dims.total(count for _, count in others), 0)
        return [
            (model.steady, is_steady),
            (model.general, rest if others else 1 - is_steady),
            *others,
        ]

    def _lower(self, graph: Graph) -> None:
        model, build, count = self.model, self.build, len(self.states)
        chunks = 1 if graph is model.opening else self.more + 1
        chunks = model.runs.usual if graph is model.steady else chunks
        for state in self.states:
            if isinstance(state, Past):
                state.count = chunks
        given = [
            x if x.shape == value.shape else view(shape_of(value), x.__getitem__)
            for x, value in zip(self.inputs, graph.inputs, strict=False)
        ]
        given.append(view((), lambda _: as_scalar(self.controls.frames)))
        given += [state.now if isinstance(state, Carry) else state for state in self.states]
        results = lower_graph(graph, build, [*given, *map(self.derived.get, graph.captures)])
        for output, tensor in zip(self.outputs, results, strict=False):
            build.origin = f'output "{output.origin}"'
            build.write(output, tensor)
        replaced, sliding = [], []
        pasts, nexts = graph.inputs[len(graph.inputs) - count :], results[len(results) - count :]
        for state, each, past, tensor in zip(self.states, model.states, pasts, nexts, strict=True):
            build.origin = f'state of "{each.source}"'
            if isinstance(state, Past) and (past.uses or graph is not model.opening):
                sliding.append((state, f'history of "{each.source}"'))
            elif not isinstance(state, GrowingPast):
                # After many chunks, the next state may lie where this one does.
                replaced.append(
                    (state, tensor if chunks == 1 else self._copy(tensor), build.origin)
                )
        for state, tensor, build.origin in replaced:
            state.replace(build, tensor, chunks)
        for state, build.origin in sliding:
            state.slide(build)

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = self.build.scratch(tensor.dtype, tensor.shape)
        self.build.write(copy, tensor, final=False)
        return copy

    def _protocol(self, program: Program) -> StreamProtocol:
        model, lengths, growing = self.model, self.model.lengths, self.model.growing
        buffers = {buffer.origin: buffer for buffer in program.state_strides}
        places = zip(model.states, self.states, map(buffers.get, self.names), strict=True)
        limit = () if lengths.capacity is None else (lengths.capacity - lengths.symbol,)
        return StreamProtocol(
            model.chunk,
            model.lead,
            math.ceil(model.lookahead),
            model.warmup,
            dict(model.inputs),
            tuple(model.outputs.values()),
            tuple(_place(*each, program) for each in places),
            lengths.symbol,
            (*lengths.conditions, *limit),
            lengths.maximum,
            str(lengths),
            self.controls,
            lengths.capacity,
            growing.room if growing else 0,
            model.runs,
            sum(self.estimate(buffer.nbytes) for buffer in set(self.derived.values())),
        )


def _stored(chunks: Symbol, runs: RunLengths, state: State, name: str) -> _Stored:
    if state.axis is None:
        return Carry(state.dtype, state.shape, chunks, name)
    if state.growth:
        return GrowingPast(state.dtype, state.shape, state.axis, name)
    return Past(state.dtype, state.shape, state.axis, chunks, runs, name)


def _place(each: State, state: _Stored, buffer: Buffer | None, program: Program) -> StatePlace:
    if buffer is None:
        return StatePlace(each.dtype, each.shape)
    offset, steps = program.offsets[buffer], dims.static(program.state_strides[buffer])
    assert isinstance(offset, int) and steps is not None
    strides = tuple(step * each.dtype.itemsize for step in steps)
    place = StatePlace(each.dtype, each.shape, offset, strides)
    if isinstance(state, GrowingPast):
        return place._replace(growth=(state.axis, each.growth))
    if isinstance(state, Past):
        return place._replace(advance=strides[state.axis] * state.step, period=state.period)
    if buffer is state.slots:  # Otherwise it is updated in place.
        return place._replace(strides=strides[1:], advance=strides[0], period=2)
    return place
