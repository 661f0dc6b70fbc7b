"""A stream over a one-step model with explicit state.

Its steps become a Scan, so in a push of many steps all that is not recurrent runs as a batch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from loopwise.api import pickles
from loopwise.api.feeds import Input, checked_feeds, declared_inputs
from loopwise.api.recipe import Recipe
from loopwise.api.runner import Runner
from loopwise.api.stream import Stream
from loopwise.errors import FeedError, LoopwiseError
from loopwise.options import Options
from loopwise.runtime.executable import Executable, Stepper
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.api.lockstep import Lockstep
    from loopwise.graph import Graph

Feeds = dict[str, Array]


class _Feed(NamedTuple):
    """What the code for a push depends on, of one feed."""

    name: str
    shape: tuple[int, ...]  # Of one step.
    is_stacked: bool
    value: int | None  # Of a whole number for all steps, such as a sample rate.

    @property
    def single_shape(self) -> tuple[int, ...]:
        """In a push of one step."""
        return (1,) * self.is_stacked + self.shape


class _Compiled(NamedTuple):
    zeros: Feeds
    single: Runner  # Apart, so that single steps keep code of their own, which has no loop.
    many: Runner


class _Outline(NamedTuple):
    pairs: dict[str, str]  # The user's, and that of the random key.
    declared: dict[str, Input]  # Of one step.
    blank: Feeds  # No steps of each output.


class StepSource:
    """The compiler's side of a stream and its forks. A warm start reads none of it."""

    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        """`request` holds the keywords of a `Request`."""
        self.recipe, self.request = recipe, request
        self.options = replace(recipe.options, shapes={}, constants={}, flushes_denormals=True)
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

    def outline(self) -> _Outline:
        from loopwise.graph import dims

        graph, pairs = self.step
        declared = {each.name: each for each in declared_inputs(graph) if each.name not in pairs}
        blank = {
            port.name: np.empty((0, *(dims.static(value.shape) or ())), value.dtype)
            for port, value in zip(graph.ports, graph.outputs, strict=True)
            if port.name not in pairs.values()
        }
        return _Outline(pairs, declared, blank)

    def compiled(self, feeds: tuple[_Feed, ...]) -> _Compiled:
        graph = cache(partial(self._scanned, feeds))
        recipe = self.recipe.part((self.label, feeds), graph, flushes_denormals=True)
        zeros = recipe.recall("zeros", lambda: self._zeros(graph()))
        return _Compiled(zeros, Runner(recipe), Runner(recipe))

    def batched(self, feeds: tuple[_Feed, ...]) -> Executable | None:
        return self.recipe.recall((self.label, feeds, "batch"), partial(self._batch, feeds)) or None

    def _batch(self, feeds: tuple[_Feed, ...]) -> Executable | Literal[False]:
        from loopwise import pipeline
        from loopwise.api.lockstep import BLOCK

        graph, pairs = self._scanned(feeds), self.step[1]
        shapes = {name: array.shape for name, array in self._zeros(graph).items()}
        shapes |= {feed.name: feed.single_shape for feed in feeds if feed.value is None}
        results = [port.name for port in graph.ports if port.name not in pairs.values()]
        return pipeline.compile_batch(graph, self.options, shapes, pairs, results, BLOCK) or False

    def _scanned(self, feeds: tuple[_Feed, ...]) -> Graph:
        return _scan(*self.step, feeds, self.options)

    def _zeros(self, graph: Graph) -> Feeds:
        from loopwise.graph import dims

        states = (value for value in graph.inputs if value.name in self.step[1])
        return {v.name: np.zeros(dims.static(v.shape) or (), v.dtype) for v in states}


def _decline(_: object) -> None:
    return None


class StepStream(Stream):
    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        self._recipe, self._constants = recipe, recipe.options.constants
        self._source = source = StepSource(recipe, request)
        self._pairs, self._declared, self._blank = recipe.recall(source.label, source.outline)
        self.inputs = tuple(map(_stacked, self._declared.values()))
        self.output_names = tuple(self._blank)
        self._compiled = lru_cache(8)(source.compiled)  # Forks share it.
        self._batched = lru_cache(8)(source.batched)
        self._state: Feeds = {}  # Out of date while there is a stepper, which then holds it.
        self._signature: tuple[_Feed, ...] = ()
        self._code: _Compiled | None = None
        self._stepper: Stepper | None = None
        self._steady: Callable[[object], Any] = _decline

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        results: Feeds = self._steady(feeds)
        return results if type(results) is dict else self._push_checked(feeds)

    def _push_checked(self, feeds: Mapping[str, Any]) -> Feeds:
        try:
            # Anything but plain arrays like the last ones is checked in full.
            arrays = [feeds[feed.name] for feed in self._signature]
            is_usual = len(arrays) == len(feeds) > 0 and all(map(_is_like, arrays, self._signature))
        except (KeyError, TypeError, IndexError):
            is_usual = False
        signature, code, state = self._signature, self._code, self._current_state()
        if not is_usual or code is None:
            feeds, signature = self._checked(feeds)
            code = self._compiled(signature)
            state = state or code.zeros
        given = {feed.name: feeds[feed.name] for feed in signature if feed.value is None}
        counts = {len(given[feed.name]) for feed in signature if feed.is_stacked}
        if len(counts) > 1:
            raise FeedError(
                f"A push needs equally many steps of each input, but has {sorted(counts)}."
            )
        results = (code.single if 1 in counts else code.many).run(given | state)
        after = {name: results[feeder] for name, feeder in self._pairs.items()}
        outputs = {name: results[name] for name in self.output_names}
        if self._stepper and signature == self._signature and _are_alike(after, state):
            for name, array in after.items():
                state[name][...] = array
        else:
            is_repeated = 1 in counts and signature == self._signature
            self._adopt(self._bind(code, feeds, given | after) if is_repeated else None)
            self._state, self._signature, self._code = after, signature, code
            self._blank = _no_steps(outputs)
        return outputs

    def _bind(self, code: _Compiled, feeds: Mapping[str, Any], given: Feeds) -> Stepper | None:
        """For further single steps like this one, each in one native call."""
        settings = {name: np.array(feeds[name]) for name in feeds if name not in given}
        for executable in code.single._executables():
            if stepper := executable.bind_steps(given, self._pairs, settings):
                return stepper
        return None

    def _adopt(self, stepper: Stepper | None) -> None:
        self._stepper, self._steady = stepper, stepper.call if stepper else _decline

    def _current_state(self) -> Feeds:
        return self._stepper.state() if self._stepper else self._state

    def _checked(self, given: Mapping[str, Any]) -> tuple[Feeds, tuple[_Feed, ...]]:
        expected = [
            each if _is_held(given, each) else _stacked(each) for each in self._declared.values()
        ]
        feeds = checked_feeds(given, expected, self._constants)
        signature = []
        for name, array in feeds.items():
            is_stacked = not _is_held(given, self._declared[name])
            is_setting = not array.ndim and array.dtype.kind in "biu"
            value = int(array) if is_setting else None
            signature.append(_Feed(name, array.shape[is_stacked:], is_stacked, value))
        if not any(feed.is_stacked for feed in signature):
            raise FeedError(
                "No feed has an axis of steps.\n  "
                f"Stack steps on a new axis 0, even a single one: {self.inputs[0]}."
            )
        for feed, before in zip(signature, self._signature, strict=False):
            if feed.name == before.name and feed.shape != before.shape:
                raise FeedError(
                    f'A step of "{feed.name}" has the shape {list(feed.shape)}, and had '
                    f"{list(before.shape)} in the first push.\n"
                    "  Shapes stay fixed until `flush` or `reset`."
                )
        return feeds, tuple(signature)

    def flush(self) -> dict[str, Array]:
        self.reset()
        return _no_steps(self._blank)

    def reset(self) -> None:
        self._state, self._signature, self._code = {}, (), None
        self._adopt(None)

    def fork(self) -> Self:
        twin = self._twin()
        twin._state = {name: array.copy() for name, array in self._current_state().items()}
        twin._adopt(None)
        return twin

    def _progress(self) -> tuple[tuple[_Feed, ...], int]:
        return self._signature, 1

    def _lockstep(self) -> Lockstep:
        from loopwise.api.lockstep import Lockstep

        feeds, executable = self._signature, self._batched(self._signature)
        return Lockstep(
            executable,
            [Input(f.name, self._declared[f.name].dtype, f.single_shape) for f in feeds],
            {feed.name: 0 for feed in feeds if feed.is_stacked},
            dict.fromkeys(self.output_names, 0),
            self._blank,
            [(array.dtype, array.shape) for array in self._lend()[0]],
            may_fail=executable is None or bool(executable.messages),
            settings={feed.name: feed.value for feed in feeds if feed.value is not None},
            scans=True,
        )

    def _lend(self) -> tuple[list[Array], Feeds | None]:
        state = self._current_state()
        return [state[name].copy() for name in self._pairs], None

    def _take_back(self, states: Sequence[Array]) -> None:
        current = self._current_state()
        for name, array in zip(self._pairs, states, strict=True):
            if self._stepper:
                current[name][...] = array
            else:  # Two states that one output feeds may be one array.
                current[name] = array.copy()

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced(
            "step stream",
            self._recipe,
            request=self._source.request,
            signature=self._signature,
            states=self.fork()._state,
            blank=self._blank,
        )

    @staticmethod
    def _restored(
        recipe: Recipe,
        request: Mapping[str, Any],
        signature: tuple[tuple[Any, ...], ...],
        states: Feeds,
        blank: Feeds,
    ) -> StepStream:
        stream = StepStream(recipe, request)
        stream._blank = {name: blank[name] for name in stream.output_names}
        if signature:
            stream._signature = tuple(_Feed(*feed) for feed in signature)
            stream._code = stream._compiled(stream._signature)
            pickles.require_alike(states, stream._code.zeros, "the state")
            stream._state = states
        return stream


def _no_steps(outputs: Feeds) -> Feeds:
    return {name: array[:0].copy() for name, array in outputs.items()}


def _are_alike(some: Feeds, others: Feeds) -> bool:
    return all(array.shape == others[name].shape for name, array in some.items())


def _stacked(declared: Input) -> Input:
    return declared._replace(shape=None if declared.shape is None else ("steps", *declared.shape))


def _is_held(feeds: object, declared: Input) -> bool:
    """Whether a feed comes without an axis of steps, and so holds for all of them."""
    if not isinstance(feeds, Mapping) or declared.name not in feeds or declared.shape is None:
        return False
    feed = feeds[declared.name]
    return getattr(feed, "ndim", None if isinstance(feed, list | tuple) else 0) == len(
        declared.shape
    )


def _is_like(array: object, feed: _Feed) -> bool:
    if type(array) is not np.ndarray or array.ndim != len(feed.shape) + feed.is_stacked:
        return False
    is_same_value = feed.value is None or bool(array == feed.value)
    return is_same_value and array.shape[feed.is_stacked :] == feed.shape


def _scan(
    step: Graph, pairs: Mapping[str, str], feeds: tuple[_Feed, ...], options: Options
) -> Graph:
    """Exporters rarely say which of a state's open sizes is the batch, so each is tried."""
    from loopwise import pipeline
    from loopwise.graph import Symbol
    from loopwise.rewrite.specialize import fix_constants
    from loopwise.streaming.steps import scan_over_steps

    shapes = {feed.name: feed.shape for feed in feeds}
    sizes: dict[Symbol, int] = {
        dim: size
        for value in step.inputs
        for dim, size in zip(value.shape or (), shapes.get(value.name, ()), strict=False)
        if isinstance(dim, Symbol)
    }
    errors = []
    for guess in dict.fromkeys([*sizes.values(), 1]):
        graph = pipeline.without_defaults(step, [*shapes, *pairs])
        fix_constants(graph, {feed.name: feed.value for feed in feeds if feed.value is not None})
        for value in graph.inputs:
            closed = (
                sizes.get(n, guess) if isinstance(n, Symbol) else n for n in value.shape or ()
            )
            value.shape = shapes.get(value.name, tuple(closed))
        held = [feed.name for feed in feeds if not feed.is_stacked]
        try:
            return pipeline.prepare(
                scan_over_steps(graph, pairs, held, exposes_state=True), options
            )
        except LoopwiseError as error:
            errors.append(error)
    raise errors[0]
