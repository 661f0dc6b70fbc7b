"""Keeps each output of Winograd's method to its own window.

The method mixes all the inputs of a tile, so its rounding errors follow the loudest of them. That
does no harm if all are about equally loud, and if each filter listens to every channel and tap.
The weights are judged while compiling, and each tile of the input in every run.
"""

from collections.abc import Callable, Sequence

import numpy as np

from loopwise.graph import Array, Shape, dims
from loopwise.graph.types import FLOAT32
from loopwise.kernel.builder import Builder, constant
from loopwise.kernel.reductions import contract, fold
from loopwise.kernel.scalar import Scalar, as_scalar, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.windows import Window

_WIDEST_RANGE = 8  # Of the loudest position of a tile over its quietest.
_SHORT_BITS = 12  # Weights of so few bits are counts, whose sums people expect to be exact.

# What a filter must give to each channel and to each tap, relative to the usual weight there.
_FAINTEST_CHANNEL = 2.0**-10
_FAINTEST_TAP = 2.0**-5

# With gains in this range, a denormal sample is heard, and one that is not too loud cannot
# overflow in a transform.
_GAINS = (2.0**-36, 2.0**24)
_TOO_LOUD = 2.0**74
_PADDING = -1.0  # In place of a loudness.


def channel_gains(weights: Array, windows: Sequence[Window]) -> Array | None:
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
    if (np.ldexp(filters, _SHORT_BITS) % 1 == 0).all((1, 2)).any():
        return None

    power = np.square(filters, dtype=float)
    power /= power.mean((1, 2), keepdims=True)
    usual = power.mean((0, 2))
    power = power[:, usual > 0] / usual[usual > 0, None]
    power /= power.mean((1, 2), keepdims=True)
    if power.mean(2).min() < _FAINTEST_CHANNEL**2 or power.mean(1).min() < _FAINTEST_TAP**2:
        return None
    gains: Array = (np.sqrt(usual / usual.max()) * _GAINS[1]).clip(*_GAINS)
    return gains.astype(FLOAT32)


def loudness(build: Builder, padded: Tensor, gains: Array, windows: Sequence[Window]) -> Tensor:
    """[batch, position, ...]: the magnitude of the input, summed over its channels."""
    table = constant(gains)

    def element(at: Position) -> Scalar:
        total = contract(gains.shape, lambda k: (abs(padded[at[0], *k, *at[1:]]), table[k]))
        for position, window in zip(at[1:], windows, strict=True):
            for margin in (position - window.before, window.before + window.size - 1 - position):
                if not dims.at_most(0, margin):
                    total = select(as_scalar(margin) < 0, _PADDING, total)
        return total

    return build.compute((padded.shape[0], *padded.shape[2:]), element)


def is_uneven(extents: Shape, level: Callable[[Position], Scalar]) -> Scalar:
    """Whether a tile must be summed the plain way. `level` gives the loudness of its positions."""

    def unless_padding(at: Position) -> Scalar:
        value = level(at)
        return select(value < 0, np.inf, value)

    loudest, quietest = fold("max", extents, level), fold("min", extents, unless_padding)
    return ~((loudest <= quietest * _WIDEST_RANGE) & (loudest < _TOO_LOUD))
