"""`NativeStream`: a block of state, and the calls of the native driver that advance it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.bridge import Argument, StreamCall, native_call
from loopwise.runtime.executable import FLUSH, LONG_RUN, MEASURE, MEASURE_FLUSH, RUN, Executable
from loopwise.runtime.feeds import Feeds, frames_of, run_failure
from loopwise.runtime.journal import Journal
from loopwise.runtime.memory import Array, aligned_bytes, sparse_bytes
from loopwise.runtime.state import CHUNKS, FRESH, WAITING, WRONG_LENGTH, control_words, state_views

_LOGGED = 1 << 12  # In bytes. A larger input without time is taken to change rarely.


class NativeStream:
    """A call that fails, or whose results are lost, is undone by `rewind`."""

    def __init__(
        self, executable: Executable, settings: Feeds | None = None, most_frames: int = sys.maxsize
    ) -> None:
        """Each push must also feed exactly `settings`, which are compiled in."""
        assert executable.stream is not None
        self.executable, self.facts = executable, executable.stream
        self._settings, self._most_frames = settings or {}, most_frames
        is_sparse = self.facts.capacity is not None
        allocate = sparse_bytes if is_sparse else aligned_bytes
        size, dense = self.facts.state_bytes, self.facts.saved_bytes + self.facts.prelude_bytes
        self._state = sparse_bytes(size, dense) if is_sparse else aligned_bytes(size)
        self._controls = control_words(self._state)
        self._controls[WAITING] = self.facts.lead
        self._untouched: dict[int, Array] = {}  # States that `resume` gave, and the block lacks.
        self._workspace = allocate(self.facts.workspace_bytes)
        axes, staged = self.facts.input_axes, self._staged_views()
        inputs = [
            Argument(x.name, x.dtype, x.shape, axis=axes.get(x.name, -1)) for x in executable.inputs
        ]
        inputs = [
            x._replace(latest=staged[x.name]) if x.axis < 0 and x.unit_bytes > _LOGGED else x
            for x in inputs
        ]
        inputs += [Argument(name, x.dtype, x.shape, x) for name, x in self._settings.items()]
        self._journal = Journal(
            self._state[: self.facts.saved_bytes], inputs, self.facts.chunk, executable.work
        )
        self.calls = self._journal.calls
        self._inputs = inputs
        self.use_arena(allocate(self.facts.arena_bytes))

    def use_arena(self, arena: Array) -> None:
        """Nothing in an arena outlasts a call."""
        self.arena = arena
        long_frames = self.facts.chunk * (LONG_RUN // max(self.executable.work, 1))
        # Gives the outputs; a status on failure; None for feeds that are not the expected arrays.
        self.call = self._bind(RUN, MEASURE, self._inputs, long_frames + 1)

    def _bind(
        self, entry: str, measure: str, inputs: Sequence[Argument], long_frames: int
    ) -> Callable[[object], Any]:
        executable, table = self.executable, self._workspace.view(np.int64)
        ends = accumulate(len(y.shape) for y in executable.outputs)
        outputs = [
            Argument(y.name, y.dtype, table[end - len(y.shape) : end])
            for y, end in zip(executable.outputs, ends, strict=True)
        ]
        addresses = executable.library.addresses
        return native_call(
            addresses[entry],
            (self.arena, executable.weights.block, self._state, self._workspace),
            inputs,
            outputs,
            (),
            long_frames=long_frames,
            owner=(executable.library, executable.weights, self._journal),
            stream=StreamCall(addresses[measure], self._journal.fields, self._most_frames),
        ).call

    @cached_property
    def _flush(self) -> Callable[[object], Any]:
        return self._bind(FLUSH, MEASURE_FLUSH, (), -(self.executable.work > LONG_RUN))

    @property
    def chunks(self) -> int:
        return int(self._controls[CHUNKS])

    @property
    def waiting(self) -> int:
        """The frames that do not yet fill a chunk."""
        return int(self._controls[WAITING])

    @property
    def length(self) -> int:
        return self.chunks * self.facts.chunk + self.waiting - self.facts.lead

    def results_of(self, outcome: Feeds | int | None, feeds: Mapping[str, Array]) -> Feeds:
        """The results in what `call` gave for `feeds`, or else its error."""
        if isinstance(outcome, dict):
            return outcome
        if outcome != WRONG_LENGTH:
            raise run_failure(self.executable.messages, outcome)
        name, axis = next(iter(self.facts.input_axes.items()))
        limit = f"the model takes at most {self.facts.longest}.\n  Call `flush` before that."
        if self.facts.longest == self.facts.capacity:
            limit = (
                f"the stream's capacity is {self.facts.capacity}.\n  "
                "Call `flush` or `reset` before that, or make a stream with a larger `capacity`."
            )
        length = self.length + feeds[name].shape[axis]
        raise FeedError(f"This push would make the input {length} frames long, and {limit}")

    def flush(self) -> Feeds:
        """The frames that the end of the input brings out. No push may follow."""
        if (outcome := self._flush({})) == WRONG_LENGTH:
            raise FeedError(
                f"Cannot end the stream after {self.length} frames: it is exact for "
                f"{self.facts.lengths}.\n  Push more frames, or call `reset` to drop the input."
            )
        return self.results_of(outcome, {})

    def rewind(self, calls: int) -> None:
        """Go back to when `calls[0]` had that value, which is at most one call ago."""
        self._journal.rewind(calls, self.call)

    def fork(self) -> NativeStream:
        twin = NativeStream(self.executable, self._settings, self._most_frames)
        twin._journal.expire()
        saved, caches = self.facts.saved_bytes, [each for each in self.facts.states if each.growth]
        twin._state[:saved], twin._untouched = self._state[:saved], self._untouched
        twin._controls[FRESH] = 0
        for own, held in zip(*(state_views(caches, s._state) for s in (twin, self)), strict=True):
            own[...] = held
        return twin

    def states(self) -> list[Array]:
        """Copies, in a form that code for any target takes."""
        views = state_views(self.facts.states, self._state)
        return [self._untouched.get(at, view).copy() for at, view in enumerate(views)]

    def staged(self) -> Feeds:
        """Copies of the frames that wait for their chunk, and of the latest inputs without time."""
        frames = frames_of(self._staged_views(), self.facts.input_axes, 0, self.waiting)
        return {name: array.copy() for name, array in frames.items()}

    def resume(self, chunks: int, states: Sequence[Array]) -> None:
        """Go on after so many chunks from these states, with no frames waiting."""
        self._journal.expire()
        self._controls[CHUNKS], self._controls[WAITING] = chunks, 0
        views = state_views(places := self.facts.states, self._state)
        for view, state in zip(views, states, strict=True):
            # A cache may come with its empty room, or without.
            common: Any = (*map(slice, map(min, view.shape, state.shape)), ...)
            view[common] = state[common]
        self._untouched = {at: views[at] for at, place in enumerate(places) if place.offset is None}

    def _staged_views(self) -> Feeds:
        return {
            x.name: np.ndarray(x.shape, x.dtype, self._state.data, offset)
            for x, offset in zip(self.executable.inputs, self.facts.staged, strict=True)
        }
