"""Compiles streams over one-step models. Their steps become a Scan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from loopwise import pipeline
from loopwise.errors import LoopwiseError, UnsupportedError
from loopwise.graph import Array, Dim, Graph, Port, Symbol, Value, dims
from loopwise.graph.inputs import declared_inputs
from loopwise.graph.types import INT64
from loopwise.jit.recipe import Recipe
from loopwise.kernel.protocol import Output, RunLengths
from loopwise.ops.emitter import Emitter
from loopwise.options import Options
from loopwise.pass_runner import compiling
from loopwise.recurrence import end_stage
from loopwise.recurrence.draws import add_key_state, needs_key
from loopwise.rewrite.quantized import use_integer_products
from loopwise.rewrite.simplify import simplify
from loopwise.rewrite.specialize import fix_constants
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input
from loopwise.runtime.lockstep import BLOCK
from loopwise.runtime.step_stream import StateShapes, StepFeed
from loopwise.streaming import Request
from loopwise.streaming.chunks import ChunkModel, Growing, State
from loopwise.streaming.denormals import may_flush_denormals
from loopwise.streaming.fixed_room import (
    Growth,
    append_to_states,
    count_in_steps,
    suggesting_capacity,
)
from loopwise.streaming.lengths import Lengths
from loopwise.streaming.shifts import slide_states
from loopwise.streaming.steps import (
    initial_state,
    require_state_pairs,
    scan_over_steps,
    size_by_default,
)

Signature = tuple[StepFeed, ...]


class Scanned(NamedTuple):
    """The steps as an offline model, which takes the state and gives the next."""

    graph: Graph
    pairs: Mapping[str, str]
    feeds: Signature
    initial: Feeds
    flushes_denormals: bool

    def shapes(self, steps: Dim) -> dict[str, dims.Shape]:
        fed = (feed for feed in self.feeds if feed.value is None)
        shapes = {feed.name: (steps,) * feed.is_stacked + feed.shape for feed in fed}
        return {**shapes, **{name: array.shape for name, array in self.initial.items()}}

    @property
    def results(self) -> list[str]:
        return [port.name for port in self.graph.ports if port.name not in self.pairs.values()]

    def in_chunks(self, steps: int, options: Options) -> ChunkModel | None:
        """None if a run needs Python. Steps past the end of the input harm no earlier one."""
        graph = pipeline.specialize_whole(self.graph, options, self.shapes(steps))
        if graph is None:
            return None
        stacked = [feed.name for feed in self.feeds if feed.is_stacked]
        model = _chunk_model(graph, self.pairs, stacked, steps, options)
        return replace(model, flushes_denormals=self.flushes_denormals)

    def in_runs(self, steps: int, options: Options) -> ChunkModel | None:
        """As `in_chunks`, but a chunk is one step, and a run takes any number up to `steps`."""
        whole, more = self.in_chunks(steps, options), Symbol("more", most=steps - 1)
        if whole is None or steps == 1:
            return whole
        graph = pipeline.specialize(
            self.graph, options, self.shapes(more + 1), {}, {more: steps - 1}
        )
        assert graph.context.assumptions is not None
        if graph.context.assumptions.nonnegative or end_stage(graph):
            return whole
        general = _chunk_model(graph, self.pairs, [*whole.inputs], steps, options).general
        return replace(
            whole,
            general=general,
            chunk=1,
            outputs={name: y._replace(frames=1) for name, y in whole.outputs.items()},
            growing=Growing(Symbol("chunks"), 0, more, RunLengths(steps, steps)),
        )


def _chunk_model(
    graph: Graph, pairs: Mapping[str, str], stacked: Sequence[str], steps: int, options: Options
) -> ChunkModel:
    """`graph` makes so many steps. It gets the inputs and outputs of a chunk graph."""
    inputs = {value.name: value for value in graph.inputs}
    outputs = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
    results = [name for name in outputs if name not in pairs.values()]
    states = [inputs.pop(name) for name in pairs]
    graph.inputs = [*inputs.values(), Value("", INT64, ()), *states]
    graph.set_outputs((outputs[name], Port(name)) for name in (*results, *pairs.values()))
    axes = slide_states(graph, states) if steps == 1 and options.runs("inplace") else {}
    if options.runs("integer_products"):
        use_integer_products(graph)
    length = Symbol("steps")
    return ChunkModel(
        graph,
        graph,
        0,
        steps,
        dict.fromkeys(stacked, 0),
        dict.fromkeys(results, Output(0, steps, 0, length)),
        [State.of(state)._replace(axis=axes.get(state)) for state in states],
        Lengths(length, (), 1, 1),
    )


def growing_chunks(
    step: Graph, pairs: Mapping[str, str], growth: Growth, options: Options
) -> ChunkModel:
    """Single steps with static feeds, whose caches have room for all that may come."""
    chunks = count_in_steps(step, growth)
    simplify(step, options, native=True)
    step.inputs.append(frames := Value("", INT64, ()))
    append_to_states(step, pairs, growth, frames)
    step.inputs.remove(frames)
    emit, feeds = Emitter(step), [value for value in step.inputs if value.name not in pairs]
    for feed in feeds:
        stack = Value(feed.name, feed.dtype, (1, *(feed.shape or ())))
        step.inputs[step.inputs.index(feed)] = stack
        emit.editor.replace(feed, emit.squeeze(stack, 0))
    for at, (port, value) in enumerate(zip(step.ports, step.outputs, strict=True)):
        if port.name not in pairs.values():
            if dims.static(value.shape) is None:
                raise UnsupportedError(
                    f'Cannot export the model: its output "{port.name}" has no fixed size.\n  '
                    "Leave it out, with `outputs`."
                )
            emit.editor.set_input(step.sink, at, emit.unsqueeze(value, 0))
    model = _chunk_model(step, pairs, [feed.name for feed in feeds], 1, options)
    emit.editor.replace(frames, step.inputs[len(feeds)])
    states = [
        state._replace(axis=rate[0], growth=rate[1]) if (rate := growth.rates.get(name)) else state
        for name, state in zip(pairs, model.states, strict=True)
    ]
    lengths = replace(model.lengths, capacity=growth.room)
    growing = Growing(chunks, growth.room, 0, RunLengths())
    return replace(model, states=states, lengths=lengths, growing=growing)


class StepCompiler:
    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        self.recipe, self.request = recipe, Request(**request)
        self.options = recipe.options.applied()
        self.scanned = lru_cache(1)(
            lambda feeds, shapes: scan(*self.step, feeds, self.options, shapes)
        )

    @cached_property
    def step(self) -> tuple[Graph, dict[str, str]]:
        """The graph, with the options' shapes and constants applied, and its pairs of state."""
        pairs = dict(self.request.state or {})
        graph = self.recipe.prepared(for_stream=True)
        require_state_pairs(graph, pairs)
        if self.options.seed is not None and needs_key(graph):
            # Draws then follow the step's number, however the steps are divided among pushes.
            pairs |= add_key_state(graph, self.options.seed)
        return graph, pairs

    def outline(self) -> tuple[dict[str, str], dict[str, Input], Feeds]:
        graph, pairs = self.step
        return pairs, *step_outline(graph, pairs)

    def at_rest(self) -> list[tuple[Input, Array]]:
        graph = self.step[0].clone()
        declared = {each.name: each for each in declared_inputs(graph)}
        inputs = {value.name: value for value in graph.inputs}
        resting = []
        for name in self.request.state or ():
            size_by_default(graph, value := inputs[name])
            value.shape = tuple(n if isinstance(n, int) else 1 for n in value.shape or ())
            resting.append((declared[name], initial_state(graph, value)))
        return resting

    def start(self, feeds: Signature, shapes: StateShapes) -> tuple[Feeds, bool]:
        steps = self.scanned(feeds, shapes)
        return steps.initial, steps.flushes_denormals

    @compiling()
    def compiled(self, feeds: Signature, shapes: StateShapes) -> Executable | None:
        model = self.scanned(feeds, shapes).in_chunks(1, self.options)
        return pipeline.compile_stream(model, self.options) if model else None

    def batched(self, feeds: Signature, shapes: StateShapes) -> Executable | None:
        steps = self.scanned(feeds, shapes)
        options = replace(self.options, flushes_denormals=steps.flushes_denormals)
        return pipeline.compile_batch(
            steps.graph, options, steps.shapes(1), steps.pairs, steps.results, BLOCK
        )


def step_outline(graph: Graph, pairs: Mapping[str, str]) -> tuple[dict[str, Input], Feeds]:
    """The inputs that are fed, and no steps of each output."""
    declared = {each.name: each for each in declared_inputs(graph) if each.name not in pairs}
    blank = {
        port.name: np.empty((0, *(dims.static(value.shape) or ())), value.dtype)
        for port, value in zip(graph.ports, graph.outputs, strict=True)
        if port.name not in pairs.values()
    }
    return declared, blank


def scan(
    step: Graph,
    pairs: Mapping[str, str],
    feeds: Signature,
    options: Options,
    state_shapes: StateShapes = (),
) -> Scanned:
    """Exporters rarely say which of a state's open sizes is the batch, so each is tried."""
    shapes = {feed.name: feed.shape for feed in feeds} | dict(state_shapes)
    sizes: dict[Symbol, int] = {
        dim: size
        for value in step.inputs
        for dim, size in zip(value.shape or (), shapes.get(value.name, ()), strict=False)
        if isinstance(dim, Symbol)
    }
    errors = []
    guesses: list[int | None] = [*dict.fromkeys([*sizes.values(), 1])]
    if any(value.name in pairs for value in step.defaults):
        guesses.insert(0, None)  # First, the sizes of the defaults.
    for guess in guesses:
        graph = pipeline.without_defaults(step, shapes, pairs)
        graph.defaults = {v: first for v, first in graph.defaults.items() if v.name not in shapes}
        fix_constants(graph, {feed.name: feed.value for feed in feeds if feed.value is not None})
        for value in graph.inputs:
            if guess is None:
                size_by_default(graph, value)
            closed = (
                sizes.get(n, 1 if guess is None else guess) if isinstance(n, Symbol) else n
                for n in value.shape or ()
            )
            value.shape = shapes.get(value.name, tuple(closed))
        held = [feed.name for feed in feeds if not feed.is_stacked]
        try:
            initial = {v.name: initial_state(graph, v) for v in graph.inputs if v.name in pairs}
            scanned = scan_over_steps(graph, pairs, held, exposes_state=True)
            flushes = may_flush_denormals(scanned)
            return Scanned(pipeline.prepare(scanned, options), pairs, feeds, initial, flushes)
        except LoopwiseError as error:
            errors.append(error)
    with suggesting_capacity(step, pairs, {feed.name: feed.shape for feed in feeds}):
        raise errors[0]
