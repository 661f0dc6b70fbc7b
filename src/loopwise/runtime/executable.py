"""Compiled code with its weights and signature, and its binding to the shapes of one run."""

import ctypes
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.bridge import Argument, native_call
from loopwise.runtime.machine import Library
from loopwise.runtime.memory import Array, aligned_bytes
from loopwise.runtime.pool import PARALLEL, parallel_address
from loopwise.runtime.state import StatePlace

# Both take one array of 64-bit words, and return 0 on success.
RUN = "loopwise_run"  # Arena, weights, state, inputs, outputs, sizes. Else a message's number.
MEASURE = "loopwise_measure"  # A table, sizes. Gives the arena's bytes, then the outputs' shapes.

_LONG_RUN = 200_000  # Cycles from which other Python threads gain more than the switch costs.


class Slot(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # In an input, `~k` stands for run-time size `k`.


class Binding(NamedTuple):
    """`call(feeds)` gives the outputs; a status on failure; None if busy or given other shapes."""

    call: Callable[[object], dict[str, Array] | int | None]
    messages: tuple[str, ...]
    arena_bytes: int


@dataclass(frozen=True, eq=False)
class Executable:
    code: bytes
    weights: Array
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    messages: tuple[str, ...]
    state_bytes: int
    work: int  # Estimated cycles of one run.
    uses_threads: bool
    fixed: Mapping[str, Array] = field(default_factory=dict)  # Feeds whose values are compiled in.
    states: tuple[StatePlace, ...] = ()  # Of a stream: where each lies in its block of state.

    @cached_property
    def _library(self) -> Library:
        imports = {PARALLEL: parallel_address()} if self.uses_threads else {}
        return Library(self.code, (RUN, MEASURE), imports)

    def bind(self, feeds: Mapping[str, Array], state: Array | None = None) -> Binding | None:
        """A binding with an arena of its own, or None if this code does not fit `feeds`."""
        sizes = self._sizes(feeds)
        if sizes is None:
            return None
        table = np.zeros(1 + sum(len(slot.shape) for slot in self.outputs), np.int64)
        words = np.array([table.ctypes.data, *sizes], np.uint64)
        measure = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(
            self._library.addresses[MEASURE]
        )
        if measure(words.ctypes.data):
            return None
        arena_bytes, *dims = table.tolist()
        rest = iter(dims)
        outputs = [
            Argument(s.name, s.dtype, tuple(next(rest) for _ in s.shape)) for s in self.outputs
        ]
        require_memory(arena_bytes + sum(math.prod(o.shape) * o.dtype.itemsize for o in outputs))
        inputs = [Argument(slot.name, slot.dtype, feeds[slot.name].shape) for slot in self.inputs]
        fixed = [Argument(name, a.dtype, a.shape, a) for name, a in self.fixed.items()]
        call = native_call(
            self._library.addresses[RUN],
            (
                aligned_bytes(arena_bytes),
                self.weights,
                aligned_bytes(0) if state is None else state,
            ),
            inputs + fixed,
            outputs,
            sizes,
            releases_gil=bool(sizes) or self.work > _LONG_RUN,
            owner=self._library,
        )
        return Binding(call, self.messages, arena_bytes)

    def _sizes(self, feeds: Mapping[str, Array]) -> list[int] | None:
        if feeds.keys() != {*self.fixed, *(slot.name for slot in self.inputs)}:
            return None
        for name, array in self.fixed.items():
            if feeds[name].shape != array.shape or feeds[name].tobytes() != array.tobytes():
                return None
        sizes: dict[int, int] = {}
        for slot in self.inputs:
            shape = feeds[slot.name].shape
            if len(shape) != len(slot.shape):
                return None
            for size, wanted in zip(shape, slot.shape, strict=True):
                if size != (wanted if wanted >= 0 else sizes.setdefault(~wanted, size)):
                    return None
        return [sizes[index] for index in range(len(sizes))]


def require_memory(nbytes: int) -> None:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if not 0 <= nbytes <= installed:
        raise FeedError(
            f"A run on these shapes needs {nbytes % 2**64 / 2**30:,.1f} GiB of memory, and this "
            f"machine has {installed / 2**30:,.1f} GiB.\n  Feed a shorter input or a smaller batch."
        )
