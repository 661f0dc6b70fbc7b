"""Reads an audio file whole, a block at a time. Samples are arrays of [time, channels]."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import soundfile

from loopwise.cli.audio.containers import find_parts, holds_audio
from loopwise.cli.audio.containers.content import (
    CONVERT,
    CUT_SHORT,
    AudioPart,
    Content,
    Splice,
    UnreadableError,
)
from loopwise.errors import FeedError
from loopwise.frontends.paths import require_file
from loopwise.runtime.memory import Array

T = TypeVar("T")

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
BLOCK = 1 << 14  # Vorbis's encoder keeps a whole write on the stack.
_UNKNOWN_LENGTH = 1 << 62
_LOST = "it is cut short or damaged", CUT_SHORT[1]


def is_audio(path: str | Path) -> bool:
    return Path(path).suffix.lower() in FORMATS


class Sequential(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Stops soundfile from seeking after every read, which makes MP3's decoder drop samples."""
        return False


def is_recording(path: Path) -> bool:
    """Whether a feed is meant as audio, by its name or by its first bytes."""
    if is_audio(path):
        return True
    with _content(path) as content:
        return holds_audio(content)


@contextmanager
def _content(path: Path) -> Iterator[Content]:
    require_file(path, FeedError)
    try:
        with path.open("rb", buffering=0) as file:
            yield Content(file)
    except OSError as error:
        raise FeedError(f'Cannot read "{path}": {error.strerror}.') from error
    except UnreadableError as error:
        cause, remedy = error.args
        raise FeedError(f'Cannot read "{path}" as audio: {cause}.\n  {remedy}') from error


def _off_main_thread(call: Callable[[], T]) -> T:
    """libsndfile calls back into Python. On the main thread, Ctrl-C would be lost in there."""
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(call).result()


def _opened(content: Content, part: AudioPart) -> Sequential:
    try:
        return _off_main_thread(lambda: Sequential(Splice(content, part)))
    except soundfile.LibsndfileError as error:
        raise UnreadableError(
            "it is damaged, or its format or encoding is not one that libsndfile reads "
            f"({error.error_string.rstrip('.')})",
            CONVERT,
        ) from error


def _read(file: Sequential, most: int, dtype: str) -> Array:
    try:
        return _off_main_thread(lambda: np.asarray(file.read(most, dtype, always_2d=True)))
    except soundfile.LibsndfileError as error:
        raise UnreadableError(*_LOST) from error


def _length(file: Sequential, part: AudioPart) -> int:
    length: int = file.frames
    if part.most is not None or length > _UNKNOWN_LENGTH:
        length, most = 0, _UNKNOWN_LENGTH if part.most is None else part.most
        while count := len(_read(file, min(4 * BLOCK, most - length), "int16")):
            length += count
    if length < part.least:
        raise UnreadableError(*_LOST)
    return length


class Recording:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts: list[tuple[AudioPart, int]] = []  # Each with its number of samples.
        kinds: dict[tuple[int, int], None] = {}
        with _content(path) as content:
            for part in find_parts(content, path.suffix.lower()):
                with _opened(content, part) as file:
                    kinds[file.samplerate, file.channels] = None
                    self._parts.append((part, _length(file, part)))
            if len(kinds) > 1:
                listed = " and ".join(f"{n}-channel audio at {rate} Hz" for rate, n in kinds)
                raise UnreadableError(f"it joins {listed}", CONVERT)
        self.length = sum(length for _, length in self._parts)
        if not self.length:
            raise FeedError(f'"{path}" holds no samples.\n  Record or export it again.')
        [(self.rate, self.channels)] = kinds
        self.notes = [f'"{path}" {part.note}' for part, _ in self._parts if part.note]

    def blocks(self, size: int, dtype: np.dtype[Any]) -> Iterator[Array]:
        """Full scale is -1 to 1. Only the last block is shorter than `size`."""
        stored = "float64" if dtype == np.float64 else "float32"
        pending: list[Array] = []
        done = 0
        with _content(self.path) as content:
            for part, length in self._parts:
                with _opened(content, part) as file:
                    end = done + length
                    while wanted := min(size - done % size, end - done):
                        pending.append(_read(file, wanted, stored))
                        if len(pending[-1]) < wanted:
                            raise UnreadableError(*_LOST)
                        done += wanted
                        if done == self.length or not done % size:
                            block = pending[0] if len(pending) == 1 else np.concatenate(pending)
                            pending.clear()
                            yield block.astype(dtype, copy=False)
