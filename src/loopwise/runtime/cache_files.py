"""The two kinds of file in the cache's folder.

An entry is a checksum, a table of sizes, and that many parts. A table of weights has slack on both
sides, and is named by its digest. Damage gives a `ValueError` or a `struct.error`.
"""

import os
import stat
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import NamedTuple

from blake3 import blake3

from loopwise.runtime.mapping import map_table, pieces
from loopwise.runtime.memory import SLACK, Array, aligned_bytes
from loopwise.runtime.system import system
from loopwise.runtime.weights import Table, held_table, room_for_tables, table_name

_HEADER = struct.Struct("<32sQ")  # The checksum, and the number of parts.


class Folder(NamedTuple):
    """The files of a `system.held_folder`."""

    path: str
    descriptor: int | None

    def names(self) -> list[str]:
        return os.listdir(self.path or self.descriptor)

    def open(self, name: str, flags: int) -> int:
        flags |= system.PLAIN_FILE_FLAGS
        return os.open(self._at(name), flags, 0o600, dir_fd=self.descriptor)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(self._at(name), dir_fd=self.descriptor)

    def touch(self, name: str) -> None:
        os.utime(self._at(name), dir_fd=self.descriptor)

    def replace(self, draft: str, name: str) -> None:
        here = self.descriptor
        os.replace(self._at(draft), self._at(name), src_dir_fd=here, dst_dir_fd=here)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._at(name), dir_fd=self.descriptor)

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)


def stored_bytes(parts: Sequence[memoryview], tables: Sequence[Table]) -> int:
    entry = _HEADER.size + sum(8 + len(part) for part in parts)
    return entry + sum(table.data.size + 2 * SLACK for table in tables)


def mark_used(name: str, folder: Folder) -> None:
    with suppress(OSError):
        folder.touch(name)


def read_entry(name: str, folder: Folder) -> list[memoryview]:
    """The parts of an entry, with arrays read straight into their final place."""
    with _opened(name, folder) as (file, file_bytes):
        checksum, count = _HEADER.unpack(file.read(_HEADER.size))
        table = file.read(min(8 * count, file_bytes))
        sizes = struct.unpack(f"<{count}Q", table)
        if file.tell() + sum(sizes) != file_bytes:
            raise ValueError("The entry is cut off.")
        parts = [aligned_bytes(size).data for size in sizes]
        for part in parts:
            file.readinto(part)
    if _checksum(name, [memoryview(table), *parts]) != checksum:
        raise ValueError("The entry is damaged.")
    return parts


def write_entry(name: str, folder: Folder, parts: Sequence[memoryview]) -> None:
    content = [memoryview(struct.pack(f"<{len(parts)}Q", *map(len, parts))), *parts]
    _write(name, folder, [_HEADER.pack(_checksum(name, content), len(parts)), *content])


def read_tables(sizes: Mapping[str, int], folder: Folder, maps: bool) -> dict[str, Table]:
    """The tables of these names and sizes. Those that the process holds are not read again."""
    tables = {name: table for name in sizes if (table := held_table(name))}
    lacking = [name for name in sizes if name not in tables]
    places = [None] * len(lacking) if maps else room_for_tables([sizes[n] for n in lacking])
    for name, place in zip(lacking, places, strict=True):
        tables[name] = Table(name, _read_table(name, sizes[name], folder, place))
    for name in sizes:
        mark_used(f"{name}.table", folder)
    return tables


def write_table(table: Table, folder: Folder) -> None:
    """Stores `table`, unless a sound file of it is there."""
    name, slack = f"{table.name}.table", bytes(SLACK)
    if _holds(name, folder, [slack, *pieces(table.data.data), slack]):
        mark_used(name, folder)
    else:
        _write(name, folder, [slack, table.data.data, slack])


def _holds(name: str, folder: Folder, parts: Sequence[bytes | memoryview]) -> bool:
    with suppress(OSError), _opened(name, folder) as (file, _):
        return all(file.read(len(part)) == bytes(part) for part in parts) and not file.read(1)
    return False


def _read_table(name: str, size: int, folder: Folder, place: Array | None) -> Array:
    """The table's bytes: in `place`, or else mapped."""
    with _opened(f"{name}.table", folder) as (file, file_bytes):
        if file_bytes != size + 2 * SLACK:
            raise ValueError("The table is cut off.")
        if place is None:
            place = map_table(file.fileno(), file_bytes)[SLACK:-SLACK]
        else:
            file.seek(SLACK)
            file.readinto(place.data)
    if table_name(place) != name:
        raise ValueError("The table is damaged.")
    return place


def _checksum(name: str, parts: Sequence[memoryview]) -> bytes:
    """The hash of an entry. It covers the name, so that none can stand in for another."""
    hasher = blake3(name.encode())
    for part in parts:
        hasher.update(part)
    return hasher.digest()


@contextmanager
def _opened(name: str, folder: Folder) -> Iterator[tuple[BufferedReader, int]]:
    """A regular file that no other user can have written, and its size."""
    with open(name, "rb", opener=folder.open) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or not system.is_private(file.fileno()):
            raise PermissionError(name)
        yield file, status.st_size


def _write(name: str, folder: Folder, parts: Sequence[bytes | memoryview]) -> None:
    """Stores a file by renaming a draft within the checked folder.

    Unlike `drafts.drafted`, this runs inside a user's run, so it takes over no signal and waits for
    no disk. What a power cut leaves fails the checksum, and an abandoned draft is evicted.
    """
    draft = f"{name.partition('.')[0]}.{os.urandom(8).hex()}.draft"
    try:
        with open(draft, "xb", opener=folder.open) as file:
            file.writelines(parts)
        folder.replace(draft, name)
    finally:
        folder.remove(draft)
