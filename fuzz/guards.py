"""Puts pages that cannot be touched around all the memory that generated code is given."""

import ctypes
import math
import mmap
import pkgutil
import random
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import numpy as np

import loopwise
from loopwise.runtime import bridge, memory, weights

# All of them now, since one that is imported later would escape the patches.
_MODULES = [
    import_module(found.name)
    for found in pkgutil.walk_packages(loopwise.__path__, "loopwise.")
    if not found.name.endswith(("__main__", ".system.windows"))
]
_GUARD = 64 * mmap.PAGESIZE  # Wide, because a tile's rows lie far apart.
_CANARY = 0xFF  # As a float it is NaN, which shows if a result depends on it.
_WORD = ctypes.c_void_p
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)
# As PyArray_NewFromDescr: class, element type, rank, shape, and four arguments that are unused.
_NewArray = ctypes.PYFUNCTYPE(
    ctypes.py_object, _WORD, ctypes.py_object, ctypes.c_int, ctypes.POINTER(ctypes.c_int64)
)


class Guards:
    """A block lies against the guard before it or the one after it. Canaries fill its pages."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.margins = []

    def block(self, size, slack=0, alignment=1, fill=None, is_writable=True):
        used = size + -size % alignment + 2 * slack
        length = used + -used % mmap.PAGESIZE
        try:
            mapping = np.frombuffer(mmap.mmap(-1, length + 2 * _GUARD, mmap.MAP_PRIVATE), np.uint8)
        except OSError:  # As the allocator that this stands for would.
            raise MemoryError from None
        pages = mapping[_GUARD : _GUARD + length]
        start = slack + self.random.choice((0, length - used, length - used))
        pages[:] = _CANARY
        if fill is not None:
            pages[start : start + size] = fill
        self.margins += [pages[:start], pages[start + size :]]
        _mprotect(mapping.ctypes.data, len(mapping), 0)
        _mprotect(
            mapping.ctypes.data + _GUARD, length, mmap.PROT_READ | mmap.PROT_WRITE * is_writable
        )
        return pages[start : start + size]

    def feeds(self, feeds):
        """Copies in pages that cannot be written to."""
        return {
            name: self.block(x.nbytes, fill=np.frombuffer(x.tobytes(), np.uint8), is_writable=False)
            .view(x.dtype)
            .reshape(x.shape)
            for name, x in feeds.items()
        }

    def aligned_bytes(self, size):
        return self.block(size, memory.SLACK, memory._ALIGNMENT, fill=0)

    def room_for_tables(self, sizes):
        return [self.aligned_bytes(size) for size in sizes]

    def output(self, _, dtype, rank, sizes):
        shape = sizes[:rank] if rank else []
        return self.block(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def are_intact(self):
        return all((margin == _CANARY).all() for margin in self.margins)


@contextmanager
def guarded(seed):
    """Guards the arena, state, weights and outputs of models that are made and run inside."""
    guards = Guards(seed)
    new_array = _NewArray(guards.output)
    with ExitStack() as patches:
        for original in (memory.aligned_bytes, weights.room_for_tables):
            name = original.__name__
            for module in (each for each in _MODULES if vars(each).get(name) is original):
                patches.enter_context(patch.object(module, name, getattr(guards, name)))
        address = ctypes.cast(new_array, _WORD).value
        patches.enter_context(patch.object(bridge._bridge(), "new_array", address))
        yield guards
