"""The fast Fourier transform, as a few contractions with small tables."""

import numpy as np

from loopwise.graph import Array, Dim, DType
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, constant, view
from loopwise.kernel.reductions import contract
from loopwise.kernel.scalar import Const, Scalar, as_scalar, select
from loopwise.kernel.tensors import Position, Tensor

_LONGEST_DENSE = 64  # Up to this length, a transform is one product with its basis.
_LARGEST_PRIME = 512
_FIRST_RADIX = 16  # Later passes run along the results of the first, so these should fill a vector.
_LATER_RADIX = 8


def _as_matrices(numbers: Array, parts: Dim, dtype: DType) -> Tensor:
    """Complex factors as [..., part of the operand, part of the product]."""
    products = numbers[..., None] * np.array([1, 1j] if parts == 2 else [1])
    return constant(np.stack([products.real, products.imag], -1).astype(dtype))


def times(build: Builder, z: Tensor, numbers: Array) -> Tensor:
    """[..., sample, part] times a complex constant for each sample."""
    table = _as_matrices(numbers, z.shape[-1], z.dtype)

    def element(at: Position) -> Scalar:
        def term(part: int) -> Scalar:
            return z[*at[:-1], part] * table[at[-2], part, at[-1]]

        return term(0) + term(1) if z.shape[-1] == 2 else term(0)

    return build.compute((*z.shape[:-1], 2), element)


def roots(steps: Array, length: int, sign: int = -1) -> Array:
    """`exp(sign * 2 pi i * steps / length)`, with exact zeros on the axes."""
    numbers = np.exp(sign * 2j * np.pi * (steps % length) / length)
    return np.asarray(np.where(4 * steps % length == 0, numbers.round(), numbers))


def radices(length: int) -> list[int]:
    """The factors of `length`, one for each pass."""
    if length <= _LONGEST_DENSE:
        return [length]
    factors: list[int] = []
    while length > 1:
        most = _LATER_RADIX if factors else _FIRST_RADIX
        candidates = (*range(most, 1, -1), *range(most + 1, length + 1))
        factors.append(next(n for n in candidates if length % n == 0))
        length //= factors[-1]
    return [factors[0], *sorted(factors[1:])]  # The last pass often needs only half its results.


def fourier(build: Builder, z: Tensor, length: int, bins: int, sign: int = -1) -> Tensor:
    """The first `bins` of the transform of [..., sample, part], padded with zeros to `length`.

    Between passes, the data is [..., part, offset, bin]: the transforms so far of the samples
    `offset`, `offset + rest`, ... Each pass joins several of them, and leaves its bins in order.
    """
    *batch, samples, parts = z.shape
    assert isinstance(samples, int)
    factors = radices(length)
    if max(factors) > _LARGEST_PRIME:
        return _by_convolution(build, z, length, bins, sign)
    rest, depth = length, len(batch)
    margins = [(0, 0)] * depth + [(0, -samples % (length // factors[0])), (0, 0)]
    padded = views.pad(build, z, margins, Const(0, z.dtype))
    data = view((*batch, parts, padded.shape[-2], 1), lambda at: padded[*at[:-3], at[-2], at[-3]])
    for radix in factors:
        rest //= radix
        data = _butterflies(build, data, radix, rest, bins if rest == 1 else length, sign)
    return view((*batch, bins, 2), lambda at: data[*at[:depth], at[-1], 0, at[-2]])


def _butterflies(
    build: Builder, data: Tensor, radix: int, rest: int, bins: int, sign: int
) -> Tensor:
    *batch, parts, offsets, known = data.shape
    assert isinstance(offsets, int)
    assert isinstance(known, int)
    rows, terms = min(radix, -(-bins // known)), offsets // rest
    steps = np.arange(rows * known).reshape(rows, known, 1) * np.arange(terms)
    table = _as_matrices(roots(steps, known * radix, sign), parts, data.dtype)

    def element(at: Position) -> Scalar:
        *leading, part, offset, row, column = at
        return contract(
            (parts, terms),
            lambda k: (
                data[*leading, k[0], k[1] * rest + offset, column],
                table[row, column, k[1], k[0], part],
            ),
        )

    joined = build.compute((*batch, 2, rest, rows, known), element)
    return views.reshape(build, joined, (*batch, 2, rest, rows * known))


def _by_convolution(build: Builder, z: Tensor, length: int, bins: int, sign: int) -> Tensor:
    """Bluestein: a transform of any length is a convolution, which may have a power of two."""
    size = 1 << (2 * length - 2).bit_length()
    chirp = roots(np.arange(length) ** 2, 2 * length, sign)
    response = np.concatenate([chirp, np.zeros(size + 1 - 2 * length), chirp[:0:-1]]).conj()
    spectrum = fourier(build, times(build, z, chirp), size, size)
    filtered = times(build, spectrum, np.fft.fft(response) / size)
    result = times(build, fourier(build, filtered, size, bins, 1), chirp[:bins])

    def of_real_signal(at: Position) -> Scalar:
        """An element whose first and middle bins are kept real: noise would decide their phases."""
        is_real = as_scalar(2 * at[-2] % length) < 1
        return select(is_real & (as_scalar(at[-1]) > 0), 0, result[at] + 0)  # Never -0.

    return result if z.shape[-1] == 2 else build.compute(result.shape, of_real_signal)
