"""The forms in which 32-bit weights lie in fewer bits, and the instructions that widen each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loopwise.graph import Array, Dim, DType
from loopwise.graph.types import FLOAT32, INT32
from loopwise.kernel.interpret import PRIMITIVES
from loopwise.kernel.scalar import Apply, Scalar, as_scalar
from loopwise.kernel.tensors import Buffer, Role


@dataclass(frozen=True, slots=True, eq=False)
class Format:
    bits: int
    dtype: DType  # Of one code, before codes share a word.
    instructions: int  # That widen one vector.
    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]  # Of the codes' bits.
    widen: Callable[[Scalar, Dim], Scalar]  # Given a word, and the number of a code in it.
    most_fields: int = 1  # Codes in a word. They belong to the same lane of several vectors.
    wide: DType = FLOAT32

    def is_exact(self, weights: Array) -> bool:
        return bool((self.decode(self.encode(weights)) == weights).all())


def _upper_halves(weights: Array) -> Array:
    return (weights.view(np.uint32) >> 16).astype(np.uint16)


def _from_upper_halves(codes: Array) -> Array:
    return (codes.astype(np.uint32) << 16).view(FLOAT32)


def _upper_half(word: Scalar, field: Dim) -> Scalar:
    return ((word.to(INT32) << as_scalar(16 - 16 * field, INT32)) & -(1 << 16)).bits_as(FLOAT32)


def _nibble(word: Scalar, field: Dim) -> Scalar:
    shifts = as_scalar(4 * field, INT32), as_scalar(28 - 4 * field, INT32)
    return Apply("nibble", FLOAT32, (word.to(INT32), *shifts))


def _converted(word: Scalar, _: Dim) -> Scalar:
    return word.to(FLOAT32)


def _as(dtype: type[np.generic]) -> Callable[[Array], Array]:
    return lambda array: array.astype(dtype)


def _from_halves(codes: Array) -> Array:
    return codes.view(np.float16).astype(FLOAT32)


def _low_bytes(words: Array) -> Array:
    return (words & 0xFF | words >> 8 & 0xFF00).astype(np.int16)


def _from_low_bytes(codes: Array) -> Array:
    result: Array = PRIMITIVES["spread"](codes)
    return result


def _spread(word: Scalar, _: Dim) -> Scalar:
    return Apply("spread", INT32, (word,))


BYTE_PAIRS = Format(16, np.dtype(np.int16), 1, _low_bytes, _from_low_bytes, _spread, wide=INT32)
FLOAT16 = Format(16, np.dtype(np.float16), 1, _as(np.float16), _from_halves, _converted)
BFLOAT16 = Format(16, np.dtype(np.uint16), 1, _upper_halves, _from_upper_halves, _upper_half, 2)
INT8 = Format(8, np.dtype(np.int8), 2, _as(np.int8), _as(np.float32), _converted)
INT4 = Format(4, np.dtype(np.int8), 2, _as(np.int8), _as(np.float32), _nibble, 8)


class Narrow(Buffer):
    """A constant that packing stores in `format`. `encode` makes codes of its `data`."""

    __slots__ = ("encode", "format")

    def __init__(self, data: Array, form: Format, encode: Callable[[Array], Array]) -> None:
        super().__init__(form.wide, data.shape, Role.CONSTANT, data=data)
        self.format, self.encode = form, encode


def stored_bytes(buffer: Buffer) -> int:
    """The bytes that a constant will take."""
    assert buffer.data is not None
    bits = buffer.format.bits if isinstance(buffer, Narrow) else 8 * buffer.data.itemsize
    return buffer.data.size * bits // 8
