"""A stream over a one-step model with explicit state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from loopwise.api import pickles
from loopwise.errors import FeedError
from loopwise.jit.recipe import Recipe
from loopwise.jit.step_source import Compiled, Feed, Feeds, StepSource
from loopwise.runtime.executable import Stepper
from loopwise.runtime.feeds import Input, checked_feeds, held_scalars
from loopwise.runtime.memory import Array
from loopwise.runtime.stream import NO_CALLS, Stream, decline

if TYPE_CHECKING:
    from loopwise.runtime.lockstep import Lockstep


class _Moment(NamedTuple):
    """What a stream keeps between pushes. Only a stepper's own arrays are ever written to."""

    blank: Feeds  # No steps of each output.
    state: Feeds  # Out of date while there is a stepper, which then holds it.
    signature: tuple[Feed, ...] = ()
    code: Compiled | None = None
    stepper: Stepper | None = None

    def current_state(self) -> Feeds:
        return self.stepper.state() if self.stepper else self.state


class StepStream(Stream):
    _moment: _Moment

    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        self._recipe, self._constants = recipe, recipe.options.constants
        self._source = source = StepSource(recipe, request)
        self._pairs, self._declared, blank = recipe.recall(source.label, source.outline)
        self.inputs = tuple(map(_stacked, self._declared.values()))
        self.output_names = tuple(blank)
        self._compiled = lru_cache(8)(source.compiled)  # Forks share it.
        self._batched = lru_cache(8)(source.batched)
        self._adopt(_Moment(blank, {}))

    @property
    def _start(self) -> _Moment:
        return _Moment(self._mark()[0].blank, {})

    def _now(self) -> _Moment:
        self._settle()
        return self._moment

    def _push_checked(self, feeds: Mapping[str, Any]) -> Feeds:
        feeds, now = held_scalars(feeds, self._declared.values()), self._now()
        signature, code, state = now.signature, now.code, now.current_state()
        # Anything but plain arrays like the last ones is checked in full.
        is_usual = type(feeds) is dict and len(feeds) == len(signature)
        if not (code and is_usual and all(_is_like(feeds.get(f.name), f) for f in signature)):
            feeds, signature = self._checked(feeds)
            code = self._compiled(signature)
            state = state or code.initial
        given = {feed.name: feeds[feed.name] for feed in signature if feed.value is None}
        counts = {len(given[feed.name]) for feed in signature if feed.is_stacked}
        if len(counts) > 1:
            raise FeedError(
                f"A push needs equally many steps of each input, but has {sorted(counts)}."
            )
        results = (code.single if 1 in counts else code.many).run(given | state)
        after = {name: results[feeder] for name, feeder in self._pairs.items()}
        outputs = {name: results[name] for name in self.output_names}
        if now.stepper and signature == now.signature and _are_alike(after, state):
            now.stepper.advance(after)
            self._steady = now.stepper.call
        else:
            is_repeated = 1 in counts and signature == now.signature
            stepper = self._bind(code, feeds, given | after) if is_repeated else None
            self._adopt(_Moment(_no_steps(outputs), after, signature, code, stepper))
        return outputs

    def _bind(self, code: Compiled, feeds: Mapping[str, Any], given: Feeds) -> Stepper | None:
        """For further single steps like this one, each in one native call."""
        settings = {name: np.array(feeds[name]) for name in feeds if name not in given}
        for executable in code.single._executables():
            if stepper := executable.bind_steps(given, self._pairs, settings):
                return stepper
        return None

    def _adopt(self, moment: _Moment) -> None:
        stepper = moment.stepper
        self._moment, self._calls = moment, stepper.steps if stepper else NO_CALLS
        self._steady = stepper.call if stepper and not self._owed else decline

    def _rewind(self, moment: _Moment, calls: int) -> None:
        if moment.stepper:
            moment.stepper.seek(calls)
        self._adopt(moment)

    def _checked(self, given: Mapping[str, Any]) -> tuple[Feeds, tuple[Feed, ...]]:
        expected = [
            each if _is_held(given, each) else _stacked(each) for each in self._declared.values()
        ]
        feeds = checked_feeds(given, expected, self._constants)
        signature = []
        for name, array in feeds.items():
            is_stacked = not _is_held(given, self._declared[name])
            is_setting = not array.ndim and array.dtype.kind in "biu"
            value = int(array) if is_setting else None
            signature.append(Feed(name, array.shape[is_stacked:], is_stacked, value))
        if not any(feed.is_stacked for feed in signature):
            raise FeedError(
                "No feed has an axis of steps.\n  "
                f"Stack steps on a new axis 0, even a single one: {self.inputs[0]}."
            )
        for feed, before in zip(signature, self._moment.signature, strict=False):
            if feed.name == before.name and feed.shape != before.shape:
                raise FeedError(
                    f'A step of "{feed.name}" has the shape {list(feed.shape)}, and had '
                    f"{list(before.shape)} in the first push.\n"
                    "  Shapes stay fixed until `flush` or `reset`."
                )
        return feeds, tuple(signature)

    def _remaining(self) -> Feeds:
        return _no_steps(self._now().blank)

    def fork(self) -> Self:
        twin, now = self._twin(), self._now()
        state = {name: array.copy() for name, array in now.current_state().items()}
        twin._adopt(now._replace(state=state, stepper=None))
        return twin

    def _progress(self) -> tuple[tuple[Feed, ...], int]:
        return self._now().signature, 1

    def _lockstep(self) -> Lockstep:
        from loopwise.runtime.lockstep import Lockstep

        now = self._now()
        feeds, executable = now.signature, self._batched(now.signature)
        return Lockstep(
            executable,
            [Input(f.name, self._declared[f.name].dtype, f.single_shape) for f in feeds],
            {feed.name: 0 for feed in feeds if feed.is_stacked},
            dict.fromkeys(self.output_names, 0),
            now.blank,
            [(array.dtype, array.shape) for array in self._lend()[0]],
            may_fail=executable is None or bool(executable.messages),
            settings={feed.name: feed.value for feed in feeds if feed.value is not None},
            scans=True,
        )

    def _lend(self) -> tuple[list[Array], Feeds | None]:
        state = self._now().current_state()
        return [state[name].copy() for name in self._pairs], None

    def _take_back(self, states: Sequence[Array]) -> None:
        now, state = self._now(), dict(zip(self._pairs, states, strict=True))
        if now.stepper:
            now.stepper.advance(state)
        else:
            self._adopt(now._replace(state={name: array.copy() for name, array in state.items()}))

    def __reduce__(self) -> pickles.Reduced:
        now = self.fork()._moment
        return pickles.reduced(
            "step stream",
            self._recipe,
            request=self._source.request,
            signature=now.signature,
            states=now.state,
            blank=now.blank,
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
        moment = _Moment({name: blank[name] for name in stream.output_names}, {})
        if signature:
            feeds = tuple(Feed(*feed) for feed in signature)
            code = stream._compiled(feeds)
            pickles.require_alike(states, code.initial, "the state")
            moment = _Moment(moment.blank, states, feeds, code)
        stream._adopt(moment)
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


def _is_like(array: object, feed: Feed) -> bool:
    if type(array) is not np.ndarray or array.ndim != len(feed.shape) + feed.is_stacked:
        return False
    is_same_value = feed.value is None or bool(array == feed.value)
    return is_same_value and array.shape[feed.is_stacked :] == feed.shape
