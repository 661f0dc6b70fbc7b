"""The primitive "dot": each lane adds four products of an unsigned and a signed byte to a sum."""

import numpy as np

from loopwise.codegen.instructions import Instructions, Register
from loopwise.graph.types import INT32
from loopwise.targets.target import Target

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)


def dot(
    code: Instructions, target: Target, left: Register, right: Register, total: Register
) -> Register:
    lanes = total.lanes
    native = target.dot_product(lanes)
    operands, name = (native.operands, native.intrinsic) if native else (None, "")

    def split(x: Register, dtype: np.dtype[np.signedinteger]) -> Register:
        narrow = Register("", dtype, lanes * 4 // dtype.itemsize)
        return code.emit(f"bitcast {x} to {narrow.type}", dtype, narrow.lanes)

    def by(instruction: str, x: Register, number: int) -> Register:
        return code.binary(instruction, x, code.like(x, number))

    if operands == "u8*i8":
        return code.call(name, total, [total, split(left, _INT8), split(right, _INT8)])
    if operands == "i16*i16":
        # The instruction for bytes saturates, so even and odd bytes go through that for words.
        unsigned, signed = split(left, _INT16), split(right, _INT16)
        even = by("and", unsigned, 255), by("ashr", by("shl", signed, 8), 8)
        for pair in (even, (by("lshr", unsigned, 8), by("ashr", signed, 8))):
            products = code.call(name, total, pair)
            total = code.binary("add", total, products)
        return total
    if operands == "i8*i8":
        # Both sides must be signed: u * w == (u - 128) * w - (-128) * w.
        weights = split(right, _INT8)
        shift = code.call(name, total, [code.like(total, 0), code.like(weights, -128), weights])
        shifted = code.call(name, total, [total, by("xor", split(left, _INT8), -128), weights])
        return code.binary("sub", shifted, shift)
    for byte in range(4):
        factor = by("and", by("lshr", left, 8 * byte), 255)._replace(dtype=INT32)
        weight = by("ashr", by("shl", right, 24 - 8 * byte), 24)
        total = code.binary("add", total, code.binary("mul", factor, weight))
    return total
