"""Turns the pieces of a module into object files, on other threads while Python writes the rest."""

import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from loopwise.runtime.fingerprint import digest
from loopwise.runtime.machine import WRITERS, ObjectWriter, parse
from loopwise.targets.target import Target

_LEAST_FOR_THREAD = 16_000  # Characters. A small model starts no thread.


@dataclass(slots=True)
class _Piece:
    code: bytes | None = None  # Once it is assembled.


@lru_cache(1024)
def _recent_piece(text_digest: str, target: Target) -> _Piece:
    """Stages and variants have many kernels in common. LLVM sees only the text and the target."""
    return _Piece()


class Assembler:
    """The objects do not depend on `threads`, which counts the caller."""

    def __init__(self, target: Target, threads: int = 1) -> None:
        self._target = target
        self._own, *self._others = WRITERS[:threads]
        self._workers: dict[ObjectWriter, threading.Thread] = {}
        self._waiting = deque[tuple[_Piece, Any]]()
        self._pieces: list[_Piece] = []
        self._error: Exception | None = None
        # Freeing a module takes several calls, and after each a worker would wait for the GIL.
        self._done = deque[Any]()

    def __enter__(self) -> "Assembler":
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()  # After an error or an interrupt, each worker ends with its piece.

    def add(self, text: str) -> None:
        self._enqueue(text)
        if not self._waiting or len(text) < _LEAST_FOR_THREAD:
            return
        busy = {writer for writer, worker in self._workers.items() if worker.is_alive()}
        if idle := [writer for writer in self._others if writer not in busy]:
            self._start(idle[0])
        elif not busy:
            self._work(self._own)

    def finish(self) -> tuple[bytes, ...]:
        """The object of each piece, in order."""
        self._work(self._own)
        for worker in self._workers.values():
            worker.join()
        objects = tuple(piece.code for piece in self._pieces if piece.code is not None)
        if len(objects) < len(self._pieces):
            raise self._error or RuntimeError("A thread ended before LLVM gave its code.")
        return objects

    def _enqueue(self, text: str) -> None:
        self._done.clear()
        self._pieces.append(piece := _recent_piece(digest(text.encode()), self._target))
        if piece.code is None:
            self._waiting.append((piece, parse(text, self._target)))

    def _start(self, writer: ObjectWriter) -> None:
        worker = threading.Thread(target=self._work, args=(writer,), name="loopwise-assembler")
        with suppress(RuntimeError):  # If the process may have no more threads, `finish` does all.
            worker.start()
            self._workers[writer] = worker

    def _work(self, writer: ObjectWriter) -> None:
        while True:
            try:
                piece, module = self._waiting.pop()  # The entries come last, and take longest.
            except IndexError:
                return
            try:
                piece.code = writer.write(module, self._target)
            except RuntimeError as error:
                self._error = error
            self._done.append(module)
