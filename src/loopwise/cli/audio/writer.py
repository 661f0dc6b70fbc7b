"""Writes audio files, a block at a time. Samples are arrays of [time, channels]."""

from pathlib import Path

import numpy as np
import soundfile

from loopwise.cli.audio.recording import BLOCK, FORMATS, Recording, Sequential, is_audio
from loopwise.errors import FeedError, OptionError, quoted
from loopwise.runtime.memory import Array
from loopwise.runtime.system import system

_HIGHEST_VORBIS_RATE = 192_000  # The encoder crashes at rates that it has no tables for.
_MOST_32_BIT_BYTES = (1 << 32) - (1 << 16)


def require_encoding(path: Path, encoding: str | None) -> None:
    if encoding is None:
        return
    if not is_audio(path):
        raise OptionError(f'--encoding is for audio files, and "{path}" is not one.')
    known = soundfile.available_subtypes(FORMATS[path.suffix.lower()][0])
    if encoding.upper() not in known:
        raise OptionError(
            f'Cannot write "{path}" in the encoding "{encoding}".\n'
            f"  Its format has {quoted(name.lower() for name in known)}."
        )


class AudioWriter:
    """Writes `draft`, which is to become `path`. A sample that does not fit is an error."""

    def __init__(
        self, path: Path, draft: Path, rate: int, like: Array, length: int, encoding: str | None
    ) -> None:
        """The samples will be `like` this block, and about `length` in all."""
        self._path, self._rate, self._written = path, rate, 0
        kind, best = FORMATS[path.suffix.lower()]
        if best == "FLOAT" and like.dtype == np.float64:
            best = "DOUBLE"
        self.encoding = (encoding or best).upper()
        channels = like.shape[1]
        width = {"DOUBLE": 8, "PCM_24": 3, "PCM_16": 2}.get(self.encoding, 4)
        if length * channels * width > _MOST_32_BIT_BYTES:
            if kind == "AIFF":
                raise OptionError(
                    f'Cannot write "{path}": AIFF ends at 4 GB.\n  Write a .wav file.'
                )
            kind = "RF64" if kind == "WAV" else kind
        try:
            if self.encoding == "VORBIS" and rate > _HIGHEST_VORBIS_RATE:
                raise ValueError(rate)
            self._file = Sequential(
                system.native_path(draft), "w", rate, channels, self.encoding, format=kind
            )
        except (soundfile.LibsndfileError, ValueError, OverflowError) as error:
            raise OptionError(
                f'Cannot write "{path}": {kind} ({self.encoding.lower()}) does not take '
                f"{channels}-channel audio at {rate} Hz.\n  Write a .wav file."
            ) from error

    def write(self, samples: Array) -> None:
        if self.encoding not in ("FLOAT", "DOUBLE"):
            for at, channel in np.argwhere(~(np.abs(samples) <= 1))[:1]:
                raise OptionError(
                    f'Cannot write "{self._path}": the sample at '
                    f"{(self._written + at) / self._rate:.3f} s is {samples[at, channel]:.7g}, "
                    f"and {self.encoding.lower()} would clip it to -1 .. 1.\n"
                    "  Write a .wav file of floats, which holds any value."
                )
        samples = samples.astype(np.promote_types(samples.dtype, np.float32), copy=False)
        try:
            for start in range(0, len(samples), BLOCK):
                self._file.write(samples[start : start + BLOCK])
        except (soundfile.LibsndfileError, AssertionError) as error:  # It asserts a whole write.
            raise self._no_room() from error
        self._written += len(samples)

    def close(self) -> None:
        self._file.close()

    def verify(self, draft: Path) -> None:
        """Encoders write their last block on closing, and libsndfile hides a failure there."""
        if not self._written:
            raise FeedError(f'The model gives no samples for "{self._path}".\n  Feed it more.')
        try:
            is_whole = Recording(draft).length >= self._written
        except FeedError:
            is_whole = False
        if not is_whole:
            raise self._no_room()

    def _no_room(self) -> OptionError:
        return OptionError(f'Cannot write "{self._path}".\n  Check the free space in its folder.')
