"""Finds a windowed Fourier basis in the weights of a product, and takes an FFT in its place.

Exporters write a short-time transform, and its inverse, as a Conv, a ConvTranspose or a MatMul.
A basis counts only if it is one to within the rounding of its weights.
"""

from collections.abc import Iterator
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, constant, filled, view
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.reductions import contract
from loopwise.kernel.scalar import Const, Scalar
from loopwise.kernel.tensors import Position, Tensor, fresh_axes, loop_symbols
from loopwise.ops.fft import fourier, radices, roots

_SHORTEST = 128
_LEAST_GAIN = 2
_ROUNDING = 2.0**-23  # Of a row, relative to its size.
_MOST_ODD_ROWS = 4  # The sines of no frequency and of the highest are often rounding noise.
_SAMPLED_ROWS = 12


class _Form(NamedTuple):
    """Which waves the rows are, and where in their period the first column lies."""

    length: int
    offset: int
    first_bin: int
    parts: tuple[int, ...]  # 0 for a block of cosines, 1 for one of sines.
    is_interleaved: bool

    def waves(self, rows: Array, count: int, samples: int) -> Array:
        bins, blocks = self.place(rows, count)
        numbers = roots(np.outer(bins, self.offset + np.arange(samples)), self.length)
        return np.where(np.array(self.parts)[blocks, None], numbers.imag, numbers.real)

    def place(self, rows: Array, count: int) -> tuple[Array, Array]:
        """The bin and the block of each of `rows`, out of `count`."""
        if self.is_interleaved:
            return self.first_bin + rows // 2, rows % 2
        bins = count // len(self.parts)
        return self.first_bin + rows % bins, rows // bins


class Basis(NamedTuple):
    """`weights[row, sample] == scales[row] * window[sample] * wave`, but in the odd rows."""

    form: _Form
    weights: Array
    scales: Array
    window: Array
    is_odd: Array


def find_basis(build: Builder, matrix: Tensor, is_inverse: bool = False) -> Basis | None:
    """`matrix` has a row for each wave."""
    count, samples = dims.static(matrix.shape) or (0, 0)
    if not build.methods.allows_fft or min(2 * count, samples) < _SHORTEST:
        return None
    axes = loop_symbols(fresh_axes(matrix.shape))
    if matrix.dtype != FLOAT32 or not is_constant(matrix[axes], axes):
        return None
    if not _is_narrowband(tabulate(matrix[count // 5, axes[1]], axes[1:])):
        return None
    weights = tabulate(matrix[axes], axes)
    few = np.linspace(2, count - 3, _SAMPLED_ROWS).astype(int) | np.arange(_SAMPLED_ROWS) % 2
    for form in _forms(count, samples):
        if _fit(weights[few], form.waves(few, count, samples))[2].sum() <= 1:
            scales, window, is_odd = _fit(weights, form.waves(np.arange(count), count, samples))
            # An inverse sums over the rows, so those that are mere noise count for nothing.
            is_lost = abs(weights[is_odd]).max(initial=0) > _ROUNDING**1.5 * abs(weights).max()
            if is_odd.sum() <= _MOST_ODD_ROWS and not (is_inverse and is_lost):
                return Basis(form, weights, np.where(is_odd, 0, scales), window, is_odd)
    return None


def _is_narrowband(row: Array) -> bool:
    """A quick test that learned weights fail."""
    power = np.sort(abs(np.fft.rfft(np.nan_to_num(row).astype(float))) ** 2)
    return bool(power[-8:].sum() > 0.9 * power.sum())


def _forms(count: int, samples: int) -> Iterator[_Form]:
    pairs = [(parts, mixed) for parts in ((0, 1), (1, 0)) for mixed in (False, True)]
    for parts, is_interleaved in [((0,), False), ((1,), False), *pairs * (count % 2 == 0)]:
        bins = count // len(parts)
        lengths = {samples, bins, 2 * bins - 2, 2 * bins, 1 << (samples - 1).bit_length()}
        for length, first_bin in product(sorted(lengths), (0, 1)):
            work = 3 * length * sum(radices(length))
            if length >= max(samples, first_bin + bins) and count * samples > _LEAST_GAIN * work:
                for offset in {0, (length - samples) // 2}:
                    yield _Form(length, offset, first_bin, parts, is_interleaved)


def _fit(weights: Array, waves: Array) -> tuple[Array, Array, Array]:
    """Scales and a window by alternating least squares, and the rows that they do not explain."""
    with np.errstate(all="ignore"):
        products, squares = weights * waves, waves**2
        window = np.sqrt(_ratio((weights.astype(float) ** 2).sum(0), squares.sum(0)))
        for _ in range(8):
            scales = _ratio(products @ window, squares @ window**2)
            window = _ratio(scales @ products, scales**2 @ squares)
        # Most scales are then 1 or -1, and need no product.
        typical = np.median(abs(scales))
        scales, window = (scales / typical).round(6), window * typical
        errors = np.linalg.norm(weights - scales[:, None] * window * waves, axis=1)
        sizes = np.linalg.norm(weights.astype(float), axis=1)
    return scales, window, ~(errors <= _ROUNDING * sizes)


def _ratio(above: Array, below: Array) -> Array:
    return np.where(below > 0, above / below, 0)


def _table(numbers: Array) -> Tensor:
    return constant(numbers.astype(FLOAT32))


def _shifted(build: Builder, z: Tensor, first: int) -> Tensor:
    margins = [(first if axis == z.rank - 2 else 0, 0) for axis in range(z.rank)]
    return views.pad(build, z, margins, Const(0, z.dtype))


def analyse(build: Builder, frames: Tensor, basis: Basis) -> Tensor:
    """[..., sample] times the basis, which gives [..., row]."""
    form, (count, samples), batch = basis.form, basis.weights.shape, frames.shape[:-1]
    bins, window, scales = count // len(form.parts), _table(basis.window), _table(basis.scales)
    weighted = build.compute((*batch, samples, 1), lambda at: frames[at[:-1]] * window[at[-2:-1]])
    shifted = _shifted(build, weighted, form.offset)
    spectrum = fourier(build, shifted, form.length, form.first_bin + bins)

    def waves(first: int, size: int) -> Tensor:
        def element(at: Position) -> Scalar:
            row = first + at[-1]
            index, block = (row // 2, row % 2) if form.is_interleaved else (row % bins, row // bins)
            part = 1 - block if form.parts[0] else block
            return spectrum[*at[:-1], form.first_bin + index, part] * scales[row,]

        return build.compute((*batch, size), element)

    def plain(first: int, size: int) -> Tensor:
        table = _table(basis.weights[first : first + size])
        return build.compute(
            (*batch, size),
            lambda at: contract((samples,), lambda k: (frames[*at[:-1], *k], table[at[-1], *k])),
        )

    blocks = np.zeros(count) if form.is_interleaved else np.arange(count) // bins
    runs = groupby(range(count), lambda row: (basis.is_odd[row], blocks[row]))
    parts = [
        (plain if is_odd else waves)(next(rows), 1 + len(list(rows))) for (is_odd, _), rows in runs
    ]
    return views.concatenate(build, parts, len(batch))


def synthesise(build: Builder, rows: Tensor, basis: Basis) -> Tensor:
    """[..., row] times the transposed basis, which gives [..., sample]."""
    form, (count, samples), batch = basis.form, basis.weights.shape, rows.shape[:-1]
    bins, window, scales = count // len(form.parts), _table(basis.window), _table(basis.scales)

    def part(wanted: int) -> Tensor:
        if wanted not in form.parts:
            return filled((*batch, bins, 1), 0, FLOAT32)
        block = form.parts.index(wanted)

        def element(at: Position) -> Scalar:
            row = 2 * at[-2] + block if form.is_interleaved else block * bins + at[-2]
            return rows[*at[:-2], row] * scales[row,]

        return build.compute((*batch, bins, 1), element)

    spectrum = views.concatenate(build, [part(0), part(1)], len(batch) + 1)
    shifted = _shifted(build, spectrum, form.first_bin)
    signal = fourier(build, shifted, form.length, form.offset + samples, sign=1)
    real = view((*batch, samples), lambda at: signal[*at[:-1], form.offset + at[-1], 0])
    return build.compute(real.shape, lambda at: real[at] * window[at[-1:]])
