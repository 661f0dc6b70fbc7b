"""Builds reductions and contractions."""

from collections.abc import Callable

import numpy as np

from loopwise.graph import dims
from loopwise.graph.dims import Dim, Shape, Symbol
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.scalar import Const, Reduce, Scalar, identity, multiply_add, sum_type
from loopwise.kernel.tensors import Load, Position, extent, fresh_axes, loop_symbols, substitute
from loopwise.targets.target import Product

# A float32 sum of more terms than this could drift by 1e-4, so it is kept in float64.
_SHORT_SUM = 2048


def fold(op: str, extents: Shape, term: Callable[[Position], Scalar]) -> Scalar:
    """`term` folded with "add", "mul", "min" or "max" over all positions of `extents`."""
    axes = fresh_axes(extents)
    body = term(axes)
    if 0 in extents:
        return identity(op, body.dtype)
    if not loop_symbols(axes):
        return body
    is_long = op == "add" and not dims.at_most(dims.product(extents), _SHORT_SUM)
    wide = FLOAT64 if is_long and body.dtype == FLOAT32 else body.dtype
    return Reduce(op, loop_symbols(axes), (body.to(wide),)).to(body.dtype)


def running(op: str, axis: Dim, term: Scalar) -> Scalar:
    """`term` folded over the positions of `axis` up to the present one."""
    if not isinstance(axis, Symbol):
        return term
    wide = FLOAT64 if term.dtype.kind == "f" else term.dtype
    return Reduce(op, (axis,), (term.to(wide),), running=True).to(term.dtype)


def contract(
    extents: Shape, factors: Callable[[Position], tuple[Scalar, Scalar]], product: Product = "fma"
) -> Scalar:
    """The sum of the products of `factors` over all positions of `extents`."""
    axes = fresh_axes(extents)
    pair = list(factors(axes))
    zero = Const(0, sum_type(product, pair[1].dtype))
    if 0 in extents or any(isinstance(factor, Const) and not factor.value for factor in pair):
        return zero
    kept = []
    for axis in loop_symbols(axes):
        first, count = _nonzero_span(pair, axis)
        if count != axis.limit:
            (narrow,) = fresh_axes((count,))
            pair = substitute(pair, {axis: narrow + first})
            kept.append(narrow)
        else:
            kept.append(axis)
    summed = loop_symbols(tuple(kept))
    if summed:
        return Reduce("add", summed, tuple(pair), product=product)
    left, right = pair
    return multiply_add(left, right, zero, product)  # A sum from 0 is never -0.


def _nonzero_span(factors: list[Scalar], axis: Symbol) -> tuple[int, Dim]:
    """The stretch of `axis` outside which a constant factor is zero, as in a filter bank."""
    for factor in factors:
        if isinstance(factor, Load):
            used = dims.all_symbols(factor.position)
            others = dims.oldest_first(used - {axis})
            if axis in used and is_constant(factor, (axis, *others)):
                table = tabulate(factor, (axis, *others))
                if table.size and not (table[0].any() and table[-1].any()):
                    live = np.flatnonzero(table.any(axis=tuple(range(1, table.ndim))))
                    if live.size:
                        return int(live[0]), int(live[-1] - live[0] + 1)
    return 0, extent(axis)
