"""Evaluates expressions with NumPy. This defines the primitives, and folds constants."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwise.graph import dims
from loopwise.graph.dims import Symbol
from loopwise.graph.types import Array
from loopwise.kernel.casts import bfloat16_bits, cast
from loopwise.kernel.scalar import Apply, Const, Index, Scalar, walk
from loopwise.kernel.tensors import Load, dims_of


def _divide(left: Array, right: Array) -> Any:
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _power(base: Array, exponent: Array) -> Any:
    """NumPy takes a root for one exponent of 0.5, which is NaN for minus infinity."""
    return np.where((base == -np.inf) & (exponent == 0.5), np.inf, np.power(base, exponent))


def _dot(first: type[np.integer], second: type[np.integer]) -> Callable[..., Any]:
    def step(left: Array, right: Array, total: Array) -> Any:
        for shift in range(0, 32, np.iinfo(first).bits):
            total = total + np.int32((left >> shift).astype(first)) * (right >> shift).astype(
                second
            )
        return total

    return step


def _short_dot(left: Array, right: Array, total: Array) -> Any:
    dot = _dot(np.uint8, np.int8)
    low, high = (dot(left >> shift & 0xFFFF, right >> shift, total >> shift) for shift in (0, 16))
    return low & 0xFFFF | high << 16


def _bfloat16_dot(left: Array, right: Array, total: Array) -> Any:
    for shift in (0, 16):
        first, second = (np.int32(x << shift & -1 << 16).view(np.float32) for x in (left, right))
        total = total + first * second
    return total


def _pair(low: Array, high: Array) -> Any:
    return bfloat16_bits(low) | bfloat16_bits(high).astype(np.int32) << 16


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "fma": lambda left, right, addend: left * right + addend,
    "u8*i8": _dot(np.uint8, np.int8),
    "i8*i8": _dot(np.int8, np.int8),
    "i16*i16": _dot(np.int16, np.int16),
    "bf16*bf16": _bfloat16_dot,
    "short": _short_dot,  # Undefined if a half overflows.
    "pair": _pair,  # Two numbers rounded to bfloat16, in one word.
    "spread": lambda x: np.int32(x.astype(np.int8)) & 0xFFFF | np.int32(x >> 8) << 16,  # Two bytes.
    "scale": np.multiply,  # In a contraction, the second factor may multiply a sum of terms.
    "nibble": lambda word, _, above: word << above >> 28,  # Given the bits below and above it.
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "copysign": np.copysign,
    "sqrt": np.sqrt,
    "exp": np.exp,
    # With a second operand, these two keep their denormal results in native code as well.
    "decay": lambda x, *_: np.exp(x),  # Of float32 that is not positive.
    "sigmoid": lambda x, *_: np.exp(-np.logaddexp(0, -x.astype(np.float64))),
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "pow": _power,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}


def _applied(node: Apply, args: list[Array]) -> Any:
    if node.op == "cast":
        return cast(args[0], node.dtype)
    return args[0].view(node.dtype) if node.op == "bitcast" else PRIMITIVES[node.op](*args)


def interpret(
    root: Scalar, positions: Mapping[Symbol, Any], given: Mapping[Scalar, Array] | None = None
) -> Array:
    """The value of an expression with no reduction, whose leaves are constant or `given`."""
    results = dict(given or {})
    with np.errstate(all="ignore"):
        for node in walk([root]):
            if node in results:
                continue
            if isinstance(node, Apply):
                result = _applied(node, [results[arg] for arg in node.args])
            elif isinstance(node, Const):
                result = node.value
            elif isinstance(node, Index):
                result = dims.evaluate(node.dim, positions)
            elif isinstance(node, Load) and node.data is not None:
                # An index out of range has a check before it, which ends the run.
                index = (
                    results[at].clip(0, size - 1)
                    if isinstance(at, Scalar)
                    else dims.evaluate(at, positions)
                    for at, size in zip(node.index, node.data.shape, strict=True)
                )
                result = node.data[tuple(index)]
            else:
                continue
            results[node] = np.asarray(result).astype(node.dtype, copy=False)
    return results[root]


def tabulate(root: Scalar, axes: Sequence[Symbol]) -> Array:
    """The value of `root` at every position of static `axes`. It may be a read-only view."""
    shape = tuple(int(dims.bounds(axis.limit or 0)[1]) for axis in axes)
    if isinstance(root, Load) and root.data is not None and not root.args and all(shape):
        slopes = [[dims.stride(at, axis) for at in root.position] for axis in axes]
        if all(isinstance(slope, int) for row in slopes for slope in row):
            first = [dims.evaluate(at, dict.fromkeys(axes, 0)) for at in root.position]
            tail: Any = (*(slice(at, None) for at in first), ...)
            corner = root.data[tail]
            strides = [int(np.dot(np.array(row), root.data.strides)) for row in slopes]
            return np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False)
    positions = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
    return np.broadcast_to(interpret(root, positions), shape)


def is_constant(root: Scalar, axes: Sequence[Symbol]) -> bool:
    """Whether `tabulate` can evaluate `root` over `axes`."""
    allowed = frozenset(axes)
    for node in walk([root]):
        is_table = isinstance(node, Load) and node.data is not None and node.data.size > 0
        if not (is_table or isinstance(node, Apply | Const | Index)):
            return False
        if any(not dims.symbols(dim) <= allowed for dim in dims_of(node)):
            return False
    return all(isinstance(axis.limit, int) for axis in axes)
