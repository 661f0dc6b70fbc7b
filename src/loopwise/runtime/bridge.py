"""Calls compiled code from Python in a fraction of a microsecond.

Through ctypes, checking the feeds and making the outputs would cost more than a small model's
arithmetic. So `bridge.ll` does both natively, as a CPython builtin that a table drives.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from loopwise.runtime.journal import Journal
from loopwise.runtime.machine import Library
from loopwise.runtime.memory import Array
from loopwise.runtime.support import support_object

_ENTRY = "loopwise_call"
_METH_O = 0x8
_NEW_FROM_DESCR = 94  # The place of PyArray_NewFromDescr in NumPy's C interface.


class Argument(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    value: Array | None = None  # A feed with a value must equal it, and is not passed on.
    block: Array | None = None  # Memory that takes the place of a feed or of a new output.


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
    releases_gil: bool,
    owner: object,
    swaps: Sequence[tuple[int, int]] = (),
    journal: Journal | None = None,
) -> tuple[Callable[[object], Any], Array]:
    """A builtin that passes `entry` the blocks, inputs, outputs and sizes, and those words.

    After each run that succeeds, each pair of words in `swaps` trades places, and the last word
    counts the run. Before each, `journal` is brought up to date.
    """
    bridge = _bridge()
    passed = [each.block for each in (*inputs, *outputs) if each.value is None]
    addresses = [0 if block is None else block.ctypes.data for block in (*blocks, *passed)]
    words, pairs = np.array([*addresses, *sizes, 0, 0], np.uint64), np.array(swaps, np.int64)
    fed, made = (sum(each.block is None for each in side) for side in (inputs, outputs))
    fields = [0, entry, words.ctypes.data, releases_gil, fed, fed + made]
    fields += [id(dict), id(np.ndarray), bridge.new_array, len(pairs), pairs.ctypes.data]
    passed_inputs = enumerate((each for each in inputs if each.value is None), len(blocks))
    record = journal.table({each.name: word for word, each in passed_inputs}) if journal else None
    fields += [0 if record is None else record.ctypes.data, words[-1:].ctypes.data]
    shapes = [np.array(argument.shape, np.int64) for argument in (*inputs, *outputs)]
    places = iter(range(len(blocks), len(addresses)))
    for (name, dtype, shape, value, block), dims in zip((*inputs, *outputs), shapes, strict=True):
        place = next(places) if value is None else len(words) - 2
        if block is None:
            fields += [id(name), id(dtype), len(shape), dims.ctypes.data]
            fields += [0, 0, place] if value is None else [value.ctypes.data, value.nbytes, place]
    table = np.array(fields, np.uint64)
    alive = (table, words, pairs, shapes, blocks, inputs, outputs, owner, journal, record)
    method = ctypes.addressof(bridge.method)
    return bridge.new_builtin(method, (table.ctypes.data, alive), None), words
