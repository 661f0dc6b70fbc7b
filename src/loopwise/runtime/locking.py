"""Holds a lock so that no exception, even one from a signal's handler, leaves it held."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def locked(lock: "threading.RLock", work: Callable[[], T], *inner: "threading.RLock") -> T:
    """The result of `work`, which may itself take the `inner` locks. Calls must not nest."""
    try:
        with lock:
            return work()
    except BaseException:
        for each in (*inner, lock):
            with suppress(RuntimeError):  # This thread does not hold it, or no longer.
                while True:
                    each.release()
        raise
