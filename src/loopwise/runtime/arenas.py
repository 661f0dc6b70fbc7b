"""Lets the bindings of one executable take turns with its large arenas.

Otherwise each new size would clear fresh pages, while those of the last size lie idle.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from loopwise.runtime.bridge import NativeCall
from loopwise.runtime.memory import Array, aligned_bytes

LEAST_LENT = 1 << 20  # Bytes. Beside a run that fills so many, a call in Python costs nothing.
_MOST_EXCESS = 64 << 20  # Bytes that are kept beyond those which the latest run needed.


class Arenas:
    """Each arena is either spare or in one run. A list's `pop` and `append` are atomic."""

    def __init__(self) -> None:
        self._spare: list[Array] = []

    def lending(self, native: NativeCall, size: int) -> Callable[[object], Any]:
        """A call that runs `native` in a borrowed arena, and declines if none is spare.

        The first call never declines for that reason.
        """
        arena = _popped(self._spare)
        if arena is None or not size <= arena.size <= size + _MOST_EXCESS:
            del arena  # First, so that both never take memory at once.
            arena = aligned_bytes(size)
        reserved, busy = [arena], threading.Lock()

        def call(feeds: object) -> Any:
            if not busy.acquire(blocking=False):  # It guards the words.
                return None
            try:
                return self._run(native, feeds, size, _popped(reserved or self._spare))
            finally:
                busy.release()

        return call

    def _run(self, native: NativeCall, feeds: object, size: int, arena: Array | None) -> Any:
        if arena is None:
            return None
        try:
            native.words[0] = arena.ctypes.data
            return native.call(feeds) if arena.size >= size else None
        finally:
            if sum(each.size for each in tuple(self._spare)) <= _MOST_EXCESS:
                self._spare.append(arena)


_in_use: weakref.WeakValueDictionary[object, Arenas] = weakref.WeakValueDictionary()


def arenas_of(executable: object) -> Arenas:
    """They last only as long as a binding that borrows them."""
    return _in_use.setdefault(executable, Arenas())


def _popped(arenas: list[Array]) -> Array | None:
    try:
        return arenas.pop()
    except IndexError:
        return None
