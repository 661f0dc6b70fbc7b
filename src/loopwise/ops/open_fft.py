"""The Fourier transform of a length that is known only at run time.

Bluestein's method makes it a convolution whose length is a power of two. That takes Pease's passes,
which all move data alike, so one loop serves every length. The bins stay in bit-reversed order
between the transform and its inverse.
"""

import math
from collections.abc import Callable, Sequence

from loopwise.graph import Dim, DType, Shape, dims
from loopwise.graph.types import FLOAT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.scalar import Const, Scalar, apply, as_scalar, minimum, select
from loopwise.kernel.tensors import Load, Position, Tensor

_MOST_BITS = 32  # Of the length.

Complex = tuple[Scalar, Scalar]
Planes = Sequence[Tensor]


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _root(steps: Scalar, period: Dim, dtype: DType) -> Complex:
    """`exp(2 pi i * steps / period)`. The angle is reduced before it is rounded."""
    turns = (steps % as_scalar(period)).to(FLOAT64) / as_scalar(period, FLOAT64)
    angle = ((turns - apply("round", turns)) * (2 * math.pi)).to(dtype)
    return apply("cos", angle), apply("sin", angle)


def _planes(build: Builder, shape: Shape, at: Callable[[Position], Complex]) -> Planes:
    """The real and the imaginary parts of a complex tensor."""
    return [build.compute(shape, lambda p: at(p)[0]), build.compute(shape, lambda p: at(p)[1])]


def _at(planes: Planes, *position: Dim) -> Complex:
    return planes[0][position], planes[1][position]


class _Passes:
    """Transforms of twice the least power of two that holds `length`, along the last axis."""

    def __init__(self, build: Builder, length: Dim, dtype: DType) -> None:
        flags = dims.bit_flags(dims.maximum(length - 1, 0), _MOST_BITS)
        power = 1 + dims.total(flag * (1 << bit) for bit, flag in enumerate(flags))
        self.build, self.count = build, 1 + dims.total(flags)
        self.half = dims.maximum(power, length)  # As one atom, it keeps addresses short.
        self.size = 2 * self.half
        roots = _planes(build, (self.half,), lambda at: _root(as_scalar(at[0]), self.size, dtype))
        self.roots = [build.addressable(plane) for plane in roots]

    def _twiddle(self, place: Dim, number: Dim, sign: int) -> Complex:
        index = as_scalar(place) >> as_scalar(number) << as_scalar(number)
        return Load(self.roots[0], (index,)), Load(self.roots[1], (index,)) * sign

    def forward(self, z: Planes) -> Planes:
        *batch, _ = shape = z[0].shape

        def step(number: Dim, old: Planes) -> tuple[list[Tensor], list[Tensor]]:
            def pair(at: Position) -> tuple[Complex, Complex]:
                a, b = (_at(old, *at[:-2], at[-2] + start) for start in (0, self.half))
                turned = _times((a[0] - b[0], a[1] - b[1]), self._twiddle(at[-2], number, -1))
                return (a[0] + b[0], a[1] + b[1]), turned

            return self._joined((*batch, self.half, 1), pair, -1, shape), []

        return self.build.loop(self.count, z, step)[0]

    def backward(self, z: Planes) -> Planes:
        """The inverse of `forward`, times the size."""
        *batch, _ = shape = z[0].shape

        def step(number: Dim, old: Planes) -> tuple[list[Tensor], list[Tensor]]:
            def pair(at: Position) -> tuple[Complex, Complex]:
                a, odd = (_at(old, *at[:-2], 2 * at[-1] + start) for start in (0, 1))
                b = _times(odd, self._twiddle(at[-1], self.count - 1 - number, 1))
                return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])

            return self._joined((*batch, 1, self.half), pair, -2, shape), []

        return self.build.loop(self.count, z, step)[0]

    def _joined(
        self, part: Shape, pair: Callable[[Position], Sequence[Complex]], axis: int, whole: Shape
    ) -> list[Tensor]:
        """The two results of each butterfly, side by side along `axis`."""
        sums = _planes(self.build, part, lambda at: pair(at)[0])
        differences = _planes(self.build, part, lambda at: pair(at)[1])
        return [
            views.reshape(self.build, views.concatenate(self.build, both, len(part) + axis), whole)
            for both in zip(sums, differences, strict=True)
        ]


def open_fourier(build: Builder, z: Tensor, length: Dim, bins: Dim, sign: int) -> Tensor:
    """As `fourier`, with the same layout. `z` has at most `length` samples."""
    *batch, samples, parts = z.shape
    passes, zero = _Passes(build, length, z.dtype), Const(0, z.dtype)

    def chirp(place: Scalar, turn: int) -> Complex:
        cosine, sine = _root(place * place, 2 * length, z.dtype)
        return cosine, sine * turn

    def response(at: Position) -> Complex:
        distance = minimum(as_scalar(at[0]), as_scalar(passes.size - at[0]))
        scale = select(distance < as_scalar(length), 1 / as_scalar(passes.size, z.dtype), zero)
        return _times(chirp(distance, -sign), (scale, zero))

    chirps = _planes(build, (length,), lambda at: chirp(as_scalar(at[0]), sign))

    def chirped(at: Position) -> Complex:
        return _times((z[*at, 0], z[*at, 1] if parts == 2 else zero), _at(chirps, at[-1]))

    margins = [(0, 0)] * len(batch) + [(0, passes.size - samples)]
    signal = _planes(build, (*batch, samples), chirped)
    spectrum = passes.forward([views.pad(build, plane, margins, zero) for plane in signal])
    gains = passes.forward(_planes(build, (passes.size,), response))

    def filtered(at: Position) -> Complex:
        return _times(_at(spectrum, *at), _at(gains, at[-1]))

    sums = passes.backward(_planes(build, spectrum[0].shape, filtered))

    def element(at: Position) -> Complex:
        real, imaginary = _times(_at(sums, *at[:-1]), _at(chirps, at[-2]))
        # A real signal's first and middle bins are kept real: noise would decide their phases.
        is_real = (as_scalar(2 * at[-2]) % as_scalar(length)).equals(0) & (parts == 1)
        return real + 0, select(is_real, zero, imaginary + 0)  # Never -0.

    return views.concatenate(build, _planes(build, (*batch, bins, 1), element), len(batch) + 1)
