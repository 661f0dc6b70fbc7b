"""Checks that the pages of an Ogg file make one whole stream. libsndfile reads only the first."""

import struct

from loopwise.cli.audio.containers.content import (
    CONVERT,
    CUT_SHORT,
    DAMAGED,
    JOINED,
    AudioPart,
    Content,
    UnreadableError,
    after_tags,
)

_PAGE = struct.Struct("<4sxB20xB")  # Mark, flags and count of segments.
_IS_FIRST, _IS_LAST = 2, 4
_CODECS = (b"\1vorbis", b"OpusHead")
_CHAINED = "it is a chained Ogg file, and only the first of its streams would be read"
_INTERLEAVED = "it is an Ogg file with several tracks, and only the first would be read"


def parts(content: Content, start: int) -> list[AudioPart]:
    at, count, is_ended = start, 0, False
    while len(head := content.read(at, _PAGE.size)) == _PAGE.size:
        mark, flags, segments = _PAGE.unpack(head)
        if mark != b"OggS":
            break
        body = at + _PAGE.size + segments
        if not count and not content.read(body, 8).startswith(_CODECS):
            raise UnreadableError("it is Ogg, but does not begin with Vorbis or Opus", CONVERT)
        if flags & _IS_FIRST and count:
            raise UnreadableError(_CHAINED if count > 1 else _INTERLEAVED, CONVERT)
        if is_ended:
            raise UnreadableError(*DAMAGED)
        at = body + sum(content.read(at + _PAGE.size, segments))
        count, is_ended = count + 1, bool(flags & _IS_LAST)
    if at > content.size or not is_ended:
        raise UnreadableError(*(DAMAGED if at + _PAGE.size < content.size else CUT_SHORT))
    if (rest := after_tags(content, at)) < content.size:
        is_chained = content.read(rest, 4) == b"OggS"
        raise UnreadableError(*((_CHAINED, CONVERT) if is_chained else JOINED))
    return [AudioPart([range(start, at)])]
