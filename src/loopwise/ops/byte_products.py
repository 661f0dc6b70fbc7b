"""Exact products of 8-bit tensors: four terms at a time, or two where bytes must be widened.

Each factor is first shifted into the range, signed or not, that the processor multiplies. The zero
points then come out as sums over one factor alone:

    sum((x - a) * (w - b)) == sum(x * w) - b * sum(x) - a * sum(w - b)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from loopwise.graph import Node, dims
from loopwise.graph.types import FLOAT32, INT32
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, constant, filled, view
from loopwise.kernel.scalar import TERMS, Const, Scalar, as_scalar
from loopwise.kernel.small_weights import elements_of, is_known
from loopwise.kernel.tensors import Position, Tensor, View
from loopwise.kernel.views import broadcast_at, replaced
from loopwise.ops.byte_taps import taps_as_channels
from loopwise.ops.convolution import convolve
from loopwise.ops.matmul import multiply
from loopwise.ops.reduction import converted, reduce_axes
from loopwise.ops.windows import SlidingWindow
from loopwise.ops.words import Factors, pairs, quads

_ONES = {4: 0x01010101, 2: 0x00010001}  # By the factors in a word.
_EXACT_IN_FLOAT32 = 2**24 // 255**2  # Terms.


@dataclass(frozen=True, slots=True)
class _Side:
    """One factor, as the processor takes it."""

    build: Builder
    x: Tensor
    zero: Tensor | None
    is_left: bool

    @property
    def shift(self) -> int:
        is_signed = not self.is_left or self.build.methods.target.byte_product == "i8*i8"
        return 128 * (self.x.dtype.kind == "i") - 128 * is_signed

    def zero_point(self) -> Tensor:
        given = self.zero or filled((), 0, INT32)
        return self.build.compute(given.shape, lambda at: given[at].to(INT32) + self.shift)

    def words(self, axis: int, groups: int = 1) -> Tensor:
        """No word holds elements of two of the `groups` into which `axis` falls."""
        key = self.x, axis, groups, self.shift
        return self.build.shared(key, partial(self._words, axis, groups))

    def _words(self, axis: int, groups: int) -> Tensor:
        build, x, shift = self.build, self.x, self.shift

        def join(low: Scalar, high: Scalar) -> Scalar:
            return (low.to(INT32) + shift) & 0xFFFF | (high.to(INT32) + shift) << 16

        if groups > 1:
            parts = views.reshape(
                build, x, replaced(x.shape, axis, groups, x.shape[axis] // groups)
            )
            words = _Side(build, parts, None, self.is_left).words(axis + 1)
            return views.reshape(
                build, words, replaced(x.shape, axis, groups * words.shape[axis + 1])
            )
        if build.methods.target.byte_product == "i16*i16":
            return pairs(build, x, axis, join, -shift)
        return quads(build, x, axis, shift)

    def sums(self, axes: Sequence[int]) -> Tensor:
        x, shift = self.x, self.shift
        if not is_known(x):
            return reduce_axes(self.build, "add", x.shape, axes, lambda at: x[at].to(INT32) + shift)
        table = elements_of(x)
        count = np.prod([table.shape[axis] for axis in axes])
        return constant(
            (table.sum(tuple(axes), np.int64, keepdims=True) + count * shift).astype(INT32)
        )


def _is_zero(x: Tensor) -> bool:
    return isinstance(x, View) and isinstance(x.body, Const) and not x.body.value


def _corrected(
    build: Builder,
    products: Tensor,
    sides: tuple[_Side, _Side],
    left_sums: Callable[[], Tensor],
    right_sums: Tensor,
    terms: Scalar,
) -> Tensor:
    left_zero, right_zero = (side.zero_point() for side in sides)
    sums = None if _is_zero(right_zero) else left_sums()

    def element(at: Position) -> Scalar:
        result, weights = products[at], broadcast_at(right_sums, at)
        if sums:
            result -= broadcast_at(right_zero, at) * broadcast_at(sums, at)
            weights -= broadcast_at(right_zero, at) * terms
        return result if _is_zero(left_zero) else result - broadcast_at(left_zero, at) * weights

    return build.compute(products.shape, element)


def byte_matrix_product(
    node: Node, build: Builder, factors: Sequence[Tensor], zeros: Sequence[Tensor | None]
) -> Tensor:
    left, right = (
        _Side(build, factors[0], zeros[0], True),
        _Side(build, factors[1], zeros[1], False),
    )
    product, depth = build.methods.target.byte_product, right.x.rank - 2
    words = Factors(left.words(left.x.rank - 1), right.words(depth), product)
    ones = filled((words.left.shape[-1], 1), _ONES[TERMS[product]], INT32)
    return _corrected(
        build,
        multiply(node, build, words),
        (left, right),
        lambda: multiply(node, build, words._replace(right=ones)),
        right.sums([depth]),
        as_scalar(left.x.shape[-1], INT32),
    )


def byte_convolution(
    build: Builder,
    factors: Sequence[Tensor],
    zeros: Sequence[Tensor | None],
    windows: Sequence[SlidingWindow],
    groups: int,
) -> Tensor:
    """`zeros` broadcast against the result."""
    if groups == 1:
        factors, windows = taps_as_channels(build, factors, zeros, windows)
    (x, weights), product = factors, build.methods.target.byte_product
    terms = dims.product(weights.shape[1:])
    if groups > 1 and dims.at_most(weights.shape[1], 3) and dims.at_most(terms, _EXACT_IN_FLOAT32):
        return _convolve_as_floats(build, factors, zeros, windows, groups)
    # Padding stands for the real number zero, so it holds the zero point.
    margins = [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]
    padded = views.pad(build, x, margins, zeros[0][()] if zeros[0] else Const(0, x.dtype))
    plain = [w._replace(size=w.size + w.before + w.after, before=0, after=0) for w in windows]
    left, right = _Side(build, padded, zeros[0], True), _Side(build, weights, zeros[1], False)
    words = Factors(left.words(1, groups), right.words(1), product)
    products, sums = convolve(build, words, plain, groups), right.sums(range(1, weights.rank))

    def window_sums() -> Tensor:
        ones = filled((groups, *words.right.shape[1:]), _ONES[TERMS[product]], INT32)
        each, size = (
            convolve(build, words._replace(right=ones), plain, groups),
            weights.shape[0] // groups,
        )
        return view(products.shape, lambda at: each[replaced(at, 1, at[1] // size)])

    filter_sums = view(sums.shape[:-1], lambda at: sums[*at, 0])
    return _corrected(
        build, products, (left, right), window_sums, filter_sums, as_scalar(terms, INT32)
    )


def _convolve_as_floats(
    build: Builder,
    factors: Sequence[Tensor],
    zeros: Sequence[Tensor | None],
    windows: Sequence[SlidingWindow],
    groups: int,
) -> Tensor:
    """For groups too narrow to fill a word. The sums are short enough to be exact."""

    def centred(x: Tensor, zero: Tensor | None, skipped: int) -> Tensor:
        def element(at: Position) -> Scalar:
            given = broadcast_at(zero, replaced(at, skipped)) if zero else Const(0, x.dtype)
            return x[at].to(FLOAT32) - given.to(FLOAT32)

        if is_known(x) and (zero is None or is_known(zero)):  # Few, and best stored wide.
            return constant(np.array(elements_of(view(x.shape, element))))
        return build.compute(x.shape, element)

    x, weights = map(centred, factors, zeros, (0, 1))
    return converted(build, convolve(build, Factors(x, weights), windows, groups), INT32)
