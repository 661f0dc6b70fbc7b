"""Vector loads and stores in LLVM: whole, partial, strided and indexed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loopwise.codegen.instructions import Instructions, Register, literals, suffix, type_name
from loopwise.graph import DType
from loopwise.graph.types import BOOL, INT32, INT64
from loopwise.targets.target import NEAR_STRIDE

_BYTE = np.dtype(np.uint8)


def stored_type(dtype: DType) -> DType:
    return _BYTE if dtype == BOOL else dtype


@dataclass(slots=True)
class Lanes:
    """The places of the lanes of one access, and the code that loads or stores them."""

    code: Instructions
    dtype: DType
    lanes: int
    pointer_at: Callable[[int, int], str]  # So many strides on, and so many elements back.
    stride: int | Register
    real: int | Register  # How many lanes count.
    offsets: Register | None  # A further distance for each lane, in elements.
    has_slack: bool  # Reading a little past the real lanes is harmless.
    shift: int  # The constant part of its address.
    address_type: DType

    def load(self) -> Register:
        return self.code.cast(self._load(), self.dtype)

    def _load(self) -> Register:
        code, stride = self.code, self._near_stride()
        if self.lanes == 1 or (self.stride == 0 and self.offsets is None):
            return self._plain_load(self.pointer_at(0, 0), 1)
        if stride is not None and self.real != 1:
            # Neighbours then read the same window, and LLVM loads it once.
            back = self.shift % stride if self.has_slack and stride > 0 else 0
            pointer, width, places = self._window(stride, back)
            if self.has_slack or (self.real == self.lanes and abs(stride) == 1):
                wide = self._plain_load(pointer, width)
            else:
                mask = self._window_mask(self._inverse(width, places))
                wide = self._masked_load("load", self._aligned("ptr", pointer), mask)
            return wide if stride == 1 else code.shuffle(wide, None, places)
        if self.offsets is None and isinstance(self.real, int):
            elements = [self._plain_load(self.pointer_at(lane, 0), 1) for lane in range(self.real)]
            return code.join(elements, self.lanes)
        mask = self._mask()
        return self._masked_load("gather", self._pointers(), mask)

    def store(self, value: Register) -> None:
        code, stride = self.code, self._near_stride()
        value = code.cast(value, stored_type(self.dtype))
        if self.lanes == 1:
            self._plain_store(self.pointer_at(0, 0), value)
        elif stride == 1 and isinstance(self.real, int):
            # Pieces of whole registers, unlike masked stores, can be forwarded to later loads.
            done = 0
            while done < self.real:
                size = 1 << ((self.real - done).bit_length() - 1)
                picks = range(done, done + size)
                piece = value if size == self.lanes else code.shuffle(value, None, picks)
                self._plain_store(self.pointer_at(done, 0), piece)
                done += size
        elif stride is not None and self.real != 1:
            pointer, width, places = self._window(stride)
            lanes = self._inverse(width, places)
            wide = value if stride == 1 else code.shuffle(value, None, lanes)
            mask = self._window_mask(lanes)
            self._masked_store("store", wide, self._aligned("ptr", pointer), mask)
        elif self.offsets is None and isinstance(self.real, int):
            for lane in range(self.real):
                self._plain_store(self.pointer_at(lane, 0), code.extract(value, lane))
        else:
            mask = self._mask()
            self._masked_store("scatter", value, self._pointers(), mask)

    def _near_stride(self) -> int | None:
        if self.offsets is None and isinstance(self.stride, int):
            return self.stride if 0 < abs(self.stride) <= NEAR_STRIDE else None
        return None

    def _window(self, stride: int, back: int = 0) -> tuple[str, int, list[int]]:
        """A dense vector that holds all lanes: its start, its width, and where in it they are."""
        lowest = 0 if stride > 0 else self.lanes - 1
        first = back - lowest * stride
        places = list(range(first, first + self.lanes * stride, stride))
        return self.pointer_at(lowest, back), 1 << max(places).bit_length(), places

    def _inverse(self, width: int, places: list[int]) -> list[int]:
        lane_at = {place: lane for lane, place in enumerate(places)}
        return [lane_at.get(place, self.lanes) for place in range(width)]

    def _window_mask(self, lanes: list[int]) -> Register:
        """The mask of a window that holds `lanes`."""
        if isinstance(self.real, int):
            return literals([lane < self.real for lane in lanes], BOOL)
        mask = self._mask()
        return mask if lanes == list(range(len(lanes))) else self.code.shuffle(mask, None, lanes)

    def _mask(self) -> Register:
        count, code = self.real, self.code
        if isinstance(count, int):
            return literals([lane < count for lane in range(self.lanes)], BOOL)
        limit = code.splat(code.cast(count, INT32), self.lanes)
        return code.compare("lt", literals(range(self.lanes), INT32), limit)

    def _pointers(self) -> tuple[str, str]:
        code, stride, lanes = self.code, self.stride, self.lanes
        if isinstance(stride, int):
            steps = literals([lane * stride for lane in range(lanes)], INT64)
        else:
            steps = code.binary("mul", literals(range(lanes), INT64), code.splat(stride, lanes))
        if self.offsets is not None:
            steps = code.binary("add", steps, self.offsets)
        steps = code.cast(steps, self.address_type)  # LLVM aborts on wider ones for Helium.
        element, first = type_name(stored_type(self.dtype)), self.pointer_at(0, 0)
        pointers = code.line(f"getelementptr {element}, ptr {first}, {steps}")
        return self._aligned(f"<{lanes} x ptr>", pointers)

    def _aligned(self, kind: str, pointer: str) -> tuple[str, str]:
        return kind, f"align {self.dtype.itemsize} {pointer}"

    def _masked_load(self, kind: str, pointer: tuple[str, str], mask: Register) -> Register:
        zeros = Register("zeroinitializer", stored_type(self.dtype), mask.lanes)
        args = [pointer, mask.argument, zeros.argument]
        text = self.code.call_text(zeros.type, _masked(kind, zeros), args)
        return self.code.emit(text, zeros.dtype, zeros.lanes)

    def _masked_store(
        self, kind: str, x: Register, pointer: tuple[str, str], mask: Register
    ) -> None:
        self.code.call_void(_masked(kind, x), [x.argument, pointer, mask.argument])

    def _plain_load(self, pointer: str, width: int) -> Register:
        stored = stored_type(self.dtype)
        text = f"load {type_name(stored, width)}, ptr {pointer}, align {stored.itemsize}"
        return self.code.emit(text, stored, width)

    def _plain_store(self, pointer: str, value: Register) -> None:
        self.code.lines.append(f"store {value}, ptr {pointer}, align {self.dtype.itemsize}")


def _masked(kind: str, vector: Register) -> str:
    """The name of the intrinsic that loads, stores, gathers or scatters `vector`."""
    pointers = "p0" if kind in ("load", "store") else f"v{vector.lanes}p0"
    return f"llvm.masked.{kind}.{suffix(vector.dtype, vector.lanes)}.{pointers}"
