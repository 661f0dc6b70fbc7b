"""A stream over a one-step model with explicit state.

Single steps go through the native driver. A push of several runs them as one offline model, in
which all that is not recurrent is computed for all steps at once.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from loopwise.errors import FeedError, LoopwiseError, quoted, suggestion
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input, checked_feeds, held_scalars
from loopwise.runtime.lockstep import Lockstep
from loopwise.runtime.memory import Array
from loopwise.runtime.native_stream import NativeStream
from loopwise.runtime.stream import Stream

_MOST_SETTINGS = 2  # Values of one input that are compiled in, such as two sample rates.


class StepFeed(NamedTuple):
    """What the code for a push depends on, of one feed."""

    name: str
    shape: tuple[int, ...]  # Of one step.
    is_stacked: bool
    value: int | None  # Of a whole number for all steps, such as a sample rate.

    def shape_in(self, steps: int) -> tuple[int, ...]:
        return (steps,) * self.is_stacked + self.shape


# The shapes that `reset` gave to states whose sizes the model leaves open.
StateShapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]


class Steps(NamedTuple):
    """The code for feeds of one kind."""

    initial: Feeds  # The state before the first step.
    executable: Callable[[], Executable | None]  # For single steps. None if they need Python.
    # Each takes the state with the feeds, and gives the next with the outputs.
    run_one: Callable[[Feeds], Feeds]
    run_many: Callable[[Feeds], Feeds]


class StepCode(Protocol):
    """Where a stream and its forks get their code."""

    pairs: dict[str, str]  # The output that feeds each state.
    declared: dict[str, Input]  # The other inputs, for one step.
    blank: Feeds  # No steps of each output.
    constants: Mapping[str, Any]

    def at_rest(self) -> dict[Input, Array]:
        """The states that the user named, each with its first value for a batch of one."""

    def compiled(self, signature: tuple[StepFeed, ...], shapes: StateShapes, /) -> Steps: ...

    def batched(
        self, signature: tuple[StepFeed, ...], shapes: StateShapes, /
    ) -> Executable | None: ...

    def reduced(self, moment: "Moment") -> tuple[Any, ...]:
        """What `__reduce__` gives."""


class Moment(NamedTuple):
    """What a stream keeps between pushes. Only `native` is ever written to."""

    blank: Feeds  # No steps of each output.
    state: Feeds | None  # None while `native` holds it. Before the first push, what `reset` gave.
    signature: tuple[StepFeed, ...] = ()
    steps: Steps | None = None
    native: NativeStream | None = None
    shapes: StateShapes = ()


class StepStream(Stream):
    def __init__(self, code: StepCode, moment: Moment | None = None) -> None:
        self._code, self._declared = code, code.declared
        self.inputs = tuple(map(stacked, code.declared.values()))
        self.output_names = tuple(code.blank)
        self._settings: dict[str, set[int]] = {}  # The values so far, also of its forks.
        self._adopt(moment or Moment(code.blank, {}))

    @property
    def _start(self) -> Moment:
        return Moment(self._mark()[0].blank, {})

    def _start_from(self, state: Mapping[str, Any]) -> Moment:
        known = {each.name: each for each in self._code.at_rest()}
        given = checked_state(state, known.values())
        shapes = tuple((name, x.shape) for name, x in given.items() if x.shape != known[name].shape)
        return self._start._replace(state=given, shapes=shapes)

    def state(self) -> Feeds:
        resting = {each.name: first for each, first in self._code.at_rest().items()}
        state = self._state()
        return {name: state.get(name, first).copy() for name, first in resting.items()}

    def _native(self, moment: Moment) -> NativeStream | None:
        return moment.native if moment.state is None else None

    def _state(self) -> Feeds:
        """It is never written to."""
        now: Moment = self._now()
        if native := self._native(now):
            return dict(zip(self._code.pairs, native.states(), strict=True))
        return now.state or {}

    def _push_checked(self, feeds: Mapping[str, Any]) -> Feeds:
        now: Moment = self._now()
        feeds = held_scalars(feeds, self._declared.values())
        signature, steps, shapes = now.signature, now.steps, now.shapes
        # Anything but plain arrays like the last ones is checked in full.
        is_usual = type(feeds) is dict and len(feeds) == len(signature)
        if not (steps and is_usual and all(_is_like(feeds.get(f.name), f) for f in signature)):
            feeds, signature = self._checked(feeds)
            steps, shapes = self._steps_for(signature, shapes)
        count = require_one_count({len(feeds[feed.name]) for feed in signature if feed.is_stacked})
        native, after = now.native if signature == now.signature else None, None
        if count == 1 and (executable := steps.executable()):
            feeds = checked_feeds(feeds, self._expected(feeds), self._code.constants)
            settings = {f.name: feeds[f.name].copy() for f in signature if f.value is not None}
            native = native or NativeStream(executable, settings, most_frames=1)
            if native is not self._native(now):
                state = steps.initial | self._state()
                native.resume(0, [state[name] for name in self._code.pairs])
            outputs = native.results_of(native.call(feeds), feeds)
        else:
            given = {feed.name: feeds[feed.name] for feed in signature if feed.value is None}
            run = steps.run_one if count == 1 else steps.run_many
            results = run(given | steps.initial | self._state())
            after = {name: results[feeder] for name, feeder in self._code.pairs.items()}
            outputs = {name: results[name] for name in self.output_names}
        self._adopt(Moment(no_steps(outputs), after, signature, steps, native, shapes))
        return outputs

    def _steps_for(
        self, signature: tuple[StepFeed, ...], shapes: StateShapes
    ) -> tuple[Steps, StateShapes]:
        """States of the usual shapes take the usual code, which the members of a batch share."""
        try:
            steps = self._code.compiled(signature, ())
            if all(steps.initial[name].shape == shape for name, shape in shapes):
                return steps, ()
        except LoopwiseError:
            if not shapes:
                raise
        try:
            return self._code.compiled(signature, shapes), shapes
        except LoopwiseError as error:
            listed = ", ".join(f'"{name}" of shape {list(shape)}' for name, shape in shapes)
            raise FeedError(
                f"These feeds do not fit the state that `reset` was given: {listed}.\n  {error}"
            ) from error

    def _expected(self, given: Mapping[str, Any]) -> list[Input]:
        return expected_feeds(given, self._declared.values())

    def _checked(self, given: Mapping[str, Any]) -> tuple[Feeds, tuple[StepFeed, ...]]:
        feeds = checked_feeds(given, self._expected(given), self._code.constants)
        signature = []
        for name, array in feeds.items():
            is_stacked = not _is_held(given, self._declared[name])
            is_number = not array.ndim and array.dtype.kind in "biu"
            value = int(array) if is_number and self._is_setting(name, int(array)) else None
            signature.append(StepFeed(name, array.shape[is_stacked:], is_stacked, value))
        require_steps([feed for feed in signature if feed.is_stacked], self.inputs)
        for feed, before in zip(signature, self._now().signature, strict=False):
            if feed.name == before.name and feed.shape != before.shape:
                raise FeedError(
                    f'A step of "{feed.name}" has the shape {list(feed.shape)}, and had '
                    f"{list(before.shape)} in the first push.\n"
                    "  Shapes stay fixed until `flush` or `reset`."
                )
        return feeds, tuple(signature)

    def _is_setting(self, name: str, value: int) -> bool:
        """Whether to compile a number in. One that keeps changing is an offset or a count."""
        seen = self._settings.setdefault(name, set())
        if len(seen) <= _MOST_SETTINGS:
            seen.add(value)
        return len(seen) <= _MOST_SETTINGS

    def _remaining(self) -> Feeds:
        return no_steps(self._now().blank)

    def _snapshot(self) -> Moment:
        """The present moment, with a state that no push will change."""
        state = {name: array.copy() for name, array in self._state().items()}
        now: Moment = self._now()
        return now._replace(state=state, native=None)

    def fork(self) -> Self:
        twin = self._twin()
        twin._adopt(self._snapshot())
        return twin

    def _progress(self) -> tuple[tuple[tuple[StepFeed, ...], StateShapes], int]:
        return (self._now().signature, self._now().shapes), 1

    def _lockstep(self) -> Lockstep:
        now: Moment = self._now()
        feeds, executable = now.signature, self._code.batched(now.signature, now.shapes)
        return Lockstep(
            executable,
            [Input(f.name, self._declared[f.name].dtype, f.shape_in(1)) for f in feeds],
            {feed.name: 0 for feed in feeds if feed.is_stacked},
            dict.fromkeys(self.output_names, 0),
            now.blank,
            [(array.dtype, array.shape) for array in self._export_state()[0]],
            may_fail=executable is None or bool(executable.messages),
            settings={feed.name: feed.value for feed in feeds if feed.value is not None},
            scans=True,
        )

    def _export_state(self) -> tuple[list[Array], Feeds | None]:
        state = self._state()
        return [state[name] for name in self._code.pairs], None

    def _import_state(self, states: Sequence[Array]) -> None:
        self._adopt(self._now()._replace(state=dict(zip(self._code.pairs, states, strict=True))))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._code.reduced(self._snapshot())


def checked_state(state: object, states: Iterable[Input]) -> Feeds:
    """Copies of the arrays that `reset` is given."""
    known = {each.name: each._replace(is_optional=True) for each in states}
    if not isinstance(state, Mapping):
        raise FeedError(
            f"The state must be a dictionary of arrays, not a {type(state).__name__}.\n"
            f"  Its keys are among {quoted(known)}."
        )
    for name in state:
        if name not in known:
            raise FeedError(
                f'The stream has no state "{name}".{suggestion(name, known)}\n'
                f"  Its states are the inputs {quoted(known)}."
            )
    return {name: x.copy() for name, x in checked_feeds(state, [*known.values()], {}).items()}


def expected_feeds(given: object, declared: Iterable[Input]) -> list[Input]:
    return [each if _is_held(given, each) else stacked(each) for each in declared]


def require_steps(stacks: Sized, inputs: Sequence[Input]) -> None:
    if not stacks:
        raise FeedError(
            "No feed has an axis of steps.\n  "
            f"Stack steps on a new axis 0, even a single one: {inputs[0]}."
        )


def require_one_count(counts: set[int]) -> int:
    if len(counts) > 1:
        raise FeedError(f"A push needs equally many steps of each input, but has {sorted(counts)}.")
    return counts.pop()


def no_steps(outputs: Feeds) -> Feeds:
    return {name: array[:0].copy() for name, array in outputs.items()}


def stacked(declared: Input) -> Input:
    return declared._replace(shape=None if declared.shape is None else ("steps", *declared.shape))


def _is_held(feeds: object, declared: Input) -> bool:
    """Whether a feed comes without an axis of steps, and so holds for all of them."""
    if not isinstance(feeds, Mapping) or declared.name not in feeds or declared.shape is None:
        return False
    feed = feeds[declared.name]
    rank = getattr(feed, "ndim", None if isinstance(feed, list | tuple) else 0)
    return rank == len(declared.shape)


def _is_like(array: object, feed: StepFeed) -> bool:
    if type(array) is not np.ndarray or array.ndim != len(feed.shape) + feed.is_stacked:
        return False
    is_same_value = feed.value is None or bool(array == feed.value)
    return is_same_value and array.shape[feed.is_stacked :] == feed.shape
