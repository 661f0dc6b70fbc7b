"""STFT and Trilu: how exporters cut a signal into spectra, and attention into a band."""

from typing import Any

import numpy as np

from loopwise.graph import Array, Node, Shape, TensorType, dims
from loopwise.kernel.builder import Builder
from loopwise.kernel.scalar import Const, Scalar, as_scalar, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.kernel.views import reshape
from loopwise.ops.base import Arrays, AxisLabels, Op, Tensors, Types, Undetermined, operator
from loopwise.ops.fft import fourier
from loopwise.ops.labels import mixing, mixing_all_but_batch
from loopwise.ops.matmul import operand
from loopwise.ops.operands import fixed, int_list, require, require_order, require_shape, shape_of
from loopwise.ops.reduction import converted


def _signal_shape(node: Node) -> Shape:
    """PyTorch leaves out the last axis of a real signal."""
    shape = shape_of(node.input(0), at_least=2)
    return (*shape, 1) if len(shape) == 2 else shape_of(node.input(0), 3)


@operator("STFT")
class ShortTimeFourier(Op):
    static_operands = (1, 3)

    @staticmethod
    def framing(node: Node) -> tuple[int, int]:
        """The length of a frame, and the step from one to the next."""
        window, steps = node.optional(2), int_list(node, "", 1) or ()
        spanned = shape_of(window, 1) if window else _signal_shape(node)[1:2]
        lengths = int_list(node, "", 3) or dims.static(spanned)
        if lengths is None:
            raise Undetermined
        require(len(lengths) == len(steps) == 1, "its frame step and length must be numbers")
        require(lengths[0] > 0 and steps[0] > 0, "its frame step and length must be positive")
        require_shape(node, window, lengths)
        return lengths[0], steps[0]

    def infer(self, node: Node) -> Types:
        (batch, samples, parts), (length, step) = _signal_shape(node), self.framing(node)
        require_order(node, length, samples, "its signal is shorter than a frame")
        require_order(node, parts, 2, "its signal must be real or complex")
        bins = length // 2 + 1 if node.get("onesided") else length
        return TensorType(node.input(0).dtype, (batch, (samples - length) // step + 1, bins, 2))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing_all_but_batch(node)

    def lower(
        self, node: Node, build: Builder, x: Tensor, _: Tensor, window: Any = None, *__: Any
    ) -> Tensors:
        (length, step), shape, signal = (
            self.framing(node),
            shape_of(node.outputs[0]),
            reshape(build, operand(build, x), _signal_shape(node)),
        )
        bins, parts = fixed(shape[2]), fixed(signal.shape[2])

        def windowed(at: Position) -> Scalar:
            sample = signal[at[0], at[1] * step + at[2], at[3]]
            return sample * window[at[2:3]].to(signal.dtype) if window else sample

        frames = build.compute((*shape[:2], length, parts), windowed)
        return converted(build, fourier(build, frames, length, bins), x.dtype)


@operator()
class Trilu(Op):
    def infer(self, node: Node) -> Types:
        if (offset := node.optional(1)) and offset.shape is not None:
            require(dims.product(offset.shape) == 1, "its k must be one number")
        return TensorType(node.input(0).dtype, shape_of(node.input(0), at_least=2))

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [-2, -1])

    def evaluate(self, node: Node, x: Array, offset: Array | None = None) -> Arrays:
        above = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
        diagonal = 0 if offset is None else offset.item()
        kept = above >= diagonal if node.get("upper") else above <= diagonal
        return np.where(kept, x, np.zeros((), x.dtype))

    def lower(self, node: Node, build: Builder, x: Tensor, offset: Tensor | None = None) -> Tensors:
        def element(at: Position) -> Scalar:
            above, diagonal = (
                as_scalar(at[-1] - at[-2]),
                offset[(0,) * offset.rank] if offset else 0,
            )
            kept = above >= diagonal if node.get("upper") else above <= diagonal
            return select(kept, x[at], Const(0, x.dtype))

        return build.compute(x.shape, element)
