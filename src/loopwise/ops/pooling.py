"""Operators that fold each window of a tensor."""

from loopwise.graph import Dim, DType, Node, TensorType, dims
from loopwise.graph.types import INT64
from loopwise.kernel.builder import Builder
from loopwise.kernel.reductions import fold
from loopwise.kernel.scalar import Const, Scalar, as_scalar, identity, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.labels import mixing_all_but_batch
from loopwise.ops.operands import shape_of
from loopwise.ops.reduction import widened
from loopwise.ops.windows import SlidingWindow, WindowReader, sliding_windows


class Pool(Op):
    @staticmethod
    def windows(node: Node) -> list[SlidingWindow]:
        shape = shape_of(node.input(0), at_least=3)
        return sliding_windows(node, shape[2:], node.get("kernel_shape"))

    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [node.input(0).dtype, INT64]

    def infer(self, node: Node) -> Types:
        shape = (*shape_of(node.input(0))[:2], *(window.outputs for window in self.windows(node)))
        return [TensorType(dtype, shape) for dtype in self.result_dtypes(node)]

    def axis_labels(self, node: Node) -> AxisLabels | None:
        """MaxPool's indices count through the batch too."""
        return None if any(y.uses for y in node.outputs[1:]) else mixing_all_but_batch(node)


def fold_window(reader: WindowReader, op: str, at: Position) -> Scalar:
    return fold(op, reader.extents, lambda steps: reader.read(at[0], at[1], at[2:], steps))


@operator()
class MaxPool(Pool):
    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        shape = shape_of(node.outputs[0])
        reader = WindowReader(build, x, self.windows(node), identity("max", x.dtype))
        peaks = build.compute(shape, lambda at: fold_window(reader, "max", at))
        if len(node.outputs) == 1:
            return peaks

        def candidate(at: Position, steps: Position) -> Scalar:
            sources = reader.sources(at[2:], steps)
            value = reader.read(at[0], at[1], at[2:], steps)
            wins = value.equals(peaks[at]) | value.is_nan()
            for source, size in zip(sources, x.shape[2:], strict=True):
                wins &= (as_scalar(source) >= 0) & (as_scalar(source) < as_scalar(size))
            flat = dims.flat_index((*at[:2], *sources), x.shape)
            return select(wins, as_scalar(flat), identity("min", INT64))

        def index(at: Position) -> Scalar:
            flat = fold("min", reader.extents, lambda steps: candidate(at, steps))
            return _in_column_order(flat, x) if node.get("storage_order") else flat

        return [peaks, build.compute(shape, index)]


def _in_column_order(flat: Scalar, x: Tensor) -> Scalar:
    """A row-major index with the spatial axes reversed."""
    spatial = x.shape[2:]
    result = flat - flat % as_scalar(dims.product(spatial))
    for size, old, new in zip(
        spatial, dims.row_major(spatial), dims.row_major(spatial[::-1])[::-1], strict=True
    ):
        result += flat / as_scalar(old) % as_scalar(size) * as_scalar(new)
    return result


@operator()
class AveragePool(Pool):
    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        shape, windows, wide = shape_of(node.outputs[0]), self.windows(node), widened(x)
        reader = WindowReader(build, wide, windows, Const(0, wide.dtype))
        with_padding = bool(node.get("count_include_pad"))

        def count(at: Position) -> Scalar:
            pairs = zip(windows, at, strict=True)
            taps = dims.product(_taps_inside(*pair, with_padding) for pair in pairs)
            return as_scalar(taps, wide.dtype)

        counts = build.compute(shape[2:], count)
        return build.compute(
            shape, lambda at: (fold_window(reader, "add", at) / counts[at[2:]]).to(x.dtype)
        )


def _taps_inside(window: SlidingWindow, output: Dim, with_padding: bool) -> Dim:
    low, high = (-window.before, window.size + window.after) if with_padding else (0, window.size)
    start = output * window.stride - window.before
    first = dims.maximum(dims.ceil_div(low - start, window.dilation), 0)
    return dims.minimum(dims.ceil_div(high - start, window.dilation), window.taps) - first
