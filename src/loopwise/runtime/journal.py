"""Lets a stream go back to before its latest push, without a copy of its state for each one.

A push changes the state in place. So the native call first adds its feeds to a log, and copies the
state to a checkpoint whenever that log is full. To go back is to push the logged feeds again.
A large input without time is not logged: a call that changes it makes a checkpoint, and so does
the next.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from loopwise.runtime.bridge import Argument
from loopwise.runtime.memory import Array
from loopwise.runtime.state import FRESH, control_words

_MOST_CHUNKS = 256
_CYCLES_PER_FREE_BYTE = 512  # Beside so much work, copying one byte is not noticed.
_COUNT_BYTES = 8  # Each entry of the log starts with its count of frames.
_USED, _CALLS, _CALLS_AT_CHECKPOINT = range(5, 8)  # The last fields of `%Journal` in bridge.ll.


class Journal:
    def __init__(self, state: Array, inputs: Sequence[Argument], chunk: int, work: int) -> None:
        """`work` is the cycles of one chunk."""
        self._state, self._inputs = state, inputs
        entry = _COUNT_BYTES + sum(x.unit_bytes * (chunk if x.axis >= 0 else 1) for x in inputs)
        # On average, checkpoints then cost no more than the log, or than a trifle of the work.
        chunks = min(state.nbytes // max(entry, work // _CYCLES_PER_FREE_BYTE), _MOST_CHUNKS)
        room = entry * chunks if chunks > 1 else 0
        self._checkpoint, self._log = state.copy(), np.zeros(room + _COUNT_BYTES, np.uint8)
        blocks = state.ctypes.data, self._checkpoint.ctypes.data, state.nbytes
        self.fields = np.array([*blocks, self._log.ctypes.data, room, 0, 0, 0], np.int64)
        # Its one element counts the calls that have touched the state. It is quick to read.
        self.calls = self.fields[_CALLS : _CALLS + 1].data

    def expire(self) -> None:
        """Call when anything but a push changes the state. The next push then saves it."""
        self.fields[_USED] = len(self._log)

    def rewind(self, calls: int, push: Callable[[object], object]) -> None:
        """Go back to after so many calls. If this is cut short, another call goes on with it."""
        if self.calls[0] != calls:
            first = int(self.fields[_CALLS_AT_CHECKPOINT])
            logged = list(self._entries(calls - first))
            self._state[:] = self._checkpoint
            control_words(self._state)[FRESH] = 0
            self.fields[_USED:_CALLS_AT_CHECKPOINT] = 0, first
            for feeds in logged:
                push(feeds)

    def _entries(self, count: int) -> Iterator[dict[str, Array]]:
        offset = 0

        def read(dtype: np.dtype[np.generic], shape: Sequence[int]) -> Array:
            nonlocal offset
            start, offset = offset, offset + math.prod(shape) * dtype.itemsize
            return self._log[start:offset].copy().view(dtype).reshape(shape)

        for _ in range(count):
            frames, feeds = int(read(np.dtype(np.int64), ())), {}
            for x in self._inputs:
                shape = [frames if at == x.axis else n for at, n in enumerate(x.shape)]
                kept = x.value if x.latest is None else x.latest
                feeds[x.name] = read(x.dtype, shape) if kept is None else kept
            yield feeds
