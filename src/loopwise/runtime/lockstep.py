"""`Lockstep`: the code that takes a block of streams through one chunk, or one step, together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.executable import Binding, Executable
from loopwise.runtime.feeds import Feeds, Input, checked_feeds
from loopwise.runtime.memory import Array
from loopwise.runtime.state import packed_names

# Members in each native call. A fixed number gives whole register tiles and keeps activations in
# cache, and with this many a matrix product no longer waits for its weights.
BLOCK = 8

_WEIGHT_BYTES_PER_CYCLE = 32  # At which a stream on its own reads them.
_BLOCK_CYCLES = 30_000  # Spent in Python on each call.
_LONG_BLOCK = 800_000  # In cycles. Beside it, cutting a push into its steps costs little.
_LEAST_GAIN = 1.35  # Less may be lost, since the activations of a block take more of the cache.
_SMALL_STATE = 8 << 10  # In bytes. Copying it costs less than a call from Python.
_WEIGHTS_PER_STATE = 8


@dataclass(eq=False, slots=True)
class Block:
    """The packed states of some members, one in each row. It is never written to."""

    arrays: Feeds
    count: int  # Further rows repeat the last of these. 0 if it has too few rows for a call.


Row: TypeAlias = tuple[Block, int]
StateTypes: TypeAlias = Sequence[tuple[np.dtype[Any], tuple[int, ...]]]


@dataclass(eq=False)
class Lockstep:
    """For the members of one batch whose feeds are alike. A step is a chunk of one frame."""

    executable: Executable | None  # None if the members must, or had better, run one by one.
    inputs: Sequence[Input]  # With the shapes of one chunk.
    axes: Mapping[str, int]  # The time axis of each input that has one.
    output_axes: Mapping[str, int]
    blank: Feeds  # No frames of each output.
    states: StateTypes
    may_fail: bool  # On feeds that fit.
    chunk: int = 1
    lead: int = 0  # Frames of the first chunk that come before the input.
    warmup: int = 0  # Chunks that a member takes alone.
    longest: int | None = None
    settings: Mapping[str, int] = field(default_factory=dict)  # Feeds that are compiled in.
    keeps_feeds: bool = False  # `flush` needs the latest of those that have no time axis.
    scans: bool = False  # Alone, the steps of one push share their passes over the weights.

    def __post_init__(self) -> None:
        self._arrays = [
            (i.name, i.dtype, i.shape or ()) for i in self.inputs if i.name not in self.settings
        ]
        self._feeders = dict(packed_names(dtype) for dtype, shape in self.states if 0 not in shape)
        # In frames. The first push starts a member's stream.
        self.warm = max(self.warmup, 1) * self.chunk - self.lead
        self.is_plain = not (self.may_fail or self.longest or self.keeps_feeds)
        is_long = self.executable is not None and self.executable.work >= _LONG_BLOCK
        self.most_frames = 1 if self.scans and not is_long else math.inf  # In a push, for blocks.
        self.fewest = _fewest_worth_a_block(self.executable)
        self.is_useless = self.fewest > BLOCK  # Its members always run one by one.

    @staticmethod
    def may_pay(states: StateTypes, alone: Executable) -> bool:
        """A block copies its states at each chunk, where a stream on its own lets them slide.

        It also has no caches that grow, and computes its prelude each time.
        """
        if alone.stream and (alone.stream.capacity or alone.stream.prelude_bytes > _SMALL_STATE):
            return False
        nbytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in states)
        return nbytes <= max(_SMALL_STATE, alone.weights.nbytes // _WEIGHTS_PER_STATE)

    def has_frames(self, feeds: Any, count: int) -> bool:
        """A quick test for a usual push of so many frames. It may miss."""
        try:
            for name, dtype, shape in self._arrays:
                if count != self.chunk and (axis := self.axes.get(name)) is not None:
                    shape = (*shape[:axis], count, *shape[axis + 1 :])
                array = feeds[name]
                if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                    return False
            is_complete = type(feeds) is dict and len(feeds) == len(self.inputs)
            return is_complete and (not self.settings or self._has_settings(feeds))
        except (LookupError, TypeError):
            return False

    def _has_settings(self, feeds: Mapping[str, Any]) -> bool:
        for name, dtype, _, _ in self.inputs:
            if name in self.settings:
                given = feeds[name]
                is_scalar = isinstance(given, np.ndarray | np.generic) and not given.ndim
                is_number = given.dtype == dtype if is_scalar else type(given) is int
                if not is_number or int(given) != self.settings[name]:
                    return False
        return True

    def fitted(self, given: Any) -> tuple[Feeds, int] | None:
        """The feeds as arrays, and their number of frames, if this code takes them."""
        name, axis = next(iter(self.axes.items()))
        try:
            if self.has_frames(given, count := given[name].shape[axis]):
                return given, count
        except (LookupError, TypeError, AttributeError):
            pass
        with suppress(FeedError):
            feeds = checked_feeds(given, self._of_any_length, {})
            counts = {feeds[name].shape[axis] for name, axis in self.axes.items()}
            if len(counts) == 1 and self._has_settings(feeds):
                return feeds, counts.pop()
        return None

    @cached_property
    def _of_any_length(self) -> list[Input]:
        return [each.with_time(self.axes.get(each.name)) for each in self.inputs]

    def joined_feeds(self, first: Feeds, then: Feeds) -> Feeds:
        axes = self.axes.items()
        return then | {name: np.concatenate([first[name], then[name]], at) for name, at in axes}

    def joined_results(self, parts: Sequence[Feeds]) -> Feeds:
        if len(parts) == 1:
            return parts[0]
        return {
            name: np.concatenate([part[name] for part in parts or [self.blank]], axis)
            for name, axis in self.output_axes.items()
        }

    def pack(self, states: Sequence[Array]) -> Row:
        pieces: dict[str, list[Array]] = {}
        for state in filter(np.size, states):
            pieces.setdefault(packed_names(state.dtype)[0], []).append(state.reshape(1, -1))
        return Block({name: np.concatenate(each, 1) for name, each in pieces.items()}, 0), 0

    def unpack(self, row: Row) -> list[Array]:
        (block, index), states = row, []
        rests = {name: array[index] for name, array in block.arrays.items()}
        for dtype, shape in self.states:
            name, size = packed_names(dtype)[0], math.prod(shape)
            rest = rests[name] if size else np.empty(0, dtype)
            states.append(rest[:size].reshape(shape))
            rests |= {name: rest[size:]} if size else {}
        return states

    @cached_property
    def _binding(self) -> Binding:
        assert self.executable is not None
        likes = {slot.name: np.empty(slot.shape, slot.dtype) for slot in self.executable.inputs}
        binding = self.executable.bind(likes)
        assert binding is not None
        return binding

    def worth_running(self, count: int) -> int:
        """How many of so many members should run in blocks. The rest are too few for one."""
        spare = count % BLOCK
        return 0 if self.is_useless else count - spare * (spare < self.fewest)

    def run(self, rows: list[Row], chunks: list[Feeds]) -> tuple[list[Row], list[Feeds]] | None:
        """The next state and the results of each member, or None if a check fails for any."""
        count, starts = len(rows), range(0, len(rows), BLOCK)
        chunks = chunks + chunks[-1:] * (-count % BLOCK)
        given = [_stacked(rows[start : start + BLOCK]) for start in starts]
        for name, dtype, _ in self._arrays:
            stack = np.array([chunk[name] for chunk in chunks], dtype, order="C")
            for start, feeds in zip(starts, given, strict=True):
                feeds[name] = stack[start : start + BLOCK]
        # The weights drive the interpreter out of the cache, so the calls are made in one go.
        calls = list(map(self._binding.call, given))
        after: list[Row] = []
        outputs: list[Feeds] = [{} for _ in rows]
        for start, results in zip(starts, calls, strict=True):
            if not isinstance(results, dict):
                return None
            states = {name: results[feeder] for name, feeder in self._feeders.items()}
            after += _rows(Block(states, min(count - start, BLOCK)))
            for name in self.output_axes:
                stack = results[name]
                for index, output in enumerate(outputs[start : start + BLOCK]):
                    output[name] = stack[index]
        return after, outputs


def _rows(block: Block) -> list[Row]:
    return list(zip(repeat(block), range(block.count)))


def _stacked(rows: list[Row]) -> Feeds:
    """Members that stay together cost no copy."""
    first = rows[0][0]
    if rows == _rows(first):
        return first.arrays.copy()
    rows = rows + rows[-1:] * (BLOCK - len(rows))
    return {name: np.array([block.arrays[name][at] for block, at in rows]) for name in first.arrays}


def _fewest_worth_a_block(executable: Executable | None) -> float:
    """A block costs the same however full it is, but a member alone must wait for the weights."""
    if executable is None:
        return math.inf
    alone = executable.work / BLOCK + executable.weights.nbytes / _WEIGHT_BYTES_PER_CYCLE
    return _LEAST_GAIN * (executable.work + _BLOCK_CYCLES) / max(alone, 1)
