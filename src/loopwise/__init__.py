"""An optimizing compiler for neural networks that run over time."""

import lazy_loader

import loopwise.runtime.forking  # noqa: F401 (A fork may come while the compiler is imported.)

# The names in __init__.pyi are imported on first use, so a program pays only for what it calls.
_load, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    # By this frame, a fork knows the import for one of ours, and waits for it.
    return _load(name)
