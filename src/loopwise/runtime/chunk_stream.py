"""A stream over an offline or a fixed-window model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

from loopwise.api import pickles
from loopwise.errors import FeedError
from loopwise.jit.chunk_source import ChunkSource, Feeds, Signature
from loopwise.jit.recipe import Recipe
from loopwise.limits import run_in_memory
from loopwise.runtime.chunk_facts import frames_of
from loopwise.runtime.chunk_run import Running, Saved
from loopwise.runtime.feeds import Input, checked_feeds
from loopwise.runtime.memory import Array
from loopwise.runtime.state import read_state, write_state
from loopwise.runtime.stream import NO_CALLS, Stream, decline

if TYPE_CHECKING:
    from loopwise.runtime.lockstep import Lockstep


@dataclass(eq=False, slots=True)
class _Moment:
    """A started stream, from one push that needs Python until the next."""

    running: Running
    saved: Saved | None = None  # Set by that next push, before it changes anything.


class ChunkStream(Stream):
    _start = None
    _moment: _Moment | None

    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        self._recipe, self._constants = recipe, recipe.options.constants
        self._source = source = ChunkSource(recipe, request)
        self.inputs, self.output_names, self._axes = source.recall("outline", source.outline)
        self._compiled = lru_cache(8)(source.compiled)  # Forks share it.
        self._batched = lru_cache(8)(source.batched)
        self._adopt(None)
        required = {each.name: each.shape or () for each in self.inputs if not each.is_optional}
        signature = self._signature(required)
        if any(isinstance(size, str) for _, shape in signature for size in shape):
            self._blank: Feeds = source.recall("open", source.analyse_open)
        else:
            self._blank = self._compiled(signature).model.blank()

    @property
    def _running(self) -> Running | None:
        if self._owed:
            self._settle()
        return self._moment.running if self._moment else None

    def _signature(self, shapes: Mapping[str, tuple[Any, ...]]) -> Signature:
        return tuple(
            (name, tuple(None if at == self._axes.get(name) else n for at, n in enumerate(shape)))
            for name, shape in shapes.items()
        )

    @run_in_memory
    def _push_checked(self, given: Mapping[str, Any]) -> Feeds:
        running = self._running
        if running and (count := running.frames_in(given)) is not None:
            feeds = given
        else:
            running, feeds, count = self._checked(given)
        if self._moment:
            self._moment.saved = running.save(count)
        results = running.accept(feeds, count)
        self._adopt(running)
        return results

    def _checked(self, given: Mapping[str, Any]) -> tuple[Running, Feeds, int]:
        feeds = checked_feeds(given, self.inputs, self._constants)
        counts = {name: feeds[name].shape[axis] for name, axis in self._axes.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f'{count} for "{name}"' for name, count in counts.items())
            raise FeedError(f"A push needs equally many frames of each input, but has {listed}.")
        signature = self._signature({name: array.shape for name, array in feeds.items()})
        running = self._running or Running(self._compiled(signature), signature)
        for name, shape in set(signature).symmetric_difference(running.signature):
            sizes = ", ".join(
                "time" if n is None else str(n) for n in dict(running.signature).get(name, shape)
            )
            raise FeedError(
                f'The feed for "{name}" is not like that of the first push ([{sizes}]).\n'
                "  Shapes stay fixed until `flush` or `reset`."
            )
        return running, feeds, max(counts.values())

    def _adopt(self, running: Running | None) -> None:
        self._enter(_Moment(running) if running else None)
        self._steady = running.steady_call() if running else decline

    def _enter(self, moment: _Moment | None) -> None:
        self._moment, self._calls = moment, moment.running.chunks if moment else NO_CALLS

    def _rewind(self, moment: _Moment | None, calls: int) -> None:
        if moment:
            moment.running.rewind(calls, moment.saved)
            moment.saved = None
        self._enter(moment)

    @run_in_memory
    def _remaining(self) -> Feeds:
        self._settle()
        if self._moment is None:
            return {name: array.copy() for name, array in self._blank.items()}
        running = self._moment.running
        self._moment.saved = running.save(None)
        return running.drain()

    def fork(self) -> Self:
        twin = self._twin()
        twin._adopt(self._running and self._running.fork())
        return twin

    def _started(self) -> Running:
        assert self._running is not None
        return self._running

    def _progress(self) -> tuple[Signature, int]:
        return self._started().signature, self._started().length

    def _lockstep(self) -> Lockstep:
        from loopwise.runtime.lockstep import Lockstep

        running = self._started()
        model, own = running.compiled
        states = [(place.dtype, place.shape) for place in own.states]
        return Lockstep(
            self._batched(running.signature) if Lockstep.may_pay(states, own) else None,
            [Input(*slot[:3]) for slot in own.inputs],
            model.inputs,
            {name: output.axis for name, output in model.outputs.items()},
            model.blank(),
            states,
            may_fail=bool(own.messages),
            chunk=model.chunk,
            warmup=model.warmup,
            longest=model.longest,
            keeps_feeds=bool(running.timeless),
        )

    def _lend(self) -> tuple[list[Array], Feeds | None]:
        running = self._started()
        states = read_state(running.compiled.executable.states, running.state)
        if not (running.waiting or running.timeless):
            return states, None
        return states, frames_of(running.held(), self._axes, 0, running.waiting)

    def _take_back(self, states: Sequence[Array]) -> None:
        running = self._started()
        write_state(running.compiled.executable.states, running.state, states)
        running.restore(Saved(0, {}, running.state))
        self._adopt(running)

    def __reduce__(self) -> pickles.Reduced:
        running = self._running and self._running.portable()
        request = self._source.request
        return pickles.reduced("chunk stream", self._recipe, request=request, running=running)

    @staticmethod
    def _restored(
        recipe: Recipe, request: Mapping[str, Any], running: pickles.Record | None
    ) -> ChunkStream:
        stream = ChunkStream(recipe, request)
        if running:
            signature = running["signature"]
            resumed = Running(stream._compiled(signature), signature)
            resumed.resume(running)
            stream._adopt(resumed)
        return stream
