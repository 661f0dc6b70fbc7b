"""Keeps the child of a fork from waiting for a lock whose holder stayed in the parent.

A lock that guards Python objects is renewed in the child. What cannot be left half done is waited
for before the fork: a call into LLVM, and an import that loopwise has begun.
"""

import _imp
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from types import FrameType

_RETRY_SECONDS = 0.005
_PATIENCE_SECONDS = 60  # An import may itself be waiting for the thread that forks.

_awaited: list["threading.RLock"] = []
_fork = threading.local()  # `held` has what the forking thread must release afterwards.


class RenewedLock:
    """`lock` is reentrant, and is free in the child of a fork."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _renewed.add(self)


_renewed = weakref.WeakSet[RenewedLock]()


def on_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which a system without forks lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def await_before_fork(lock: "threading.RLock") -> None:
    """From now on, a fork happens only while no other thread holds `lock`."""
    _awaited.append(lock)


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "loopwise"


def _is_importing(frame: FrameType | None) -> bool:
    """Whether a thread, given by its innermost frame, is importing loopwise or on its behalf."""
    is_inside_import = False
    while frame:
        code = frame.f_code
        is_inside_import |= code.co_filename.startswith("<frozen importlib.")
        is_candidate = is_inside_import or code.co_name == "<module>"
        if is_candidate and _is_ours(frame.f_globals.get("__name__")):
            return True
        frame = frame.f_back
    return False


def _others_are_importing() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_importing, frames.values()))


def _before_fork() -> None:
    """Takes all locks or none, since the holder of one may need another to finish."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with ExitStack() as held:
            _imp.acquire_lock()  # No import starts while this is held.
            held.callback(_imp.release_lock)
            if time.monotonic() > deadline or not _others_are_importing():
                for lock in _awaited:
                    if not lock.acquire(timeout=_RETRY_SECONDS):
                        break
                    held.callback(lock.release)
                else:
                    _fork.held = held.pop_all()
                    return
        time.sleep(_RETRY_SECONDS)


def _release() -> None:
    if held := vars(_fork).pop("held", None):
        held.close()


def _in_child() -> None:
    _release()
    for each in _renewed:
        each.lock = threading.RLock()
    if sys.version_info < (3, 12):
        _renew_cached_properties()


def _renew_cached_properties() -> None:
    """In Python 3.11, each has one lock for all the instances of its class."""
    modules = [module for name, module in list(sys.modules.items()) if module and _is_ours(name)]
    classes = {item for each in modules for item in vars(each).values() if isinstance(item, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()


on_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)
