"""A stream over a step model with a capacity: its states may grow, and its steps change size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.feeds import Feeds, Input, checked_feeds, held_scalars
from loopwise.runtime.lockstep import Lockstep
from loopwise.runtime.memory import Array
from loopwise.runtime.step_caches import (
    BoundStep,
    CacheBlock,
    CacheProgram,
    Shapes,
    is_placeholder,
    past_capacity,
)
from loopwise.runtime.step_stream import (
    checked_state,
    expected_feeds,
    no_steps,
    require_one_count,
    require_steps,
    stacked,
)
from loopwise.runtime.stream import NO_CALLS, Stream, decline


class CacheCode(Protocol):
    """Where a stream and its forks get their code."""

    pairs: dict[str, str]  # The output that feeds each state.
    declared: dict[str, Input]  # The other inputs, for one step.
    states: dict[str, Input]  # Those that the user named.
    blank: Feeds  # No steps of each output.
    constants: Mapping[str, Any]
    capacity: int

    def start(self, feeds: Feeds | None) -> Feeds:
        """The states before a step with these feeds, or with a batch of one."""

    def growing(self, feeds: Feeds) -> Iterator[tuple[str, int]]:
        """The states that grow, each with the axis."""

    def programs(
        self, feeds: Feeds, states: Feeds, unstacked: frozenset[str], /, *, is_first: bool
    ) -> Iterator[CacheProgram]:
        """Code that may fit, the best first. The last is compiled for this very step."""

    def run_plainly(self, arrays: Feeds) -> Feeds:
        """One step that copies its states, for a model whose shapes depend on its data."""

    def reduced(self, states: Feeds, blank: Feeds) -> tuple[Any, ...]:
        """What `__reduce__` gives."""


class CacheMoment(NamedTuple):
    """What a stream keeps between steps. Only `block` is ever written to."""

    blank: Feeds  # No steps of each output.
    states: Feeds  # Those that are not in `block`. Before the first step, what `reset` gave.
    block: CacheBlock | None = None
    lengths: tuple[int, ...] = ()
    program: CacheProgram | None = None  # Of the latest step.
    unstacked: frozenset[str] | None = None  # The latest feeds without an axis of steps.

    def all_states(self) -> Feeds:
        return self.states | (self.block.views(self.lengths) if self.block else {})


class CacheStream(Stream):
    def __init__(self, code: CacheCode, states: Feeds | None = None, blank: Feeds | None = None):
        self._code, self._declared = code, code.declared
        self.inputs = tuple(map(stacked, code.declared.values()))
        self.output_names = tuple(code.blank)
        self._quick = decline
        self._adopt(CacheMoment(blank or code.blank, states or {}))

    @property
    def _start(self) -> CacheMoment:
        return CacheMoment(self._mark()[0].blank, {})

    def _start_from(self, state: Mapping[str, Any]) -> CacheMoment:
        return self._start._replace(states=checked_state(state, self._code.states.values()))

    def _native(self, moment: CacheMoment) -> None:
        return None

    def _adopt(self, moment: CacheMoment) -> None:
        self._moment, self._calls = moment, moment.block.calls if moment.block else NO_CALLS

    def _now(self) -> CacheMoment:
        if self._owed and (block := self._owed[0].block):
            block.rewind(self._owed[1])
        now: CacheMoment = super()._now()
        return now

    def state(self) -> Feeds:
        held = self._now().all_states()
        if not held.keys() >= self._code.states.keys():
            held = self._code.start(None) | held
        return {name: held[name].copy() for name in self._code.states}

    def _push_checked(self, feeds: Mapping[str, Any]) -> Feeds:
        now = self._now()
        if now.block:
            now.block.records.clear()
        steps, unstacked = self._usual_step(feeds) or self._checked_steps(feeds)
        parts = []
        for step in steps:
            before, (now, results) = now, self._step(now, step, unstacked)
            parts.append(results)
            if len(steps) > 1 and any(map(int.__lt__, now.lengths, before.lengths)):
                now = _forked(now)  # The next step would add rows where an undo needs the old.
        if len(parts) == 1:
            outputs = {name: parts[0][name][None] for name in self.output_names}
        else:
            outputs = {name: _joined(name, parts) for name in self.output_names if parts}
        outputs = outputs or no_steps(now.blank)
        self._adopt(CacheMoment(no_steps(outputs), *now[1:-1], unstacked))
        return outputs

    def _usual_step(self, feeds: object) -> tuple[list[Feeds], frozenset[str]] | None:
        """One step of plain arrays, stacked as in the latest push. Their sizes are not checked."""
        unstacked, step = self._moment.unstacked, {}
        if type(feeds) is not dict or unstacked is None or unstacked.issuperset(feeds):
            return None
        for name, x in feeds.items():
            wanted, is_stacked = self._declared.get(name), name not in unstacked
            if not wanted or type(x) is not np.ndarray or x.dtype != wanted.dtype:
                return None
            flags, rank = x.flags, x.ndim - is_stacked
            if wanted.shape is None or rank != len(wanted.shape) or (is_stacked and len(x) != 1):
                return None
            if not (flags.c_contiguous and flags.aligned):
                return None
            step[name] = x[0, ...] if is_stacked else x
        return [step], unstacked

    def _checked_steps(self, given: Any) -> tuple[list[Feeds], frozenset[str]]:
        """A feed whose size differs from step to step comes as a list of arrays."""
        ragged = {
            name: [checked_feeds({name: x}, [self._declared[name]], {})[name] for x in feed]
            for name, feed in (given.items() if isinstance(given, Mapping) else ())
            if name in self._declared and _is_ragged(feed)
        }
        if ragged:
            given = {name: feed for name, feed in given.items() if name not in ragged}
        declared = [each for each in self._declared.values() if each.name not in ragged]
        given = held_scalars(given, declared)
        expected = expected_feeds(given, declared)
        feeds = checked_feeds(given, expected, self._code.constants)
        held = {a.name for a, b in zip(expected, declared, strict=True) if a is b}
        stacks: dict[str, Any] = {name: x for name, x in feeds.items() if name not in held}
        require_steps(stacks := stacks | ragged, self.inputs)
        count = require_one_count(set(map(len, stacks.values())))
        steps = [
            feeds | {name: x[at] if name in ragged else x[at, ...] for name, x in stacks.items()}
            for at in range(count)
        ]
        return steps, frozenset(held)

    def _step(
        self, now: CacheMoment, feeds: Feeds, unstacked: frozenset[str]
    ) -> tuple[CacheMoment, Feeds]:
        block, program, arrays = now.block, now.program, feeds | now.states
        bound = block.bound.get(program) if block and program else None
        if not (bound and not bound.program.has_ones(feeds) and bound.measure(arrays, now.lengths)):
            now, bound = self._prepared(now, feeds, unstacked)
            block, arrays = now.block, feeds | now.states
        if bound and block:
            results, lengths = bound.run(arrays, block)
            program, replaced, growing = (
                bound.program,
                bound.program.replaced,
                bound.program.growing,
            )
        else:
            results, lengths, program = self._code.run_plainly(arrays), (), None
            pairs, growing = self._code.pairs.items(), tuple(self._code.growing(feeds))
            replaced = {name: y for name, y in pairs if not is_placeholder(results[y].shape)}
        states = now.states | {name: results[y] for name, y in replaced.items()}
        for name, axis in growing:
            if (
                length := max(states[name].shape[axis : axis + 1], default=0)
            ) > self._code.capacity:
                raise past_capacity(name, length, self._code.capacity)
        return CacheMoment(now.blank, states, block, lengths, program), results

    def _prepared(
        self, now: CacheMoment, feeds: Feeds, unstacked: frozenset[str]
    ) -> tuple[CacheMoment, BoundStep | None]:
        """Code that fits the step, and the moment with its states where that code wants them."""
        checked_feeds(feeds, [*self._declared.values()], self._code.constants)
        states, is_first = now.all_states(), now.program is None
        if len(states) < len(self._code.pairs):
            states = self._code.start(feeds) | states
        shapes: Shapes = {name: state.shape for name, state in states.items()}
        for program in self._code.programs(feeds, states, unstacked, is_first=is_first):
            if (lengths := program.lengths_of(shapes)) is None:
                continue
            block = now.block if now.block and now.block.caches == program.caches else None
            bound = (block and block.bound.get(program)) or BoundStep(program)
            cached = {cache.name for cache in program.caches}
            others = {name: x for name, x in states.items() if name not in cached}
            if bound.measure(feeds | others, lengths):
                bound.attach(block := block or CacheBlock(program.caches, states))
                return CacheMoment(now.blank, _owned(others, now), block, lengths), bound
        return CacheMoment(now.blank, _owned(states, now)), None

    def _remaining(self) -> Feeds:
        return no_steps(self._now().blank)

    def fork(self) -> Self:
        twin = self._twin()
        twin._adopt(_forked(self._now()))
        return twin

    def _progress(self) -> tuple[frozenset[str] | None, int]:
        return self._now().unstacked, 1

    def _lockstep(self) -> Lockstep:
        """The members of a batch hold caches of their own lengths, and so run one by one."""
        now = self._now()
        held = now.unstacked or frozenset()
        inputs = [x if x.name in held else stacked(x) for x in self._declared.values()]
        axes = {x.name: 0 for x in inputs if x.name not in held and not x.is_optional}
        axes = axes or {x.name: 0 for x in inputs if x.name not in held}
        outputs = dict.fromkeys(self.output_names, 0)
        return Lockstep(None, inputs, axes, outputs, now.blank, [], may_fail=True)

    def _export_state(self) -> tuple[list[Array], Feeds | None]:
        states = self._now().all_states()
        return [states[name].copy() for name in self._code.pairs], None

    def _import_state(self, states: Sequence[Array]) -> None:
        self._adopt(
            CacheMoment(self._now().blank, dict(zip(self._code.pairs, states, strict=True)))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        now = self._now()
        return self._code.reduced(_owned(now.all_states(), now), now.blank)


def _owned(states: Feeds, moment: CacheMoment) -> Feeds:
    """With copies in place of the views of the moment's block."""
    cached = {cache.name for cache in moment.block.caches} if moment.block else ()
    return {name: x.copy() if name in cached else x for name, x in states.items()}


def _forked(moment: CacheMoment) -> CacheMoment:
    block = moment.block and CacheBlock(moment.block.caches, moment.block.views(moment.lengths))
    return moment._replace(block=block)


def _is_ragged(feed: object) -> bool:
    if not isinstance(feed, list | tuple) or not all(isinstance(x, np.ndarray) for x in feed):
        return False
    return len({x.shape for x in feed}) > 1


def _joined(name: str, parts: Sequence[Feeds]) -> Array:
    if len(shapes := {part[name].shape for part in parts}) > 1:
        raise FeedError(
            f'The steps of "{name}" have the shapes {sorted(map(list, shapes))}, and cannot be '
            "stacked.\n  Push them one at a time."
        )
    return np.stack([part[name] for part in parts])
