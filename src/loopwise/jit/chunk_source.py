"""The compiler's side of a stream over an offline or a fixed-window model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from loopwise.errors import ModelError
from loopwise.jit.recipe import Recipe
from loopwise.runtime.chunk_facts import ChunkFacts, no_frames
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Graph
    from loopwise.streaming import ChunkModel

Feeds = dict[str, Array]
# For each input that is fed: its name, and its shape with None for time.
Signature = tuple[tuple[str, tuple[int | None, ...]], ...]


class Compiled(NamedTuple):
    model: ChunkFacts
    executable: Executable


class Outline(NamedTuple):
    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    axes: dict[str, int]


class ChunkSource:
    """The compiler's side of a stream and its forks. A warm start reads none of it."""

    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        """`request` holds the keywords of a `Request`."""
        self.recipe, self.request = recipe, request
        self.options = replace(recipe.options, shapes={}, constants={})

    @cached_property
    def graph(self) -> Graph:
        """The options' shapes and constants have been applied to it."""
        from loopwise.streaming.preparation import freeze_structure

        graph = self.recipe.prepared(for_stream=True)
        freeze_structure(graph)
        return graph

    def recall(self, label: object, make: Callable[[], Any]) -> Any:
        return self.recipe.recall(("chunks", self.request, label), make)

    def outline(self) -> Outline:
        from loopwise.graph.inputs import declared_inputs
        from loopwise.streaming.request import Request, time_axes

        request = Request(**self.request)
        axes = time_axes(self.graph, request.time)
        inputs = (each.with_time(axes.get(each.name)) for each in declared_inputs(self.graph))
        return Outline(tuple(inputs), tuple(port.name for port in self.graph.ports), axes)

    def chunks(self, signature: Signature) -> ChunkModel:
        from loopwise import pipeline
        from loopwise.streaming import Request, to_chunks

        graph = pipeline.without_defaults(self.graph, dict(signature))
        options = replace(self.options, shapes=dict(signature))
        return to_chunks(graph, Request(**self.request), options)

    def compiled(self, signature: Signature) -> Compiled:
        compiled: Compiled = self.recall(signature, partial(self._compile, signature))
        return compiled

    def _compile(self, signature: Signature) -> Compiled:
        from loopwise import pipeline

        model = self.chunks(signature)
        executable = pipeline.compile_stream(model, self.options)
        return Compiled(ChunkFacts.of(model), executable)

    def batched(self, signature: Signature) -> Executable | None:
        return self.recall(("batch", signature), partial(self._batch, signature)) or None

    def _batch(self, signature: Signature) -> Executable | Literal[False]:
        from loopwise import pipeline
        from loopwise.rewrite.specialize import fix_constants
        from loopwise.runtime.lockstep import BLOCK

        model = self.chunks(signature)
        graph = model.steady
        fix_constants(graph, {"stream.frames": model.chunk})
        shapes = {value.name: value.shape or () for value in graph.inputs}
        pairs = {f"stream.state.{i}": f"stream.next.{i}" for i in range(len(model.states))}
        # Integer products round differently, and a stream of its own has none.
        skip = self.options.skip | {"integer_products"}
        options = replace(self.options, skip=skip, flushes_denormals=model.flushes_denormals)
        return pipeline.compile_batch(graph, options, shapes, pairs, model.outputs, BLOCK) or False

    def analyse_open(self) -> Feeds:
        """Refuses what cannot stream, with 1 for each open size, unless that size does not fit."""
        from loopwise.streaming import Request, StreamError, to_chunks

        graph, request = self.graph, Request(**self.request, open_size=1)
        try:
            return no_frames(to_chunks(graph.clone(), request, self.options))
        except (ModelError, StreamError) as error:
            if isinstance(error, StreamError) and not isinstance(error.__cause__, ModelError):
                raise
        values = zip(graph.ports, graph.outputs, strict=True)
        return {port.name: np.empty(0, value.dtype) for port, value in values}
