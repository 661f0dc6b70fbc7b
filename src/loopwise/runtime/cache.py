"""The disk cache: one file for each entry, in a folder that only its user can write.

An entry is a checksum, a table of sizes, a pickle, and the pickle's arrays. Files appear by
renaming and never change, so processes share the folder without a lock. Whatever goes wrong with
the disk is a miss.
"""

import os
import pickle
import re
import stat
import struct
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from blake3 import blake3

from loopwise.dump import is_dumping
from loopwise.errors import OptionError
from loopwise.runtime.fingerprint import digest, installation, source_has_changed
from loopwise.runtime.memory import aligned_bytes

T = TypeVar("T")

_DEFAULT_MEGABYTES = 2048
_MOST_ENTRIES = 4096  # Each write lists the folder.
_ABANDONED_SECONDS = 3600  # A draft of this age was left by a process that died.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{16}\.draft)")
_HEADER = struct.Struct("<32sQ")  # The checksum, and the number of parts.


class Cache(NamedTuple):
    folder: str
    most_bytes: int

    @staticmethod
    def chosen(option: bool | str) -> "Cache | None":
        """The cache that the `cache` option and the environment ask for, if any."""
        folder = option if isinstance(option, str) else os.environ.get("LOOPWISE_CACHE")
        if not option or (folder or "").lower() == "off" or is_dumping() or installation() is None:
            return None
        if not folder:
            from platformdirs import user_cache_dir

            try:
                folder = user_cache_dir("loopwise")
            except RuntimeError:  # The user has no home.
                return None
        size = os.environ.get("LOOPWISE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
        if not re.fullmatch(r"[0-9]{1,12}", size):
            raise OptionError(
                f'LOOPWISE_CACHE_MB is "{size}".\n  Unset it, or give a whole number of megabytes.'
            )
        folder = os.path.expanduser(folder)
        return None if folder[0] == "~" else Cache(os.path.abspath(folder), int(size) << 20)

    def recall(self, key: object, make: Callable[[], T]) -> T:
        """What is stored under `key`. Else the result of `make`, which is then stored."""
        found: T | None = self.load(key)
        if found is None:
            self.store(key, found := make())
        return found

    def load(self, key: object) -> Any:
        name = _name(key)
        try:
            with self._opened() as folder:
                parts = _read(name, folder)
                with suppress(OSError):
                    os.utime(name, dir_fd=folder)
        except (OSError, ValueError, struct.error):
            return None
        return pickle.loads(parts[0], buffers=parts[1:])

    def store(self, key: object, content: object) -> None:
        arrays: list[pickle.PickleBuffer] = []
        parts = [memoryview(pickle.dumps(content, 5, buffer_callback=arrays.append))]
        parts += [array.raw() for array in arrays]
        parts.insert(0, memoryview(struct.pack(f"<{len(parts)}Q", *map(len, parts))))
        if _HEADER.size + sum(map(len, parts)) > self.most_bytes or source_has_changed():
            return
        with suppress(OSError):
            os.makedirs(self.folder, 0o700, exist_ok=True)
            with self._opened() as folder:
                try:
                    _write(_name(key), folder, parts)
                finally:
                    self._evict(folder)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """A descriptor of the folder, by which it cannot be swapped once it is checked."""
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _is_private(os.fstat(folder)):
                warnings.warn(
                    f'loopwise does not use the cache "{self.folder}": another user could put code '
                    "there.\n  Set LOOPWISE_CACHE to a folder of your own with mode 700, or off.",
                    stacklevel=1,
                )
                raise PermissionError(self.folder)
            yield folder
        finally:
            os.close(folder)

    def _evict(self, folder: int) -> None:
        """Keeps the entries that were used last. Files of other names are not ours."""
        files = []
        for name in filter(_OWN_FILE.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                status = os.lstat(name, dir_fd=folder)
                files.append((status.st_mtime, status.st_size, name))
        total, long_ago = 0, time.time() - _ABANDONED_SECONDS
        for count, (used, size, name) in enumerate(sorted(files, reverse=True)):
            is_abandoned = name.endswith(".draft") and used < long_ago
            if is_abandoned or total + size > self.most_bytes or count >= _MOST_ENTRIES:
                with suppress(OSError):
                    os.unlink(name, dir_fd=folder)
            else:
                total += size


def _name(key: object) -> str:
    return f"{digest((installation(), key))}.entry"


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, parts: list[memoryview]) -> bytes:
    """The hash of an entry. It covers the name, so that none can stand in for another."""
    hasher = blake3(name.encode())
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def _read(name: str, folder: int) -> list[memoryview]:
    """The parts of an entry, with arrays read straight into their final place.

    They are not mapped: a file that is later overwritten or cut must not reach running code.
    """

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)

    with open(name, "rb", opener=opener) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or not _is_private(status):
            raise PermissionError(name)
        checksum, count = _HEADER.unpack(file.read(_HEADER.size))
        table = file.read(min(8 * count, status.st_size))
        sizes = struct.unpack(f"<{count}Q", table)
        if file.tell() + sum(sizes) != status.st_size:
            raise ValueError("The entry is cut off.")
        parts = [aligned_bytes(size).data for size in sizes]
        for part in parts:
            file.readinto(part)
    if _checksum(name, [memoryview(table), *parts]) != checksum:
        raise ValueError("The entry is damaged.")
    return parts


def _write(name: str, folder: int, parts: list[memoryview]) -> None:
    """Stores an entry by renaming a draft within the checked folder.

    Unlike `drafts.drafted`, this runs inside a user's run, so it takes over no signal and waits for
    no disk. What a power cut leaves fails the checksum, and an abandoned draft is evicted.
    """
    draft = name.replace(".entry", f".{os.urandom(8).hex()}.draft")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600, dir_fd=folder)) as file:
            file.writelines([_HEADER.pack(_checksum(name, parts), len(parts) - 1), *parts])
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
