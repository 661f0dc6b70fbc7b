"""Products of 8-bit tensors, four terms at a time.

Processors multiply unsigned by signed bytes, so each factor is first shifted into that range. The
zero points then come out as sums over one factor alone:

    sum((x - a) * (w - b)) == sum(x * w) - b * sum(x) - a * sum(w - b)
"""

from collections.abc import Callable, Sequence

import numpy as np

from loopwise.graph import DType, Node, dims
from loopwise.graph.types import INT32
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, constant, filled, view
from loopwise.kernel.scalar import Const, Scalar, as_scalar
from loopwise.kernel.tensors import Buffer, Position, Tensor, View
from loopwise.kernel.views import broadcast_at, replaced
from loopwise.ops.convolution import convolve
from loopwise.ops.matmul import matrix_product
from loopwise.ops.reduction import reduce_axes
from loopwise.ops.windows import SlidingWindow

_UINT32 = np.dtype(np.uint32)
_FOUR_ONES = 0x01010101


def _shift(x: Tensor, dtype: DType) -> int:
    """What brings the bytes of `x` into the range that `dtype` stands for."""
    return {("i", "u"): 128, ("u", "i"): -128}.get((x.dtype.kind, dtype.kind), 0)


def _quads(build: Builder, x: Tensor, axis: int, dtype: DType) -> Tensor:
    """Each four shifted bytes along `axis` as one word. The last is filled up with zeros."""
    shift, words = _shift(x, dtype), dims.ceil_div(x.shape[axis], 4)
    margins = [(0, (4 * words - size) * (at == axis)) for at, size in enumerate(x.shape)]
    whole = views.pad(build, x, margins, Const(-shift, x.dtype))

    def word(at: Position) -> Scalar:
        places = (replaced(at, axis, 4 * at[axis] + byte) for byte in range(4))
        first, *rest = ((whole[place].to(INT32) + shift) & 255 for place in places)
        for byte, term in enumerate(rest, 1):
            first |= term << 8 * byte
        return first.to(dtype)

    return build.compute(replaced(x.shape, axis, words), word)


def _zero_point(build: Builder, x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    given = zero or filled((), 0, INT32)
    return build.compute(given.shape, lambda at: given[at].to(INT32) + _shift(x, dtype))


def _is_zero(x: Tensor) -> bool:
    return isinstance(x, View) and isinstance(x.body, Const) and not x.body.value


def _corrected(
    build: Builder,
    products: Tensor,
    zeros: tuple[Tensor, Tensor],
    left_sums: Callable[[], Tensor],
    right_sums: Tensor,
    terms: Scalar,
) -> Tensor:
    left_zero, right_zero = zeros
    sums = None if _is_zero(right_zero) else left_sums()

    def element(at: Position) -> Scalar:
        result, weights = products[at], broadcast_at(right_sums, at)
        if sums:
            result -= broadcast_at(right_zero, at) * broadcast_at(sums, at)
            weights -= broadcast_at(right_zero, at) * terms
        return result if _is_zero(left_zero) else result - broadcast_at(left_zero, at) * weights

    return build.compute(products.shape, element)


def _weight_sums(build: Builder, weights: Tensor, axes: Sequence[int]) -> Tensor:
    shift = _shift(weights, INT32)
    if isinstance(weights, Buffer) and weights.data is not None:
        count = np.prod([weights.data.shape[axis] for axis in axes])
        sums = weights.data.sum(tuple(axes), np.int64, keepdims=True) + count * shift
        return constant(sums.astype(INT32))
    return reduce_axes(build, "add", weights.shape, axes, lambda at: weights[at].to(INT32) + shift)


def byte_matrix_product(
    node: Node, build: Builder, factors: Sequence[Tensor], zeros: Sequence[Tensor | None]
) -> Tensor:
    left, right = factors
    rows, columns = (
        _quads(build, left, left.rank - 1, _UINT32),
        _quads(build, right, right.rank - 2, INT32),
    )
    ones = filled((rows.shape[-1], 1), _FOUR_ONES, INT32)
    return _corrected(
        build,
        matrix_product(node, build, rows, columns),
        (_zero_point(build, left, zeros[0], _UINT32), _zero_point(build, right, zeros[1], INT32)),
        lambda: matrix_product(node, build, rows, ones),
        _weight_sums(build, right, [right.rank - 2]),
        as_scalar(left.shape[-1], INT32),
    )


def byte_convolution(
    build: Builder,
    factors: Sequence[Tensor],
    zeros: Sequence[Tensor | None],
    windows: Sequence[SlidingWindow],
) -> Tensor:
    """The convolution of one group. `zeros` broadcast against the result."""
    x, weights = factors
    # Padding stands for the real number zero, so it holds the zero point.
    margins = [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]
    padded = views.pad(build, x, margins, zeros[0][()] if zeros[0] else Const(0, x.dtype))
    plain = [w._replace(size=w.size + w.before + w.after, before=0, after=0) for w in windows]
    inputs, filters = _quads(build, padded, 1, _UINT32), _quads(build, weights, 1, INT32)
    ones = filled((1, *filters.shape[1:]), _FOUR_ONES, INT32)
    sums = _weight_sums(build, weights, range(1, weights.rank))
    return _corrected(
        build,
        convolve(build, inputs, filters, plain, 1),
        (_zero_point(build, x, zeros[0], _UINT32), _zero_point(build, weights, zeros[1], INT32)),
        lambda: convolve(build, inputs, ones, plain, 1),
        view(sums.shape[:-1], lambda at: sums[*at, 0]),
        as_scalar(dims.product(weights.shape[1:]), INT32),
    )
