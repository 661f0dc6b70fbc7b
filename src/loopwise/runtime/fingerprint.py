"""Digests of data, and of all in this installation that compiled code depends on."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.machinery import PathFinder

import llvmlite
import numpy as np
from blake3 import blake3

from loopwise.options import IMPORTED_AT
from loopwise.runtime.machine import llvm_version
from loopwise.runtime.mapping import pieces
from loopwise.runtime.memory import bytes_of
from loopwise.targets.host import host_caches, host_processor

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def digest(item: object) -> str:
    """A hash of bytes, arrays, containers of them, and anything else by its `repr`."""
    hasher, pending = blake3(), [item]
    while pending:
        item = pending.pop()
        data: bytes | memoryview = b""
        if isinstance(item, bytes | memoryview):
            label, data = "bytes", item
        elif isinstance(item, np.ndarray):
            label = f"array {item.dtype!r} {item.shape}"
            data = repr(item.tolist()).encode() if item.dtype.hasobject else bytes_of(item).data
        elif isinstance(item, Mapping):
            label = f"mapping {len(item)}"
            pending += item.items()
        elif isinstance(item, tuple | list | frozenset):
            label = f"sequence {len(item)}"
            pending += sorted(item, key=repr) if isinstance(item, frozenset) else item
        else:
            label = f"value {item!r}"
        hasher.update(f"{len(label)} {len(data)} {label}".encode(errors="surrogatepass"))
        for piece in pieces(data):
            hasher.update(piece)
    return hasher.hexdigest()


@cache
def installation() -> str | None:
    """A digest of the source, libraries and processor. None if the source cannot be known."""
    source = source_digest()
    try:
        versions = (sys.version, np.__version__, llvmlite.__version__, llvm_version(), _onnx())
    except OSError:
        return None
    return source and digest((source, versions, host_processor(), host_caches()))


@cache
def source_digest() -> str | None:
    hasher, changes = blake3(), list[int]()
    try:
        for path in sorted(file.path for file in _source_files()):
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
                changes += _changes(os.fstat(file.fileno()))
            hasher.update(os.fsencode(f"{path.removeprefix(_PACKAGE)} {len(data)} ") + data)
    except OSError:
        return None
    return None if _is_any_recent(changes) else hasher.hexdigest()


def source_has_changed() -> bool:
    try:
        return _is_any_recent([at for file in _source_files() for at in _changes(file.stat())])
    except OSError:
        return True


def _changes(status: os.stat_result) -> tuple[int, int]:
    """An installer may set the first back. On Windows, the second is when the file was made."""
    return status.st_mtime_ns, status.st_ctime_ns


def _is_any_recent(changes: list[int]) -> bool:
    """Since the import, as in an upgrade. The process may then run a mix of old and new code."""
    now = time.time_ns()
    return any(IMPORTED_AT < change <= now for change in changes)


def _source_files(folder: str = _PACKAGE) -> Iterator[os.DirEntry[str]]:
    """On Windows, an entry has its times already, and asking by a path is slow."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".ll")):
                yield entry
            elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
                yield from _source_files(entry.path)


def _onnx() -> object:
    """The version and file sizes of onnx. Even `importlib.metadata` is too slow to import."""
    spec = PathFinder.find_spec("onnx")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("onnx")
    folder = os.path.dirname(spec.origin)
    records = [n for n in os.listdir(os.path.dirname(folder)) if n.startswith(("onnx-", "onnx_w"))]
    with os.scandir(folder) as entries:
        return sorted(records), sorted((e.name, e.stat().st_size) for e in entries if e.is_file())
