"""The bytes of an audio file, and the parts of it that libsndfile is given."""

import io
import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

CONVERT = "Convert it first, as in: ffmpeg -i FILE -c:a pcm_f32le converted.wav"
CUT_SHORT = "it is cut short", "Copy it again, or save what is left of it from an audio editor."
DAMAGED = "it is damaged", CUT_SHORT[1]
JOINED = (
    "it is several files joined end to end, of which only the first would be read",
    "Run them one by one, or join their samples in an audio editor.",
)

_SEARCHED_BYTES = 1 << 16
_LONGEST_PATTERN = 64
_NOT_ZERO = re.compile(rb"[^\0]")


class UnreadableError(Exception):
    """Holds a cause and a remedy. `Recording` adds which file it is."""


class Content:
    """Reads a file at any place. A memory map would grow the process by the file's size."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size

    def read(self, at: int, count: int) -> bytes:
        if at >= self.size:
            return b""
        self._file.seek(at)
        return self._file.read(min(count, self.size - at))

    def find(self, pattern: re.Pattern[bytes], start: int) -> int:
        """Where the pattern next begins, or else the size."""
        for at in range(start, self.size, _SEARCHED_BYTES):
            if found := pattern.search(self.read(at, _SEARCHED_BYTES + _LONGEST_PATTERN)):
                return at + found.start()
        return self.size


def after_id3(content: Content, at: int) -> int:
    """The end of the ID3v2 tags that begin at `at`, which may hold any bytes."""
    while re.match(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", head := content.read(at, 10), re.DOTALL):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
        at += len(head) + size + len(head) * bool(head[5] & 0x10)  # It may have a footer too.
    return at


def after_tags(content: Content, at: int) -> int:
    """The end of the tags and the padding that begin at `at`."""
    while True:
        head = content.read(at, 32)
        if (end := after_id3(content, at)) > at:
            at = end
        elif head.startswith(b"TAG"):
            is_extended = head[3:4] == b"+" and content.read(at + 227, 3) == b"TAG"
            at += 227 if is_extended else 128
        elif head.startswith(b"APETAGEX") and len(head) == 32:
            is_header = head[23] & 0x20
            at += len(head) + (int.from_bytes(head[12:16], "little") if is_header else 0)
        elif head.startswith(b"\0"):
            at = content.find(_NOT_ZERO, at)
        else:
            return min(at, content.size)


class AudioPart(NamedTuple):
    """A file for libsndfile, made of ranges of the real one and of corrections."""

    pieces: Sequence[range | bytes | int]  # An integer stands for that many zeros.
    least: int = 0  # With fewer samples than this, the part is cut short.
    most: int | None = None  # If given, the samples are counted, up to this many.
    note: str = ""  # What the user should know of it.


class Splice(io.RawIOBase):
    """A part, as a file object."""

    def __init__(self, content: Content, part: AudioPart) -> None:
        self._content, self._pieces, self._at = content, part.pieces, 0
        sizes = (piece if isinstance(piece, int) else len(piece) for piece in part.pieces)
        self._starts = [0, *accumulate(sizes)]

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max((0, self._at, self._starts[-1])[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        done = 0
        while data := self._next(len(buffer) - done):
            buffer[done : done + len(data)] = data
            done, self._at = done + len(data), self._at + len(data)
        return done

    def _next(self, most: int) -> bytes:
        if not most or self._at >= self._starts[-1]:
            return b""
        index = bisect_right(self._starts, self._at) - 1
        piece, skipped = self._pieces[index], self._at - self._starts[index]
        count = min(most, self._starts[index + 1] - self._at)
        if isinstance(piece, range):
            return self._content.read(piece.start + skipped, count)
        return bytes(count) if isinstance(piece, int) else piece[skipped : skipped + count]
