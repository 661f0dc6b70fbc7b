"""Operators of object detectors, which read boxes and sampling positions from data."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

from loopwise.graph import Dim, DType, Node, Symbol, TensorType, dims
from loopwise.graph.types import INT32, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.early_exit import loop_while
from loopwise.kernel.reductions import contract, fold
from loopwise.kernel.scalar import Const, Scalar, apply, as_scalar, maximum, minimum, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.ops.base import Op, Tensors, Types, Undetermined, operator
from loopwise.ops.operands import agree, require, require_order, require_shape, shape_of
from loopwise.ops.reduction import converted, widened
from loopwise.ops.windows import SlidingWindow, sliding_windows

_CANDIDATE, _SUPPRESSED = -1, -2
_MOST_SAMPLES = 1 << 24  # In one bin of a region.

Step = tuple[Scalar, list[Tensor], list[Tensor]]
Results = tuple[list[Tensor], list[Tensor]]


def _scalar(build: Builder, value: Scalar) -> Scalar:
    """Computed once, and not for each element that uses it."""
    return build.compute((), lambda _: value)[()]


def _only(tensor: Tensor) -> Scalar:
    return tensor[(0,) * tensor.rank]


def _clamped(real: Scalar, size: Dim) -> Scalar:
    """The place on an axis that is nearest to a whole number. NaN gives 0."""
    bounded = minimum(select(real > 0, real, 0), as_scalar(size, real.dtype))
    return minimum(bounded.to(INT64), as_scalar(size - 1))


@operator()
class NonMaxSuppression(Op):
    """Lowers only the form that its own function body calls, marked by `__turns`.

    That gives for each score the turn at which its box is selected, or a negative number.
    """

    def result_dtypes(self, node: Node) -> list[DType]:
        return [INT64]

    def infer(self, node: Node) -> Types:
        if node.input(1).shape is not None:
            batch, _, count = shape_of(node.input(1), 3)
            require_shape(node, node.input(0), (batch, count, 4))
        for value in node.inputs[2:]:
            if value and value.shape is not None:
                agree(node, dims.product(value.shape), 1, f"the size of {value} and 1")
        return TensorType(INT64, node.input(1).shape if node.get("__turns") else (Symbol(), 3))

    def lower(
        self,
        node: Node,
        build: Builder,
        boxes: Tensor,
        scores: Tensor,
        limit: Tensor | None = None,
        overlap: Tensor | None = None,
        least: Tensor | None = None,
    ) -> Tensors:
        batch, classes, count = scores.shape
        if limit is None or 0 in scores.shape:
            return filled(scores.shape, _SUPPRESSED, INT64)
        edges = _edges(build, boxes, node.get("center_point_box"))
        most, end = _only(limit), as_scalar(count, INT32)

        def one_class(row: Dim, _: Sequence[Tensor]) -> Results:
            image, kind = row // dims.maximum(classes, 1), row % dims.maximum(classes, 1)
            own = build.compute((count,), lambda at: scores[image, kind, *at])

            def initial(at: Position) -> Scalar:
                enters = own[at] > _only(least) if least else ~own[at].is_nan()
                return select(enters, Const(_CANDIDATE, INT32), _SUPPRESSED)

            def turn(step: Dim, old: Sequence[Tensor]) -> Step:
                (turns,) = old
                place = _best_candidate(build, own, turns)
                safe = minimum(place, end - 1).to(INT64)
                best = [_scalar(build, Load(edge, (image, safe))) for edge in edges]

                def updated(at: Position) -> Scalar:
                    share = _overlap(best, [edge[image, *at] for edge in edges])
                    loses = turns[at].equals(_CANDIDATE) & (
                        share > (_only(overlap) if overlap else 0)
                    )
                    rest = select(loses, _SUPPRESSED, turns[at])
                    return select(
                        as_scalar(at[0], INT32).equals(place), as_scalar(step, INT32), rest
                    )

                goes_on = (place < end) & (as_scalar(step + 1) < most)
                return goes_on, [build.compute((count,), updated)], []

            return [], loop_while(build, most > 0, count, [build.compute((count,), initial)], turn)[
                0
            ]

        (stack,) = build.loop(batch * classes, [], one_class)[1]
        return converted(build, views.reshape(build, stack, scores.shape), INT64)


def _edges(build: Builder, boxes: Tensor, are_centered: bool) -> list[Tensor]:
    """The two low edges of each box, then the two high ones."""

    def edge(axis: int, is_high: bool) -> Tensor:
        def element(at: Position) -> Scalar:
            first, second = boxes[*at, axis], boxes[*at, axis + 2]
            if are_centered:
                return first + second / 2 if is_high else first - second / 2
            return maximum(first, second) if is_high else minimum(first, second)

        return build.addressable(build.compute(boxes.shape[:2], element))

    return [edge(axis, is_high) for is_high in (False, True) for axis in range(2)]


def _best_candidate(build: Builder, scores: Tensor, turns: Tensor) -> Scalar:
    """The first place of the highest score, or the end if no candidate is left."""

    def score(at: Position) -> Scalar:
        return select(turns[at].equals(_CANDIDATE), scores[at], -math.inf)

    def place(at: Position) -> Scalar:
        wins = turns[at].equals(_CANDIDATE) & scores[at].equals(peak)
        return select(wins, as_scalar(at[0], INT32), as_scalar(scores.shape[0], INT32))

    peak = _scalar(build, fold("max", scores.shape, score))
    return _scalar(build, fold("min", scores.shape, place))


def _overlap(one: Sequence[Scalar], other: Sequence[Scalar]) -> Scalar:
    """The intersection of two boxes over their union."""

    def area(box: Sequence[Scalar]) -> Scalar:
        return maximum(box[2] - box[0], 0) * maximum(box[3] - box[1], 0)

    shared = area([*map(maximum, one[:2], other[:2]), *map(minimum, one[2:], other[2:])])
    return select(shared > 0, shared / (area(one) + area(other) - shared), 0)


class RegionPool(Op):
    """Pools one region at a time into a fixed number of bins."""

    def bins(self, node: Node) -> tuple[int, ...]:
        raise NotImplementedError

    def infer(self, node: Node) -> Types:
        _, channels, *plane = shape_of(node.input(0), 4)
        count, bins = shape_of(node.input(1), 2)[0], self.bins(node)
        require(len(bins) == 2 and min(bins) > 0, "its result needs a height and a width")
        for size in plane:
            require_order(node, 1, size, "its input has no element to sample")
        require_shape(node, node.input(1), (count, 4 if node.optional(2) else 5))
        require_shape(node, node.optional(2), (count,))
        return TensorType(node.input(0).dtype, (count, channels, *bins))

    def pool(
        self, node: Node, build: Builder, x: Tensor, image: Scalar, box: list[Scalar]
    ) -> Tensor:
        """`box` is the top, left, bottom and right edge, in elements of `x`."""
        raise NotImplementedError

    def lower(
        self, node: Node, build: Builder, x: Tensor, regions: Tensor, images: Tensor | None = None
    ) -> Tensors:
        table, regions = build.addressable(widened(x)), widened(regions)
        numbers = images or views.pick(build, regions, 1, 0)
        build.forbid(
            numbers.shape,
            lambda at: ~((numbers[at] >= 0) & (numbers[at] < as_scalar(x.shape[0], numbers.dtype))),
            f"{node} is given a region of an image that is not in the batch.",
        )

        def one_region(row: Dim, _: Sequence[Tensor]) -> Results:
            columns = (column + (images is None) for column in (1, 0, 3, 2))
            box = [regions[row, column] * node.get("spatial_scale") for column in columns]
            return [], [self.pool(node, build, table, numbers[row,].to(INT64), box)]

        return converted(build, build.loop(regions.shape[0], [], one_region)[1][0], x.dtype)


@operator()
class RoiAlign(RegionPool):
    def bins(self, node: Node) -> tuple[int, ...]:
        require(node.get("mode") in ("avg", "max"), f'it has no mode "{node.get("mode")}"')
        return node.get("output_height"), node.get("output_width")

    def pool(
        self, node: Node, build: Builder, x: Tensor, image: Scalar, box: list[Scalar]
    ) -> Tensor:
        bins, ratio, real = self.bins(node), node.get("sampling_ratio"), x.dtype
        is_mean, shape = node.get("mode") == "avg", (x.shape[1], *bins)
        is_shifted = node.get("coordinate_transformation_mode") == "half_pixel"
        box = [edge - 0.5 for edge in box] if is_shifted else box
        spans = [box[axis + 2] - box[axis] for axis in range(2)]
        sizes = [(s if is_shifted else maximum(s, 1)) / n for s, n in zip(spans, bins, strict=True)]
        grid = [Const(ratio, real) if ratio > 0 else maximum(apply("ceil", s), 0) for s in sizes]
        samples = _scalar(build, grid[0] * grid[1])
        problem = f"{node} is given a region that is far too large, or not a number."
        build.forbid((), lambda _: ~(samples <= _MOST_SAMPLES), problem)

        def neighbours(axis: int, sample: Scalar) -> list[tuple[Tensor, Tensor]]:
            """For each bin, the two places that its sample lies between, and their weights."""
            size, line = x.shape[2 + axis], (bins[axis],)
            within = (sample.to(real) + 0.5) * sizes[axis] / grid[axis]
            exact = build.compute(
                line, lambda at: box[axis] + as_scalar(at[0], real) * sizes[axis] + within
            )

            def side(offset: int) -> tuple[Tensor, Tensor]:
                def weight(at: Position) -> Scalar:
                    near = minimum(maximum(exact[at], 0), as_scalar(size - 1, real))
                    part = near - apply("floor", near)
                    is_inside = (exact[at] >= -1) & (exact[at] <= as_scalar(size, real))
                    return select(is_inside, part if offset else 1 - part, 0)

                places = build.compute(
                    line, lambda at: _clamped(apply("floor", maximum(exact[at], 0)) + offset, size)
                )
                return places, build.compute(line, weight)

            return [side(0), side(1)]

        def add_sample(step: Dim, old: Sequence[Tensor]) -> Step:
            number, across = as_scalar(step), maximum(grid[1].to(INT64), 1)
            corners = list(product(neighbours(0, number / across), neighbours(1, number % across)))

            def element(at: Position) -> Scalar:
                channel, i, j = at
                terms = [
                    tall[i,] * wide[j,] * Load(x, (image, channel, rows[i,], columns[j,]))
                    for (rows, tall), (columns, wide) in corners
                ]
                return reduce(Scalar.__add__ if is_mean else maximum, [*terms, old[0][at]])

            return (number + 1).to(real) < samples, [build.compute(shape, element)], []

        start = filled(shape, 0 if is_mean else -math.inf, real)
        (total,), _ = loop_while(build, samples > 0, _MOST_SAMPLES, [start], add_sample)
        return build.compute(
            shape, lambda at: select(samples > 0, total[at] / samples if is_mean else total[at], 0)
        )


@operator()
class MaxRoiPool(RegionPool):
    def bins(self, node: Node) -> tuple[int, ...]:
        return tuple(node.get("pooled_shape"))

    def pool(
        self, node: Node, build: Builder, x: Tensor, image: Scalar, box: list[Scalar]
    ) -> Tensor:
        (_, channels, height, width), bins = x.shape, self.bins(node)
        box = [apply("copysign", apply("floor", abs(edge) + 0.5), edge) for edge in box]

        def coverage(axis: int) -> Tensor:
            size = maximum(box[axis + 2] - box[axis] + 1, 1) / bins[axis]

            def covers(at: Position) -> Scalar:
                number, place = (as_scalar(each, x.dtype) for each in at)
                first, end = apply("floor", number * size), apply("ceil", (number + 1) * size)
                return (first + box[axis] <= place) & (place < end + box[axis])

            return build.compute((bins[axis], x.shape[2 + axis]), covers)

        down, across = coverage(0), coverage(1)

        def over_rows(at: Position) -> Scalar:
            def term(row: Position) -> Scalar:
                return select(down[at[1], *row], Load(x, (image, at[0], *row, at[2])), -math.inf)

            return fold("max", (height,), term)

        def over_columns(at: Position) -> Scalar:
            def term(column: Position) -> Scalar:
                return select(across[at[2], *column], rows[*at[:2], *column], -math.inf)

            peak = fold("max", (width,), term)
            return select(peak.equals(-math.inf), 0, peak)

        rows = build.compute((channels, bins[0], width), over_rows)
        return build.compute((channels, *bins), over_columns)


@operator()
class DeformConv(Op):
    @staticmethod
    def windows(node: Node) -> list[SlidingWindow]:
        shape = shape_of(node.input(0), at_least=3)
        kernel = dims.static(shape_of(node.input(1), len(shape))[2:])
        if kernel is None:
            raise Undetermined
        return sliding_windows(node, shape[2:], kernel)

    def infer(self, node: Node) -> Types:
        windows, groups, parts = self.windows(node), node.get("group"), node.get("offset_group")
        (batch, channels, *_), (filters, depth, *_) = (shape_of(node.input(k)) for k in range(2))
        require(groups > 0 and parts > 0, "its numbers of groups must be positive")
        agree(node, channels, depth * groups, "the channels of its input and of its weights")
        agree(node, filters % groups + channels % parts, 0, "the channels in no group, and 0,")
        for window in windows:
            require_order(node, 1, window.size, "its input has no element to sample")
        taps, plane = math.prod(w.taps for w in windows), [w.outputs for w in windows]
        require_shape(node, node.input(2), (batch, parts * taps * len(windows), *plane))
        require_shape(node, node.optional(3), (filters,))
        require_shape(node, node.optional(4), (batch, parts * taps, *plane))
        return TensorType(node.input(0).dtype, (batch, filters, *plane))

    def lower(
        self,
        node: Node,
        build: Builder,
        x: Tensor,
        weights: Tensor,
        offsets: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensors:
        shape, groups = shape_of(node.outputs[0]), node.get("group")
        depth, each = dims.product(weights.shape[1:]), shape[1] // groups
        points = dims.product(shape[2:])
        samples = self._samples(node, build, build.addressable(widened(x)), offsets, mask)
        columns = views.reshape(build, samples, (shape[0], groups, depth, points))
        filters = views.reshape(build, widened(weights), (groups, each, depth))

        def element(at: Position) -> Scalar:
            image, group, row, point = at
            total = contract(
                (depth,), lambda k: (filters[group, row, *k], columns[image, group, *k, point])
            )
            return (total + widened(bias)[group * each + row,] if bias else total).to(x.dtype)

        return views.reshape(build, build.compute((shape[0], groups, each, points), element), shape)

    def _samples(
        self, node: Node, build: Builder, x: Tensor, offsets: Tensor, mask: Tensor | None
    ) -> Tensor:
        """What each tap reads, as [image, offset group, channel, *tap, *output]."""
        windows, parts, real = self.windows(node), node.get("offset_group"), x.dtype
        rank, lead, each = len(windows), (x.shape[0], parts), x.shape[1] // parts
        kernel, plane = tuple(w.taps for w in windows), tuple(w.outputs for w in windows)
        shifts = views.reshape(build, widened(offsets), (*lead, *kernel, rank, *plane))
        shape = (*lead, *kernel, *plane)
        scales = views.reshape(build, widened(mask), shape) if mask else filled(shape, 1, real)

        def coordinates(axis: int) -> Tensor:
            def element(at: Position) -> Scalar:
                taps, outputs, w = at[2 : 2 + rank], at[2 + rank :], windows[axis]
                plain = outputs[axis] * w.stride + taps[axis] * w.dilation - w.before
                return as_scalar(plain, real) + shifts[*at[:2], *taps, axis, *outputs]

            return build.compute(shape, element)

        exact = [coordinates(axis) for axis in range(rank)]

        def sample(at: Position) -> Scalar:
            point = (*at[:2], *at[3:])
            total: Scalar = Const(0, real)
            for corner in product(
                *(_linear_taps(e[point], w.size) for e, w in zip(exact, windows, strict=True))
            ):
                value: Scalar = Load(x, (at[0], at[1] * each + at[2], *(tap[0] for tap in corner)))
                for _, is_inside, weight in corner:
                    value = select(is_inside, value * weight, 0)
                total += value
            return total * scales[point]

        return build.compute((*lead, each, *kernel, *plane), sample)


def _linear_taps(exact: Scalar, size: Dim) -> list[tuple[Scalar, Scalar, Scalar]]:
    """On either side of a position: the place to read, whether it exists, and its weight."""
    low, end = apply("floor", exact), as_scalar(size, exact.dtype)
    sides = [(low, 1 - (exact - low)), (low + 1, exact - low)]
    return [(_clamped(at, size), (at >= 0) & (at < end), weight) for at, weight in sides]
