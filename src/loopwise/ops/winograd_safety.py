"""Keeps each output of Winograd's method to its own window.

The method mixes all the inputs of a tile, so its rounding errors follow the loudest of them. That
does no harm if each window is about as loud, and if each filter listens to every channel and tap.
The weights are judged while compiling, and each tile of the input in every run.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add, mul

import numpy as np

from loopwise.graph import Array, Shape, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel.builder import Builder, constant
from loopwise.kernel.reductions import contract, fold
from loopwise.kernel.scalar import Scalar, as_scalar, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.windows import SlidingWindow

_PATCH = 3  # Neighbouring taps along each axis. Every window holds such a patch.
_WIDEST_RANGE = 8  # Of the loudest position of a tile over the mean of its quietest patch.
_SHORT_BITS = 12  # Weights of so few bits are counts, whose sums people expect to be exact.

# What a filter must give to each channel and to each tap, relative to the usual weight there.
_FAINTEST_CHANNEL = 2.0**-10
_FAINTEST_TAP = 2.0**-4

# With gains in this range, a denormal sample is heard, and one that is not too loud cannot
# overflow in a transform.
_GAINS = (2.0**-36, 2.0**24)
_TOO_LOUD = 2.0**74


def channel_gains(weights: Array, windows: Sequence[SlidingWindow]) -> Array | None:
    """How much each input channel counts towards the outputs. None if the method is unsafe."""
    for window in windows:
        reach = (window.taps - 1) * window.dilation
        if not (dims.at_most(window.before, reach) and dims.at_most(window.after, reach)):
            return None  # Some window holds nothing but padding.
    filters = weights.reshape(*weights.shape[:2], -1)
    peaks = abs(filters).max((1, 2))
    if not np.isfinite(peaks).all() or not peaks.any():
        return None
    # Scaled by a power of two, so that each filter peaks just below 1.
    filters = np.ldexp(filters, -np.frexp(peaks)[1][:, None, None])[peaks > 0]
    units = filters * 2**_SHORT_BITS
    if (units == np.rint(units)).all((1, 2)).any():
        return None

    # NumPy's means are slow along an axis as short as the taps, and `einsum` is not.
    power = np.square(filters, dtype=float)
    by_channel = np.einsum("fct->fc", power)
    usual = (by_channel / by_channel.mean(1, keepdims=True)).mean(0)
    evening = np.divide(1, usual, np.zeros_like(usual), where=usual > 0)
    channels, taps = (by_channel * evening)[:, usual > 0], np.einsum("fct,c->ft", power, evening)
    for shares, faintest in ((channels, _FAINTEST_CHANNEL), (taps, _FAINTEST_TAP)):
        if (shares / shares.mean(1, keepdims=True)).min() < faintest**2:
            return None
    gains: Array = (np.sqrt(usual / usual.max()) * _GAINS[1]).clip(*_GAINS)
    return gains.astype(FLOAT32)


def uneven_tiles(
    build: Builder,
    padded: Tensor,
    gains: Array,
    windows: Sequence[SlidingWindow],
    places: Shape,
    spans: Sequence[int],
    source: Callable[[Position, Position], Position],
) -> Tensor:
    """[batch, place, ...]: whether the tile there must be summed the plain way.

    A tile mixes `spans` positions of `padded`. `source` locates one, given the place and its step.
    """
    table, patch = constant(gains), tuple(min(window.taps, _PATCH) for window in windows)
    loudness = build.compute(
        (padded.shape[0], *padded.shape[2:]),
        lambda at: contract(gains.shape, lambda k: (abs(padded[at[0], *k, *at[1:]]), table[k])),
    )
    means = _patch_means(build, loudness, windows, patch)
    patches = tuple(span - size + 1 for span, size in zip(spans, patch, strict=True))

    def is_uneven(at: Position) -> Scalar:
        loudest = fold("max", tuple(spans), lambda k: loudness[at[0], *source(at[1:], k)])
        quietest = fold("min", patches, lambda k: means[at[0], *source(at[1:], k)])
        return ~((loudest <= quietest * _WIDEST_RANGE) & (loudest < _TOO_LOUD))

    return build.compute((padded.shape[0], *places), is_uneven)


def _patch_means(
    build: Builder, loudness: Tensor, windows: Sequence[SlidingWindow], patch: Sequence[int]
) -> Tensor:
    """The mean of the patch that starts at each position, without its padding, or else infinity."""
    counts = [
        build.compute((length - (size - 1) * window.dilation,), partial(_unpadded, window, size))
        for length, window, size in zip(loudness.shape[1:], windows, patch, strict=True)
    ]

    def mean(at: Position) -> Scalar:
        def term(steps: Position) -> Scalar:
            moves = zip(at[1:], steps, windows, strict=True)
            return loudness[at[0], *(first + step * w.dilation for first, step, w in moves)]

        count = reduce(mul, (each[first,] for each, first in zip(counts, at[1:], strict=True)))
        return select(count > 0, fold("add", tuple(patch), term) / count, np.inf)

    return build.compute((loudness.shape[0], *(each.shape[0] for each in counts)), mean)


def _unpadded(window: SlidingWindow, size: int, at: Position) -> Scalar:
    """How many of `size` taps, from the position `at` on, meet the input itself."""
    places = (as_scalar(at[0] + step * window.dilation - window.before) for step in range(size))
    return reduce(add, (((n >= 0) & (n < as_scalar(window.size))).to(FLOAT32) for n in places))
