"""Compiles streams over offline and fixed-window models."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loopwise import pipeline
from loopwise.errors import ModelError
from loopwise.graph import Graph, dims
from loopwise.graph.inputs import declared_inputs
from loopwise.jit.chunk_records import Record, model_of, record_of
from loopwise.jit.recipe import Recipe
from loopwise.pass_runner import compiling
from loopwise.rewrite.specialize import fix_constants
from loopwise.runtime.chunk_stream import Signature
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input
from loopwise.runtime.lockstep import BLOCK
from loopwise.streaming import ChunkModel, Request, StreamError, to_chunks
from loopwise.streaming.emitter import ChunkEmitter
from loopwise.streaming.preparation import freeze_structure
from loopwise.streaming.request import time_axes


class ChunkCompiler:
    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        self.recipe, self.request = recipe, Request(**request)
        self.options = recipe.options.applied()

    @cached_property
    def graph(self) -> Graph:
        """The options' shapes and constants have been applied to it."""
        graph = self.recipe.prepared(for_stream=True)
        freeze_structure(graph)
        return graph

    def outline(self) -> tuple[tuple[Input, ...], tuple[str, ...], dict[str, int]]:
        axes = time_axes(self.graph, self.request.time)
        inputs = (each.with_time(axes.get(each.name)) for each in declared_inputs(self.graph))
        return tuple(inputs), tuple(port.name for port in self.graph.ports), axes

    def _chunks(self, signature: Signature, *, is_native: bool = False) -> ChunkModel:
        graph = pipeline.without_defaults(self.graph, dict(signature))
        options = replace(self.options, shapes=dict(signature))
        return to_chunks(graph, self.request, options, is_driven=True, is_native=is_native)

    @compiling()
    def compiled(self, signature: Signature) -> Executable:
        return pipeline.compile_stream(self._chunks(signature, is_native=True), self.options)

    def batched(self, signature: Signature) -> Executable | None:
        model = self._chunks(signature)
        graph, count = model.steady, len(model.states)
        frames, *states = graph.inputs[-1 - count :]
        pairs = {x.name: y.name for x, y in zip(states, graph.ports[-count:], strict=True)}
        fix_constants(graph, {frames.name: model.chunk})
        emit = ChunkEmitter(graph)
        for slot, y in enumerate(model.outputs.values()):  # Members have caught up by now.
            frames = emit.take(graph.outputs[slot], y.axis, 0, y.frames)
            emit.editor.set_input(graph.sink, slot, frames)
        shapes = {value.name: value.shape or () for value in graph.inputs}
        # Integer products round differently, and a stream of its own has none.
        skip = self.options.skip | {"integer_products"}
        options = replace(self.options, skip=skip, flushes_denormals=model.flushes_denormals)
        return pipeline.compile_batch(graph, options, shapes, pairs, model.outputs, BLOCK)

    def provisional(self) -> tuple[Feeds, tuple[int, int] | None]:
        """Refuses what cannot stream, with 1 for each open size, unless that size does not fit."""
        request = replace(self.request, open_size=1)
        try:
            model = to_chunks(self.graph.clone(), request, self.options, is_driven=True)
        except (ModelError, StreamError) as error:
            if isinstance(error, StreamError) and not isinstance(error.__cause__, ModelError):
                raise
            outputs = zip(self.graph.ports, self.graph.outputs, strict=True)
            return {port.name: np.empty(0, y.dtype) for port, y in outputs}, None
        blank = {
            name: np.empty(dims.static(y.shape) or (), y.dtype).take([], timing.axis)
            for (name, timing), y in zip(model.outputs.items(), model.general.outputs, strict=False)
        }
        return blank, (model.chunk, math.ceil(model.lookahead))

    def analysis(self, signature: Signature) -> Record:
        return record_of(self._chunks(signature), self._source_bytes())

    def compiled_from(self, analysis: Record) -> Executable:
        return pipeline.compile_stream(model_of(analysis, self._source_bytes()), self.options)

    def _source_bytes(self) -> bytes:
        return bytes((self.recipe.snapshot and self.recipe.snapshot.data()) or b"")
