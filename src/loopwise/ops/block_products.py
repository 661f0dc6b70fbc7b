"""Products with 4-bit weights as integers, where a model allows its other operand to be rounded.

Each block of a row is rounded to bytes with a scale of its own, as ONNX Runtime does for
MatMulNBits at `accuracy_level=4`. One step of the sum then takes up to 32 terms:

    sum(float(dot(codes[s, n], bytes[m, s]) - zero * sum(bytes[m, s])) * unit[m, s] * scale[s, n])
"""

import math
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array, Dim, Value
from loopwise.graph.core import OWN_PREFIX
from loopwise.graph.types import FLOAT32, INT32
from loopwise.kernel.builder import Builder, constant
from loopwise.kernel.reductions import contract, fold
from loopwise.kernel.scalar import Const, Scalar, apply, multiply_add, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.operands import fixed
from loopwise.ops.words import as_word
from loopwise.targets.target import Product

# On a DequantizeLinear of [columns, terms]: products with its result may round their other operand.
ALLOWS_BYTES = f"{OWN_PREFIX}allows_bytes"
_LONGEST_STEP = 32  # So many terms cannot overflow a "short" product.
_SHORTEST_STEP = 16
_LOW_NIBBLES = 0x0F0F0F0F
_ROUNDER = 1.5 * 2**23  # Adding it rounds, and leaves the integer in the low bits.
_TINY = 1e-30  # A block whose elements are all smaller counts as zero.


class _BlockCodes(NamedTuple):
    codes: Array  # [columns, terms], from 0 to 15
    scales: Array  # [columns, blocks]
    zeros: Array  # The same.


def block_product(build: Builder, x: Tensor, right: Value, is_transposed: bool) -> Tensor | None:
    """`x` times `right` or its transpose. None if that must not be done in integers, or cannot."""
    target = build.methods.target
    product = "short" if target.byte_product == "i16*i16" else target.byte_product
    if not build.methods.allows_integers or x.dtype != FLOAT32 or not target.dot_product(product):
        return None
    if (weights := _weights_of(right, is_transposed)) is None:
        return None
    (columns, terms), blocks = weights.codes.shape, weights.scales.shape[1]
    step = math.gcd(size := terms // blocks, _LONGEST_STEP)
    if step < _SHORTEST_STEP:
        return None
    units = build.shared((x, size, _units), lambda: _units(build, x, size))
    words = build.shared((x, size, _rounded), lambda: _rounded(build, x, units, step))
    sums = build.shared((x, size, _sums), lambda: _sums(build, words, product))
    # The low nibbles of a word are those of one quad, and the high ones those of the next.
    spread = weights.codes.reshape(columns, terms // step, 4, step // 8, 2)
    packed = np.ascontiguousarray((spread[..., 0] | spread[..., 1] << 4).swapaxes(2, 3))
    codes = constant(packed.view(INT32)[..., 0])
    scales, zeros = constant(weights.scales), constant(weights.zeros)
    if is_uniform := (weights.zeros == (zero := int(weights.zeros.flat[0]))).all():
        offsets = build.compute(sums.shape, lambda at: sums[at] * -zero)
    else:
        offsets = build.compute(sums.shape, lambda at: -sums[at].to(FLOAT32))

    def factors(row: Position, column: Dim, at: Dim) -> tuple[Scalar, Scalar]:
        block, offset = at // (size // step), offsets[*row, at]
        packed = (codes[column, at, word] for word in range(step // 8))
        nibbles = [half & _LOW_NIBBLES for word in packed for half in (word, word >> 4)]
        operands = [(each, words[*row, at, quad]) for quad, each in enumerate(nibbles)]
        total = _dots(operands, offset if is_uniform else Const(0, INT32), product).to(FLOAT32)
        if not is_uniform:
            total = apply("fma", zeros[column, block].to(FLOAT32), offset, total)
        return total * units[*row, block], scales[column, block]

    return build.compute(
        (*x.shape[:-1], columns),
        lambda at: contract((terms // step,), lambda k: factors(at[:-1], at[-1], *k)),
    )


def _weights_of(value: Value, is_transposed: bool) -> _BlockCodes | None:
    node = value.producer
    while node and node.op_type == "Transpose" and node.get("perm", (1, 0)) == (1, 0):
        node, is_transposed = node.input(0).producer, not is_transposed
    if not node or node.op_type != "DequantizeLinear" or not node.get(ALLOWS_BYTES):
        return None
    operands = [node.optional(slot) for slot in range(3)]
    codes, scales, zeros = (each.array if each else None for each in operands)
    if codes is None or scales is None or zeros is None or not is_transposed:
        return None
    if codes.dtype != np.uint8 or scales.dtype != FLOAT32 or scales.ndim != 2:
        return None
    is_whole = codes.shape == (len(scales), scales.shape[1] * node.get("block_size", 0))
    is_narrow = is_whole and codes.size and codes.max() < 16 and zeros.shape == scales.shape
    return _BlockCodes(codes, scales, zeros) if is_narrow else None


def _units(build: Builder, x: Tensor, size: int) -> Tensor:
    """What one step of a byte is worth, in each block of `x`."""

    def unit(at: Position) -> Scalar:
        return fold("max", (size,), lambda k: abs(x[*at[:-1], at[-1] * size + k[0]])) / 127

    return build.compute((*x.shape[:-1], x.shape[-1] // size), unit)


def _rounded(build: Builder, x: Tensor, units: Tensor, step: int) -> Tensor:
    """The words [..., step, quad]. The bytes of each lie far apart, so that loads are dense.

    A block that is not finite spoils the sum through its unit.
    """
    size, count = x.shape[-1] // units.shape[-1], step // 4
    gains = build.compute(units.shape, lambda at: select(units[at] > _TINY, 1 / units[at], 0))

    def word(at: Position) -> Scalar:
        *row, first, quad = at
        gain = gains[*row, first // (size // step)]
        terms = (x[*row, first * step + byte * count + quad] * gain for byte in range(4))
        return as_word([(term + _ROUNDER).bits_as(INT32) for term in terms])

    return build.compute((*x.shape[:-1], x.shape[-1] // step, count), word)


def _sums(build: Builder, words: Tensor, product: Product) -> Tensor:
    """The sum of the bytes of each step."""
    ones, count = Const(0x01010101, INT32), fixed(words.shape[-1])
    return build.compute(
        words.shape[:-1],
        lambda at: _dots([(ones, words[*at, n]) for n in range(count)], Const(0, INT32), product),
    )


def _dots(operands: list[tuple[Scalar, Scalar]], first: Scalar, product: Product) -> Scalar:
    """`first`, plus the products of the bytes of each two words."""
    total = Const(0, INT32) if product == "short" else first
    for pair in operands:
        total = multiply_add(*pair, total, product)
    if product == "short":
        return multiply_add(total, Const(0x00010001, INT32), first, "i16*i16")
    return total
