"""Convolution and transposed convolution. Both are contractions over a padded input."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array, Dim, Node, Shape, TensorType, dims
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled, view
from loopwise.kernel.reductions import contract, fold
from loopwise.kernel.scalar import Const, Scalar, sum_type
from loopwise.kernel.tensors import Position, Tensor
from loopwise.kernel.views import replaced
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, Undetermined, operator
from loopwise.ops.fourier_bases import analyse, find_basis, synthesise
from loopwise.ops.labels import mixing_all_but_batch
from loopwise.ops.matmul import operand
from loopwise.ops.operands import agree, require, require_shape, shape_of, unknown_shape
from loopwise.ops.reduction import if_stable
from loopwise.ops.rounded_products import halved, rounded_factors
from loopwise.ops.windows import (
    SlidingWindow,
    WindowReader,
    padding_mode,
    per_axis,
    share_padding,
    sliding_windows,
)
from loopwise.ops.winograd import convolve_by_tiles
from loopwise.ops.words import Factors

_MOST_FOLDED_WORK = 1 << 28  # Multiply-adds. NumPy takes a good part of a second for so many.


def convolution_shapes(node: Node, weights_slot: int = 1) -> tuple[Shape, tuple[int, ...]]:
    """The shapes of the input and of the weights."""
    weights = dims.static(shape_of(node.input(weights_slot), at_least=3))
    if weights is None:
        raise Undetermined
    x, groups = node.input(0), node.get("group")
    require(groups > 0 and weights[0] % groups == 0, f"{groups} groups do not fit its weights")
    require(
        node.get("kernel_shape", weights[2:]) == weights[2:], "kernel_shape is not its weights'"
    )
    return unknown_shape(len(weights)) if x.shape is None else shape_of(x, len(weights)), weights


def _with_bias(build: Builder, y: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    def element(at: Position) -> Scalar:
        return (y[at] + bias[at[1:2]].to(y.dtype) if bias else y[at]).to(like.dtype)

    return build.compute(y.shape, element)


def convolve(
    build: Builder, factors: Factors, windows: Sequence[SlidingWindow], groups: int = 1
) -> Tensor:
    """A convolution by the plain sum."""
    x, weights, product = factors
    reader = WindowReader(build, x, windows, Const(0, x.dtype))
    filters, depth = weights.shape[:2]

    def element(at: Position) -> Scalar:
        batch, channel, outputs = at[0], at[1], at[2:]
        first = channel // (filters // groups) * depth if groups > 1 else 0
        return contract(
            (*reader.extents, depth),
            lambda k: (
                reader.read(batch, first + k[-1], outputs, k[:-1]),
                weights[channel, k[-1], *reader.taps(k[:-1])],
            ),
            product,
        )

    return build.compute((x.shape[0], filters, *(w.outputs for w in windows)), element)


def _rounded(
    build: Builder, x: Tensor, weights: Tensor, channels: int, positions: Shape, groups: int
) -> Factors:
    """The factors of a convolution, whose weights have the input's channels on axis `channels`."""
    if groups > 1:
        return Factors(x, halved(build, weights))
    uses = dims.product(replaced(weights.shape, channels)), x.shape[0] * dims.product(positions)
    return rounded_factors(build, (x, weights), (1, channels), uses)


def _convolve_by_fft(
    build: Builder, x: Tensor, weights: Tensor, windows: Sequence[SlidingWindow]
) -> Tensor | None:
    """The samples of a frame lie along one axis: that of the channels, or one of the taps."""
    reader = WindowReader(build, x, windows, Const(0, x.dtype))
    sizes = (weights.shape[1], *reader.extents)
    axis = _long_axis(weights.shape[1:])
    if axis is None or sizes != weights.shape[1:]:
        return None
    basis = find_basis(build, views.reshape(build, weights, (weights.shape[0], sizes[axis])))
    if basis is None:
        return None

    def sample(at: Position) -> Scalar:
        channel, *steps = replaced((0,) * len(sizes), axis, at[-1])
        return reader.read(at[0], channel, at[1:-1], tuple(steps))

    shape = (reader.padded.shape[0], *(w.outputs for w in reader.windows), sizes[axis])
    spectra = analyse(build, view(shape, sample), basis)
    return views.transpose(build, spectra, (0, len(sizes), *range(1, len(sizes))))


def _long_axis(sizes: Shape) -> int | None:
    long = [axis for axis, size in enumerate(sizes) if size != 1]
    return long[0] if len(long) == 1 else None


@operator()
class Conv(Op):
    @staticmethod
    def windows(node: Node) -> list[SlidingWindow]:
        shape, weights = convolution_shapes(node)
        return sliding_windows(node, shape[2:], weights[2:])

    def infer(self, node: Node) -> Types:
        shape, weights = convolution_shapes(node)
        agree(node, shape[1], weights[1] * node.get("group"), "its input's and weights' channels")
        require_shape(node, node.optional(2), weights[:1])
        spatial = (window.outputs for window in self.windows(node))
        return TensorType(node.input(0).dtype, (shape[0], weights[0], *spatial))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing_all_but_batch(node)

    def evaluate(self, node: Node, x: Array, weights: Array, bias: Array | None = None) -> Arrays:
        windows, shape = self.windows(node), dims.static(node.outputs[0].shape) or ()
        batch, groups = shape[0], node.get("group")

        def compute(x: Array, weights: Array, *biases: Array) -> Array:
            padded = np.pad(
                x, [(0, 0), (0, 0), *(dims.static((w.before, w.after)) or () for w in windows)]
            )
            y = np.zeros(shape, x.dtype)
            for taps in np.ndindex(weights.shape[2:]):
                cuts = (
                    slice(t * w.dilation, None, w.stride)
                    for t, w in zip(taps, windows, strict=True)
                )
                seen = padded[:, :, *cuts][:, :, *map(slice, shape[2:])]
                matrices = weights[:, :, *taps].reshape(groups, -1, weights.shape[1])
                y += (matrices @ seen.reshape(batch, groups, weights.shape[1], -1)).reshape(shape)
            return sum((each.reshape(-1, *[1] * len(windows)) for each in biases), y)

        is_quick = 0 < math.prod(shape) * weights[:1].size <= _MOST_FOLDED_WORK
        is_quick &= all(dims.at_most(w.before + w.after, w.size) for w in windows)
        return if_stable(compute, x, weights, *[] if bias is None else [bias]) if is_quick else None

    def lower(
        self, node: Node, build: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Tensors:
        source, filters = operand(build, x), operand(build, weights)
        windows, groups = self.windows(node), node.get("group")
        tiles = build.methods.tiles.get(node)
        y = tiles and convolve_by_tiles(build, source, filters, windows, tiles)
        if not y and groups == 1:
            y = _convolve_by_fft(build, source, filters, windows)
        if not y:
            factors = _rounded(build, source, filters, 1, tuple(w.outputs for w in windows), groups)
            y = convolve(build, factors, windows, groups)
        return _with_bias(build, y, bias, x)


class Spread(NamedTuple):
    """Input `i` adds to the outputs `i * stride + tap * dilation - before`."""

    outputs: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim


@operator()
class ConvTranspose(Op):
    @staticmethod
    def spreads(node: Node) -> list[Spread]:
        shape, weights = convolution_shapes(node)
        rank, mode = len(shape) - 2, padding_mode(node)
        pads = per_axis(node, "pads", 2 * rank, 0) if mode == "NOTSET" else (0,) * (2 * rank)
        strides, dilations = (per_axis(node, name, rank, 1) for name in ("strides", "dilations"))
        extra = per_axis(node, "output_padding", rank, 0)
        wanted = node.get("output_shape", ())[-rank:]
        require(len(wanted) in (0, rank) and all(weights[2:]), "its shapes do not fit its input")
        spreads = []
        for axis, (size, taps, stride) in enumerate(
            zip(shape[2:], weights[2:], strides, strict=True)
        ):
            whole = (size - 1) * stride + (taps - 1) * dilations[axis] + 1 + extra[axis]
            before: Dim = pads[axis]
            outputs = whole - before - pads[axis + rank]
            if wanted or mode.startswith("SAME"):
                outputs = wanted[axis] if wanted else size * stride
                before = share_padding(mode, dims.maximum(whole - outputs, 0))[0]
            spreads.append(Spread(outputs, taps, stride, dilations[axis], before))
        return spreads

    def infer(self, node: Node) -> Types:
        shape, weights = convolution_shapes(node)
        channels = weights[1] * node.get("group")
        agree(node, shape[1], weights[0], "its input's and weights' channels")
        require_shape(node, node.optional(2), (channels,))
        spatial = (spread.outputs for spread in self.spreads(node))
        return TensorType(node.input(0).dtype, (shape[0], channels, *spatial))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing_all_but_batch(node)

    def lower(
        self, node: Node, build: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Tensors:
        source, spreads = operand(build, x), self.spreads(node)
        if node.get("group") == 1 and (y := _spread_by_fft(build, source, weights, spreads)):
            return _with_bias(build, y, bias, x)
        for axis, spread in enumerate(spreads):
            if spread.stride > 1 and spread.dilation > 1:
                source = _interleave_zeros(build, source, axis + 2, spread.stride)
                spreads[axis] = spread._replace(stride=1)
        groups = node.get("group")
        factors = _rounded(build, source, operand(build, weights), 0, source.shape[2:], groups)
        return _with_bias(build, _Polyphase(build, factors, spreads, groups).result(), bias, x)


def _spread_by_fft(
    build: Builder, x: Tensor, weights: Tensor, spreads: list[Spread]
) -> Tensor | None:
    """An inverse transform of each frame, and then the sum of the frames where they overlap."""
    if len(spreads) != 1 or weights.shape[1] != 1 or spreads[0].dilation != 1:
        return None
    (outputs, taps, stride, _, before), (batch, _, count) = spreads[0], x.shape
    basis = find_basis(build, views.pick(build, weights, 1, 0), is_inverse=True)
    if basis is None:
        return None
    frames = synthesise(build, views.transpose(build, x, (0, 2, 1)), basis)
    rounds, first = -(-taps // stride), before // stride
    hops = (before + outputs - 1) // stride + 1
    margins = [(0, 0), (rounds - 1, dims.maximum(hops - count, 0)), (0, -taps % stride)]
    padded = views.pad(build, frames, margins, Const(0, x.dtype))

    def sample(at: Position) -> Scalar:
        last = first + at[1] + rounds - 1
        return fold("add", (rounds,), lambda k: padded[at[0], last - k[0], k[0] * stride + at[2]])

    sums = build.compute((batch, hops - first, stride), sample)
    signal = views.reshape(build, sums, (batch, 1, (hops - first) * stride))
    return views.cut(build, signal, 2, before % stride, outputs)


def _interleave_zeros(build: Builder, x: Tensor, axis: int, stride: int) -> Tensor:
    columns = views.reshape(build, x, replaced(x.shape, axis, x.shape[axis], 1))
    margins = [(0, stride - 1 if each == axis + 1 else 0) for each in range(columns.rank)]
    padded = views.pad(build, columns, margins, Const(0, x.dtype))
    return views.reshape(build, padded, replaced(x.shape, axis, x.shape[axis] * stride))


class _Polyphase:
    """A transposed convolution without its zeros.

    Position `frame * stride + phase` of the uncropped result meets only the taps `phase`,
    `phase + stride`, ..., so each phase is an ordinary convolution. Phases with equally many taps
    are one contraction, over the axes [batch, channel, frame, phase, frame, phase, ...].
    """

    def __init__(
        self, build: Builder, factors: Factors, spreads: list[Spread], groups: int
    ) -> None:
        x, self.weights, self.product = factors
        self.build, self.x = build, x
        self.spreads, self.groups = spreads, groups
        self.windows = []
        for size, (outputs, taps, stride, dilation, before) in zip(
            x.shape[2:], spreads, strict=True
        ):
            first, rounds = before // stride, -(-taps // stride)
            frames = (before + outputs - 1) // stride + 1 - first
            lead = (rounds - 1) * dilation - first
            self.windows.append(SlidingWindow(size, frames, rounds, 1, dilation, lead, 0))
        self.reader = WindowReader(build, x, self.windows, Const(0, x.dtype))

    def result(self) -> Tensor:
        y = self._joined([])
        sizes = (w.outputs * s.stride for w, s in zip(self.windows, self.spreads, strict=True))
        y = views.reshape(self.build, y, (*y.shape[:2], *sizes))
        for axis, spread in enumerate(self.spreads):
            y = views.cut(self.build, y, axis + 2, spread.before % spread.stride, spread.outputs)
        return y

    def _joined(self, chosen: list[range]) -> Tensor:
        if len(chosen) == len(self.spreads):
            return self._contraction(chosen)
        spread = self.spreads[len(chosen)]
        fuller = spread.taps % spread.stride
        runs = [phases for phases in (range(fuller), range(fuller, spread.stride)) if phases]
        parts = [self._joined([*chosen, phases]) for phases in runs]
        return views.concatenate(self.build, parts, 3 + 2 * len(chosen))

    def _contraction(self, chosen: list[range]) -> Tensor:
        depth, filters = self.weights.shape[0] // self.groups, self.weights.shape[1]
        shape: Shape = (self.x.shape[0], filters * self.groups)
        steps = []  # For each axis, the reader's steps at which these phases have a tap.
        for phases, spread, window in zip(chosen, self.spreads, self.windows, strict=True):
            shape += (window.outputs, len(phases))
            missing = window.taps - len(range(phases[0], spread.taps, spread.stride))
            steps.append(range(max(missing - window.live_taps[0], 0), len(window.live_taps)))
        if not all(steps):
            return filled(shape, 0, sum_type(self.product, self.x.dtype))

        def factors(at: Position, k: Position) -> tuple[Scalar, Scalar]:
            group = at[1] // filters if self.groups > 1 else 0
            channel = group * depth + k[-1]
            moved = tuple(step + run[0] for step, run in zip(k[:-1], steps, strict=True))
            taps = (
                (window.taps - 1 - tap) * spread.stride + phase + phases[0]
                for tap, phase, phases, spread, window in zip(
                    self.reader.taps(moved),
                    at[3::2],
                    chosen,
                    self.spreads,
                    self.windows,
                    strict=True,
                )
            )
            return (
                self.reader.read(at[0], channel, at[2::2], moved),
                self.weights[channel, at[1] - group * filters, *taps],
            )

        extents = (*map(len, steps), depth)
        return self.build.compute(
            shape, lambda at: contract(extents, lambda k: factors(at, k), self.product)
        )
