"""Resize, one axis at a time: each output is a weighted sum of the inputs around a coordinate.

PyTorch and ONNX Runtime compute coordinates in float32. Where that shows, so does loopwise:

| the scale | nearest | linear and cubic |
| --- | --- | --- |
| is rounded, see `scales.py` | float32 | float32 |
| stands for a simple fraction | exact | float32 while that is within the bound, then exact |
| comes from `sizes` | exact, unless both agree on another | as above if simple, else float32 |

Interpolation under `align_corners`, which no stream has, is always in float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import and_
from typing import Any

import numpy as np

from loopwise.graph import Dim, DType, Node, TensorType, dims
from loopwise.graph.types import FLOAT32, FLOAT64, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.reductions import fold
from loopwise.kernel.scalar import Const, Scalar, apply, as_scalar, maximum, minimum, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.kernel.views import replaced
from loopwise.ops.base import Op, Tensors, Types, Undetermined, operator
from loopwise.ops.operands import axis_indexes, dim_list, require, shape_of, unknown_shape
from loopwise.ops.scales import exact_ratio, rounded_size

_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    ),
}
_SCALING = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
_TIE = 1e-9  # Coordinates are ratios of sizes; this close to a tie, they are on it.
_SINGLE_TIE = 1e-6  # The same in float32, for ties between two neighbours.
# Below this, a float32 coordinate is off by at most 3e-5. Beyond, it would leave the bound of 1e-4
# around the exact result, which is the one that a stream gives.
_SINGLE_REACH = 1024
_GROUP = 960  # Given sizes have a simple ratio if this many inputs make whole outputs.


@dataclass(frozen=True, slots=True)
class Stretch:
    """How one axis is resized."""

    axis: int
    size: Dim
    outputs: Dim
    scale: Fraction | int | None  # None: the ratio of the two sizes, which is not known yet.
    region: tuple[float, float]
    is_rounded: bool = False  # The scale is a float32 that no simple fraction can replace.

    @property
    def is_idle(self) -> bool:
        return (self.outputs, self.scale, self.region) == (self.size, 1, (0, 1))


def _transformation(node: Node) -> str:
    return str(node.get("coordinate_transformation_mode", "asymmetric"))


@operator("Resize", "Upsample")
class Resize(Op):
    static_operands = (1, 2, 3)

    @staticmethod
    def stretches(node: Node) -> list[Stretch]:
        shape = shape_of(node.input(0))
        axes = axis_indexes(node.get("axes", range(len(shape))), len(shape))
        is_old = node.version < 11
        scales: Any = dim_list(node, "scales", 1 if is_old else 2)
        targets = None if is_old else dim_list(node, "sizes", 3)
        require(len(targets or scales or ()) == len(axes), "it needs a scale or size for each axis")
        region: Any = (0.0,) * len(axes) + (1.0,) * len(axes)
        if _transformation(node) == "tf_crop_and_resize":
            region = dim_list(node, "roi", 1) or region
            require(len(region) == 2 * len(axes), "its roi needs two numbers for each axis")
        sizes = [shape[axis] for axis in axes]
        rounded: Sequence[bool] = [False] * len(axes)
        if targets:
            targets, scales = _fit_sizes(node, sizes, targets)
        else:
            fits = [_fit_scale(node, *pair) for pair in zip(sizes, scales, strict=True)]
            targets, scales, rounded = zip(*fits, strict=True) if fits else ((), (), ())
        require(all(a != 0 or b == 0 for a, b in zip(sizes, targets, strict=True)), "it is empty")
        return [
            Stretch(
                axis, sizes[i], targets[i], scales[i], tuple(region[i :: len(axes)]), rounded[i]
            )
            for i, axis in enumerate(axes)
        ]

    def infer(self, node: Node) -> Types:
        for name, choices in _CHOICES.items():
            require(node.get(name, choices[0]) in choices, f'it has no {name} "{node.get(name)}"')
        x = node.input(0)
        shape = shape_of(x)
        try:
            for stretch in self.stretches(node):
                shape = replaced(shape, stretch.axis, stretch.outputs)
        except Undetermined:
            shape = unknown_shape(len(shape))
        return TensorType(x.dtype, shape)

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Any) -> Tensors:
        y, stretches = x, self.stretches(node)
        growth = [stretch.outputs - stretch.size for stretch in stretches]
        if _may_copy(node) and all(change == 0 for change in growth):
            return x
        samplers = [
            _Sampler(node, build, stretch, growth) for stretch in stretches if not stretch.is_idle
        ]
        for sampler in samplers:
            y = sampler.nearest(y) if node.get("mode") == "nearest" else sampler.interpolate(y)

        def element(at: Position) -> Scalar:
            value = y[at]
            if x.dtype.kind != "f" and value.dtype.kind == "f":
                limits = np.iinfo(x.dtype)
                value = minimum(maximum(apply("round", value), limits.min), limits.max)
            for sampler in samplers if _transformation(node) == "tf_crop_and_resize" else ():
                is_outside = sampler.is_outside(at[sampler.stretch.axis])
                value = select(is_outside, node.get("extrapolation_value"), value)
            return value.to(x.dtype)

        needs_pass = y.dtype != x.dtype or _transformation(node) == "tf_crop_and_resize"
        return build.compute(y.shape, element) if needs_pass else y


def _may_copy(node: Node) -> bool:
    """Whether a result with the shape of the input is the input, whatever the scales are."""
    return _transformation(node) != "tf_crop_and_resize"


def has_sizes(node: Node) -> bool:
    """Whether the scales follow from given sizes."""
    return node.version >= 11 and bool(dim_list(node, "sizes", 3))


def is_simple(ratio: Fraction) -> bool:
    """Whether given sizes of this ratio are interpolated at exact coordinates, however long."""
    return _GROUP % ratio.denominator == 0 or ratio.numerator == 1


def _fit_scale(node: Node, size: Dim, scale: float | Dim) -> tuple[Dim, Fraction | None, bool]:
    """The new size, the scale to compute with, and whether that is a rounded one."""
    if isinstance(scale, dims.Expr):  # A whole number, at run time.
        if not node.context.at_most(1, scale):
            raise Undetermined
        return size * scale, None, False
    require(0 < scale < math.inf, "its scales must be positive")
    ratio = exact_ratio(Fraction(scale), interpolates=node.get("mode") != "nearest")
    if ratio is None:
        return rounded_size(node.context, size, Fraction(scale)), Fraction(scale), True
    return size * ratio.numerator // ratio.denominator, ratio, False


def _fit_sizes(
    node: Node, sizes: list[Dim], targets: tuple[Dim, ...]
) -> tuple[tuple[Dim, ...], list[Fraction | None]]:
    scales: list[Fraction | None] = []
    for size, target in zip(sizes, targets, strict=True):
        whole = target // size if size != 0 else 1
        if isinstance(whole, int) and whole * size == target:
            scales.append(Fraction(whole))
        else:
            is_static = isinstance(size, int) and isinstance(target, int) and size > 0
            scales.append(Fraction(target, size) if is_static else None)  # type: ignore[arg-type]
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return targets, scales
    static = dims.static(sizes)
    if static is None or None in scales:
        raise Undetermined
    scale = (min if policy == "not_larger" else max)(scale or Fraction(0) for scale in scales)
    return tuple(int(scale * size + Fraction(1, 2)) for size in static), [scale] * len(sizes)


class _Sampler:
    def __init__(self, node: Node, build: Builder, stretch: Stretch, growth: list[Dim]) -> None:
        self.node, self.build, self.stretch = node, build, stretch
        self.growth = growth  # Of every axis that the node names.
        self.last = as_scalar(stretch.size - 1, FLOAT64)

    def _ratio(self, dtype: DType) -> tuple[Scalar, Scalar]:
        """The scale's numerator and denominator."""
        stretch, scale = self.stretch, self.stretch.scale
        if scale is None:
            return as_scalar(stretch.outputs, dtype), as_scalar(stretch.size, dtype)
        return Const(float(scale.numerator), dtype), Const(float(scale.denominator), dtype)

    def _placed(self, output: Dim, dtype: DType, unscale: Callable[[Scalar], Scalar]) -> Scalar:
        """Where in the input an output lies, computed in `dtype`. `unscale` undoes the scale."""
        stretch = self.stretch
        at, size, outputs = (as_scalar(n, dtype) for n in (output, stretch.size, stretch.outputs))
        last = size - 1
        match _transformation(self.node):
            case "asymmetric":
                place = unscale(at)
            case "tf_half_pixel_for_nn":
                place = unscale(at + 0.5)
            case "pytorch_half_pixel":
                place = select(outputs > 1, unscale(at + 0.5) - 0.5, 0)
            case "half_pixel_symmetric":
                place = unscale(at + 0.5) - 0.5 + (size - unscale(outputs)) / 2
            case "align_corners":
                place = select(outputs > 1, at * last / (outputs - 1), 0)
            case "tf_crop_and_resize":
                start, end = (Const(edge, dtype) for edge in stretch.region)
                offset = at * (end - start) * last / (outputs - 1)
                return start * last + select(outputs > 1, offset, (end - start) * last / 2)
            case _:
                place = unscale(at + 0.5) - 0.5
        return self._unless_copied(at, place)

    def _unless_copied(self, at: Scalar, place: Scalar) -> Scalar:
        is_copy = reduce(and_, (as_scalar(change).equals(0) for change in self.growth))
        return select(is_copy, at, place)

    def _exact(self, output: Dim) -> Scalar:
        numerator, denominator = self._ratio(FLOAT64)
        return self._placed(output, FLOAT64, lambda x: x * denominator / numerator)

    def _divided(self, output: Dim) -> Scalar:
        """The coordinate in ONNX Runtime, which divides by the scale in float32."""
        numerator, denominator = self._ratio(FLOAT64)
        scale = (numerator / denominator).to(FLOAT32)
        if _transformation(self.node) != "half_pixel_symmetric":
            return self._placed(output, FLOAT32, lambda x: x / scale).to(FLOAT64)
        # Here only the offset and the result are rounded.
        size, outputs = (as_scalar(n, FLOAT32) for n in (self.stretch.size, self.stretch.outputs))
        offset = (size / 2 * (1 - outputs / (scale * size))).to(FLOAT64)
        at = as_scalar(output, FLOAT64)
        place = offset + (at + 0.5) / scale.to(FLOAT64) - 0.5
        return self._unless_copied(at, place.to(FLOAT32).to(FLOAT64))

    def _multiplied(self, output: Dim) -> Scalar:
        """The coordinate in PyTorch and TensorFlow, which multiply by its inverse in float32."""
        numerator, denominator = self._ratio(FLOAT64)
        step = (denominator / numerator).to(FLOAT32)
        return self._placed(output, FLOAT32, lambda x: x * step).to(FLOAT64)

    def coordinate(self, output: Dim) -> Scalar:
        """Where in the input an interpolated output lies."""
        if self.stretch.is_rounded or _transformation(self.node) == "align_corners":
            return self._divided(output)
        exact = self._exact(output)
        is_single = exact < _SINGLE_REACH
        if has_sizes(self.node):
            size, outputs = as_scalar(self.stretch.size), as_scalar(self.stretch.outputs)
            is_single |= ~((outputs * _GROUP % size).equals(0) | (size % outputs).equals(0))
        return select(is_single, self._divided(output), exact)

    def is_outside(self, output: Dim) -> Scalar:
        at = self._exact(output)
        return (at < -_TIE) | (at > self.last + _TIE)

    def _nearest_source(self, output: Dim, rounding: str) -> Scalar:
        def pick(place: Scalar, whole_tie: float, half_tie: float) -> Scalar:
            match rounding:
                case "floor":
                    return apply("floor", place + whole_tie)
                case "ceil":
                    return apply("ceil", place - whole_tie)
                case "round_prefer_ceil":
                    return apply("floor", place + (0.5 + half_tie))
            return apply("ceil", place - (0.5 + half_tie))

        divided = pick(self._divided(output), 0, _SINGLE_TIE)
        if self.stretch.is_rounded:
            return divided
        exact = pick(self._exact(output), _TIE, _TIE)
        if not has_sizes(self.node) or _transformation(self.node) not in _SCALING:
            return exact
        return select(divided.equals(pick(self._multiplied(output), 0, 0)), divided, exact)

    def _clamped(self, position: Scalar) -> Scalar:
        return maximum(minimum(position.to(INT64), as_scalar(self.stretch.size - 1)), 0)

    def nearest(self, x: Tensor) -> Tensor:
        axis, scale = self.stretch.axis, self.stretch.scale
        shape = replaced(x.shape, axis, self.stretch.outputs)
        rounding = self.node.get("nearest_mode", "floor" if (scale or 1) >= 1 else "ceil")
        kind = _transformation(self.node)
        repeats = (kind, rounding) == ("asymmetric", "floor") or (
            kind == "half_pixel" and rounding.startswith("round")
        )
        if repeats and scale and scale % 1 == 0:
            times = int(scale)
            return views.reindex(
                self.build, x, shape, lambda at: replaced(at, axis, at[axis] // times)
            )
        sources = self.build.compute(
            (self.stretch.outputs,), lambda at: self._clamped(self._nearest_source(at[0], rounding))
        )
        table = self.build.addressable(x)
        return self.build.compute(
            shape, lambda at: Load(table, (*at[:axis], sources[at[axis],], *at[axis + 1 :]))
        )

    def interpolate(self, x: Tensor) -> Tensor:
        axis, build = self.stretch.axis, self.build
        dtype = FLOAT64 if x.dtype == FLOAT64 or x.dtype.name == "int32" else FLOAT32
        squeeze = 1.0  # An antialiasing filter is wider by the inverse of this.
        if self.node.get("antialias"):
            if self.stretch.scale is None:
                raise Undetermined
            squeeze = float(min(self.stretch.scale, 1))
        radius = math.ceil((2 if self.node.get("mode") == "cubic" else 1) / squeeze)
        taps = (self.stretch.outputs, 2 * radius)

        def source(at: Position) -> Scalar:
            return apply("floor", self.coordinate(at[0])) + as_scalar(at[1] + 1 - radius, FLOAT64)

        def raw_weight(at: Position) -> Scalar:
            place = self.coordinate(at[0])
            weight = self._filter(abs(source(at) - place) * squeeze)
            if radius == 1:  # Both taps are then the edge, and halves of it sum without rounding.
                weight = select((place < 0) | (place >= self.last), 0.5, weight)
            if self.node.get("exclude_outside"):
                return select((source(at) < 0) | (source(at) > self.last), 0, weight)
            return weight

        raw = build.compute(taps, raw_weight)
        sums = build.compute(taps[:1], lambda at: fold("add", taps[1:], lambda k: raw[*at, *k]))
        weights = build.compute(taps, lambda at: (raw[at] / sums[at[:1]]).to(dtype))
        sources = build.compute(taps, lambda at: self._clamped(source(at)))
        table = build.addressable(x)

        def term(at: Position, tap: Dim) -> Scalar:
            value = Load(table, (*at[:axis], sources[at[axis], tap], *at[axis + 1 :]))
            return value.to(dtype) * weights[at[axis], tap]

        shape = replaced(x.shape, axis, self.stretch.outputs)
        return build.compute(shape, lambda at: fold("add", taps[1:], lambda k: term(at, k[0])))

    def _filter(self, distance: Scalar) -> Scalar:
        if self.node.get("mode") == "linear":
            return maximum(1 - distance, 0)
        a = self.node.get("cubic_coeff_a")
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
        return select(distance <= 1, near, select(distance < 2, far, 0))
