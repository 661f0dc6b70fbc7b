"""Where time and channels lie in a waveform model's input."""

from typing import NamedTuple

from loopwise.runtime.memory import Array

MOST_CHANNELS = 64


class AudioLayout(NamedTuple):
    shape: tuple[int | None, ...]  # None for time, if its size is open.
    time_axis: int
    channel_axis: int  # Any axis, for one channel.

    def arrange(self, samples: Array) -> Array:
        """Rearranges [..., channels, time] to the input's shape. Axes in front are kept."""
        *front, _, length = samples.shape
        if self.time_axis < self.channel_axis:
            samples = samples.swapaxes(-1, -2)
        return samples.reshape(*front, *self.with_length(length))

    def with_length(self, length: int) -> tuple[int, ...]:
        sizes = enumerate(self.shape)
        return tuple(length if n is None or at == self.time_axis else n for at, n in sizes)

    @property
    def window(self) -> int | None:
        return self.shape[self.time_axis]
