"""Compiles streams over one-step models. Their steps become a Scan."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from loopwise import pipeline
from loopwise.errors import LoopwiseError
from loopwise.graph import Array, Graph, Port, Symbol, Value, dims
from loopwise.graph.inputs import declared_inputs
from loopwise.graph.types import INT64
from loopwise.jit.recipe import Recipe
from loopwise.kernel.protocol import Output
from loopwise.options import Options
from loopwise.pass_runner import compiling
from loopwise.recurrence.draws import add_key_state, needs_key
from loopwise.rewrite.quantized import use_integer_products
from loopwise.rewrite.specialize import fix_constants
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input
from loopwise.runtime.lockstep import BLOCK
from loopwise.runtime.step_stream import StateShapes, StepFeed
from loopwise.streaming import Request
from loopwise.streaming.chunks import ChunkModel, State
from loopwise.streaming.denormals import may_flush_denormals
from loopwise.streaming.lengths import Lengths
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

    def shapes(self, steps: int) -> dict[str, dims.Shape]:
        shapes = {feed.name: feed.shape_in(steps) for feed in self.feeds if feed.value is None}
        return {**shapes, **{name: array.shape for name, array in self.initial.items()}}

    @property
    def results(self) -> list[str]:
        return [port.name for port in self.graph.ports if port.name not in self.pairs.values()]

    def in_chunks(self, steps: int, options: Options) -> ChunkModel | None:
        """None if a run needs Python. Steps past the end of the input harm no earlier one."""
        graph = pipeline.specialize_whole(self.graph, options, self.shapes(steps))
        if graph is None:
            return None
        if options.runs("integer_products"):
            use_integer_products(graph)
        inputs = {value.name: value for value in graph.inputs}
        outputs = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
        states = [inputs.pop(name) for name in self.pairs]
        graph.inputs = [*inputs.values(), Value("", INT64, ()), *states]
        graph.clear_outputs()
        for name in (*self.results, *self.pairs.values()):
            graph.add_output(outputs[name], Port(name))
        length = Symbol("steps")
        return ChunkModel(
            graph,
            graph,
            0,
            steps,
            {feed.name: 0 for feed in self.feeds if feed.is_stacked},
            dict.fromkeys(self.results, Output(0, steps, 0, length)),
            list(map(State.of, states)),
            Lengths(length, (), 1, 1),
            self.flushes_denormals,
        )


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
    raise errors[0]
