"""Runs a model of which some stages are native, and the others run node by node in Python."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from loopwise import pipeline, recurrence
from loopwise.errors import FeedError, UnsupportedError
from loopwise.frontends.onnx.interpreted.containers import TensorList
from loopwise.frontends.onnx.partition import Stage, partition
from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.snapshot import Snapshot
from loopwise.frontends.sources import load_graph
from loopwise.graph import Context, Graph, Node
from loopwise.jit.node_steps import Step, Values, node_step
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Run
from loopwise.options import Options
from loopwise.recurrence.stages import decide_at_run_time
from loopwise.rewrite.deciding import deciding_inputs
from loopwise.rewrite.expansion import NeedsReference, has_native_form
from loopwise.runtime.feeds import CONTAINER, Input, checked_feeds, declared_inputs

if TYPE_CHECKING:
    from loopwise.jit.runner import Runner


class ReferenceWarning(UserWarning):
    """A part of the model runs node by node in Python, up to thousands of times slower."""


def stages_of(graph: Graph) -> list[Stage]:
    return _stages(write_model(graph), graph.context)


def has_lists_and_loops(recipe: Recipe) -> bool:
    """Whether the model has both, and is all native once its lists are tensors."""
    try:
        has_loops = recurrence.has_loops(recipe.prepared())
    except UnsupportedError:
        return False
    return has_loops and recurrence.has_lists(recipe.read())


def _stages(model: onnx.ModelProto, context: Context) -> list[Stage]:
    home = Graph(context)

    def compiles(proto: onnx.NodeProto) -> bool:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        return has_native_form(Node(home, proto.op_type, (), (), {}, domain=domain))

    return list(map(_confirmed, partition(model, compiles)))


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
        self._containers = {v.name: v.origin.type for v in graph.inputs if v.dtype is None}
        compiler, stages = _Compiler(graph.context, options, compile_stage), stages_of(graph)
        self._step = compiler.in_order(stages, repeats=False)
        # The native stages whose draws a pickle resumes. Those that a run adds are not among them.
        self.stages, compiler.runners = compiler.runners, []
        if slow := [stage for stage in stages if not stage.is_native]:
            _warn_of(slow)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        values = checked_feeds(feeds, self.inputs, self._constants)
        for name in self._containers.keys() & values.keys():
            values[name] = _checked(name, values[name], self._containers[name])
        with np.errstate(all="ignore"):
            self._step(values)
        return {name: _owned(values[name]) for name in self.output_names}


def _warn_of(slow: list[Stage]) -> None:
    warnings.warn(
        "These run in Python, by NumPy or onnx.reference, up to thousands of times slower: "
        f"{'; '.join(map(str, slow))}.\n  "
        "Only tensors of ordinary numbers in the default domain compile to native code, and in "
        "a loop only those whose shapes stay the same.",
        ReferenceWarning,
        stacklevel=7,
    )


class _Compiler:
    """Makes steps of stages: those of the model, and those of the bodies that Python drives."""

    def __init__(
        self, context: Context, options: Options, compile_stage: Callable[[Recipe], "Runner"]
    ) -> None:
        self.context, self.options, self.compile_stage = context, options, compile_stage
        self.runners: list[Runner] = []
        self.numbers = count()

    def in_order(self, stages: list[Stage], *, repeats: bool) -> Step:
        # The model's own stages are numbered first, and by their places.
        numbered = [(stage, next(self.numbers)) for stage in stages]
        return _one_after_another(
            [
                self._native(stage, number, repeats) if stage.is_native else self._by_node(stage)
                for stage, number in numbered
            ]
        )

    def body(self, model: onnx.ModelProto) -> Step:
        return self.in_order(_stages(model, self.context), repeats=True)

    def late(self, model: onnx.ModelProto) -> Run:
        return self._runner(model, next(self.numbers), repeats=True).run

    def _runner(self, model: onnx.ModelProto, number: int, repeats: bool) -> "Runner":
        if repeats and (deciding := deciding_inputs(pipeline.prepare(model, Options()))):
            graph = load_graph(model)
            decide_at_run_time(graph, deciding)
            model = write_model(graph)
        # Each stage numbers its random nodes from zero, so each needs a seed of its own.
        seed = None if self.options.seed is None else self.options.seed + (number << 40)
        runner = self.compile_stage(Recipe.of(Snapshot(model), replace(self.options, seed=seed)))
        self.runners.append(runner)
        return runner

    def _by_node(self, stage: Stage) -> Step:
        constants = stage.constant_results()

        def give_constants(values: Values) -> None:
            for name, array in constants.items():
                values.setdefault(name, array)

        steps = [node_step(single, self) for single in stage.singles()]
        return _one_after_another([*steps, give_constants] if constants else steps)

    def _native(self, stage: Stage, number: int, repeats: bool) -> Step:
        names = [info.name for info in stage.model.graph.input]

        def driven() -> Step:
            if not repeats:  # A body belongs to a stage that has been named.
                _warn_of([stage])
            return self._by_node(stage)

        try:
            run = self._runner(stage.model, number, repeats).run
        except UnsupportedError:
            if not stage.has_bodies:
                raise
            return driven()

        def step(values: Values) -> None:
            values |= run({name: values[name] for name in names if name in values})

        return _with_fallback(step, driven) if stage.has_bodies else step


def _one_after_another(steps: list[Step]) -> Step:
    def run_all(values: Values) -> None:
        for step in steps:
            step(values)

    return run_all


def _with_fallback(native: Step, make_driven: Callable[[], Step]) -> Step:
    """Python drives the loops that native code refuses, such as those whose shapes change."""
    driven, is_refused = cache(make_driven), False

    def step(values: Values) -> None:
        nonlocal is_refused
        if not is_refused:
            try:
                return native(values)
            except UnsupportedError:
                is_refused = True
        return driven()(values)

    return step


def _owned(result: Any) -> Any:
    """A copy for the caller, since a step may hand on a feed or a constant."""
    if isinstance(result, TensorList):
        return list(map(_owned, result.items))
    return result.copy() if isinstance(result, np.ndarray | dict) else result


def _checked(name: str, feed: Any, kind: onnx.TypeProto) -> Any:
    if kind.HasField("optional_type"):
        return None if feed is None else _checked(name, feed, kind.optional_type.elem_type)
    if kind.HasField("sequence_type"):
        if not isinstance(feed, list | tuple):
            raise FeedError(
                f'The feed for "{name}" is a {type(feed).__name__}, but the model takes a '
                "sequence.\n  Give a list of arrays."
            )
        return TensorList(_checked(name, item, kind.sequence_type.elem_type) for item in feed)
    dtype: np.dtype[Any] | None = dtype_of(kind.tensor_type.elem_type)
    wanted = Input(name, CONTAINER if dtype is None else dtype, None)
    return checked_feeds({name: feed}, [wanted], {})[name]
