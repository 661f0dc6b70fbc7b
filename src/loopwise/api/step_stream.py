"""A stream over a one-step model with explicit state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from loopwise.api import pickles
from loopwise.api.feeds import Input, checked_feeds
from loopwise.api.recipe import Recipe
from loopwise.api.step_source import Compiled, Feed, Feeds, StepSource
from loopwise.api.stream import Stream, decline
from loopwise.errors import FeedError
from loopwise.runtime.executable import Stepper
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.api.lockstep import Lockstep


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
        self._signature: tuple[Feed, ...] = ()
        self._code: Compiled | None = None
        self._stepper: Stepper | None = None
        self._steady: Callable[[object], Any] = decline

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

    def _bind(self, code: Compiled, feeds: Mapping[str, Any], given: Feeds) -> Stepper | None:
        """For further single steps like this one, each in one native call."""
        settings = {name: np.array(feeds[name]) for name in feeds if name not in given}
        for executable in code.single._executables():
            if stepper := executable.bind_steps(given, self._pairs, settings):
                return stepper
        return None

    def _adopt(self, stepper: Stepper | None) -> None:
        self._stepper, self._steady = stepper, stepper.call if stepper else decline

    def _current_state(self) -> Feeds:
        return self._stepper.state() if self._stepper else self._state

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

    def _progress(self) -> tuple[tuple[Feed, ...], int]:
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
            stream._signature = tuple(Feed(*feed) for feed in signature)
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


def _is_like(array: object, feed: Feed) -> bool:
    if type(array) is not np.ndarray or array.ndim != len(feed.shape) + feed.is_stacked:
        return False
    is_same_value = feed.value is None or bool(array == feed.value)
    return is_same_value and array.shape[feed.is_stacked :] == feed.shape
