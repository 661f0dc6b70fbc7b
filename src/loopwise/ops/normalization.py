"""Operators that scale a tensor by statistics of itself, or by stored ones."""

from collections.abc import Collection

import numpy as np

from loopwise.graph import Array, Dim, DType, Node, TensorType
from loopwise.graph.types import DTYPE_OF_CODE, FLOAT32
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.scalar import Scalar, apply, maximum, select, with_tail
from loopwise.kernel.tensors import Position, Tensor
from loopwise.kernel.views import broadcast_at, reshape
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.labels import USE_WINDOW, mixing
from loopwise.ops.moments import Moments, moments
from loopwise.ops.open_results import must_stay_open
from loopwise.ops.operands import (
    agree,
    axis_index,
    axis_indexes,
    rank_of,
    require,
    require_broadcast_to,
    require_shape,
    shape_of,
)
from loopwise.ops.reduction import converted, precise, reduce_axes, reduced_shape, widened
from loopwise.ops.tails import tail_may_show

_DEVIATION_FLOOR = 1e-9  # The epsilon of MeanVarianceNormalization before it was an attribute.


def inverse_deviation(node: Node, build: Builder, variance: Tensor) -> Tensor:
    epsilon = node.get("epsilon")
    return build.compute(variance.shape, lambda at: 1 / apply("sqrt", variance[at] + epsilon))


def _normalize(
    build: Builder,
    x: Tensor,
    mean: Tensor,
    factors: list[Tensor],
    bias: Tensor | None,
    excess: Tensor | None = None,
) -> Tensor:
    """`excess` is what rounding added to `mean`. The first product puts it back, at no cost."""
    rest = excess and build.compute(excess.shape, lambda at: excess[at] * factors[0][at])

    def element(at: Position) -> Scalar:
        result = x[at].to(mean.dtype) - broadcast_at(mean, at)
        terms = [broadcast_at(factor, at).to(mean.dtype) for factor in factors]
        if rest:
            result = apply("fma", result, terms.pop(0), broadcast_at(rest, at))
        for term in terms:
            result *= term
        return (result + broadcast_at(bias, at).to(mean.dtype) if bias else result).to(x.dtype)

    return build.compute(x.shape, element)


def _per_channel(x: Tensor, parameter: Tensor) -> Tensor:
    """A parameter that starts at axis 1 of `x`, shaped to broadcast against it."""
    shape = (*parameter.shape, *[1] * max(x.rank - 1 - parameter.rank, 0))
    return view(shape, lambda at: parameter[at[: parameter.rank]].to(widened(x).dtype))


@operator()
class BatchNormalization(Op):
    def infer(self, node: Node) -> Types:
        x = node.input(0)
        if x.shape is not None:
            channels = (x.shape[1:2] if node.get("spatial", 1) else x.shape[1:]) or (1,)
            for parameter in node.inputs[1:]:
                require_shape(node, parameter, channels)
        return [x.type, *[node.input(3).type] * 4]

    def axis_labels(self, node: Node) -> AxisLabels:
        rank, parameters = rank_of(node.input(0)), rank_of(node.input(1))
        is_training = node.get("training_mode", len(node.outputs) > 1)
        axes = range(rank) if is_training else range(1, 1 + parameters)
        if rank == 1 and not is_training and node.context.as_of != 1:
            axes = range(0)  # A vector is one channel.
        return mixing(node, axes, "normalizes", "Export the model in evaluation mode")

    def lower(self, node: Node, build: Builder, x: Tensor, *parameters: Tensor) -> Tensors:
        scale, bias, mean, variance = (_per_channel(x, tensor) for tensor in parameters)
        statistics, excess = [], None
        if node.get("training_mode", len(node.outputs) > 1):
            axes = [axis for axis in range(x.rank) if not 1 <= axis <= parameters[0].rank]
            found = moments(node, build, widened(x), axes)
            found = Moments(*(reshape(build, moment, mean.shape) for moment in found))
            batch, excess = [found.mean, found.variance], found.excess
            statistics = [
                self._blend(node, build, *pair)
                for pair in zip((mean, variance), batch, strict=True)
            ]
            statistics += batch
            mean, variance = batch
        spread = inverse_deviation(node, build, variance)
        factor = build.compute(scale.shape, lambda at: scale[at] * spread[at])
        stored = parameters[2]
        extras = [
            reshape(build, converted(build, s, stored.dtype), stored.shape) for s in statistics
        ]
        return [_normalize(build, x, mean, [factor], bias, excess), *extras]

    @staticmethod
    def _blend(node: Node, build: Builder, old: Tensor, new: Tensor) -> Tensor:
        momentum = node.get("momentum")
        return build.compute(old.shape, lambda at: old[at] * momentum + new[at] * (1 - momentum))


@operator()
class InstanceNormalization(Op):
    def infer(self, node: Node) -> Types:
        for parameter in node.inputs[1:]:
            require_shape(node, parameter, shape_of(node.input(0), at_least=2)[1:2])
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, range(1, rank_of(node.input(0))), "normalizes", USE_WINDOW)

    def lower(self, node: Node, build: Builder, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        mean, excess, variance = moments(node, build, widened(x), range(2, x.rank))
        factors = [inverse_deviation(node, build, variance), _per_channel(x, scale)]
        return _normalize(build, x, mean, factors, _per_channel(x, bias), excess)


@operator()
class GroupNormalization(Op):
    """The standard's function takes E[x²] - E[x]², which leaves nothing far from zero."""

    def infer(self, node: Node) -> Types:
        groups, channels = node.get("num_groups"), shape_of(node.input(0), at_least=2)[1]
        require(groups > 0, "its num_groups must be positive")
        agree(node, channels, channels // groups * groups, "its channels and those of its groups")
        for parameter in node.inputs[1:]:
            require_broadcast_to(node, parameter, (self._parameters(node),))
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, range(1, rank_of(node.input(0))), "normalizes", USE_WINDOW)

    @staticmethod
    def _parameters(node: Node) -> Dim:
        """How many scales and biases it takes: before opset 21, one for each group."""
        return shape_of(node.input(0))[1] if node.version >= 21 else int(node.get("num_groups"))

    def lower(self, node: Node, build: Builder, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        groups = node.get("num_groups")
        members = x.shape[1] // groups
        grouped = reshape(build, x, (x.shape[0], groups, members, *x.shape[2:]))

        def by_group(parameter: Tensor) -> Tensor:
            def element(at: Position) -> Scalar:
                place = at[0] * members + at[1] if node.version >= 21 else at[0]
                return broadcast_at(parameter, (place,))

            return view((groups, members, *[1] * (x.rank - 2)), element)

        mean, excess, variance = moments(node, build, widened(grouped), range(2, grouped.rank))
        factors = [inverse_deviation(node, build, variance), by_group(scale)]
        result = _normalize(build, grouped, mean, factors, by_group(bias), excess)
        return reshape(build, result, x.shape)


@operator()
class MeanVarianceNormalization(Op):
    """Before opset 29, the standard's function has the fault of GroupNormalization's."""

    @staticmethod
    def axes(node: Node) -> tuple[int, ...]:
        rank = len(shape_of(node.input(0)))
        return axis_indexes(dict.fromkeys(node.get("axes") or range(rank)), rank)

    def infer(self, node: Node) -> Types:
        self.axes(node)
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, self.axes(node), "normalizes", USE_WINDOW)

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        mean, excess, variance = moments(node, build, widened(x), self.axes(node))
        epsilon = node.get("epsilon", _DEVIATION_FLOOR)
        spread = build.compute(mean.shape, lambda at: 1 / (apply("sqrt", variance[at]) + epsilon))
        return _normalize(build, x, mean, [spread], None, excess)


@operator()
class LayerNormalization(Op):
    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [node.input(0).dtype, *[DTYPE_OF_CODE.get(node.get("stash_type"))] * 2]

    def infer(self, node: Node) -> Types:
        shape = shape_of(node.input(0))
        axes = range(axis_index(node.get("axis"), len(shape)), len(shape))
        for parameter in node.inputs[1:]:
            require_broadcast_to(node, parameter, shape)
        statistic = TensorType(self.result_dtypes(node)[1], reduced_shape(shape, axes))
        return [node.input(0).type, statistic, statistic]

    def axis_labels(self, node: Node) -> AxisLabels:
        rank = rank_of(node.input(0))
        labels = mixing(node, range(node.get("axis") % rank, rank), "normalizes", USE_WINDOW)
        own = [labels.operands[0][rank - rank_of(x) :] if x else () for x in node.inputs]
        return labels._replace(operands=own)

    def lower(
        self, node: Node, build: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None
    ) -> Tensors:
        axes = range(node.get("axis") % x.rank, x.rank)
        mean, excess, variance = moments(node, build, widened(x), axes)
        spread = inverse_deviation(node, build, variance)
        stash = self.result_dtypes(node)[1] or mean.dtype
        result = _normalize(build, x, mean, [spread, scale], bias, excess)
        return [result, converted(build, mean, stash), converted(build, spread, stash)]


def _log_shares(build: Builder, x: Tensor, peak: Tensor, axes: Collection[int]) -> Tensor:
    """LogSoftmax at the peak. Its own 1 is kept out of the sum, so small terms keep their digits.

    The two sums have the same extents, and so share one loop.
    """

    def gap(at: Position) -> Scalar:
        return x[at] - broadcast_at(peak, at)

    def below_peak(at: Position) -> Scalar:
        return select(gap(at).equals(0), 0, apply("exp", gap(at)))

    rest = reduce_axes(build, "add", x.shape, axes, below_peak)
    peaks = reduce_axes(build, "add", x.shape, axes, lambda at: gap(at).equals(0).to(x.dtype))

    def element(at: Position) -> Scalar:
        others = rest[at] + (peaks[at] - 1)
        total = others + 1
        # The quotient undoes the rounding of `total`, which makes this log1p.
        return -select(total.equals(1), others, apply("log", total) * (others / (total - 1)))

    return build.compute(peak.shape, element)


@operator("Softmax", "LogSoftmax")
class Softmax(Op):
    @staticmethod
    def axes(node: Node) -> range:
        """Before opset 13, all the axes from the named one on."""
        rank = len(shape_of(node.input(0)))
        axis = axis_index(node.get("axis"), rank)
        return range(axis, axis + 1 if node.version >= 13 else rank)

    def infer(self, node: Node) -> Types:
        self.axes(node)
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, self.axes(node), "normalizes", "Normalize over another axis")

    def evaluate(self, node: Node, x: Array) -> Arrays:
        if must_stay_open(node, x):
            return None
        axes = tuple(self.axes(node))
        shifted = precise(x) - x.max(axes, keepdims=True, initial=-np.inf)
        is_peak = shifted == 0
        rest = np.where(is_peak, 0, np.exp(shifted)).sum(axes, keepdims=True)
        logs: Array = shifted - np.log1p(rest + (is_peak.sum(axes, keepdims=True) - 1))
        return logs if node.op_type == "LogSoftmax" else np.exp(logs)

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        axes, wide = self.axes(node), widened(x)
        peak = reduce_axes(build, "max", x.shape, axes, wide.__getitem__)
        if node.op_type == "LogSoftmax":
            return _normalize(build, x, peak, [], _log_shares(build, wide, peak, axes))
        keeps_tail = tail_may_show(node.outputs[0])

        def power(at: Position) -> Scalar:
            gap = wide[at] - broadcast_at(peak, at)
            if gap.dtype == FLOAT32:
                return with_tail("decay", gap, is_kept=keeps_tail)
            return apply("exp", gap)

        powers = build.compute(x.shape, power)
        sums = reduce_axes(build, "add", x.shape, axes, powers.__getitem__)
        # Only an empty sum is below 1, and a product that takes over the scale must give 0 for it.
        scales = build.compute(sums.shape, lambda at: 1 / maximum(sums[at], 1))
        return build.compute(
            x.shape, lambda at: (powers[at] * broadcast_at(scales, at)).to(x.dtype)
        )
