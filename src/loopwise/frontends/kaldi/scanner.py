"""Kaldi's serialization: `<Tag>`s followed by values, in binary or as text."""

import codecs
import math
import re
import struct
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

import numpy as np

from loopwise.errors import ModelError
from loopwise.graph import Array

# A binary number stays as bytes, because only its tag tells whether it is an integer.
Item: TypeAlias = bool | float | bytes | Array

BINARY_MARK = b"\0B"
LARGEST_DIM = 1 << 20
_WORD = re.compile(rb"\s*([!-~]{1,256})(?:\s|\Z)")
_SPACE = re.compile(rb"\s*")
_REAL_ARRAYS = {b"FV ": ("<f4", 1), b"FM ": ("<f4", 2), b"DV ": ("<f8", 1), b"DM ": ("<f8", 2)}
# Lists of integers begin like one integer. Each tag maps to the integers in one entry.
_INTEGER_LISTS = {"TimeOffsets": 1, "RequiredTimeOffsets": 1, "ColumnMap": 1, "Offsets": 2}


class CorruptError(ModelError):
    """Says where the file is wrong. `read_kaldi` adds which file it is."""

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(
            f"at byte {offset}, {problem}.\n  "
            "The file is cut off or damaged; copy it again, or rewrite it with nnet3-copy."
        )


@dataclass(frozen=True, slots=True)
class Fields:
    """The first value under each tag of one object."""

    owner: str
    offset: int
    items: dict[str, Item]

    def fail(self, problem: str) -> NoReturn:
        raise CorruptError(self.offset, f"{self.owner} {problem}")

    def _number(self, tag: str, codes: dict[int, str], default: float | None) -> float:
        item = self.items.get(tag, default)
        if isinstance(item, bytes):
            (item,) = struct.unpack(codes[len(item)], item)
        if isinstance(item, bool) or not isinstance(item, int | float) or not math.isfinite(item):
            self.fail(f"needs a finite number as <{tag}>")
        return item

    def real(self, tag: str, default: float | None = None) -> float:
        return self._number(tag, {4: "<f", 8: "<d"}, default)

    def size(self, tag: str, default: int | None = None, lowest: int = 1) -> int:
        number = self._number(tag, {4: "<i", 8: "<q"}, default)
        if number % 1 or not lowest <= number <= LARGEST_DIM:
            self.fail(f"has {number} as <{tag}>, which must be from {lowest} to {LARGEST_DIM}")
        return int(number)

    def has(self, tag: str) -> bool:
        return tag in self.items

    def flag(self, tag: str) -> bool:
        return self.items.get(tag) is True

    def _array(self, tag: str) -> Array:
        item = self.items.get(tag)
        if not isinstance(item, np.ndarray):
            self.fail(f"needs an array as <{tag}>")
        return item

    def vector(self, tag: str, size: int | None = None) -> Array:
        array = self._array(tag).astype(np.float32, copy=False).reshape(-1)
        if size not in (None, array.size):
            self.fail(f"has {array.size} values as <{tag}>, but needs {size}")
        return array

    def matrix(self, tag: str) -> Array:
        array = self._array(tag)
        if array.ndim != 2 or not array.size:
            self.fail(f"needs a matrix as <{tag}>")
        return array.astype(np.float32, copy=False)

    def integers(self, tag: str) -> list[int]:
        array = self._array(tag).reshape(-1).astype(np.float64)
        if not array.size or not np.all((abs(array) <= LARGEST_DIM) & (array % 1 == 0)):
            self.fail(f"needs a list of small integers as <{tag}>")
        return [int(number) for number in array]


class Scanner:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.is_binary = data.startswith(BINARY_MARK)
        marks = (BINARY_MARK, codecs.BOM_UTF8)
        self.at = next((len(mark) for mark in marks if data.startswith(mark)), 0)

    def fail(self, wanted: str) -> NoReturn:
        found = self.data[self.at : self.at + 24]
        seen = f"there is {repr(found)[1:]}" if found else "the file ends"
        raise CorruptError(self.at, f"{wanted} should follow, but {seen}")

    def word(self, wanted: str) -> str:
        if not (match := _WORD.match(self.data, self.at)):
            self.fail(wanted)
        self.at = match.end()
        return match[1].decode()

    def tag(self, expected: str = "") -> str:
        start, wanted = self.at, f"<{expected or 'a tag'}>"
        word = self.word(wanted)
        if word[0] + word[-1] != "<>" or expected not in ("", word[1:-1]):
            self.at = start
            self.fail(wanted)
        return word[1:-1]

    def until(self, end: bytes, wanted: str) -> bytes:
        """What comes before `end`, which is passed too."""
        start, stop = self.at, self.data.find(end, self.at)
        if stop < 0:
            self.at = len(self.data)
            self.fail(wanted)
        self.at = stop + len(end)
        return self.data[start:stop]

    def skip_object(self, kind: str) -> None:
        self.until(f"</{kind}>".encode(), f"</{kind}>")

    def field(self, tag: str) -> Fields:
        start = self.at
        return Fields("the network", start, {self.tag(tag): self._item(tag)})

    def fields(self, kind: str, owner: str) -> Fields:
        """Reads up to the closing tag. Training settings come and go between Kaldi's versions."""
        fields = Fields(owner, self.at, {})
        # Early versions closed some components with their opening tag.
        while (tag := self.tag()) not in (f"/{kind}", kind):
            while self._peek(1) != b"<":
                fields.items.setdefault(tag, self._item(tag))
            fields.items.setdefault(tag, True)
        return fields

    def _peek(self, count: int) -> bytes:
        if not self.is_binary and (space := _SPACE.match(self.data, self.at)):
            self.at = space.end()
        return self.data[self.at : self.at + count]

    def _item(self, tag: str) -> Item:
        return self._binary_item(tag) if self.is_binary else self._text_item(tag)

    def _binary_item(self, tag: str) -> Item:
        head = self._peek(3)
        if head in _REAL_ARRAYS:
            self.at += len(head)
            dtype, rank = _REAL_ARRAYS[head]
            return self._block(tag, dtype, [self._count(tag) for _ in range(rank)])
        if head[:2] in (b"T<", b"F<"):
            self.at += 1
            return head[:1] == b"T"
        if tag in _INTEGER_LISTS:
            return self._block(tag, "<i4", [self._count(tag), _INTEGER_LISTS[tag]])
        if head[:1] not in (b"\4", b"\10"):
            self.fail(f"the value of <{tag}>")
        self.at += 1
        return self._block(tag, "u1", [head[0]]).tobytes()

    def _count(self, tag: str) -> int:
        head = self._peek(5)
        if len(head) < 5 or head[0] != 4 or head[4] > 127:
            self.fail(f"the size of <{tag}>")
        self.at += len(head)
        return int.from_bytes(head[1:], "little")

    def _block(self, tag: str, dtype: str, shape: list[int]) -> Array:
        """A view of the file, so no size can make it allocate."""
        count, start = math.prod(shape), self.at
        size, left = count * np.dtype(dtype).itemsize, len(self.data) - start
        if size > left:
            raise CorruptError(start, f"<{tag}> needs {size} bytes, but only {left} are left")
        self.at += size
        return np.frombuffer(self.data, dtype, count, start).reshape(shape)

    def _text_item(self, tag: str) -> Item:
        is_array, start = self._peek(1) == b"[", self.at
        try:
            if is_array:
                lines = self.until(b"]", f'the "]" of <{tag}>')[1:].replace(b",", b" ").splitlines()
                rows = [np.array(row, np.float32) for row in map(bytes.split, lines) if row]
                return np.array(rows, np.float32)
            word = self.word(f"the value of <{tag}>")
            return word == "T" if word in ("T", "F") else float(word)
        except ValueError:
            self.at = start
            self.fail(f"{'rows of equally many numbers' if is_array else 'a number'} for <{tag}>")
