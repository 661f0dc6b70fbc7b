"""The caches of a step model: memory that a stream owns, and that its code updates in place.

A step that only adds rows is undone by forgetting them. Before one overwrites what is held, its
code saves those elements in a record, so that the stream can put them back.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.arenas import arenas_of
from loopwise.runtime.bridge import Argument, native_call
from loopwise.runtime.executable import RUN, Executable, element_sizes, require_memory
from loopwise.runtime.feeds import Feeds, run_failure
from loopwise.runtime.memory import Array, aligned_bytes, bytes_of, sparse_bytes

# An input and an output without elements. The input's further sizes are the length of each group
# of caches, and 1 if the prelude must run. Those of the output are the lengths after the step.
LENGTHS = "<lengths>"
MOST_PROGRAMS = 16  # That a stream and its forks keep in memory.
_SURELY_FITS = 1 << 28  # Bytes.

Size: TypeAlias = int | tuple[str, int]  # A number, or an axis of a feed.
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]


class StateStart(NamedTuple):
    """What a state is before the first step."""

    dtype: np.dtype[Any]
    shape: tuple[Size, ...]
    default: Array | None
    growing: tuple[int, ...]  # Axes.
    is_updated: bool  # A step reads it, and does not just pass it on.

    def array(self, feeds: Shapes) -> Array:
        shape = tuple(n if isinstance(n, int) else feeds[n[0]][n[1]] for n in self.shape)
        if self.default is None:
            return np.zeros(shape, self.dtype)
        try:
            return np.broadcast_to(self.default, shape).copy()
        except ValueError:  # The step will say what does not fit.
            return self.default


def is_placeholder(shape: Sequence[object]) -> bool:
    """Whether a next state is an empty batch, which an exporter gives for one that stays."""
    return len(shape) > 2 and shape[0] == 0


class CachePlace(NamedTuple):
    """The place of one state in a stream's block."""

    name: str
    dtype: np.dtype[Any]
    room: tuple[int, ...]  # Its shape when it is full. It lies in row-major order.
    axis: int | None  # Along which its length changes.
    group: int  # Those of one group have the same length.
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.room) * self.dtype.itemsize

    def shape(self, lengths: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            lengths[self.group] if at == self.axis else n for at, n in enumerate(self.room)
        )


def past_capacity(name: str, length: int, capacity: int) -> FeedError:
    return FeedError(
        f'This push would make the state "{name}" {length} frames long, and its capacity is '
        f"{capacity}.\n  Call `flush` or `reset` before that, or make a stream with a larger "
        "`capacity`."
    )


@dataclass(frozen=True, eq=False)
class CacheProgram:
    """The code of a step. Its outputs come in the order of these fields, and the caches last."""

    executable: Executable
    results: int  # How many are new arrays. `LENGTHS` follows them.
    records: int  # Pairs: 1 + the place in the block of each overwritten element, and its value.
    derived: int  # What the prelude makes of the feeds in `timeless`.
    caches: tuple[CachePlace, ...]
    timeless: tuple[str, ...]
    replaced: Mapping[str, str]  # The result that feeds each state that is no cache, if any.
    growing: tuple[tuple[str, int], ...]  # Those of these states that grow, with the axis.
    tokens: tuple[tuple[str, int], ...]  # The axes of stacked feeds that have run-time sizes.

    def has_ones(self, feeds: Feeds) -> bool:
        """Code that must also suit a prompt runs a single token at half the speed."""
        return any(x in feeds and feeds[x].shape[at : at + 1] == (1,) for x, at in self.tokens)

    def lengths_of(self, shapes: Shapes) -> tuple[int, ...] | None:
        """The length of each group, if states of these shapes fit the caches."""
        found = {
            cache.group: shapes[cache.name][cache.axis]
            for cache in self.caches
            if cache.axis is not None and len(shapes[cache.name]) == len(cache.room)
        }
        groups = {cache.group for cache in self.caches if cache.axis is not None}
        lengths = tuple(found.get(group, -1) for group in range(len(groups)))
        fits = all(
            shapes[cache.name] == cache.shape(lengths)
            and all(map(int.__le__, shapes[cache.name], cache.room))
            for cache in self.caches
        )
        return lengths if fits else None


class CacheBlock:
    """Only the pages that hold rows take memory."""

    def __init__(self, caches: tuple[CachePlace, ...], states: Mapping[str, Array]) -> None:
        self.caches = caches
        self.data = sparse_bytes(max((each.offset + each.nbytes for each in caches), default=0))
        self.calls = [0]  # Its one element counts the steps that have begun.
        self.records: list[tuple[int, Array, Array]] = []  # Each after so many steps.
        self.bound: dict[CacheProgram, BoundStep] = {}
        for cache in caches:
            state = states[cache.name]
            if state.view(f"u{state.itemsize}").any():
                self._view(cache, state.shape)[...] = state

    def _view(self, cache: CachePlace, shape: Sequence[int]) -> Array:
        whole = np.ndarray(cache.room, cache.dtype, self.data.data, cache.offset)
        held: Any = (*map(slice, shape), ...)
        part: Array = whole[held]
        return part

    def views(self, lengths: Sequence[int]) -> Feeds:
        """What is held. It is valid until the next step."""
        return {cache.name: self._view(cache, cache.shape(lengths)) for cache in self.caches}

    def rewind(self, calls: int) -> None:
        """Go back to after so many steps. If this is cut short, another call goes on with it."""
        while self.records and self.records[-1][0] >= calls:
            _, places, values = self.records[-1]
            whole = self.data[: len(self.data) - len(self.data) % values.itemsize]
            # What was saved first is what the step found.
            places, first = np.unique(places, return_index=True)
            whole.view(values.dtype)[places[places > 0] - 1] = values[first[places > 0]]
            self.records.pop()
        self.calls[0] = calls


class BoundStep:
    """A native call whose sizes change with each step. No cache costs it any work in Python."""

    def __init__(self, program: CacheProgram) -> None:
        self.program, self._executable = program, program.executable
        slots, outputs = self._executable.inputs, self._executable.outputs
        self._fed = [slot.name for slot in slots if slot.name != LENGTHS]
        self._sizing = [slot.name for slot in slots if slot.elements]
        ends = list(accumulate((len(slot.shape) for slot in outputs), initial=1))
        self._spans = list(map(slice, ends, ends[1:]))
        self._measured = self._spans[program.results + 2 * program.records + program.derived].stop
        self._table = np.zeros(ends[-1], np.int64)
        ends = list(accumulate((len(slot.shape) for slot in slots), initial=0))
        self._shapes = np.zeros(ends[-1], np.int64)
        unset = np.empty(0)
        self._native = native_call(
            self._executable.library.addresses[RUN],
            (unset, self._executable.weights.block),
            [
                Argument(x.name, x.dtype, self._shapes[a:b], block=None if is_fed else unset)
                for x, a, b in zip(slots, ends, ends[1:], strict=False)
                for is_fed in [x.name != LENGTHS]
            ],
            [
                Argument(y.name, y.dtype, self._table[span], block=None if is_new else unset)
                for at, (y, span) in enumerate(zip(outputs, self._spans, strict=True))
                for is_new in [at < program.results]
            ],
            [0] * self._executable.size_count,
            long_frames=-1,
            owner=self._executable,
        )
        words, first = self._native.words, 2 + len(slots)
        self._outputs = words[first : first + len(outputs)]
        self._sizes = words[first + len(outputs) : -2]
        # Measuring takes the table's address and then the sizes.
        self._request = np.full(1 + len(self._sizes), self._table.ctypes.data, np.int64)
        self._request_address = self._request.ctypes.data
        self._arenas = arenas_of(self._executable)
        self._rooms = {
            c.group: (c.name, c.room[c.axis]) for c in program.caches if c.axis is not None
        }
        self._latest: list[tuple[tuple[int, ...], bytes]] | None = None  # Of the timeless feeds.
        self._derived: list[Array] = []
        self._is_stale = False

    def attach(self, block: CacheBlock) -> None:
        address, caches = block.data.ctypes.data, self.program.caches
        self._outputs[len(self._outputs) - len(caches) :] = [address + c.offset for c in caches]
        block.bound = dict([*block.bound.items(), (self.program, self)][-MOST_PROGRAMS:])

    def measure(self, arrays: Mapping[str, Array], lengths: tuple[int, ...]) -> bool:
        """Whether the code fits these feeds and other states. If so, `run` may follow."""
        executable = self._executable
        if len(arrays) != len(self._fed) + len(executable.fixed):
            return False
        try:
            shapes = {name: arrays[name].shape for name in self._fed}
            for name, value in executable.fixed.items():
                if arrays[name].shape != value.shape or arrays[name].tobytes() != value.tobytes():
                    return False
        except KeyError:
            return False
        self._is_stale = bool(self.program.timeless) and self._has_news(arrays)
        shapes[LENGTHS] = (0, *lengths, int(self._is_stale))
        elements = {name: element_sizes(arrays[name]) for name in self._sizing}
        if (sizes := executable.sizes(shapes, elements)) is None:
            return False
        self._sizes[:] = self._request[1:] = sizes
        self._shapes[:] = [size for shape in shapes.values() for size in shape]
        return not executable.measure(self._request_address)

    def _has_news(self, arrays: Mapping[str, Array]) -> bool:
        return self._latest is None or not all(
            arrays[name].shape == shape and data.startswith(bytes_of(arrays[name]).data)
            for name, (shape, data) in zip(self.program.timeless, self._latest, strict=True)
        )

    def run(self, arrays: Mapping[str, Array], block: CacheBlock) -> tuple[Feeds, tuple[int, ...]]:
        """The results, and the lengths after the step."""
        program, table = self.program, self._table[: self._measured].tolist()
        lengths = tuple(table[self._spans[program.results]][1:])
        for group, (name, room) in self._rooms.items():
            if lengths[group] > room:
                raise past_capacity(name, lengths[group], room)
        if table[0] > _SURELY_FITS:
            require_memory(table[0])
        first, slots = program.results + 1, self._executable.outputs
        for at in range(first, first + 2 * program.records, 2):
            (count,) = table[self._spans[at]]
            record = np.zeros(count, np.int64), np.empty(count, slots[at + 1].dtype)
            self._outputs[at], self._outputs[at + 1] = (each.ctypes.data for each in record)
            block.records.append((block.calls[0], *record))
        if self._is_stale:
            self._latest, self._derived, first = None, [], first + 2 * program.records
            for at in range(first, first + program.derived):
                nbytes = math.prod(table[self._spans[at]]) * slots[at].dtype.itemsize
                self._derived.append(aligned_bytes(nbytes))
                self._outputs[at] = self._derived[-1].ctypes.data
        block.calls[0] += 1
        call = self._arenas.lending(self._native, table[0])
        results = call({name: arrays[name] for name in self._fed})
        if type(results) is not dict:
            raise run_failure(self._executable.messages, results)
        if self._is_stale:
            self._latest = [(arrays[x].shape, arrays[x].tobytes()) for x in program.timeless]
        return results, lengths
