"""Cuts large weights out of a model's bytes before protobuf parses them, which would copy them."""

from collections.abc import Iterator
from typing import NamedTuple

from loopwise.runtime.mapping import release_sources

LEAST_CUT = 1 << 16  # Smaller tensors are simply copied.

_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | 2 for number in (7, 5, 9))  # Their tags.
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.


class _Field(NamedTuple):
    tag: int
    start: int
    payload: int  # Where its content starts, after the tag and any length.
    end: int


def without_raw_data(model: memoryview) -> tuple[bytes, dict[int, tuple[int, int]]]:
    """The rest of `model`, and the offset and length of what was cut from each initializer.

    Bytes that are not plain protobuf give a `ValueError`.
    """
    parts: list[bytes] = []
    cuts: dict[int, tuple[int, int]] = {}
    count = 0
    for outer in _fields(model, 0, len(model)):
        if outer.tag != _GRAPH:
            parts.append(bytes(model[outer.start : outer.end]))
            continue
        graph = []
        for field in _fields(model, outer.payload, outer.end):
            if raw := _large_raw_data(model, field):
                cuts[count] = raw.payload, raw.end - raw.payload
                rest = [model[field.payload : raw.start], model[raw.end : field.end]]
                graph.append(_delimited(_INITIALIZER, b"".join(rest)))
                release_sources()  # The system maps far more than the page that is read.
            else:
                graph.append(bytes(model[field.start : field.end]))
            count += field.tag == _INITIALIZER
        parts.append(_delimited(_GRAPH, b"".join(graph)))
    return b"".join(parts), cuts


def _large_raw_data(data: memoryview, field: _Field) -> _Field | None:
    if field.tag != _INITIALIZER or field.end - field.payload < LEAST_CUT:
        return None
    found = [each for each in _fields(data, field.payload, field.end) if each.tag == _RAW_DATA]
    return found[0] if len(found) == 1 and found[0].end - found[0].payload >= LEAST_CUT else None


def _fields(data: memoryview, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, payload = _varint(data, start)
        if tag & 7 == 0:
            stop = _varint(data, payload)[1]
        elif tag & 7 == 2:
            length, payload = _varint(data, payload)
            stop = payload + length
        elif tag & 7 in _FIXED_BYTES:
            stop = payload + _FIXED_BYTES[tag & 7]
        else:
            raise ValueError(f"The field at {start} is of no known type.")
        if stop > end or tag < 8:
            raise ValueError(f"The field at {start} is cut off, or has no number.")
        yield _Field(tag, start, payload, stop)
        start = stop


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise ValueError(f"The number at {start} has no end.")


def _delimited(tag: int, content: bytes) -> bytes:
    head, length = bytearray([tag]), len(content)
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + content
