"""Lets the bindings of one executable take turns with its large arenas.

Otherwise each new size would clear fresh pages, while those of the last size lie idle.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from loopwise.runtime.bridge import NativeCall
from loopwise.runtime.memory import aligned_bytes

LEAST_LENT = 1 << 20  # Bytes. Beside a run that fills so many, a call in Python costs nothing.
_MOST_EXCESS = 64 << 20  # Bytes that are kept beyond those which the latest run needed.
_ROOM_TO_GROW = 8  # Addresses cost nothing until they are used, and a new page costs much.
_MOST_ROOM = 1 << 30


class _Arena:
    def __init__(self, size: int) -> None:
        self.used = size  # The most that a run has needed of it.
        try:
            self.data = aligned_bytes(min(size * _ROOM_TO_GROW, size + _MOST_ROOM))
        except MemoryError:  # The process has a limit on addresses.
            self.data = aligned_bytes(size)


class Arenas:
    """Each arena is either spare or in one run. A list's `pop` and `append` are atomic."""

    def __init__(self) -> None:
        self._spare: list[_Arena] = []

    def lending(self, native: NativeCall, size: int) -> Callable[[object], Any]:
        """A call that runs `native` in a borrowed arena, and declines if none is spare.

        The first call never declines for that reason.
        """
        arena = _popped(self._spare)
        if arena is None or size > arena.data.size or arena.used > size + _MOST_EXCESS:
            del arena  # First, so that both never take memory at once.
            arena = _Arena(size)
        reserved, busy = [arena], threading.Lock()

        def call(feeds: object) -> Any:
            if not busy.acquire(blocking=False):  # It guards the words.
                return None
            try:
                return self._run(native, feeds, size, _popped(reserved or self._spare))
            finally:
                busy.release()

        return call

    def _run(self, native: NativeCall, feeds: object, size: int, arena: _Arena | None) -> Any:
        if arena is None:
            return None
        try:
            if size > arena.data.size:
                return None
            native.words[0], arena.used = arena.data.ctypes.data, max(arena.used, size)
            return native.call(feeds)
        finally:
            if sum(each.used for each in tuple(self._spare)) <= _MOST_EXCESS:
                self._spare.append(arena)


_in_use: weakref.WeakValueDictionary[object, Arenas] = weakref.WeakValueDictionary()


def arenas_of(executable: object) -> Arenas:
    """They last only as long as a binding that borrows them."""
    return _in_use.setdefault(executable, Arenas())


def _popped(arenas: list[_Arena]) -> _Arena | None:
    try:
        return arenas.pop()
    except IndexError:
        return None
