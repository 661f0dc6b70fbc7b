"""Finds where the samples lie in an audio file, without decoding them.

libsndfile believes a file's header, and stops there in silence. So each file is first compared
with its header, and libsndfile is given only parts that it will read whole.
"""

import re
from collections.abc import Callable
from functools import partial

from loopwise.cli.audio.containers import mpeg, ogg, sized
from loopwise.cli.audio.containers.content import (
    CONVERT,
    JOINED,
    AudioPart,
    Content,
    UnreadableError,
    after_id3,
)

_HEAD_BYTES = 1024
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")


def _flac_parts(content: Content, start: int) -> list[AudioPart]:
    if content.find(_FLAC, start + 1) < content.size:
        raise UnreadableError(*JOINED)
    return [AudioPart([range(start, content.size)])]


def _sphere_parts(content: Content, start: int) -> list[AudioPart]:
    """NIST's format, in which speech corpora come, often named .wav."""
    count = re.search(rb"sample_count -i (\d+)", content.read(start, _HEAD_BYTES))
    return [AudioPart([range(start, content.size)], least=int(count[1]) if count else 0)]


_READERS: dict[bytes, Callable[[Content, int], list[AudioPart]]] = {
    **{form.start: partial(sized.parts, form) for form in sized.FORMS},
    b"OggS": ogg.parts,
    b"fLaC": _flac_parts,
    b"NIST_1A": _sphere_parts,
    rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]": mpeg.parts,
}
_FOREIGN_AUDIO = {
    rb"....(ftyp|moov|mdat)": "an MP4 file, such as .m4a",
    rb"\xff[\xf0\xf1\xf8\xf9]|ADIF": "AAC audio",
    rb"\x1a\x45\xdf\xa3": "a WebM or Matroska file",
    rb"\x30\x26\xb2\x75": "a Windows Media file",
    rb"RIFF....AVI |FLV\x01|\0\0\x01\xba|G.{187}G.{187}G": "a video or broadcast file",
    rb"#!AMR": "AMR audio",
    rb"\x0b\x77": "AC-3 audio",
    rb"wvpk": "WavPack audio",
    rb"MAC ": "Monkey's Audio",
}
_LOOKALIKES = {
    rb"\x93NUMPY": ("it is a NumPy array", "Give it a name that ends in .npy."),
    rb"PK\x03\x04": ("it is a zip archive", "Unpack it or, if it holds arrays, name it .npz."),
    rb"\x1f\x8b": ("it is compressed with gzip", "Unpack it first."),
    rb"version https://git-lfs": ("it is a Git LFS pointer", "Fetch it with `git lfs pull`."),
    rb"(?i)\s*<(!doctype|html)": ("it is a web page", "Download the raw file instead."),
}


def _begins(content: Content, start: int, pattern: bytes) -> bool:
    return bool(re.match(pattern, content.read(start, _HEAD_BYTES), re.DOTALL))


def holds_audio(content: Content) -> bool:
    """Whether the file begins like audio, be it of a kind that we read or not."""
    return any(_begins(content, 0, each) for each in (b"ID3", *_READERS, *_FOREIGN_AUDIO))


def find_parts(content: Content, suffix: str) -> list[AudioPart]:
    """The first bytes tell the format. Only an MP3 file may begin anywhere, so its name counts."""
    if not content.size:
        raise UnreadableError("it is empty", "Record, copy or export it again.")
    start = after_id3(content, 0)
    for pattern, read in _READERS.items():
        if _begins(content, start, pattern):
            return read(content, start)
    for pattern, kind in _FOREIGN_AUDIO.items():
        if _begins(content, start, pattern):
            raise UnreadableError(f"it is {kind}, for which loopwise has no decoder", CONVERT)
    for pattern, explanation in _LOOKALIKES.items():
        if _begins(content, start, pattern):
            raise UnreadableError(*explanation)
    if start or suffix == ".mp3":
        return mpeg.parts(content, start)
    return [AudioPart([range(content.size)])]
