"""Resize, one axis at a time: each output is a weighted sum of the inputs around a coordinate."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from loopwise.graph import Dim, Node, TensorType, dims
from loopwise.graph.types import FLOAT32, FLOAT64, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.reductions import fold
from loopwise.kernel.scalar import Const, Scalar, apply, as_scalar, maximum, minimum, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.kernel.views import replaced
from loopwise.ops.base import Op, Tensors, Types, Undetermined, operator
from loopwise.ops.operands import axis_indexes, dim_list, require, shape_of, unknown_shape

_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    ),
}
_TIE = 1e-9  # Coordinates are ratios of sizes; this close to a tie, they are on it.


@dataclass(frozen=True, slots=True)
class Stretch:
    """How one axis is resized."""

    axis: int
    size: Dim
    outputs: Dim
    scale: float | None  # None: the ratio of the two sizes, which is not known yet.
    region: tuple[float, float]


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
        if targets:
            targets, scales = _fit_sizes(node, sizes, targets)
        elif any(isinstance(scale, dims.Expr) for scale in scales):
            raise Undetermined
        else:
            require(all(0 < scale < math.inf for scale in scales), "its scales must be positive")
            targets = tuple(map(_scaled_size, sizes, scales))
        require(all(a != 0 or b == 0 for a, b in zip(sizes, targets, strict=True)), "it is empty")
        return [
            Stretch(axis, sizes[i], targets[i], scales[i], (region[i], region[i + len(axes)]))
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
        y = x
        samplers = [
            _Sampler(node, build, stretch)
            for stretch in self.stretches(node)
            if (stretch.outputs, stretch.scale, stretch.region) != (stretch.size, 1, (0, 1))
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


def _scaled_size(size: Dim, scale: float) -> Dim:
    ratio = Fraction(scale)
    if ratio.denominator <= 64:
        return size * ratio.numerator // ratio.denominator
    if not isinstance(size, int):
        raise Undetermined
    return int(np.float32(size) * np.float32(scale))


def _fit_sizes(
    node: Node, sizes: list[Dim], targets: tuple[Dim, ...]
) -> tuple[tuple[Dim, ...], list[float | None]]:
    scales: list[float | None] = []
    for size, target in zip(sizes, targets, strict=True):
        whole = target // size if size != 0 else 1
        if isinstance(whole, int) and whole * size == target:
            scales.append(whole)
        else:
            is_static = isinstance(size, int) and isinstance(target, int) and size > 0
            scales.append(target / size if is_static else None)  # type: ignore[operator]
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return targets, scales
    static = dims.static(sizes)
    if static is None or None in scales:
        raise Undetermined
    scale = (min if policy == "not_larger" else max)(scale or 0.0 for scale in scales)
    return tuple(int(scale * size + 0.5) for size in static), [scale] * len(sizes)


class _Sampler:
    def __init__(self, node: Node, build: Builder, stretch: Stretch) -> None:
        self.node, self.build, self.stretch = node, build, stretch
        self.last = as_scalar(stretch.size - 1, FLOAT64)

    def coordinate(self, output: Dim) -> Scalar:
        """Where in the input an output lies."""
        stretch, kind = self.stretch, _transformation(self.node)
        at, size, outputs = (as_scalar(n, FLOAT64) for n in (output, stretch.size, stretch.outputs))
        scale = outputs / size if stretch.scale is None else Const(stretch.scale, FLOAT64)
        centred = (at + 0.5) / scale - 0.5
        fraction = select(outputs > 1, at * self.last / (outputs - 1), 0)
        match kind:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "pytorch_half_pixel":
                return select(outputs > 1, centred, 0)
            case "half_pixel_symmetric":
                return centred + (size - outputs / scale) / 2
            case "align_corners":
                return fraction
            case "tf_crop_and_resize":
                start, end = stretch.region
                offset = select(outputs > 1, fraction, self.last / 2)
                return self.last * start + offset * (end - start)
        return centred

    def is_outside(self, output: Dim) -> Scalar:
        at = self.coordinate(output)
        return (at < -_TIE) | (at > self.last + _TIE)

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
        lift = {"floor": _TIE, "ceil": 1 - _TIE, "round_prefer_ceil": 0.5 + _TIE}.get(
            rounding, 0.5 - _TIE
        )
        sources = self.build.compute(
            (self.stretch.outputs,),
            lambda at: self._clamped(apply("floor", self.coordinate(at[0]) + lift)),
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
            squeeze = min(self.stretch.scale, 1)
        radius = math.ceil((2 if self.node.get("mode") == "cubic" else 1) / squeeze)
        taps = (self.stretch.outputs, 2 * radius)

        def source(at: Position) -> Scalar:
            return apply("floor", self.coordinate(at[0])) + as_scalar(at[1] + 1 - radius, FLOAT64)

        def raw_weight(at: Position) -> Scalar:
            weight = self._filter(abs(source(at) - self.coordinate(at[0])) * squeeze)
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
