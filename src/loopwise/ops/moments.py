"""The mean and the variance of data that may lie far from zero."""

from collections.abc import Collection
from typing import NamedTuple

from loopwise.graph import Node
from loopwise.kernel.builder import Builder
from loopwise.kernel.scalar import Scalar
from loopwise.kernel.tensors import Position, Tensor
from loopwise.kernel.views import broadcast_at
from loopwise.ops.reduction import mean_axes, split_mean


class Moments(NamedTuple):
    mean: Tensor
    excess: Tensor  # What rounding added to `mean`.
    variance: Tensor


def moments(node: Node, build: Builder, x: Tensor, axes: Collection[int]) -> Moments:
    """Two passes: the variance is that of the distances from the mean."""
    pivot, offset = split_mean(node, build, x, axes)
    mean = build.compute(offset.shape, lambda at: pivot[at] + offset[at])
    excess = build.compute(offset.shape, lambda at: mean[at] - pivot[at] - offset[at])

    def squared_distance(at: Position) -> Scalar:
        distance = x[at] - broadcast_at(mean, at)
        return distance * distance

    # No value is nearer to the true mean than `mean` is, so the difference keeps at least half.
    squares = mean_axes(build, x.shape, axes, squared_distance)
    variance = build.compute(mean.shape, lambda at: squares[at] - excess[at] * excess[at])
    return Moments(mean, excess, variance)
