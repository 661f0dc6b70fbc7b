"""Linux and macOS."""

import ctypes
import mmap
import os
import shutil
import signal
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

assert sys.platform != "win32"

THREADS = "posix.ll"
HAS_JIT_LINK = True
TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
DRAFT_FOLDER_MODE = 0o700
PLAIN_FILE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # Opening follows no link, and waits for no pipe.
PRIVATE_FOLDER = "a folder of your own with mode 700"

_libc = ctypes.CDLL(None, use_errno=True)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = (*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = _RANGE
# Advice may be refused, as where there are no huge pages or memory is locked. No result changes.
_libc.madvise.argtypes = (*_RANGE, ctypes.c_int)


def c_functions() -> dict[str, int]:
    """The addresses of those that a search of the process might find in the wrong library."""
    return {}


def installed_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def new_pages(size: int) -> mmap.mmap:
    """Zeros, which take memory only once they are touched. The child of a fork gets a copy."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def advise_huge_pages(address: int, size: int, are_wanted: bool = True) -> None:
    if sys.platform == "linux":
        _libc.madvise(address, size, mmap.MADV_HUGEPAGE if are_wanted else mmap.MADV_NOHUGEPAGE)


def discard_pages(address: int, size: int) -> None:
    """Frees some of `new_pages`. They stay readable, with any content."""
    # macOS takes MADV_DONTNEED to mean that the content must be kept.
    _libc.madvise(address, size, mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED)


def page_out(address: int, size: int) -> None:
    """Takes the pages of a mapped file out of this process. They come back when they are read."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # Threads may still run.


def map_file(descriptor: int, size: int) -> NDArray[np.uint8]:
    """A file's bytes, read-only. Unlike `mmap.mmap`, it holds no descriptor, of which few exist."""
    return np.asarray(_Mapping(descriptor, size))


@contextmanager
def held_folder(path: str) -> Iterator[tuple[bool, str, int | None]]:
    """Whether a folder is private, and a path and `dir_fd` by which it cannot be swapped."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield is_private(descriptor), "", descriptor
    finally:
        os.close(descriptor)


def is_private(descriptor: int) -> bool:
    """Whether no other user can write a file, except those who administer the machine."""
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def copy_permissions(replaced: Path, draft: Path) -> None:
    shutil.copymode(replaced, draft)


def is_reserved(name: str) -> bool:
    """Whether the system gives a file's name a meaning of its own."""
    return False


def native_path(path: Path) -> str | bytes:
    """A path in the form that the system's own calls take, which can spell any name."""
    return os.fsencode(path)
