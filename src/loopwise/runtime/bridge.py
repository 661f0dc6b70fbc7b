"""Calls compiled code from Python in a fraction of a microsecond.

Through ctypes, checking the feeds and making the outputs would cost more than a small model's
arithmetic. So `bridge.ll` does both natively, as a CPython builtin that a table drives.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from loopwise.runtime.machine import Library
from loopwise.runtime.memory import Array
from loopwise.runtime.support import support_object

_ENTRY = "loopwise_call"
_METH_O = 0x8
_NEW_FROM_DESCR = 94  # The place of PyArray_NewFromDescr in NumPy's C interface.


class Argument(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | Array  # An array of int64 is read afresh in each call.
    value: Array | None = None  # A feed with a value must equal it, and is not passed on.
    block: Array | None = None  # Memory that is passed in place of a feed or a new output.
    axis: int = -1  # Along it, a feed may have any number of frames, if all have the same.
    latest: Array | None = None  # The stream's copy of it, which stands in for it while equal.

    @property
    def unit_bytes(self) -> int:
        """Of one frame, or of a whole feed without time, as far as it is logged."""
        sizes = (size for at, size in enumerate(self.shape) if at != self.axis)
        is_logged = self.value is None and self.latest is None
        return math.prod(sizes) * self.dtype.itemsize * is_logged


class StreamCall(NamedTuple):
    """What a stream adds to a call. Its entries take the count of frames as their last word."""

    measure: int  # The entry that writes the shapes of the outputs, before they are made.
    journal: Array  # The `%Journal` of bridge.ll.
    most_frames: int  # It declines more.


class NativeCall(NamedTuple):
    call: Callable[[object], Any]
    words: Array  # What the entry is given. Between calls, the address of a block may be changed.


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class _Bridge:
    def __init__(self) -> None:
        self.library = Library(support_object("bridge"), [_ENTRY])
        self.method = _MethodDef(b"run", self.library.addresses[_ENTRY], _METH_O, None)
        word, item = ctypes.c_void_p, ctypes.py_object
        self.new_builtin = _python_api("PyCFunction_NewEx", item, word, item, word)
        capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
        numpy_api = _python_api("PyCapsule_GetPointer", word, item, word)(capsule, None)
        self.new_array = ctypes.cast(numpy_api, ctypes.POINTER(word))[_NEW_FROM_DESCR]
        # Builtins point at `method` until the very end of the process.
        _python_api("Py_IncRef", None, item)(self)


_bridge = cache(_Bridge)


def native_call(
    entry: int,
    blocks: Sequence[Array],
    inputs: Sequence[Argument],
    outputs: Sequence[Argument],
    sizes: Sequence[int],
    *,
    long_frames: int,
    owner: object,
    stream: StreamCall | None = None,
) -> NativeCall:
    """A builtin that passes `entry` the blocks, inputs, outputs and sizes.

    It releases the GIL from `long_frames` frames on. A call without time has -1 frames.
    """
    bridge, arguments = _bridge(), (*inputs, *outputs)
    passed = [*blocks, *(each.block for each in arguments if each.value is None)]
    addresses = [0 if block is None else block.ctypes.data for block in passed]
    # Then come the count of frames, and a word for the feeds that are not passed on.
    words = np.array([*addresses, *sizes, 0, 0], np.int64)
    fed = sum(each.block is None for each in inputs)
    fields = [0, entry, words.ctypes.data, fed, sum(each.block is None for each in arguments)]
    fields += [id(dict), id(np.ndarray), bridge.new_array, long_frames]
    fields += [stream.most_frames if stream else 0, words[-2:].ctypes.data]
    fields += [stream.measure, stream.journal.ctypes.data] if stream else [0, 0]
    shapes = [np.asarray(argument.shape, np.int64) for argument in arguments]
    places = iter(range(len(blocks), len(passed)))
    for each, dims in zip(arguments, shapes, strict=True):
        value, place = each.value, next(places) if each.value is None else len(words) - 1
        if each.block is None:
            fields += [id(each.name), id(each.dtype), len(dims), dims.ctypes.data]
            fields += [*_extent(value), place, each.axis, each.unit_bytes, *_extent(each.latest)]
    table = np.array(fields, np.int64)
    alive = (table, words, shapes, blocks, arguments, owner, stream)
    call = bridge.new_builtin(ctypes.addressof(bridge.method), (table.ctypes.data, alive), None)
    return NativeCall(call, words)


def _extent(array: Array | None) -> tuple[int, int]:
    return (0, 0) if array is None else (array.ctypes.data, array.nbytes)
