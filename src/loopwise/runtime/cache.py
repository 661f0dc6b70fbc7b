"""The disk cache: one file for each entry, in a folder that only its user can write.

An entry holds a pickle and its arrays, and names its large tables of weights. Each of those is a
file too, which entries share. Files appear by renaming and never change, so processes share the
folder without a lock. Whatever goes wrong with the disk is a miss.
"""

import io
import os
import pickle
import re
import struct
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from loopwise.dump import is_dumping
from loopwise.errors import OptionError
from loopwise.runtime import cache_files
from loopwise.runtime.fingerprint import digest, installation, source_has_changed
from loopwise.runtime.system import system
from loopwise.runtime.weights import Table

T = TypeVar("T")

_DEFAULT_MEGABYTES = 2048
_MOST_FILES = 4096  # Each write lists the folder.
_ABANDONED_SECONDS = 3600  # A draft of this age was left by a process that died.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|table|[0-9a-f]{16}\.draft)")


class Cache(NamedTuple):
    folder: str
    most_bytes: int
    # Whether tables are mapped. Processes then share them, but writing into a file reaches them.
    maps: bool = False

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
        maps = (os.environ.get("LOOPWISE_CACHE_MAP") or "off").lower()
        if maps not in ("on", "off"):
            raise OptionError(f'LOOPWISE_CACHE_MAP is "{maps}".\n  Unset it, or give on or off.')
        if (folder := os.path.expanduser(folder))[0] == "~":
            return None
        return Cache(os.path.abspath(folder), int(size) << 20, maps == "on")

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
                sizes, content, *arrays = cache_files.read_entry(name, folder)
                cache_files.mark_used(name, folder)
                tables = cache_files.read_tables(pickle.loads(sizes), folder, self.maps)
        except (OSError, ValueError, struct.error):
            return None
        return _Unpickler(content, arrays, tables).load()

    def store(self, key: object, content: object) -> None:
        pickler = _Pickler()
        parts, tables = pickler.parts_of(content), list(pickler.tables.values())
        if cache_files.stored_bytes(parts, tables) > self.most_bytes or source_has_changed():
            return
        with suppress(OSError):
            os.makedirs(self.folder, 0o700, exist_ok=True)
            with self._opened() as folder:
                try:
                    for table in tables:  # First, so that no process finds the entry without them.
                        cache_files.write_table(table, folder)
                    cache_files.write_entry(_name(key), folder, parts)
                finally:
                    self._evict(folder)

    @contextmanager
    def _opened(self) -> Iterator[cache_files.Folder]:
        """The folder, which cannot be swapped once it is checked."""
        with system.held_folder(self.folder) as (is_private, path, descriptor):
            if not is_private:
                warnings.warn(
                    f'loopwise does not use the cache "{self.folder}": another user could put code '
                    f"there.\n  Set LOOPWISE_CACHE to {system.PRIVATE_FOLDER}, or off.",
                    stacklevel=1,
                )
                raise PermissionError(self.folder)
            yield cache_files.Folder(path, descriptor)

    def _evict(self, folder: cache_files.Folder) -> None:
        """Keeps the files that were used last. Files of other names are not ours."""
        files = []
        for name in filter(_OWN_FILE.fullmatch, folder.names()):
            with suppress(OSError):
                status = folder.status(name)
                files.append((status.st_mtime, status.st_size, name))
        total, long_ago = 0, time.time() - _ABANDONED_SECONDS
        for count, (used, size, name) in enumerate(sorted(files, reverse=True)):
            is_abandoned = name.endswith(".draft") and used < long_ago
            if is_abandoned or total + size > self.most_bytes or count >= _MOST_FILES:
                with suppress(OSError):  # Windows keeps an open file, until a later write.
                    folder.remove(name)
            else:
                total += size


def _name(key: object) -> str:
    return f"{digest((installation(), key))}.entry"


class _Pickler(pickle.Pickler):
    """Leaves tables out, and collects them by name."""

    def __init__(self) -> None:
        self.tables: dict[str, Table] = {}
        self._file, self._arrays = io.BytesIO(), list[pickle.PickleBuffer]()
        super().__init__(self._file, 5, buffer_callback=self._arrays.append)

    def persistent_id(self, item: object) -> str | None:
        return self.tables.setdefault(item.name, item).name if isinstance(item, Table) else None

    def parts_of(self, content: object) -> list[memoryview]:
        """The sizes of the tables, the pickle, and its arrays."""
        self.dump(content)
        sizes = pickle.dumps({name: table.data.size for name, table in self.tables.items()})
        arrays = (array.raw() for array in self._arrays)
        return [memoryview(sizes), memoryview(self._file.getvalue()), *arrays]


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: memoryview, arrays: list[memoryview], tables: dict[str, Table]
    ) -> None:
        super().__init__(io.BytesIO(data), buffers=arrays)
        self._tables = tables

    def persistent_load(self, name: str) -> Table:
        return self._tables[name]
