"""The primitive "dot": each lane adds four products of an unsigned and a signed byte to a sum."""

import numpy as np

from loopwise.codegen.instructions import Instructions, Register
from loopwise.graph.types import INT32
from loopwise.targets.target import Target

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_MULTIPLY_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def dot(
    code: Instructions, target: Target, left: Register, right: Register, total: Register
) -> Register:
    features, lanes = set(target.features.split(",")), total.lanes

    def split(x: Register, dtype: np.dtype[np.signedinteger]) -> Register:
        narrow = Register("", dtype, lanes * 4 // dtype.itemsize)
        return code.emit(f"bitcast {x} to {narrow.type}", dtype, narrow.lanes)

    def by(instruction: str, x: Register, number: int) -> Register:
        return code.binary(instruction, x, code.like(x, number))

    is_x86 = target.triple.startswith("x86") and lanes in _MULTIPLY_PAIRS
    if is_x86 and ("+avx512vnni" in features or ("+avxvnni" in features and lanes <= 8)):
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return code.call(name, total, [total, split(left, _INT8), split(right, _INT8)])
    if is_x86:
        # The instruction for bytes saturates, so even and odd bytes go through that for words.
        unsigned, signed = split(left, _INT16), split(right, _INT16)
        even = by("and", unsigned, 255), by("ashr", by("shl", signed, 8), 8)
        for pair in (even, (by("lshr", unsigned, 8), by("ashr", signed, 8))):
            products = code.call(f"llvm.x86.{_MULTIPLY_PAIRS[lanes]}", total, pair)
            total = code.binary("add", total, products)
        return total
    if "+dotprod" in features and lanes == 4:
        # Both sides must be signed: u * w == (u - 128) * w - (-128) * w.
        name, weights = "llvm.aarch64.neon.sdot.v4i32.v16i8", split(right, _INT8)
        shift = code.call(name, total, [code.like(total, 0), code.like(weights, -128), weights])
        shifted = code.call(name, total, [total, by("xor", split(left, _INT8), -128), weights])
        return code.binary("sub", shifted, shift)
    for byte in range(4):
        factor = by("and", by("lshr", left, 8 * byte), 255)._replace(dtype=INT32)
        weight = by("ashr", by("shl", right, 24 - 8 * byte), 24)
        total = code.binary("add", total, code.binary("mul", factor, weight))
    return total
