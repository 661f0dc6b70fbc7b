"""Calls compiled code from Python in a fraction of a microsecond.

Through ctypes, checking the feeds and making the outputs would cost more than a small model's
arithmetic. So `bridge.ll` does both natively, as a CPython builtin that a table drives.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

import numpy as np

from loopwise.runtime.machine import Library, assemble, host_processor
from loopwise.runtime.memory import Array

_ENTRY = "loopwise_call"
_METH_O = 0x8
_NEW_FROM_DESCR = 94  # The place of PyArray_NewFromDescr in NumPy's C interface.


class Argument(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    value: Array | None = None  # A feed with a value must equal it, and is not passed on.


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
        source = Template(files(__package__).joinpath("bridge.ll").read_text())
        code = assemble(source.substitute(head=object.__basicsize__), *host_processor())
        self.library = Library(code, [_ENTRY])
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
) -> Callable[[object], Any]:
    """A builtin that passes `entry` the blocks, inputs, outputs and sizes, in that order."""
    bridge = _bridge()
    passed = sum(argument.value is None for argument in (*inputs, *outputs))
    words = np.array([*(b.ctypes.data for b in blocks), *[0] * passed, *sizes, 0], np.uint64)
    fields = [0, entry, words.ctypes.data, releases_gil, len(inputs), len(inputs) + len(outputs)]
    fields += [id(dict), id(np.ndarray), bridge.new_array]
    shapes = [np.array(argument.shape, np.int64) for argument in (*inputs, *outputs)]
    places = iter(range(len(blocks), len(blocks) + passed))
    for (name, dtype, shape, value), dims in zip((*inputs, *outputs), shapes, strict=True):
        fields += [id(name), id(dtype), len(shape), dims.ctypes.data]
        if value is None:
            fields += [0, 0, next(places)]
        else:
            fields += [value.ctypes.data, value.nbytes, len(words) - 1]
    table = np.array(fields, np.uint64)
    alive = (table, words, shapes, blocks, inputs, outputs, owner)
    method = ctypes.addressof(bridge.method)
    call: Callable[[object], Any] = bridge.new_builtin(method, (table.ctypes.data, alive), None)
    return call
