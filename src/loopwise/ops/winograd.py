"""Winograd's minimal filtering along one or two axes of a convolution.

A tile of `m` outputs under `r` taps takes `m + r - 1` products for each pair of channels in place
of `m * r`. Inputs and weights are evaluated as polynomials at that many points, multiplied point by
point, and interpolated back. A longer filter is cut into groups of `m` taps: each group then meets
the same transformed tiles as the one before, one tile further on. Under a stride, each phase of
the input meets its own taps in the same way.

A tile whose inputs differ too much for that is summed the plain way: see `winograd_safety`.
`winograd_plan` chooses the convolutions and their tiles.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from loopwise.graph import Array, Dim, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel import views
from loopwise.kernel.builder import AxisTile, Builder, Tiles
from loopwise.kernel.reductions import contract
from loopwise.kernel.scalar import Const, Scalar, as_scalar, multiply_add, select
from loopwise.kernel.small_weights import table_of
from loopwise.kernel.tensors import Buffer, Position, Tensor
from loopwise.kernel.views import replaced
from loopwise.ops.windows import SlidingWindow
from loopwise.ops.winograd_safety import channel_gains, uneven_tiles
from loopwise.runtime.mapping import release_sources
from loopwise.runtime.memory import transient_zeros

# By their number, with infinity as the last. These amplify rounding errors least: 1.3 to 5.5 times.
POINTS = {
    4: (0, 1, -1),
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.75, -0.75, 1.375, -1.375),
    7: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


@cache
def _transforms(tile: AxisTile) -> tuple[Array, Array, Array]:
    """The matrices for inputs, for weights and for products."""

    def evaluation(terms: int) -> Array:
        finite = np.vander(np.array(POINTS[tile.points], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    inputs = np.linalg.inv(evaluation(tile.points)).T
    # Each row gets a 1, which saves a product. The weights take the factors instead.
    scales = np.array([abs(row[abs(row) > 1e-9]).min() for row in inputs])[:, None]
    return np.round(inputs / scales, 9), evaluation(tile.taps) * scales, evaluation(tile.outputs).T


class _Row:
    """Any one row of a matrix. Tiling unrolls its `number`, which makes the choice free."""

    def __init__(self, matrix: Array, number: Dim) -> None:
        self.length = matrix.shape[1]
        self._tests = list(map(as_scalar(number).equals, range(len(matrix))))
        self._rows = matrix.tolist()
        self._factors = {factor: Const(factor, FLOAT32) for row in self._rows for factor in row}

    def times(self, terms: Sequence[Scalar]) -> Scalar:
        result, *others = (self._sum(row, terms) for row in self._rows)
        for test, value in zip(self._tests[1:], others, strict=True):
            result = select(test, value, result)
        return result

    def _sum(self, row: Sequence[float], terms: Sequence[Scalar]) -> Scalar:
        pairs = ((factor, term) for factor, term in zip(row, terms, strict=True) if factor)
        (lead, first), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
        total = first if lead == 1 else first * self._factors[lead]
        for factor, term in rest:
            total = multiply_add(term, self._factors[factor], total)
        return total


def _combined(rows: Sequence[_Row], term: Callable[[Position], Scalar]) -> Scalar:
    """`term` with one row of a matrix applied along each of its axes."""
    if not rows:
        return term(())
    row, *rest = rows

    def column(index: int) -> Scalar:
        return _combined(rest, lambda others: term((index, *others)))

    return row.times([column(index) for index in range(row.length)])


def _transformed_weights(weights: Array, tiles: Tiles, strides: Sequence[int]) -> Buffer:
    """[point, ..., filter, channel, tap or group, ...]"""
    for done, (axis, tile) in enumerate(reversed(tiles.items())):
        along = done + 2 + axis
        taps = np.moveaxis(weights, along, 0)
        stride, others = strides[axis], taps.shape[1:]
        taps = np.pad(taps, [(0, -len(taps) % (tile.taps * stride))] + [(0, 0)] * len(others))
        groups = taps.reshape(-1, tile.taps, stride, *others)
        points = np.tensordot(_transforms(tile)[1].astype(FLOAT32), groups, (1, 1))
        points = points.reshape(tile.points, -1, *others)
        weights = np.moveaxis(points, 1, along + 1)
    table = transient_zeros(weights.shape, FLOAT32)
    table[...] = weights
    release_sources()
    return Buffer.constant(table)


def group_count(window: SlidingWindow, tile: AxisTile | None) -> int:
    """The products along this axis for each point and channel."""
    return -(-window.taps // (tile.taps * window.stride)) * window.stride if tile else window.taps


class _Axis:
    """With a dilation, outputs that lie that far apart share a tile. Each such tile is a place."""

    def __init__(self, window: SlidingWindow, tile: AxisTile | None) -> None:
        self.size, taps = tile or (1, 1)
        self.window, self.gap = window, window.dilation if tile else 1
        self.phases = window.stride if tile else 1  # A tile with a stride has no dilation.
        self.groups = group_count(window, tile)
        self.places = dims.ceil_div(window.outputs, self.size * self.gap) * self.gap
        lead = (self.groups - 1) * window.dilation
        self.inputs = (self.places - 1) * window.stride + lead + 1  # Places that are read.
        self.length = self.source(self.inputs - 1, self.size + taps - 2) + 1  # Of the padded input.
        self.span = (
            self.size - 1
        ) * self.phases + self.groups * taps  # The inputs that one tile mixes.

    def source(self, place: Dim, offset: Dim) -> Dim:
        gap = self.gap * self.phases
        return place // gap * gap * (self.size - 1) + place + offset * gap

    def mixed(self, place: Dim, step: Dim) -> Dim:
        """Where in the padded input one of the `span` inputs of a place lies."""
        return self.source(place * self.window.stride, 0) + step * self.window.dilation

    def place_of(self, output: Dim) -> Dim:
        return output // (self.gap * self.size) * self.gap + output % self.gap


def convolve_by_tiles(
    build: Builder, x: Tensor, weights: Tensor, windows: Sequence[SlidingWindow], tiles: Tiles
) -> Tensor | None:
    """None if the weights are not constant, or if the method is not safe for them."""
    if weights.dtype != FLOAT32 or (table := table_of(weights)) is None:
        return None
    if (gains := channel_gains(table, windows)) is None:
        return None
    axes = [_Axis(window, tiles.get(axis)) for axis, window in enumerate(windows)]
    margins = [
        (a.window.before, dims.maximum(a.length - a.window.before - a.window.size, 0)) for a in axes
    ]
    padded = views.pad(build, x, [(0, 0), (0, 0), *margins], Const(0, x.dtype))
    filters = _transformed_weights(table, tiles, [window.stride for window in windows])
    points, count = filters.shape[: len(tiles)], len(tiles)
    places = tuple(a.places for a in axes)

    def mixed(at: Position, steps: Position) -> Position:
        return tuple(a.mixed(*each) for a, *each in zip(axes, at, steps, strict=True))

    uneven = uneven_tiles(build, padded, gains, windows, places, [a.span for a in axes], mixed)

    def input_point(at: Position) -> Scalar:
        def sample(offsets: Position) -> Scalar:
            position = at[count:]
            for axis, offset in zip(tiles, offsets, strict=True):
                source = axes[axis].source(position[2 + axis], offset)
                position = replaced(position, 2 + axis, source)
            return padded[position]

        matrices = (_transforms(tile)[0] for tile in tiles.values())
        return _combined(list(map(_Row, matrices, at)), sample)

    inputs = build.compute((*points, *x.shape[:2], *(a.inputs for a in axes)), input_point)

    def factors(at: Position, k: Position) -> tuple[Scalar, Scalar]:
        point, (batch, channel, *place) = at[:count], at[count:]
        sources = (
            each * a.window.stride + group * a.window.dilation
            for a, each, group in zip(axes, place, k, strict=False)
        )
        return inputs[*point, batch, k[-1], *sources], filters[*point, channel, k[-1], *k[:-1]]

    extents, leading = (*(a.groups for a in axes), weights.shape[1]), (x.shape[0], weights.shape[0])
    products = build.scratch(FLOAT32, (*points, *leading, *places))
    sums = build.compute(products.shape, lambda at: contract(extents, lambda k: factors(at, k)))
    build.write(products, sums, final=False)

    def plain_factors(at: Position, k: Position) -> tuple[Scalar, Scalar]:
        rows, (batch, channel, *place) = dict(zip(tiles, at, strict=False)), at[count:]
        steps = tuple(
            rows.get(axis, 0) * axes[axis].phases + tap for axis, tap in enumerate(k[:-1])
        )
        source = padded[batch, k[-1], *mixed(tuple(place), steps)]
        return source, weights[channel, k[-1], *k[:-1]]

    # The outputs of an uneven tile take the place of its first products.
    terms = (*weights.shape[2:], weights.shape[1])
    build.repair(
        products,
        (*(tile.outputs for tile in tiles.values()), *leading, *places),
        lambda at: uneven[at[count], *at[count + 2 :]],
        lambda at: contract(terms, lambda k: plain_factors(at, k)),
    )

    def output(at: Position) -> Scalar:
        place = [a.place_of(each) for a, each in zip(axes, at[2:], strict=True)]

        numbers = [at[2 + axis] // axes[axis].gap % tile.outputs for axis, tile in tiles.items()]

        def through(matrix_of: Callable[[AxisTile], Array]) -> Scalar:
            rows = list(map(_Row, map(matrix_of, tiles.values()), numbers))
            return _combined(rows, lambda point: products[*point, *at[:2], *place])

        repaired = through(lambda tile: np.eye(tile.outputs))
        return select(uneven[at[0], *place], repaired, through(lambda tile: _transforms(tile)[2]))

    y = build.compute((*leading, *(a.places * a.size for a in axes)), output)
    for axis, window in enumerate(windows):
        y = views.cut(build, y, 2 + axis, 0, window.outputs)
    return y
