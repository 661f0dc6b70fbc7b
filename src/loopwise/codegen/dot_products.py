"""The primitives on words that hold several narrow numbers: their products, and their making."""

from collections.abc import Sequence
from typing import cast, get_args

import numpy as np

from loopwise.codegen.instructions import Instructions, Register, literals
from loopwise.graph.types import INT32
from loopwise.targets.target import Product, Target

WORD_PRIMITIVES = frozenset({*get_args(Product), "pair", "spread"}) - {"fma"}
_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_FEWEST_LANES = 4  # Of any instruction.


def word_primitive(
    code: Instructions, target: Target, op: str, args: Sequence[Register]
) -> Register:
    if args[0].lanes == 1:
        wide = [code.splat(arg, _FEWEST_LANES) for arg in args]
        return code.extract(word_primitive(code, target, op, wide), 0)
    if op == "pair":
        return _pair(code, *args)
    if op == "spread":
        return _viewed(code, code.cast(_viewed(code, args[0], _INT8), _INT16), INT32)
    return _dot(code, target, cast(Product, op), *args)


def _viewed(code: Instructions, x: Register, dtype: np.dtype[np.signedinteger]) -> Register:
    result = Register("", dtype, x.lanes * x.dtype.itemsize // dtype.itemsize)
    return code.emit(f"bitcast {x} to {result.type}", dtype, result.lanes)


def _pair(code: Instructions, low: Register, high: Register) -> Register:
    lanes, kind = low.lanes, f"<{2 * low.lanes} x bfloat>"
    halves = code.line(f"fptrunc {code.shuffle(low, high, range(2 * lanes))} to {kind}")
    picks = literals([at // 2 + at % 2 * lanes for at in range(2 * lanes)], INT32)
    mixed = code.line(f"shufflevector {kind} {halves}, {kind} poison, {picks}")
    return code.emit(f"bitcast {kind} {mixed} to <{lanes} x i32>", INT32, lanes)


def _dot(
    code: Instructions,
    target: Target,
    product: Product,
    left: Register,
    right: Register,
    total: Register,
) -> Register:
    native = target.dot_product(product, total.lanes)
    if native is None or native.is_by_halves:
        assert product == "i16*i16"
        for shift in (0, 16):
            halves = [
                code.cast(code.binary("lshr", x, code.like(x, shift)), _INT16)
                for x in (left, right)
            ]
            if native:
                terms = code.call(native.intrinsic, total, halves)
            else:
                terms = code.binary("mul", *(code.cast(x, INT32) for x in halves))
            total = code.binary("add", total, terms)
        return total
    if product == "bf16*bf16":
        kind = f"<{2 * total.lanes} x bfloat>"
        pairs = [(kind, code.line(f"bitcast {x} to {kind}")) for x in (left, right)]
        call = code.call_text(total.type, native.intrinsic, [total.argument, *pairs])
        return code.emit(call, total.dtype, total.lanes)
    factors = [_viewed(code, x, _INT16 if product == "i16*i16" else _INT8) for x in (left, right)]
    if product in ("u8*i8", "i8*i8"):
        return code.call(native.intrinsic, total, [total, *factors])
    sums = _viewed(code, total, _INT16) if product == "short" else total
    return _viewed(
        code, code.binary("add", sums, code.call(native.intrinsic, sums, factors)), INT32
    )
