"""Element types, tensor types and lazily read weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopwise.graph.dims import Shape

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

# The numbers by which attributes such as Cast's `to` name the types that NumPy has too.
DTYPE_OF_CODE: dict[int, DType] = {
    1: FLOAT32,
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    4: np.dtype(np.uint16),
    5: np.dtype(np.int16),
    6: INT32,
    7: INT64,
    9: BOOL,
    10: np.dtype(np.float16),
    11: FLOAT64,
    12: np.dtype(np.uint32),
    13: np.dtype(np.uint64),
}
CODE_OF_DTYPE = {dtype: code for code, dtype in DTYPE_OF_CODE.items()}
# Types that only weights may have, which a Cast or a DequantizeLinear reads. NumPy lacks them, so
# they go by name. Each integer lies in the low bits of a byte of its own.
STORED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "bfloat16": 16}


class TensorType(NamedTuple):
    """An element type and a shape. None means "not known", or a value that is not a tensor."""

    dtype: DType | None
    shape: Shape | None

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{'?' if self.dtype is None else self.dtype.name}[{dims}]"


class Weights:
    """A constant tensor. It is decoded on first use, and never written to."""

    __slots__ = ("_array", "dtype", "origin", "shape")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        array: Array | Callable[[], Array],
        origin: Any = None,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self._array = array
        self.origin = origin  # The file's own record, which a writer may copy as it is.

    @staticmethod
    def of(array: Array) -> "Weights":
        return Weights(array.dtype, array.shape, array)

    @property
    def array(self) -> Array:
        if not isinstance(self._array, np.ndarray):
            self._array = self._array()
        return self._array

    def __repr__(self) -> str:
        return str(TensorType(self.dtype, self.shape))
