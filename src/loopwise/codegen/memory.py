"""Vector loads and stores in LLVM: whole, partial, strided and indexed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from loopwise.codegen.instructions import Instructions, Register, literals, suffix, type_name
from loopwise.graph import DType
from loopwise.graph.types import BOOL, INT32, INT64
from loopwise.targets.target import NEAR_STRIDE

_BYTE = np.dtype(np.uint8)


class Lanes(NamedTuple):
    """Where the lanes of one access are."""

    dtype: DType
    lanes: int
    pointer_at: Callable[[int, int], str]  # So many strides on, and so many elements back.
    stride: int | Register
    real: int | Register  # How many lanes count.
    offsets: Register | None  # A further distance for each lane, in elements.
    has_slack: bool  # Reading a little past the real lanes is harmless.
    shift: int  # The constant part of its address.


def stored_type(dtype: DType) -> DType:
    return _BYTE if dtype == BOOL else dtype


def load(code: Instructions, where: Lanes) -> Register:
    stored = stored_type(where.dtype)
    return code.cast(_VectorAccess(code, where._replace(dtype=stored)).load(), where.dtype)


def store(code: Instructions, where: Lanes, value: Register) -> None:
    stored = stored_type(where.dtype)
    _VectorAccess(code, where._replace(dtype=stored)).store(code.cast(value, stored))


class _VectorAccess:
    def __init__(self, code: Instructions, where: Lanes) -> None:
        self.code, self.where = code, where
        self.dtype, self.lanes = where.dtype, where.lanes
        stride = where.stride
        is_near = (
            where.offsets is None and isinstance(stride, int) and 0 < abs(stride) <= NEAR_STRIDE
        )
        self.near_stride = stride if is_near and isinstance(stride, int) else None

    def load(self) -> Register:
        where, code, stride = self.where, self.code, self.near_stride
        if self.lanes == 1 or (where.stride == 0 and where.offsets is None):
            return self._plain_load(where.pointer_at(0, 0), 1)
        if stride is not None and where.real != 1:
            # Neighbours then read the same window, and LLVM loads it once.
            back = where.shift % stride if where.has_slack and stride > 0 else 0
            pointer, width, places = self._window(stride, back)
            if where.has_slack or (where.real == self.lanes and abs(stride) == 1):
                wide = self._plain_load(pointer, width)
            else:
                mask = self._window_mask(width, places)
                wide = self._masked(
                    "load", width, [self._pointer(pointer), mask, self._zeros(width)]
                )
            return wide if stride == 1 else code.shuffle(wide, None, places)
        if where.offsets is None and isinstance(where.real, int):
            elements = [
                self._plain_load(where.pointer_at(lane, 0), 1) for lane in range(where.real)
            ]
            return code.join(elements, self.lanes)
        mask = self._typed(self._mask())
        return self._masked("gather", self.lanes, [self._pointers(), mask, self._zeros(self.lanes)])

    def store(self, value: Register) -> None:
        where, code, stride = self.where, self.code, self.near_stride
        if self.lanes == 1:
            self._plain_store(where.pointer_at(0, 0), value)
        elif stride == 1 and isinstance(where.real, int):
            # Pieces of whole registers, unlike masked stores, can be forwarded to later loads.
            done = 0
            while done < where.real:
                size = 1 << ((where.real - done).bit_length() - 1)
                piece = (
                    value
                    if size == self.lanes
                    else code.shuffle(value, None, range(done, done + size))
                )
                self._plain_store(where.pointer_at(done, 0), piece)
                done += size
        elif stride is not None and where.real != 1:
            pointer, width, places = self._window(stride)
            wide = value if stride == 1 else code.shuffle(value, None, self._inverse(width, places))
            mask = self._window_mask(width, places)
            self._masked("store", width, [self._typed(wide), self._pointer(pointer), mask])
        elif where.offsets is None and isinstance(where.real, int):
            for lane in range(where.real):
                self._plain_store(where.pointer_at(lane, 0), code.extract(value, lane))
        else:
            mask = self._typed(self._mask())
            self._masked("scatter", self.lanes, [self._typed(value), self._pointers(), mask])

    def _window(self, stride: int, back: int = 0) -> tuple[str, int, list[int]]:
        """A dense vector that holds all lanes: its start, its width, and where in it they are."""
        lowest = 0 if stride > 0 else self.lanes - 1
        places = [(lane - lowest) * stride + back for lane in range(self.lanes)]
        return self.where.pointer_at(lowest, back), 1 << max(places).bit_length(), places

    def _inverse(self, width: int, places: list[int]) -> list[int]:
        lane_at = {place: lane for lane, place in enumerate(places)}
        return [lane_at.get(place, self.lanes) for place in range(width)]

    def _window_mask(self, width: int, places: list[int]) -> tuple[str, str]:
        count, lanes = self.where.real, self._inverse(width, places)
        if isinstance(count, int):
            return self._typed(literals([lane < count for lane in lanes], BOOL))
        mask = self._mask()
        return self._typed(
            mask if lanes == list(range(width)) else self.code.shuffle(mask, None, lanes)
        )

    def _mask(self) -> Register:
        count, code = self.where.real, self.code
        if isinstance(count, int):
            return literals([lane < count for lane in range(self.lanes)], BOOL)
        limit = code.splat(code.cast(count, INT32), self.lanes)
        return code.compare("lt", literals(range(self.lanes), INT32), limit)

    def _pointers(self) -> tuple[str, str]:
        code, stride = self.code, self.where.stride
        if isinstance(stride, int):
            steps = literals([lane * stride for lane in range(self.lanes)], INT64)
        else:
            steps = code.binary(
                "mul", literals(range(self.lanes), INT64), code.splat(stride, self.lanes)
            )
        if self.where.offsets is not None:
            steps = code.binary("add", steps, self.where.offsets)
        first = self.where.pointer_at(0, 0)
        pointers = code.line(f"getelementptr {type_name(self.dtype)}, ptr {first}, {steps}")
        return f"<{self.lanes} x ptr>", f"align {self.dtype.itemsize} {pointers}"

    def _pointer(self, pointer: str) -> tuple[str, str]:
        return "ptr", f"align {self.dtype.itemsize} {pointer}"

    def _zeros(self, width: int) -> tuple[str, str]:
        return type_name(self.dtype, width), "zeroinitializer"

    @staticmethod
    def _typed(value: Register) -> tuple[str, str]:
        return value.type, value.text

    def _masked(self, kind: str, width: int, args: list[tuple[str, str]]) -> Register:
        pointers = "p0" if kind in ("load", "store") else f"v{width}p0"
        name = f"llvm.masked.{kind}.{suffix(self.dtype, width)}.{pointers}"
        if kind in ("load", "gather"):
            text = self.code.call_text(type_name(self.dtype, width), name, args)
            return self.code.emit(text, self.dtype, width)
        self.code.lines.append(self.code.call_text("void", name, args))
        return Register("poison", self.dtype, width)

    def _plain_load(self, pointer: str, width: int) -> Register:
        text = f"load {type_name(self.dtype, width)}, ptr {pointer}, align {self.dtype.itemsize}"
        return self.code.emit(text, self.dtype, width)

    def _plain_store(self, pointer: str, value: Register) -> None:
        self.code.lines.append(f"store {value}, ptr {pointer}, align {self.dtype.itemsize}")
