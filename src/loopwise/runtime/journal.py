"""Lets a stream go back to before its latest chunk, without a copy of its state for each one.

A run changes the state in place. So the native call copies the state to a checkpoint once in
`period` chunks, and logs the feeds of each. To go back is to run the logged chunks again.
"""

from collections.abc import Collection, Mapping

import numpy as np

from loopwise.runtime.memory import Array

_LONGEST_PERIOD = 256
_CYCLES_PER_FREE_BYTE = 512  # Beside so much work, copying one byte is not noticed.


class Journal:
    def __init__(
        self, state: Array, feeds: Mapping[str, Array], work: int, wanted: Collection[str]
    ) -> None:
        """`work` is the cycles of a run. The latest feeds of the inputs in `wanted` are kept."""
        self.state, self.checkpoint = state, np.zeros(state.shape, state.dtype)
        # On average, checkpoints then cost no more than the log, or than a trifle of the work.
        affordable = max(sum(x.nbytes for x in feeds.values()), work // _CYCLES_PER_FREE_BYTE, 1)
        self.period = min(max(state.nbytes // affordable, 1), _LONGEST_PERIOD)
        self._entries = max(self.period, 2)  # The entry of the chunk before must outlast a run.
        self._logs = {
            name: np.zeros((self._entries, *like.shape), like.dtype)
            for name, like in feeds.items()
            if self.period > 1 or name in wanted
        }

    def table(self, words: Mapping[str, int]) -> Array:
        """The `%Journal` of bridge.ll, given the word that points to each feed."""
        fields = [self.state.ctypes.data, self.checkpoint.ctypes.data, self.state.nbytes]
        fields += [self.period, self._entries, len(self._logs)]
        for name, log in self._logs.items():
            fields += [words[name], log.ctypes.data, log.nbytes // self._entries]
        return np.array(fields, np.uint64)

    def feeds(self, chunk: int) -> dict[str, Array]:
        """The logged feeds of a recent chunk."""
        return {name: log[chunk % self._entries, ...] for name, log in self._logs.items()}

    def outlasts(self, first: int, count: int) -> bool:
        """Whether the state before chunk `first` is still within reach after `count` chunks."""
        return first % self.period + count <= self.period

    def restart(self) -> None:
        """Call after anything but a run has changed the state."""
        self.checkpoint[:] = self.state
