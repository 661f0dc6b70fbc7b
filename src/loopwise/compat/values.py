"""`OrtValue`, ONNX Runtime's wrapper of a tensor. Here it holds a NumPy array."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwise.errors import FeedError, UnsupportedError
from loopwise.runtime.memory import Array

# ONNX's name and number for each of NumPy's types.
_ELEMENTS = {
    np.dtype(dtype): (name, code)
    for dtype, name, code in (
        ("f4", "float", 1),
        ("u1", "uint8", 2),
        ("i1", "int8", 3),
        ("u2", "uint16", 4),
        ("i2", "int16", 5),
        ("i4", "int32", 6),
        ("i8", "int64", 7),
        ("O", "string", 8),
        ("?", "bool", 9),
        ("f2", "float16", 10),
        ("f8", "double", 11),
        ("u4", "uint32", 12),
        ("u8", "uint64", 13),
    )
}
_NUMBERS = {code: dtype for dtype, (_, code) in _ELEMENTS.items() if not dtype.hasobject}


def require_cpu(device_type: object) -> None:
    if str(device_type).lower() != "cpu":
        raise UnsupportedError(
            f'loopwise runs on the CPU, and has no memory on "{device_type}".\n  Pass "cpu".'
        )


def number_type(element_type: Any) -> np.dtype[Any]:
    """The type that a NumPy type or ONNX's number names."""
    try:
        dtype = _NUMBERS[element_type] if isinstance(element_type, int) else np.dtype(element_type)
        if element_type is not None:
            return _NUMBERS[_ELEMENTS[dtype][1]]
    except (KeyError, TypeError):
        pass  # The message below covers these too.
    raise FeedError(
        f"{element_type!r} is no element type of a tensor of numbers.\n  "
        "Pass a NumPy type such as np.float32, or its number in onnx.TensorProto."
    )


def _sizes(shape: Any) -> tuple[int, ...]:
    problem = f"{shape!r} is no shape.\n  Pass a list of sizes, none of them negative."
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise FeedError(problem) from None
    if min(sizes, default=0) < 0:
        raise FeedError(problem)
    return sizes


def array_at(address: int, element_type: Any, shape: Any) -> Array:
    """The caller's memory as an array. The caller answers for its size and its life."""
    dtype, sizes = number_type(element_type), _sizes(shape)
    if not (nbytes := math.prod(sizes) * dtype.itemsize):
        return np.empty(sizes, dtype)
    if not isinstance(address, int | np.integer) or address <= 0:
        raise FeedError(
            f"{address!r} is no address of a buffer.\n  "
            "Pass `array.ctypes.data` or `tensor.data_ptr()`."
        )
    # A ctypes type for each new size would be slow to make, and would never be freed.
    view = _memory_view(int(address), nbytes, _WRITABLE)
    return np.frombuffer(view, dtype).reshape(sizes)


_WRITABLE = 0x200  # PyBUF_WRITE
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class OrtValue:
    """A tensor on the CPU. It shares the memory of the array that it was made from."""

    def __init__(self, content: Any = None) -> None:
        # An array, the list of a sequence, or None before the run that gives it.
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        if not isinstance(array, np.ndarray):
            raise FeedError(
                f"An OrtValue is made from an array, not a {type(array).__name__}.\n  "
                "Convert it with np.asarray."
            )
        return cls(np.asarray(array, number_type(array.dtype.newbyteorder("=")), order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(_sizes(shape), number_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        """A view of its memory."""
        if not isinstance(self._content, np.ndarray):
            raise FeedError(
                "This OrtValue holds no tensor.\n  "
                "Ask for a bound output after the run, and take a sequence from `run`."
            )
        return self._content.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        array, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (array.dtype, array.size) or not array.flags.writeable:
            kind = "an" if array.flags.writeable else "a read-only"
            raise FeedError(
                f"Cannot write {new.dtype}{list(new.shape)} into {kind} OrtValue of "
                f"{array.dtype}{list(array.shape)}.\n  Make a new one."
            )
        array[...] = new.reshape(array.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return f"tensor({_ELEMENTS[self.numpy().dtype][0]})"

    def element_type(self) -> int:
        return _ELEMENTS[self.numpy().dtype][1]

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def content_of(value: object, name: str) -> Any:
    if not isinstance(value, OrtValue):
        raise FeedError(
            f'"{name}" is given a {type(value).__module__}.{type(value).__name__}.\n  '
            "Make it a loopwise.OrtValue, with `ortvalue_from_numpy`."
        )
    return value._content


def type_named(ort_type: str) -> np.dtype[Any]:
    """NumPy's type for a name such as "tensor(float)"."""
    for dtype, (name, _) in _ELEMENTS.items():
        if ort_type == f"tensor({name})":
            return dtype
    raise UnsupportedError(f'NumPy has no type for "{ort_type}".\n  Export the model in float32.')
