"""Weights that stay a formula over a narrow table, and so are never held as float32.

    w[k, n] = float(codes[k, n] - zeros[k // 32, n]) * scales[k // 32, n]

Such a tensor is a `View`, so the formula passes through every transpose, reshape and slice, and
reaches the kernel that reads it. `schedule/tiling/widening.py` takes it from there.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from loopwise.graph import dims
from loopwise.graph.dims import Binary, Dim, Symbol
from loopwise.graph.types import FLOAT32, INT32, Array
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.scalar import Apply, Const, Index, Scalar, apply, as_scalar, transform, walk
from loopwise.kernel.tensors import (
    Buffer,
    Load,
    Position,
    Tensor,
    View,
    fresh_axes,
    loop_symbols,
)

FEWEST_KEPT = 1 << 12  # A table of fewer elements is widened while compiling.
_CHEAP_OPS = frozenset({"cast", "bitcast", "add", "sub", "mul", "xor", "and", "shl"})
_MOST_OPS = 16


def narrow_load(formula: Scalar) -> Load | None:
    """The load from the one large table of narrow elements that `formula` widens, if it does."""
    nodes = list(walk([formula]))
    ops = [node.op for node in nodes if isinstance(node, Apply)]
    loads = [node for node in nodes if isinstance(node, Load)]
    if formula.dtype.kind != "f" or len(ops) > _MOST_OPS or not _CHEAP_OPS.issuperset(ops):
        return None
    sizes = [0 if load.data is None else load.data.size for load in loads]
    if not loads or not all(sizes) or any(isinstance(node, Index) for node in nodes):
        return None
    main, *others = sorted(zip(sizes, loads, strict=True), key=lambda pair: -pair[0])
    is_narrow = main[1].dtype.itemsize < min(formula.dtype.itemsize, FLOAT32.itemsize)
    is_alone = all(4 * size <= main[0] for size, _ in others)
    return main[1] if is_narrow and is_alone and main[0] >= FEWEST_KEPT else None


def is_small(x: Tensor) -> bool:
    return isinstance(x, View) and narrow_load(x.body) is not None and is_known(x)


def is_known(x: Tensor) -> bool:
    """Whether all the elements of `x` can be computed while compiling."""
    axes = fresh_axes(x.shape)
    return dims.static(x.shape) is not None and is_constant(x[axes], loop_symbols(axes))


def table_of(x: Tensor) -> Array | None:
    """The elements of a constant, be it a buffer or small weights."""
    if isinstance(x, View) and is_small(x):
        return elements_of(x)
    return x.data if isinstance(x, Buffer) else None


def elements_of(x: Tensor) -> Array:
    """The elements of a tensor that `is_known`."""
    axes = fresh_axes(x.shape)
    return _tabulated(x[axes], axes)


def _tabulated(formula: Scalar, axes: Position) -> Array:
    table = tabulate(formula, loop_symbols(axes))
    return table[tuple(slice(None) if isinstance(at, Symbol) else None for at in axes)]


def from_bfloat16(bits: Scalar) -> Scalar:
    return (bits.to(INT32) << 16).bits_as(FLOAT32)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """Constants end to end, if some are small weights: codes join codes, and scales scales."""
    if not any(map(is_small, parts)) or not all(map(is_known, parts)):
        return None
    parts = [part for part in parts if part.shape[axis]]
    length = dims.total(part.shape[axis] for part in parts)
    shape = (*parts[0].shape[:axis], length, *parts[0].shape[axis + 1 :])
    axes, own = fresh_axes(shape), [fresh_axes(part.shape) for part in parts]

    def join(nodes: Sequence[Scalar]) -> Scalar:
        first = nodes[0]
        if isinstance(first, Apply) and all(_is_alike(first, node) for node in nodes):
            args = zip(*(node.args for node in nodes), strict=True)
            return first.rebuilt(tuple(map(join, args)))
        tables = [_tabulated(*each) for each in zip(nodes, own, strict=True)]
        return _compact(np.concatenate(tables, axis), axes)

    return View(shape, axes, join([part[at] for part, at in zip(parts, own, strict=True)]))


def _is_alike(first: Apply, other: Scalar) -> bool:
    is_same_op = isinstance(other, Apply) and other.op == first.op
    return is_same_op and [a.dtype for a in other.args] == [a.dtype for a in first.args]


def _compact(table: Array, axes: Position) -> Scalar:
    """The element at `axes`, from a table that holds each run of equal rows once."""
    index = []
    for axis, at in enumerate(axes):
        rows = np.moveaxis(table, axis, 0).view(f"u{table.itemsize}")
        changes = (rows[1:] != rows[:-1]).any(axis=tuple(range(1, table.ndim)))
        run = math.gcd(len(rows), *(np.flatnonzero(changes) + 1).tolist())
        table = table[(*[slice(None)] * axis, slice(None, None, run))]
        index.append(at // run)
    if table.size == 1:
        return Const(table.flat[0], table.dtype)
    for narrow in (np.int8, np.uint8) if table.dtype.kind == "i" else ():
        if np.iinfo(narrow).min <= table.min() and table.max() <= np.iinfo(narrow).max:
            return Load(Buffer.constant(table.astype(narrow)), tuple(index)).to(table.dtype)
    return Load(Buffer.constant(table.copy()), tuple(index))


def element_at(x: Tensor, index: tuple[Dim | Scalar, ...]) -> Scalar:
    """An element of small weights, at an index that comes from data in part and is in range."""
    position = tuple(
        Symbol("row", size) if isinstance(at, Scalar) else at
        for at, size in zip(index, x.shape, strict=True)
    )
    given = {at: n for at, n in zip(position, index, strict=True) if isinstance(n, Scalar)}

    def number(dim: Dim) -> Scalar:
        if not isinstance(dim, dims.Expr) or dims.symbols(dim).isdisjoint(given):
            return as_scalar(dim)
        if isinstance(dim, Symbol):
            return given[dim]
        if isinstance(dim, Binary):
            left, right = number(dim.left), number(dim.right)
            if dim.kind != "//":
                return apply(dim.kind, left, right)
            return (left - (left % right + right) % right) / right
        terms = (reduce(Scalar.__mul__, map(number, m)) * n for m, n in dim.terms.items())
        return sum(terms, as_scalar(dim.constant))

    def indexed(load: Load) -> Load:
        entries = (at if dims.symbols(at).isdisjoint(given) else number(at) for at in load.position)
        return Load(load.tensor, tuple(entries))

    return transform([x[position]], Load, indexed)[0]
