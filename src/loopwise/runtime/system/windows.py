"""Windows. `posix.py` says what each name is for."""

import ctypes
import mmap
import os
import re
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

assert sys.platform == "win32"

import msvcrt  # noqa: E402

THREADS = "windows.ll"
HAS_JIT_LINK = False
TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
DRAFT_FOLDER_MODE = 0o777  # With 0o700, a file would stay private after it has been moved out.
PLAIN_FILE_FLAGS = 0
PRIVATE_FOLDER = "a folder in your own profile"

_MEM_RESET, _PAGE_READWRITE = 0x80000, 4
_GENERIC_READ, _SHARE_READ_AND_WRITE, _OPEN_EXISTING, _BACKUP_SEMANTICS = 1 << 31, 3, 3, 1 << 25
_SE_FILE_OBJECT, _OWNER_AND_DACL = 1, 5
_OWN_TOKEN, _TOKEN_USER = -4, 1
_DENYING_ENTRIES, _ALLOWING_ENTRIES = (1, 6, 10, 12), (0, 9)
# Write, append, delete a child, delete, change the list, take ownership, and the two generic ones.
_WRITING_RIGHTS = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system, administrators, and two names for whoever owns the file.
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}
# Devices, with any suffix; a colon, which names a hidden stream; ends that Windows would drop.
_RESERVED = r"(?is)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?|.*:.*|.*[. ]"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)
_POINTER, _WORD, _SIZE = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t
_kernel.VirtualAlloc.argtypes = (_POINTER, _SIZE, _WORD, _WORD)
_kernel.VirtualUnlock.argtypes = (_POINTER, _SIZE)
_kernel.CreateFileW.argtypes = (ctypes.c_wchar_p, _WORD, _WORD, _POINTER, _WORD, _WORD, _POINTER)
_kernel.CreateFileW.restype = ctypes.c_ssize_t
_kernel.CloseHandle.argtypes = _kernel.LocalFree.argtypes = (_POINTER,)
_security.GetSecurityInfo.argtypes = (_POINTER, _WORD, _WORD, *[_POINTER] * 5)
_security.GetTokenInformation.argtypes = (_POINTER, _WORD, _POINTER, _WORD, _POINTER)
_security.GetAce.argtypes = (_POINTER, _WORD, _POINTER)
_security.ConvertSidToStringSidW.argtypes = (_POINTER, _POINTER)


def _require(success: Any) -> None:
    if not success:
        raise ctypes.WinError(ctypes.get_last_error())


@cache
def c_functions() -> dict[str, int]:
    """Any DLL may export these names, and may be unloaded. Python's own C library stays."""
    library, names = ctypes.CDLL("ucrtbase"), ("memcpy", "memmove", "memset")
    return {name: _SIZE.from_buffer(library[name]).value for name in names}


def installed_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX starts with its own size.
    _require(_kernel.GlobalMemoryStatusEx(status))
    return int(status[1])


def new_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def advise_huge_pages(address: int, size: int, are_wanted: bool = True) -> None:
    """Windows gives them only to accounts with a special privilege."""


def discard_pages(address: int, size: int) -> None:
    _kernel.VirtualAlloc(address, size, _MEM_RESET, _PAGE_READWRITE)
    page_out(address, size)


def page_out(address: int, size: int) -> None:
    _kernel.VirtualUnlock(address, size)  # So it is documented for pages that are not locked.


def map_file(descriptor: int, size: int) -> NDArray[np.uint8]:
    """It holds a handle, of which there are plenty. The file cannot be deleted meanwhile."""
    return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)


@contextmanager
def held_folder(path: str) -> Iterator[tuple[bool, str, int | None]]:
    """Nobody can rename a folder while a handle to it does not share deletion."""
    handle = _kernel.CreateFileW(
        path, _GENERIC_READ, _SHARE_READ_AND_WRITE, None, _OPEN_EXISTING, _BACKUP_SEMANTICS, None
    )
    _require(handle != -1)
    try:
        yield _is_private(handle), path, None
    finally:
        _kernel.CloseHandle(handle)


def is_private(descriptor: int) -> bool:
    return _is_private(msvcrt.get_osfhandle(descriptor))


def _is_private(handle: int) -> bool:
    owner, access, whole = _POINTER(), _POINTER(), _POINTER()
    places = ctypes.byref(owner), None, ctypes.byref(access), None, ctypes.byref(whole)
    if code := _security.GetSecurityInfo(handle, _SE_FILE_OBJECT, _OWNER_AND_DACL, *places):
        raise ctypes.WinError(code)
    try:
        if not (owner.value and access.value):  # As on FAT, where anyone may do anything.
            return False
        return {_account(owner.value), *_writers(access.value)} <= {_user(), *_TRUSTED}
    finally:
        _kernel.LocalFree(whole)


def _writers(access: int) -> Iterator[str]:
    """The accounts that an access control list lets write."""
    (count,) = struct.unpack("<4xH", ctypes.string_at(access, 6))
    for index in range(count):
        _require(_security.GetAce(access, index, ctypes.byref(entry := _SIZE())))
        kind, rights = struct.unpack("<B3xI", ctypes.string_at(entry.value, 8))
        if rights & _WRITING_RIGHTS and kind not in _DENYING_ENTRIES:
            yield _account(entry.value + 8) if kind in _ALLOWING_ENTRIES else "unknown"


@cache
def _user() -> str:
    record, size = (_SIZE * 16)(), _WORD()  # TOKEN_USER, and the identifier that it points to.
    places = record, ctypes.sizeof(record), ctypes.byref(size)
    _require(_security.GetTokenInformation(_OWN_TOKEN, _TOKEN_USER, *places))
    return _account(record[0])


def _account(identifier: int) -> str:
    _require(_security.ConvertSidToStringSidW(identifier, ctypes.byref(text := ctypes.c_wchar_p())))
    try:
        return str(text.value)
    finally:
        _kernel.LocalFree(text)


def copy_permissions(replaced: Path, draft: Path) -> None:
    """A draft has those of its folder. A read-only file is not replaced at all."""


def is_reserved(name: str) -> bool:
    return bool(re.fullmatch(_RESERVED, name))


def native_path(path: Path) -> str | bytes:
    return os.fspath(path)
