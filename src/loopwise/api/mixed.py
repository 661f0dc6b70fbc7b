"""Runs a model of which some stages are native, and the others go through `onnx.reference`."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from loopwise import pipeline
from loopwise.api.feeds import CONTAINER, Input, checked_feeds, declared_inputs
from loopwise.api.recipe import Recipe
from loopwise.api.stages import Run
from loopwise.errors import FeedError
from loopwise.formats.partition import Stage, partition
from loopwise.formats.reference import Reference
from loopwise.formats.snapshot import Snapshot
from loopwise.formats.tensors import dtype_of
from loopwise.formats.writer import write_model
from loopwise.graph import Graph, Node
from loopwise.options import Options
from loopwise.rewrite.expansion import NeedsReference, has_native_form

if TYPE_CHECKING:
    from loopwise.api.runner import Runner


class ReferenceWarning(UserWarning):
    """A part of the model runs through `onnx.reference`, up to thousands of times slower."""


def stages_of(graph: Graph) -> list[Stage]:
    def compiles(proto: onnx.NodeProto) -> bool:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        return has_native_form(Node(graph, proto.op_type, (), (), {}, domain=domain))

    return list(map(_confirmed, partition(write_model(graph), compiles)))


def _confirmed(stage: Stage) -> Stage:
    """Only expanding a function shows whether its body compiles."""
    try:
        if stage.is_native:
            pipeline.prepare(stage.model, Options())
    except NeedsReference:
        return replace(stage, is_native=False)
    return stage


class Mixed:
    def __init__(self, recipe: Recipe, compile_stage: Callable[[Recipe], "Runner"]) -> None:
        options = replace(recipe.options, shapes={}, constants={})
        graph = pipeline.load(recipe.read(), recipe.options)
        self.inputs, self._constants = declared_inputs(graph), recipe.options.constants
        self.output_names = tuple(port.name for port in graph.ports)
        self.stages: list[Runner] = []  # The native ones.
        self._containers = {v.name: v.origin.type for v in graph.inputs if v.dtype is None}
        self._steps: list[tuple[Run, list[str]]] = []
        stages = stages_of(graph)
        for number, stage in enumerate(stages):
            # Each stage numbers its random nodes from zero, so each needs a seed of its own.
            seed = None if options.seed is None else options.seed + (number << 40)
            run: Run
            if stage.is_native:
                part = Recipe.of(Snapshot(stage.model), replace(options, seed=seed))
                self.stages.append(compile_stage(part))
                run = self.stages[-1].run
            else:
                run = Reference(stage.model, str(stage)).run
            self._steps.append((run, [info.name for info in stage.model.graph.input]))
        if slow := "; ".join(str(stage) for stage in stages if not stage.is_native):
            warnings.warn(
                f"These run through onnx.reference, up to thousands of times slower: {slow}.\n  "
                "Only tensors of ordinary numbers in the default domain compile to native code.",
                ReferenceWarning,
                stacklevel=6,
            )

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        values = checked_feeds(feeds, self.inputs, self._constants)
        for name in self._containers.keys() & values.keys():
            values[name] = _checked(name, values[name], self._containers[name])
        for run, names in self._steps:
            values |= run({name: values[name] for name in names if name in values})
        return {name: values[name] for name in self.output_names}


def _checked(name: str, feed: Any, kind: onnx.TypeProto) -> Any:
    if kind.HasField("optional_type"):
        return None if feed is None else _checked(name, feed, kind.optional_type.elem_type)
    if kind.HasField("sequence_type"):
        if not isinstance(feed, list | tuple):
            raise FeedError(
                f'The feed for "{name}" is a {type(feed).__name__}, but the model takes a '
                "sequence.\n  Give a list of arrays."
            )
        return [_checked(name, item, kind.sequence_type.elem_type) for item in feed]
    dtype: np.dtype[Any] | None = dtype_of(kind.tensor_type.elem_type)
    wanted = Input(name, CONTAINER if dtype is None else dtype, None)
    return checked_feeds({name: feed}, [wanted], {})[name]
