"""Gives streams their code, from the cache or else from the compiler, and pickles them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from loopwise.api import pickles
from loopwise.jit.recipe import Recipe
from loopwise.jit.runner import Runner
from loopwise.jit.version_1 import require_same_course, waiting_frames
from loopwise.runtime.chunk_stream import ChunkStream, Provisional, Signature, Started
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input
from loopwise.runtime.fingerprint import digest, source_digest
from loopwise.runtime.memory import Array
from loopwise.runtime.native_stream import NativeStream
from loopwise.runtime.step_stream import Moment, StateShapes, StepFeed, Steps, StepStream

if TYPE_CHECKING:
    from loopwise.jit.chunk_compiler import ChunkCompiler
    from loopwise.jit.step_compiler import StepCompiler

_RECENT = 16  # Answers that a stream and its forks keep in memory.


class _Source:
    _compiler: Any

    def __init__(self, recipe: Recipe, request: Mapping[str, Any], *label: object) -> None:
        """`request` holds the keywords of a `Request`."""
        self.recipe, self.request, self.constants = recipe, request, recipe.options.constants
        self._label = request, *label
        self._ask = lru_cache(_RECENT)(self._recall)

    def _recall(self, method: str, *arguments: object) -> Any:
        """The result of one of the compiler's methods. A warm start calls none."""
        label = self._label, method, arguments
        return self.recipe.recall(label, lambda: [getattr(self._compiler, method)(*arguments)])[0]

    def batched(self, *signature: object) -> Executable | None:
        executable: Executable | None = self._ask("batched", *signature)
        return executable


class ChunkSource(_Source):
    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        super().__init__(recipe, request)
        self.inputs, self.output_names, self.axes = self._ask("outline")

    @cached_property
    def _compiler(self) -> ChunkCompiler:
        from loopwise.jit.chunk_compiler import ChunkCompiler

        return ChunkCompiler(self.recipe, self.request)

    def compiled(self, signature: Signature) -> Executable:
        executable: Executable = self._ask("compiled", signature)
        return executable

    def provisional(self) -> Provisional:
        return Provisional(*self._ask("provisional"))

    def _analyst(self) -> str | None:
        """Equal for all sources that analyse a model alike. None if that is not known."""
        return source_digest() and digest((source_digest(), self.recipe.options.as_of))

    def _analysis(self, signature: Signature) -> pickles.Record:
        return {"analyst": self._analyst(), **self._ask("analysis", signature)}

    def reduced(self, started: Started | None) -> pickles.Reduced:
        running = started and {
            "signature": started.signature,
            "states": started.native.states(),
            "staged": started.native.staged(),
            "analysis": (started.analysis or partial(self._analysis, started.signature))(),
        }
        return pickles.reduced("chunk stream", self.recipe, request=self.request, running=running)

    @staticmethod
    def _restored(
        recipe: Recipe, request: Mapping[str, Any], running: pickles.Record | None
    ) -> ChunkStream:
        source = ChunkSource(recipe, request)
        if not running:
            return ChunkStream(source)
        signature, analysis = running["signature"], running.get("analysis")
        if analysis is None:  # Version 1 has none, so its analysis is repeated as it was then.
            old = ChunkSource(replace(recipe, options=replace(recipe.options, as_of=1)), request)
            executable, recalled = old.compiled(signature), partial(old._analysis, signature)
            native = _resumed(executable, running["states"], waiting_frames(running, source.axes))
            require_same_course(native, running)
            return ChunkStream(source, Started(native, signature, recalled))
        if analysis["analyst"] and analysis["analyst"] == source._analyst():
            executable = source.compiled(signature)
        else:
            compiled = lambda: source._compiler.compiled_from(analysis)  # noqa: E731
            executable = recipe.recall(("resumed", analysis), compiled)
        native = _resumed(executable, running["states"], running["staged"], analysis.get("caches"))
        return ChunkStream(source, Started(native, signature, lambda: analysis))


def _resumed(
    executable: Executable,
    states: list[Any],
    staged: Feeds,
    caches: Mapping[int, int] | None = None,
) -> NativeStream:
    """`caches` gives the axis of each state that may lack the frames that are not held yet."""
    native = NativeStream(executable)
    stored, wanted = dict(enumerate(states)), dict(enumerate(native.states()))
    for at, axis in (caches or {}).items():
        stored[at], wanted[at] = (each[at].take([], axis) for each in (stored, wanted))
    pickles.require_alike(stored, wanted, "the state")
    native.resume(chunks := max(int(states[0]), 0), states)
    if not isinstance(native.call(staged), dict) or not native.chunks == chunks == states[0]:
        raise pickles.misfit("its count of chunks, or the frames that wait for one, are impossible")
    return native


class StepSource(_Source):
    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        super().__init__(recipe, request, recipe.options.seed)  # The seed is compiled in.
        self.pairs, self.declared, self.blank = self._ask("outline")
        self.compiled: Callable[..., Steps] = lru_cache(_RECENT)(self._steps)

    @cached_property
    def _compiler(self) -> StepCompiler:
        from loopwise.jit.step_compiler import StepCompiler

        return StepCompiler(self.recipe, self.request)

    def at_rest(self) -> dict[Input, Array]:
        return dict(self._ask("at_rest"))

    def _steps(self, feeds: tuple[StepFeed, ...], shapes: StateShapes) -> Steps:
        initial, flushes = self._ask("start", feeds, shapes)
        part = self.recipe.part(
            (self._label, feeds, shapes),
            lambda: self._compiler.scanned(feeds, shapes).graph,
            flushes_denormals=flushes,
        )
        # Two runners, so that single steps keep code of their own, which has no loop.
        one, many = (cache(partial(Runner, part)) for _ in range(2))
        executable = cache(partial(self._ask, "compiled", feeds, shapes))
        return Steps(initial, executable, lambda x: one().run(x), lambda x: many().run(x))

    def reduced(self, moment: Moment) -> pickles.Reduced:
        state: pickles.Record = {
            "signature": moment.signature,
            "states": moment.state,
            "blank": moment.blank,
        }
        if moment.shapes:
            state["shapes"] = moment.shapes
        return pickles.reduced("step stream", self.recipe, request=self.request, **state)

    @staticmethod
    def _restored(
        recipe: Recipe,
        request: Mapping[str, Any],
        signature: tuple[tuple[Any, ...], ...],
        states: Feeds,
        blank: Feeds,
        shapes: StateShapes = (),
    ) -> StepStream:
        source = StepSource(recipe, request)
        moment = Moment({name: blank[name] for name in source.blank}, {})
        if feeds := tuple(StepFeed(*feed) for feed in signature):
            steps = source.compiled(feeds, shapes)
            pickles.require_alike(states, steps.initial, "the state")
            return StepStream(source, Moment(moment.blank, states, feeds, steps, None, shapes))
        stream = StepStream(source, moment)
        stream.reset(states or None)
        return stream
