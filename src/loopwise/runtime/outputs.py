"""Gives a run's large outputs memory that is mapped already: the caller's, or an earlier result's.

A fresh array takes a page fault for each 4 KiB, which costs more than filling it. A decoder would
pay that for its whole cache at every step, as the allocator has no block of the new, larger size.
"""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loopwise.runtime.bridge import Argument
from loopwise.runtime.memory import Array

Targets: TypeAlias = Mapping[str, Array]  # The caller's arrays for some of the outputs.

_LEAST_EACH = 32 << 10  # Bytes. Smaller arrays come from memory that the allocator keeps.
_LEAST_IN_ALL = 1 << 20  # Beside a run that writes so many, a call in Python costs nothing.
_MOST_KEPT = 64 << 20  # Of one output. Larger ones would hold too much when idle.
_KEPT_RESULTS = 3  # For each output: one is being written, one read, and one may linger.
_ALIGNMENT = 64


def _nbytes(output: Argument) -> int:
    return math.prod(output.shape) * output.dtype.itemsize


def large_outputs(outputs: Sequence[Argument]) -> list[Argument]:
    """Those whose memory is worth choosing in Python."""
    large = [each for each in outputs if _nbytes(each) >= _LEAST_EACH]
    return large if sum(map(_nbytes, large)) >= _LEAST_IN_ALL else []


class _OutputBlock(NamedTuple):
    memory: Array  # The base of the result that lies in it, and of every view of that.
    start: int
    address: int

    @staticmethod
    def of(nbytes: int) -> "_OutputBlock":
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -(address := memory.ctypes.data) % _ALIGNMENT
        return _OutputBlock(memory, start, address + start)

    def holders(self) -> int:
        return sys.getrefcount(self.memory)


def _holders_when_free() -> int:
    block = _OutputBlock.of(0)
    return block.holders()


_FREE = _holders_when_free()


class Recycler:
    """Keeps the memory of the latest results, and uses it again once nothing else refers to it."""

    def __init__(self) -> None:
        self._blocks: dict[str, list[_OutputBlock]] = {}

    def array_for(self, output: Argument) -> tuple[Array, int]:
        """An array of the caller's own, and its address."""
        nbytes = _nbytes(output)
        # While a thread looks through a list, no other has it.
        blocks = self._blocks.pop(output.name, [])
        free = [each for each in blocks if each.holders() == _FREE]
        busy = [each for each in blocks if not any(each is other for other in free)]
        fitting = (each for each in free if nbytes <= each.memory.size - _ALIGNMENT <= 4 * nbytes)
        room = nbytes * 3 // 2 if nbytes <= _MOST_KEPT else nbytes  # It is free until it is used.
        block = next(fitting, None) or _OutputBlock.of(room)
        array: Array = np.ndarray(output.shape, output.dtype, block.memory, block.start)
        if nbytes <= _MOST_KEPT:
            self._blocks[output.name] = [block, *busy][:_KEPT_RESULTS]
        return array, block.address


_in_use: weakref.WeakValueDictionary[object, Recycler] = weakref.WeakValueDictionary()


def recycler_of(executable: object) -> Recycler:
    """It lasts only as long as a binding that uses it."""
    return _in_use.setdefault(executable, Recycler())


class LargeOutputs:
    """Wraps a native call that is given the addresses of its `large` outputs."""

    def __init__(
        self,
        call: Callable[[object], Any],
        words: Array,
        inputs: Sequence[Argument],
        outputs: Sequence[Argument],
        shareable: Mapping[str, str],
        recycler: Recycler,
    ) -> None:
        """`words` has the address of each of `outputs`. Those with a `block` are the large ones."""
        self._call, self._words, self._recycler = call, words, recycler
        self._shapes = [(each.name, each.shape) for each in inputs]
        self._large = {at: each for at, each in enumerate(outputs) if each.block is not None}
        self._names, self._shareable = [each.name for each in outputs], shareable
        self._busy = threading.Lock()  # It guards the words.

    def call(self, feeds: Any, targets: Targets | None = None) -> Any:
        """As `Binding.call`. An output that could be written in its target is that very array."""
        if type(feeds) is not dict or not self._has_shapes(feeds):
            return None
        usable = self._usable(targets, feeds) if targets else {}
        given = {
            at: usable.get(each.name) or self._recycler.array_for(each)
            for at, each in self._large.items()
        }
        if not self._busy.acquire(blocking=False):
            return None
        try:
            self._words[list(given)] = [address for _, address in given.values()]
            results = self._call(feeds)
        finally:
            self._busy.release()
        if not isinstance(results, dict):
            return results
        return {
            name: given[at][0] if at in given else results[name]
            for at, name in enumerate(self._names)
        }

    def _has_shapes(self, feeds: Mapping[str, object]) -> bool:
        """The native call checks all. This keeps one that would decline from taking memory."""
        return all(getattr(feeds.get(name), "shape", None) == shape for name, shape in self._shapes)

    def _usable(self, targets: Targets, feeds: Targets) -> dict[str, tuple[Array, int]]:
        """The targets that fit, and overwrite nothing that the run needs, with their addresses."""
        fitting = {
            each.name: array
            for each in self._large.values()
            if (array := targets.get(each.name)) is not None
            if (array.dtype, array.shape) == (each.dtype, each.shape) and array.flags.carray
        }
        starts, overlaps = _overlaps([*fitting.values(), *feeds.values()])
        places = {name: at for at, name in enumerate(feeds, len(fitting))}
        usable = {}
        for at, (name, array) in enumerate(fitting.items()):
            past = self._shareable.get(name, "")
            is_update = past in feeds and feeds[past].shape == array.shape
            is_update = is_update and starts[places[past]] == starts[at]
            if overlaps[at] == 1 + is_update:
                usable[name] = array, starts[at]
        return usable


def _overlaps(arrays: Collection[Array]) -> tuple[list[int], list[int]]:
    """The address of each dense array, and how many of them meet it, itself included."""
    starts = np.array([each.ctypes.data for each in arrays], np.uint64)
    ends = starts + np.array([each.nbytes for each in arrays], np.uint64)
    meet = (starts[:, None] < ends) & (starts < ends[:, None]) & (starts < ends)
    return starts.tolist(), meet.sum(1).tolist()
