"""Reads and writes audio files, a block at a time. Samples are arrays of [time, channels]."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from loopwise.errors import FeedError, OptionError, quoted
from loopwise.runtime.memory import Array

# For each suffix: libsndfile's name for the format, and the encoding that loses least in it.
FORMATS = {
    ".wav": ("WAV", "FLOAT"),
    ".w64": ("W64", "FLOAT"),
    ".rf64": ("RF64", "FLOAT"),
    ".aif": ("AIFF", "FLOAT"),
    ".aiff": ("AIFF", "FLOAT"),
    ".au": ("AU", "FLOAT"),
    ".caf": ("CAF", "FLOAT"),
    ".flac": ("FLAC", "PCM_24"),
    ".ogg": ("OGG", "VORBIS"),
    ".opus": ("OGG", "OPUS"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
}
_BLOCK = 1 << 14  # Vorbis's encoder keeps a whole write on the stack,
_HIGHEST_VORBIS_RATE = 192_000  # and crashes at rates that it has no tables for.
_UNKNOWN_LENGTH = 1 << 62
_MOST_32_BIT_BYTES = (1 << 32) - (1 << 16)
# libsndfile opens a file that was cut short, and says so only in its log.
_WRONG_SIZE = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_NO_LAST_PAGE = re.compile("lacks an end-of-stream bit|Junk after the last page")
_OPEN_SIZES = (0x7F, 0x80, 0xFF)  # The top byte of what a program that writes to a pipe declares.


def is_audio(path: str | Path) -> bool:
    return Path(path).suffix.lower() in FORMATS


def _is_cut_short(log: str) -> bool:
    sizes = ((int(declared), int(found)) for declared, found in _WRONG_SIZE.findall(log))
    lacks_data = any(found < n < 1 << 62 and n >> 24 not in _OPEN_SIZES for n, found in sizes)
    return lacks_data or bool(_NO_LAST_PAGE.search(log))


class _Sequential(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Else soundfile seeks after every read, which makes MP3's decoder drop samples."""
        return False


class Recording:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.rate: int = file.samplerate
            self.channels: int = file.channels
            self.length: int = file.frames
            if _is_cut_short(file.extra_info):
                raise self._damaged()
            if file.format == "MP3" or self.length > _UNKNOWN_LENGTH:
                self.length = sum(iter(lambda: len(file.read(_BLOCK, "int16")), 0))
        if not self.length:
            raise FeedError(f'"{path}" holds no samples.\n  Record or export it again.')

    def blocks(self, size: int, dtype: np.dtype[Any]) -> Iterator[Array]:
        """Full scale is -1 to 1. Only the last block is shorter than `size`."""
        stored = "float64" if dtype == np.float64 else "float32"
        with self._opened() as file:
            for start in range(0, self.length, size):
                wanted = min(size, self.length - start)
                block = file.read(wanted, stored, always_2d=True)
                if len(block) < wanted:
                    raise self._damaged()
                yield block.astype(dtype, copy=False)

    @contextmanager
    def _opened(self) -> Iterator[soundfile.SoundFile]:
        try:
            self.path.open("rb").close()  # libsndfile would say only "System error".
            with _Sequential(os.fsencode(self.path.absolute())) as file:
                yield file
        except OSError as error:
            raise FeedError(f'Cannot read "{self.path}": {error.strerror}.') from error
        except soundfile.LibsndfileError as error:
            raise FeedError(
                f'Cannot read "{self.path}" as audio. {error.error_string}\n'
                "  It is empty, cut short or another kind of file; copy or export it again."
            ) from error

    def _damaged(self) -> FeedError:
        return FeedError(
            f'Cannot read "{self.path}": it is cut short.\n'
            "  Copy it again, or save what is left of it from an audio editor."
        )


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
            self._file = _Sequential(
                os.fsencode(draft), "w", rate, channels, self.encoding, format=kind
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
            for start in range(0, len(samples), _BLOCK):
                self._file.write(samples[start : start + _BLOCK])
        except (soundfile.LibsndfileError, AssertionError) as error:  # It asserts a whole write.
            raise OptionError(
                f'Cannot write "{self._path}".\n  Check the free space in its folder.'
            ) from error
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
            raise OptionError(
                f'Cannot write "{self._path}".\n  Check the free space in its folder.'
            )
