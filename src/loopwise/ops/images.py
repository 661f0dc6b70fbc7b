"""Operators that rearrange or resample the spatial axes of [batch, channel, ...]."""

from itertools import product

from loopwise.graph import Dim, Node, Shape, TensorType, dims
from loopwise.graph.types import FLOAT32, FLOAT64, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.scalar import Const, Scalar, apply, as_scalar, maximum, minimum, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.labels import mixing_all_but_batch
from loopwise.ops.operands import agree, dim_list, int_list, require, require_order, shape_of
from loopwise.ops.reduction import converted, widened
from loopwise.ops.windows import SlidingWindow, sliding_windows

_FARTHEST = 1 << 40  # Sampling positions are cut off here, so that index arithmetic cannot wrap.
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _quotient(node: Node, size: Dim, divisor: int, what: str) -> Dim:
    agree(node, size % divisor, 0, f"the rest of {what} over {divisor}, and 0,")
    return size // divisor


@operator("DepthToSpace", "SpaceToDepth")
class BlockShuffle(Op):
    def infer(self, node: Node) -> Types:
        (batch, channels, *plane), block = shape_of(node.input(0), 4), node.get("blocksize")
        require(block > 0, "its block size must be positive")
        require(node.get("mode", "DCR") in ("DCR", "CRD"), "its mode must be DCR or CRD")
        if node.op_type == "DepthToSpace":
            channels = _quotient(node, channels, block * block, "its channels")
            plane = [size * block for size in plane]
        else:
            channels *= block * block
            plane = [_quotient(node, size, block, "its height or width") for size in plane]
        return TensorType(node.input(0).dtype, (batch, channels, *plane))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing_all_but_batch(node)

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        shape, block = shape_of(node.outputs[0]), node.get("blocksize")
        to_space = node.op_type == "DepthToSpace"
        deep, flat = (x.shape, shape) if to_space else (shape, x.shape)
        sizes = {"n": deep[0], "c": flat[1], "h": deep[2], "w": deep[3], "i": block, "j": block}
        depth, space = "nijchw" if node.get("mode", "DCR") == "DCR" else "ncijhw", "nchiwj"
        old, new = (depth, space) if to_space else (space, depth)
        blocks = views.reshape(build, x, tuple(sizes[axis] for axis in old))
        return views.reshape(build, views.transpose(build, blocks, [*map(old.index, new)]), shape)


@operator()
class Col2Im(Op):
    static_operands = (1, 2)

    @staticmethod
    def windows(node: Node) -> list[SlidingWindow]:
        return sliding_windows(node, dim_list(node, "", 1) or (), int_list(node, "", 2) or ())

    def infer(self, node: Node) -> Types:
        (batch, rows, columns), windows = shape_of(node.input(0), 3), self.windows(node)
        taps = 1
        for window in windows:
            require_order(node, 1, window.outputs, "its block is larger than its image")
            taps *= window.taps
        agree(node, columns, dims.product(w.outputs for w in windows), "its columns and blocks")
        channels = _quotient(node, rows, taps, "its rows")
        return TensorType(node.input(0).dtype, (batch, channels, *(w.size for w in windows)))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing_all_but_batch(node)

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Tensor) -> Tensors:
        windows, lead, wide = self.windows(node), shape_of(node.outputs[0])[:2], widened(x)
        shape: Shape = (*lead, *(w.taps for w in windows), *(w.outputs for w in windows))
        blocks = views.reshape(build, wide, shape)
        sums = build.scratch(wide.dtype, (*lead, *(w.before + w.size + w.after for w in windows)))
        build.write(sums, filled(sums.shape, 0, wide.dtype), final=False)

        def update(at: Position) -> tuple[Load, Scalar]:
            triples = zip(windows, at[2:], at[2 + len(windows) :], strict=False)
            place = (tap * w.dilation + block * w.stride for w, tap, block in triples)
            target = Load(sums, (*at[:2], *place))
            return target, apply("max" if x.dtype.kind == "b" else "add", target, blocks[at])

        build.scatter(shape, update)
        image: Tensor = sums
        for axis, window in enumerate(windows, 2):
            image = views.cut(build, image, axis, window.before, window.size)
        return converted(build, image, x.dtype)


def _cubic(distance: Scalar) -> Scalar:
    """Keys' kernel with a = -0.75, for a distance of at most 2."""
    near = (distance * 1.25 - 2.25) * distance * distance + 1
    far = ((distance * -0.75 + 3.75) * distance - 6) * distance + 3
    return select(distance <= 1, near, far)


def _padded_place(node: Node, place: Scalar, size: Dim) -> Scalar:
    """Where a place beyond the edge reads from, or -1 if it reads a zero."""
    last, mode = as_scalar(size - 1), node.get("padding_mode")
    if mode == "zeros":
        return select((place < 0) | (place > last), -1, place)
    if mode == "border":
        return minimum(maximum(place, 0), last)
    repeated = 0 if node.get("align_corners") else 1  # Whether the mirror shows the edge twice.
    period = maximum((last + repeated) * 2, 1)
    phase = select(place < 0, -place - repeated, place) % period
    return minimum(phase, period - repeated - phase)


def _taps(
    node: Node, build: Builder, coordinates: Tensor, size: Dim
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the place and the weight of each element that a sample is mixed from."""
    count, shape = _TAPS[node.get("mode")], coordinates.shape

    def position(at: Position) -> Scalar:
        shifted = coordinates[at] + 1
        if node.get("align_corners"):
            return shifted / 2 * as_scalar(size - 1, shifted.dtype)
        return (shifted * as_scalar(size, shifted.dtype) - 1) / 2

    exact = build.compute(shape, position)

    def tap(offset: int) -> tuple[Tensor, Tensor]:
        def place(at: Position) -> Scalar:
            nearby = apply("round" if count == 1 else "floor", exact[at])
            bounded = minimum(select(nearby > -_FARTHEST, nearby, -_FARTHEST), _FARTHEST)
            return _padded_place(node, bounded.to(INT64) + offset, size)

        def weight(at: Position) -> Scalar:
            distance = abs(exact[at] - apply("floor", exact[at]) - offset)
            return _cubic(distance) if count == 4 else 1 - distance

        return build.compute(shape, place), build.compute(shape, weight)

    return [tap(offset - (count - 1) // 2) for offset in range(count)]


@operator()
class GridSample(Op):
    def infer(self, node: Node) -> Types:
        shape = shape_of(node.input(0), at_least=3)
        batch, *points, depth = shape_of(node.input(1), len(shape))
        require(node.get("mode") in _TAPS, f'it has no mode "{node.get("mode")}"')
        padding = node.get("padding_mode")
        require(padding in ("zeros", "border", "reflection"), f'it has no padding "{padding}"')
        agree(node, depth, len(points), "the number of its coordinates and of its spatial axes")
        for size in shape[2:]:
            require_order(node, 1, size, "its input has no element to sample")
        batch = agree(node, batch, shape[0], "the batch sizes of its input and its grid")
        return TensorType(node.input(0).dtype, (batch, shape[1], *points))

    def lower(self, node: Node, build: Builder, x: Tensor, grid: Tensor) -> Tensors:
        table, grid = build.addressable(x), widened(grid)
        axes = [
            _taps(
                node, build, views.pick(build, grid, x.rank - 1, x.rank - 1 - axis), x.shape[axis]
            )
            for axis in range(2, x.rank)
        ]
        real = FLOAT32 if x.dtype.kind == "f" and x.dtype != FLOAT64 else FLOAT64

        def element(at: Position) -> Scalar:
            point = (at[0], *at[2:])
            total: Scalar = Const(0, real)
            for corner in product(*axes):
                places = [place[point] for place, _ in corner]
                value: Scalar = Load(table, (*at[:2], *(maximum(place, 0) for place in places)))
                for place in places if node.get("padding_mode") == "zeros" else ():
                    value = select(place < 0, 0, value)
                if node.get("mode") == "nearest":
                    return value
                value = value.to(real)
                for _, weight in corner:
                    value *= weight[point].to(real)
                total += value
            return total.to(x.dtype)

        return build.compute(shape_of(node.outputs[0]), element)
