"""Runs a model of which some sections are native, and the others run node by node in Python."""

import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import onnx

from loopwise import pipeline, recurrence
from loopwise.errors import FeedError, UnsupportedError
from loopwise.frontends.onnx.interpreted.containers import TensorList
from loopwise.frontends.onnx.partition import Section, partition
from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.snapshot import Snapshot
from loopwise.graph import Context, Graph, Node
from loopwise.graph.inputs import declared_inputs
from loopwise.jit.native import NativeRunner
from loopwise.jit.node_steps import Step, Values, node_step
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Run
from loopwise.options import Options
from loopwise.rewrite.expansion import NeedsReference, has_native_form
from loopwise.runtime.feeds import CONTAINER, Input, checked_feeds

_is_warming = ContextVar("is_warming", default=False)  # Steps lie deep in closures, and in bodies.


class ReferenceWarning(UserWarning):
    """A part of the model runs node by node in Python, up to thousands of times slower."""


def sections_of(graph: Graph) -> list[Section]:
    return _sections(write_model(graph), graph.context)


def can_run_mixed(recipe: Recipe, refusal: UnsupportedError) -> bool:
    """Whether Python may run what the compiler has refused."""
    if isinstance(refusal, NeedsReference):
        return True
    # Turning a loop's lists into tensors must not cost a model its way to run in Python.
    try:
        has_loops = recurrence.has_loops(recipe.prepared())
    except UnsupportedError:
        return False
    return has_loops and recurrence.has_lists(recipe.read())


def _sections(model: onnx.ModelProto, context: Context) -> list[Section]:
    home = Graph(context)

    def compiles(proto: onnx.NodeProto) -> bool:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        return has_native_form(Node(home, proto.op_type, (), (), {}, domain=domain))

    return list(map(_confirmed, partition(model, compiles)))


def _confirmed(section: Section) -> Section:
    """The section, made a reference stage if a function in it does not compile once expanded."""
    try:
        if section.is_native:
            pipeline.prepare(section.model, Options())
    except NeedsReference:
        return replace(section, is_native=False)
    return section


class Mixed:
    """A model as a sequence of native sections and reference stages."""

    def __init__(self, recipe: Recipe) -> None:
        options = recipe.options.applied()
        graph = pipeline.load(recipe.read(), recipe.options)
        self.inputs, self._constants = declared_inputs(graph), recipe.options.constants
        self.output_names = tuple(port.name for port in graph.ports)
        self._containers = {v.name: v.origin.type for v in graph.inputs if v.dtype is None}
        compiler, sections = _SectionCompiler(graph.context, options), sections_of(graph)
        self._step = compiler.in_order(sections, repeats=False)
        # The native sections whose draws a pickle resumes, without those that a run adds.
        self.runners, compiler.runners = compiler.runners, []
        if slow := [section for section in sections if not section.is_native]:
            _warn_of(slow)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        values = checked_feeds(feeds, self.inputs, self._constants)
        for name in self._containers.keys() & values.keys():
            values[name] = _checked(name, values[name], self._containers[name])
        with np.errstate(all="ignore"):
            self._step(values)
        return {name: _owned(values[name]) for name in self.output_names}

    def warm(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        token = _is_warming.set(True)
        try:
            return self.run(feeds)
        finally:
            _is_warming.reset(token)


def _warn_of(slow: list[Section]) -> None:
    warnings.warn(
        "These run in Python, by NumPy or onnx.reference, up to thousands of times slower: "
        f"{'; '.join(map(str, slow))}.\n  "
        "Only tensors of ordinary numbers in the default domain compile to native code, and in "
        "a loop only those whose shapes stay the same.",
        ReferenceWarning,
        stacklevel=8,
    )


class _SectionCompiler:
    """Makes steps of sections: those of the model, and those of the bodies that Python drives."""

    def __init__(self, context: Context, options: Options) -> None:
        self.context, self.options = context, options
        self.runners: list[NativeRunner] = []
        self.numbers = count()

    def in_order(self, sections: list[Section], *, repeats: bool) -> Step:
        # The model's own sections are numbered first, and by their places.
        numbered = [(section, next(self.numbers)) for section in sections]
        return _one_after_another(
            [
                self._native(each, number, repeats) if each.is_native else self._by_node(each)
                for each, number in numbered
            ]
        )

    def body(self, model: onnx.ModelProto) -> Step:
        return self.in_order(_sections(model, self.context), repeats=True)

    def late(self, model: onnx.ModelProto) -> Run:
        return self._runner(model, next(self.numbers)).run

    def _runner(self, model: onnx.ModelProto, number: int) -> NativeRunner:
        # Each section numbers its random nodes from zero, so each needs a seed of its own.
        seed = None if self.options.seed is None else self.options.seed + (number << 40)
        runner = NativeRunner(Recipe.of(Snapshot(model), replace(self.options, seed=seed)))
        self.runners.append(runner)
        return runner

    def _by_node(self, section: Section) -> Step:
        constants = section.constant_results()

        def give_constants(values: Values) -> None:
            for name, array in constants.items():
                values.setdefault(name, array)

        steps = [node_step(single, self) for single in section.singles()]
        return _one_after_another([*steps, give_constants] if constants else steps)

    def _native(self, section: Section, number: int, repeats: bool) -> Step:
        names = [info.name for info in section.model.graph.input]

        def driven() -> Step:
            if not repeats:  # A body belongs to a section that has been named.
                _warn_of([section])
            return self._by_node(section)

        try:
            runner = self._runner(section.model, number)
        except UnsupportedError:
            if not section.has_bodies:
                raise
            return driven()

        def step(values: Values) -> None:
            feeds = {name: values[name] for name in names if name in values}
            values |= runner._warm(feeds) if _is_warming.get() else runner.run(feeds)

        return _with_fallback(step, driven) if section.has_bodies else step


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
