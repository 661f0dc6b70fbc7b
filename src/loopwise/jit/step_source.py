"""The compiler's side of a stream over a one-step model.

Its steps become a Scan, so in a push of many steps all that is not recurrent runs as a batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from loopwise.errors import LoopwiseError
from loopwise.jit.recipe import Recipe
from loopwise.jit.runner import Runner
from loopwise.options import Options
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Graph

Feeds = dict[str, Array]


class Feed(NamedTuple):
    """What the code for a push depends on, of one feed."""

    name: str
    shape: tuple[int, ...]  # Of one step.
    is_stacked: bool
    value: int | None  # Of a whole number for all steps, such as a sample rate.

    @property
    def single_shape(self) -> tuple[int, ...]:
        """In a push of one step."""
        return (1,) * self.is_stacked + self.shape


class Compiled(NamedTuple):
    initial: Feeds  # The state before the first step.
    single: Runner  # Apart, so that single steps keep code of their own, which has no loop.
    many: Runner


class _Start(NamedTuple):
    state: Feeds
    flushes_denormals: bool


class Outline(NamedTuple):
    pairs: dict[str, str]  # The user's, and that of the random key.
    declared: dict[str, Input]  # Of one step.
    blank: Feeds  # No steps of each output.


class StepSource:
    """The compiler's side of a stream and its forks. A warm start reads none of it."""

    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        """`request` holds the keywords of a `Request`."""
        self.recipe, self.request = recipe, request
        self.options = replace(recipe.options, shapes={}, constants={})
        self.label = "steps", request, recipe.options.seed

    @cached_property
    def step(self) -> tuple[Graph, dict[str, str]]:
        """The graph, with the options' shapes and constants applied, and its pairs of state."""
        from loopwise.recurrence.draws import add_key_state, needs_key
        from loopwise.streaming import Request
        from loopwise.streaming.steps import require_state_pairs

        pairs = dict(Request(**self.request).state or {})
        graph = self.recipe.prepared(for_stream=True)
        require_state_pairs(graph, pairs)
        if self.options.seed is not None and needs_key(graph):
            # Draws then follow the step's number, however the steps are divided among pushes.
            pairs |= add_key_state(graph, self.options.seed)
        return graph, pairs

    def outline(self) -> Outline:
        from loopwise.graph import dims
        from loopwise.graph.inputs import declared_inputs

        graph, pairs = self.step
        declared = {each.name: each for each in declared_inputs(graph) if each.name not in pairs}
        blank = {
            port.name: np.empty((0, *(dims.static(value.shape) or ())), value.dtype)
            for port, value in zip(graph.ports, graph.outputs, strict=True)
            if port.name not in pairs.values()
        }
        return Outline(pairs, declared, blank)

    def compiled(self, feeds: tuple[Feed, ...]) -> Compiled:
        scanned, label = cache(partial(self._scanned, feeds)), (self.label, feeds)
        initial, flushes = self.recipe.recall((label, "start"), lambda: scanned()[1])
        recipe = self.recipe.part(label, lambda: scanned()[0], flushes_denormals=flushes)
        return Compiled(initial, Runner(recipe), Runner(recipe))

    def batched(self, feeds: tuple[Feed, ...]) -> Executable | None:
        return self.recipe.recall((self.label, feeds, "batch"), partial(self._batch, feeds)) or None

    def _batch(self, feeds: tuple[Feed, ...]) -> Executable | Literal[False]:
        from loopwise import pipeline
        from loopwise.runtime.lockstep import BLOCK

        (graph, start), pairs = self._scanned(feeds), self.step[1]
        options = replace(self.options, flushes_denormals=start.flushes_denormals)
        shapes = {name: array.shape for name, array in start.state.items()}
        shapes |= {feed.name: feed.single_shape for feed in feeds if feed.value is None}
        results = [port.name for port in graph.ports if port.name not in pairs.values()]
        return pipeline.compile_batch(graph, options, shapes, pairs, results, BLOCK) or False

    def _scanned(self, feeds: tuple[Feed, ...]) -> tuple[Graph, _Start]:
        return _scan(*self.step, feeds, self.options)


def _scan(
    step: Graph, pairs: Mapping[str, str], feeds: tuple[Feed, ...], options: Options
) -> tuple[Graph, _Start]:
    """Exporters rarely say which of a state's open sizes is the batch, so each is tried."""
    from loopwise import pipeline
    from loopwise.graph import Symbol
    from loopwise.rewrite.specialize import fix_constants
    from loopwise.streaming.denormals import may_flush_denormals
    from loopwise.streaming.steps import initial_state, scan_over_steps, size_by_default

    shapes = {feed.name: feed.shape for feed in feeds}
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
            start = _Start(initial, may_flush_denormals(scanned))
            return pipeline.prepare(scanned, options), start
        except LoopwiseError as error:
            errors.append(error)
    raise errors[0]
