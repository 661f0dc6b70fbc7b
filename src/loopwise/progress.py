"""One transient line on a terminal, which names the pass that a long compile has reached."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from loopwise.runtime.forking import RenewedLock

_QUIET_SECONDS = 1.5

_terminal = RenewedLock()  # Held by the one thread whose line is showing.


class _ProgressLine:
    def __init__(self, cleanup: ExitStack, activity: str) -> None:
        self._cleanup, self._activity, self._start = cleanup, activity, time.monotonic()
        self._display: Any = None
        self._text = ""

    def show(self, name: str) -> None:
        seconds = time.monotonic() - self._start
        text = f"{self._activity} for {seconds:.0f} s: {name}"
        if seconds >= _QUIET_SECONDS and text != self._text and (self._display or self._open()):
            self._display.update(text, refresh=True)
            self._text = text

    def _open(self) -> bool:
        if not (lock := _terminal.lock).acquire(blocking=False):
            return False
        self._cleanup.callback(lock.release)
        # Most compiles show nothing, and would only wait for these imports.
        from rich.console import Console
        from rich.live import Live

        # With no thread of its own, and with the program's own output left alone.
        display = Live(
            console=Console(file=sys.stderr, highlight=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._display = self._cleanup.enter_context(display)
        return True


_line = ContextVar[_ProgressLine | None]("line", default=None)


def _has_terminal() -> bool:
    """Not if another of rich's displays has taken it: the two would draw over each other."""
    try:
        return sys.stderr.isatty() and not hasattr(sys.stderr, "rich_proxied_file")
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


@contextmanager
def showing_progress(activity: str = "Compiling") -> Iterator[None]:
    """Time this thread's compile. If such blocks nest, the outermost has the line."""
    with ExitStack() as cleanup:
        if _line.get() is None and _has_terminal():
            cleanup.callback(_line.reset, _line.set(_ProgressLine(cleanup, activity)))
        yield


def report_progress(name: str) -> None:
    if line := _line.get():
        line.show(name)
