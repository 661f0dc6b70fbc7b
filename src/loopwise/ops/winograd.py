"""Winograd's minimal filtering along one axis of a convolution.

A tile of `m` outputs under three taps takes `m + 2` products for each pair of channels in place of
`3 * m`. Inputs and weights are evaluated as polynomials at `m + 2` points, multiplied point by
point, and interpolated back.
"""

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from loopwise.graph import Array, Dim, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel.builder import Builder
from loopwise.kernel.reductions import contract
from loopwise.kernel.scalar import Const, Scalar, apply, as_scalar, select
from loopwise.kernel.tensors import Buffer, Position, Tensor
from loopwise.kernel.views import cut, replaced
from loopwise.ops.windows import Window, WindowReader

_TAPS = 3
# For each size of tile; infinity is the last point. Whole numbers would double the rounding error.
_POINTS = {2: (0, 1, -1), 3: (0, 0.75, -0.75, 1.5), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# Below these, the transforms or the larger weights cost more than the products that they save.
_FEWEST_CHANNELS = 24
_FEWEST_TILES = 12
# A narrower layer gains only while its transformed tensors stay in the L2 cache.
_WIDE = 48
_CACHED_ELEMENTS = 1 << 16
_CACHED_WEIGHTS = 1 << 20


def choose_tiles(weights: Tensor, windows: Sequence[Window]) -> tuple[int, int] | None:
    """The spatial axis to transform and the outputs in a tile, if that pays."""
    if not isinstance(weights, Buffer) or weights.data is None or weights.dtype != FLOAT32:
        return None
    if min(weights.data.shape[:2]) < _FEWEST_CHANNELS or not np.isfinite(weights.data).all():
        return None
    positions = dims.product(window.outputs for window in windows)
    channels = min(weights.data.shape[:2])
    if channels < _WIDE and not dims.at_most(positions * channels, _CACHED_ELEMENTS):
        return None
    # Weights that come from memory for each run need more tiles to repay their growth.
    fewest = _FEWEST_TILES * (1 if weights.data.nbytes <= _CACHED_WEIGHTS else 3)
    savings = {
        (axis, size): _saving(window.outputs, size)
        for size in (4, 3, 2)
        for axis, window in enumerate(windows)
        if (window.taps, len(window.live_taps)) == (_TAPS, _TAPS)
        and window.stride == window.dilation == 1
        and not dims.at_most(positions + 1, fewest * size)
    }
    best = max(savings, key=savings.__getitem__, default=None)
    return best if best and savings[best] > 1.3 else None


def _saving(outputs: Dim, size: int) -> float:
    """How many times fewer products there are. A tile that hangs over also costs a further pass."""
    if outputs % size == 0:
        return _TAPS * size / (size + 2)
    if not isinstance(outputs, int):
        return 0
    return 0.9 * _TAPS * outputs / (-(-outputs // size) * (size + 2))


@cache
def _transforms(size: int) -> tuple[Array, Array, Array]:
    """The matrices for inputs, for weights and for products."""

    def evaluation(terms: int) -> Array:
        finite = np.vander(np.array(_POINTS[size], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    inputs = np.linalg.inv(evaluation(size + 2)).T
    # Each row gets a 1, which saves a product. The weights take the factors instead.
    scales = np.array([abs(row[abs(row) > 1e-9]).min() for row in inputs])[:, None]
    return np.round(inputs / scales, 9), evaluation(_TAPS) * scales, evaluation(size).T


def _row_of(matrix: Array, row: Dim, terms: Sequence[Scalar]) -> Scalar:
    """One row of `matrix` times `terms`. Tiling unrolls `row`, which makes the choice free."""

    def add(total: Scalar, pair: tuple[float, Scalar]) -> Scalar:
        return apply("fma", pair[1], pair[0], total)

    result = None
    for number, factors in enumerate(matrix.tolist()):
        (factor, first), *rest = sorted(
            ((f, term) for f, term in zip(factors, terms, strict=True) if f),
            key=lambda p: p[0] != 1,
        )
        value = reduce(add, rest, first if factor == 1 else first * factor)
        result = value if result is None else select(as_scalar(row).equals(number), value, result)
    assert result is not None
    return result


def convolve_by_tiles(
    build: Builder, x: Tensor, weights: Tensor, windows: Sequence[Window], axis: int, size: int
) -> Tensor:
    assert isinstance(weights, Buffer)
    assert weights.data is not None
    to_points, of_weights, from_points = _transforms(size)
    wanted, windows = windows[axis].outputs, list(windows)
    tiles = dims.ceil_div(wanted, size)
    windows[axis] = windows[axis]._replace(outputs=tiles * size)
    reader = WindowReader(build, x, windows, Const(0, x.dtype))
    padded, along, points = reader.padded, axis + 2, size + 2
    first = reader.shifts[axis] - windows[axis].before

    def input_point(at: Position) -> Scalar:
        start = first + at[1 + along] * size
        terms = [padded[replaced(at[1:], along, start + tap)] for tap in range(points)]
        return _row_of(to_points, at[0], terms)

    inputs = build.compute((points, *replaced(padded.shape, along, tiles)), input_point)
    taps = np.moveaxis(weights.data, along, 0)
    filters = Buffer.constant(np.einsum("pt,t...->p...", of_weights.astype(FLOAT32), taps))
    shape = (x.shape[0], weights.shape[0], *(window.outputs for window in windows))

    def factors(at: Position, k: Position) -> tuple[Scalar, Scalar]:
        point, batch, channel, *outputs = at
        sources = reader.sources(tuple(outputs), k[:-1])
        moved = tuple(a + b for a, b in zip(sources, reader.shifts, strict=True))
        return (
            inputs[point, batch, k[-1], *replaced(moved, axis, outputs[axis])],
            filters[point, channel, k[-1], *replaced(reader.taps(k[:-1]), axis)],
        )

    extents = (*replaced(reader.extents, axis, 1), weights.shape[1])
    products = build.compute(
        (points, *replaced(shape, along, tiles)),
        lambda at: contract(extents, lambda k: factors(at, k)),
    )

    def output(at: Position) -> Scalar:
        terms = [
            products[point, *replaced(at, along, at[along] // size)] for point in range(points)
        ]
        return _row_of(from_points, at[along] % size, terms)

    return cut(build, build.compute(shape, output), along, 0, wanted)
