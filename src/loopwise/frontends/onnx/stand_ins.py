"""Ordinary types that stand in for rare ones, so that an operator keeps its native meaning.

bfloat16 and 8-bit floats become float32, and small integers become bytes. Strings and complex
numbers, which most operators only move, become their places in a table.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs

from loopwise.graph import Array, DType
from loopwise.graph.types import CODE_OF_DTYPE, FLOAT32, INT64

# The type is part of what these do: its bits, its range or its way to saturate.
_TYPE_MATTERS = frozenset(
    {"BitCast", "CastLike", "DequantizeLinear", "QLinearMatMul", "QuantizeLinear"}
    | {"DequantizePacked", "Pack", "Unpack"}
)
_COMPUTE = frozenset({"Cast", "Col2Im", "GridSample"})  # Not on places in a table, they cannot.
_COMPARE = frozenset({"Equal", "NonZero", "Unique"})  # Equal elements need the same place.


def _is_tabled(dtype: DType) -> bool:
    return dtype.kind in "Oc"


def stand_in(dtype: DType) -> DType:
    if dtype in CODE_OF_DTYPE:
        return dtype
    if _is_tabled(dtype):
        return INT64
    return np.dtype(dtype.name[:-1] + "8") if "int" in dtype.name else FLOAT32


def accepts_stand_ins(node: onnx.NodeProto, dtypes: Sequence[DType]) -> bool:
    if any(map(_is_tabled, dtypes)):
        texts = {each.name: each.s for each in node.attribute}
        blends = texts.get("reduction", b"none") != b"none" or b"linear" in texts.get("mode", b"")
        if node.op_type in _COMPUTE or blends or texts.get("mode") == b"cubic":
            return False
    return node.op_type not in _TYPE_MATTERS or all(each in CODE_OF_DTYPE for each in dtypes)


class StandIns:
    """Converts the operands of one run of a node, and then its results."""

    def __init__(self, node: onnx.NodeProto, opset: int, operands: Sequence[Array | None]) -> None:
        self._schema = defs.get_schema(node.op_type, opset, "")
        given = {slot: x for slot, x in enumerate(operands) if x is not None}
        self._rare = {
            _type_name(self._schema.inputs, slot): x.dtype
            for slot, x in given.items()
            if x.dtype not in CODE_OF_DTYPE
        }
        tabled = {slot: x for slot, x in given.items() if _is_tabled(x.dtype)}
        given |= self._places(tabled, is_unique=node.op_type in _COMPARE) if tabled else {}
        converted = {slot: x.astype(stand_in(x.dtype), copy=False) for slot, x in given.items()}
        self.operands = [converted.get(slot) for slot in range(len(operands))]

    def _places(self, tensors: dict[int, Array], *, is_unique: bool) -> dict[int, Array]:
        """Place 0 holds the element that padding gives."""
        blank = np.zeros(1, next(iter(tensors.values())).dtype)
        parts = [blank if blank.dtype.kind == "c" else np.array([""], object)]
        parts += [x.ravel() for x in tensors.values()]
        self._table = np.concatenate(parts)
        places = np.arange(self._table.size, dtype=INT64)
        if is_unique:
            self._table, places = np.unique(self._table, return_inverse=True)
            self._table, places = np.roll(self._table, -places[0]), places - places[0]
        pieces = np.split(places, np.cumsum([part.size for part in parts]))[1:]
        return {s: p.reshape(x.shape) for (s, x), p in zip(tensors.items(), pieces, strict=False)}

    def restored(self, slot: int, result: Array) -> Any:
        dtype = self._rare.get(_type_name(self._schema.outputs, slot))
        if dtype is None:
            return result
        return np.asarray(self._table[result] if _is_tabled(dtype) else result, dtype)


def _type_name(parameters: Sequence[Any], slot: int) -> str:
    return str(parameters[min(slot, len(parameters) - 1)].type_str)
