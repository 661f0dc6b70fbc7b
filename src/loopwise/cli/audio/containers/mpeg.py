"""Walks the frames of an MP3 file, and splits it into the recordings that were joined in it.

libsndfile stops at the length in the first header. Without one, it stops at a guess: the size of
the file, divided by that of the first frame.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from loopwise.cli.audio.containers.content import (
    CONVERT,
    CUT_SHORT,
    DAMAGED,
    AudioPart,
    Content,
    UnreadableError,
    after_tags,
)

_RATES = (44_100, 48_000, 32_000)
# Kilobits a second for the codes from 1 to 14: by layer in MPEG-1, and then in later versions.
_FIRST_BITRATES = {
    1: tuple(range(32, 449, 32)),
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_LATER_BITRATES = {
    1: (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    **dict.fromkeys((2, 3), (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)),
}
_LONGEST_FRAME = 2881
_HEAD_BYTES = 48  # Reaches to the count of frames in a length header.
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2-\xff]|ID3[\2-\4]\0|APETAGEX")
_TAG_END = re.compile(rb"APETAGEX|LYRICS(200|END)")  # Of the tags that tell their size only last.
_RUN = 3  # So many frames in a row do not come about by chance.


class _Header(NamedTuple):
    form: tuple[int, int, bool]  # The layer, the rate, and whether it is mono.
    size: int
    samples: int
    body: int  # Where the side information ends.


@lru_cache(maxsize=1024)
def _header(head: bytes) -> _Header | None:
    if len(head) < 4 or head[0] != 0xFF or head[1] < 0xE0:
        return None
    version, layer = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3)
    speed, rate_code, padding = head[2] >> 4, head[2] >> 2 & 3, head[2] >> 1 & 1
    if version == 1 or layer == 4 or speed in (0, 15) or rate_code == 3:
        return None
    is_first, is_mono = version == 3, head[3] >> 6 == 3
    rate = _RATES[rate_code] >> {3: 0, 2: 1, 0: 2}[version]
    bitrate = 1000 * (_FIRST_BITRATES if is_first else _LATER_BITRATES)[layer][speed - 1]
    samples, slot = (384, 4) if layer == 1 else (1152 if is_first or layer == 2 else 576, 1)
    size = (samples * bitrate // (8 * slot * rate) + padding) * slot
    side = (17 if is_mono else 32) if is_first else (9 if is_mono else 17)
    return _Header((layer, rate, is_mono), size, samples, 4 + side)


@dataclass
class _FrameSeries:
    """Frames that one decoder reads in turn."""

    first: _Header
    length_header: range | None = None
    declared: int = 0  # Frames, by the length header.
    count: int = 0
    ranges: list[range] = field(default_factory=list)

    def add(self, at: int, size: int) -> None:
        is_next = bool(self.ranges) and self.ranges[-1].stop == at
        self.ranges.append(range(self.ranges.pop().start if is_next else at, at + size))
        self.count += 1

    @property
    def is_complete(self) -> bool:
        """Encoders differ on whether the length header counts as a frame."""
        return bool(self.declared) and abs(self.count - self.declared) <= 1

    def part(self) -> AudioPart:
        samples = self.count * self.first.samples
        if self.length_header and self.is_complete:
            return AudioPart([self.length_header, *self.ranges], most=samples)
        if self.count < self.declared:
            raise UnreadableError(*CUT_SHORT)
        # Zeros raise libsndfile's guess above the true length. It is never asked to read them.
        return AudioPart([*self.ranges, self.count * _LONGEST_FRAME], least=samples, most=samples)


def parts(content: Content, start: int, stop: int | None = None) -> list[AudioPart]:
    streams: list[_FrameSeries] = []
    stop = content.size if stop is None else stop
    end = start
    for at, header in _frames(content, start, stop):
        last = streams[-1] if streams else None
        if at > end:
            _require_no_audio(content, end, at, is_inside=bool(last and not last.is_complete))
        head, end = content.read(at, _HEAD_BYTES), at + header.size
        if (declared := _declared_frames(head, header)) is not None:
            streams.append(_FrameSeries(header, range(at, end), declared))
            continue
        if not last or last.first.form != header.form or _begins_anew(last, head):
            streams.append(_FrameSeries(header))
        streams[-1].add(at, header.size)
    if not streams:
        raise UnreadableError("it holds no MP3 frames of a standard bit rate", CONVERT)
    if streams[-1].count < streams[-1].declared and _header_at(content, end):
        raise UnreadableError(*CUT_SHORT)
    _require_no_audio(content, end, stop, is_inside=False)
    return [stream.part() for stream in streams if stream.count or stream.declared]


def _declared_frames(head: bytes, header: _Header) -> int | None:
    """The count in a length header, which is 0 if it has none. None for a frame of audio."""
    body = head[header.body :]
    if header.form[0] != 3 or not body.startswith((b"Xing", b"Info")) or any(head[6 : header.body]):
        return None
    return int.from_bytes(body[8:12]) if body[7] & 1 else 0


def _begins_anew(last: _FrameSeries, head: bytes) -> bool:
    """Whether a frame past the declared length stands alone. If not, that length is wrong."""
    borrowed_bytes = head[4 if head[1] & 1 else 6]  # From earlier frames. A checksum may be first.
    return 0 < last.declared == last.count and not borrowed_bytes


def _frames(content: Content, at: int, stop: int) -> Iterator[tuple[int, _Header]]:
    """Each whole frame, and where it begins."""
    form = None
    while at < stop:
        header = _header_at(content, at)
        if header and at + header.size <= stop and (header.form == form or _is_run(content, at)):
            yield at, header
            at, form = at + header.size, header.form
        else:
            at, form = content.find(_FRAME_OR_TAG, max(after_tags(content, at), at + 1)), None


def _header_at(content: Content, at: int) -> _Header | None:
    return _header(content.read(at, 4))


def _is_run(content: Content, at: int) -> bool:
    forms = set()
    for _ in range(_RUN):
        if not (header := _header_at(content, at)):
            return at == content.size or content.read(at, 3) in (b"ID3", b"TAG", b"APE")
        forms.add(header.form)
        at += header.size
    return len(forms) == 1


def _require_no_audio(content: Content, start: int, stop: int, *, is_inside: bool) -> None:
    """Allows tags between frames, and at either end of a recording a piece of a frame too."""
    rest = after_tags(content, start)
    if is_inside:  # Zeros alone are a hole.
        is_harmless = rest >= stop and any(content.read(start, 1))
    else:
        is_harmless = stop - rest < _LONGEST_FRAME
    if not is_harmless and content.find(_TAG_END, rest) >= stop:
        raise UnreadableError(f"{DAMAGED[0]} from byte {start:,} on", DAMAGED[1])
