"""Private copies of a model's files, which no later change to those files can reach."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from loopwise.runtime.mapping import PIECE, map_source
from loopwise.targets.target import ALIGNMENT

Range = tuple[Path, int, int]  # A file, an offset and a length.


def private_copies(ranges: Sequence[Range]) -> list[bytes | memoryview]:
    """Large copies lie in a temporary file without a name, and take no memory until they are read.

    Where no such file can be written, they lie in memory as small ones do.
    """
    if sum(length for _, _, length in ranges) >= PIECE:
        with suppress(OSError):  # If it is the model that cannot be read, that fails again below.
            return [*_in_temporary_file(ranges)]
    return [b"".join(_read(*each, most=each[2])) for each in ranges]


def _in_temporary_file(ranges: Sequence[Range]) -> list[memoryview]:
    import tempfile

    *starts, end = accumulate((n + -n % ALIGNMENT for _, _, n in ranges), initial=0)
    with tempfile.TemporaryFile() as copy:
        for each in ranges:
            copy.writelines(_read(*each, most=PIECE))
            copy.write(bytes(-each[2] % ALIGNMENT))
        copy.flush()
        whole = map_source(copy.fileno(), end)
    return [whole[at : at + length] for at, (_, _, length) in zip(starts, ranges, strict=True)]


def _read(path: Path, offset: int, length: int, most: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while length:
            if not (piece := file.read(min(length, most))):
                raise OSError(0, "It was cut off while it was being read", os.fspath(path))
            length -= len(piece)
            yield piece
