"""WAV and its kin, whose header states the size of the samples. Recorders often leave it wrong."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from loopwise.cli.audio.containers import mpeg
from loopwise.cli.audio.containers.content import (
    CUT_SHORT,
    JOINED,
    AudioPart,
    Content,
    UnreadableError,
    after_tags,
)


class ChunkFormat(NamedTuple):
    """How a format lays out its chunks."""

    start: bytes  # A pattern for the first bytes.
    size: str  # The `struct` code of a size.
    first: int  # Where the first chunk begins.
    data: bytes = b"data"  # The name of the chunk of samples.
    lead: int = 0  # What that chunk holds before them.
    name_bytes: int = 4
    alignment: int = 2
    counted: int = 0  # How much of a chunk's own header its size includes.

    @property
    def width(self) -> int:
        return struct.calcsize(self.size)


_WAV = ChunkFormat(rb"RIFF....WAVE", "<I", 12)
_RF64 = ChunkFormat(rb"RF64....WAVE", "<I", 12)
_W64 = ChunkFormat(rb"riff\x2e\x91\xcf\x11", "<Q", 40, name_bytes=16, alignment=8, counted=24)
_CAF = ChunkFormat(rb"caff\0\x01", ">Q", 8, lead=4, alignment=1)
_AU = (ChunkFormat(rb"\.snd", ">I", 0), ChunkFormat(rb"dns\.", "<I", 0))  # These have no chunks.
FORMS = (
    *(_WAV, _RF64, _W64, _CAF, *_AU),
    ChunkFormat(rb"RIFX....WAVE", ">I", 12),
    ChunkFormat(rb"FORM....AIF[FC]", ">I", 12, b"SSND", lead=8),
)

_ANY_START = re.compile(b"|".join([*(form.start for form in FORMS), b"OggS", b"fLaC"]), re.DOTALL)
_NAME = re.compile(rb"[ -~]{4}")
_METADATA = re.compile(rb"LIST|[iI][dD]3 |cue |smpl|bext|iXML|_PMX|TAG")
_TAIL_BYTES = 1 << 16
_OPEN_SIZES = (0x7F00_0000, 1 << 31, 1 << 32)  # A writer to a pipe declares about one of these.
_STRAY_BYTES = 32
_MPEG_IN_WAV = b"\x55\0"


class _Chunk(NamedTuple):
    name: bytes
    start: int  # Of its body.
    size: int


class _Samples(NamedTuple):
    """What the header says of the samples."""

    start: int
    size: int
    size_at: int
    code: str  # Of the size, for `struct`.

    @property
    def is_open(self) -> bool:
        return self.size >= 1 << 62 or any(abs(self.size - n) <= 1 << 17 for n in _OPEN_SIZES)


def parts(form: ChunkFormat, content: Content, origin: int) -> list[AudioPart]:
    samples = _find_samples(form, content, origin)
    stop, note = samples.start + samples.size, ""
    is_unset = samples.size <= form.lead
    is_right = not is_unset and _ends_well(form, content, stop, samples.size)
    if not is_right:
        found = _start_of_metadata(form, content, samples.start)
        if not is_unset and not samples.is_open:
            _require_near(form, content, origin, samples, found)
            if (missing := stop - found) > 0:
                note = f"holds {missing:,} bytes fewer than it declares. All that it holds is read."
        stop = found if is_unset or samples.is_open else min(stop, found)
    if form == _WAV and _is_mpeg(content, origin):
        return mpeg.parts(content, samples.start, stop)
    # libsndfile takes all that follows the samples of a Wave64 file for more of them.
    end = content.size if is_right and form != _W64 else stop
    return [AudioPart(_corrected(form, origin, samples, stop - samples.start, end), note=note)]


def _number(content: Content, at: int, code: str) -> int:
    data = content.read(at, struct.calcsize(code))
    if len(data) < struct.calcsize(code):
        raise UnreadableError(*CUT_SHORT)
    return int(struct.unpack(code, data)[0])


def _chunks(form: ChunkFormat, content: Content, at: int) -> Iterator[_Chunk]:
    while (start := at + form.name_bytes + form.width) <= content.size:
        size = max(_number(content, start - form.width, form.size) - form.counted, 0)
        yield _Chunk(content.read(at, 4), start, size)
        at = start + size
        if padding := -size % form.alignment:  # Some programs leave it out.
            at += 0 if _NAME.match(content.read(at, 4)) else padding


def _find_samples(form: ChunkFormat, content: Content, origin: int) -> _Samples:
    if form in _AU:
        start, size = (_number(content, origin + at, form.size) for at in (4, 8))
        return _Samples(origin + start, size, origin + 8, form.size)
    for name, start, size in _chunks(form, content, origin + form.first):
        if name == form.data and form == _RF64:
            return _Samples(start, _number(content, origin + 28, "<Q"), origin + 28, "<Q")
        if name == form.data:
            return _Samples(start, size, start - form.width, form.size)
    raise UnreadableError("it is cut short or damaged before its samples", CUT_SHORT[1])


def _is_mpeg(content: Content, origin: int) -> bool:
    chunks = _chunks(_WAV, content, origin + _WAV.first)
    start = next((chunk.start for chunk in chunks if chunk.name == b"fmt "), content.size)
    return content.read(start, 2) == _MPEG_IN_WAV


def _ends_well(form: ChunkFormat, content: Content, stop: int, size: int) -> bool:
    """Whether only chunks, tags and padding follow samples that end at `stop`."""
    if stop > content.size:
        return False
    ends = (stop, stop + -size % form.alignment)
    return any(_is_metadata(form, content, at, loosely=True) for at in ends)


def _is_metadata(form: ChunkFormat, content: Content, at: int, *, loosely: bool) -> bool:
    """Whether chunks and tags fill the file from `at` on. `loosely`, the last may be cut off."""
    end = at
    for name, start, size in _chunks(form, content, at):
        if _ANY_START.match(content.read(start - form.name_bytes - form.width, 12)):
            raise UnreadableError(*JOINED)
        if not _NAME.match(name) or start + size > content.size:
            if loosely and _METADATA.match(name) and not name.startswith(b"TAG"):
                return True
            break
        end = start + size
    if not loosely and end == at:
        return at + 128 == content.size and content.read(at, 3) == b"TAG"
    if _ANY_START.match(content.read(rest := after_tags(content, end), 12)):
        raise UnreadableError(*JOINED)
    return content.size - rest < form.alignment


def _start_of_metadata(form: ChunkFormat, content: Content, start: int) -> int:
    """Where samples of an unknown size end."""
    tail = max(start, content.size - _TAIL_BYTES)
    for found in _METADATA.finditer(content.read(tail, _TAIL_BYTES)):
        if _is_metadata(form, content, tail + found.start(), loosely=False):
            return tail + found.start()
    return max(start, content.size)


def _require_near(
    form: ChunkFormat, content: Content, origin: int, samples: _Samples, stop: int
) -> None:
    """A WAV recorder may count its header or one more buffer. A larger difference is lost audio."""
    missing = samples.start + samples.size - stop
    if missing < -_STRAY_BYTES:
        raise UnreadableError(
            f"{-missing:,} bytes follow the samples that its header declares, and may be audio too",
            "If they are, save it again, as in: ffmpeg -ignore_length 1 -i FILE whole.wav\n"
            "  If not, do the same without -ignore_length 1.",
        )
    is_whole = origin + 8 + _number(content, origin + 4, "<I") == content.size
    is_slight = missing <= min(max(samples.size // 100, 256), 4096)
    if missing > 0 and not (form == _WAV and (is_whole or is_slight)):
        raise UnreadableError(f"{CUT_SHORT[0]}, by {missing:,} bytes", CUT_SHORT[1])


def _corrected(
    form: ChunkFormat, origin: int, samples: _Samples, size: int, end: int
) -> list[range | bytes]:
    """The file up to `end`, with `size` bytes of samples declared."""
    width = struct.calcsize(samples.code)
    before, after = range(origin, samples.size_at), range(samples.size_at + width, end)
    if size + form.counted < 1 << 8 * width:
        return [before, struct.pack(samples.code, size + form.counted), after]
    if form != _WAV:
        raise UnreadableError("it is past the 4 GB at which its format ends", "Record it as RF64.")
    unset = b"\xff" * 4
    sizes = struct.pack("<4sIQQQI", b"ds64", 28, end - origin + 28, size, 0, 0)
    return [b"RF64" + unset + b"WAVE" + sizes, before[_WAV.first :], unset, after]
