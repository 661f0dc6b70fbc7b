"""Bounds on the elements of a value, and on how far flushing denormals can move them.

A move that is below the rounding of a sum's own terms does not count. So adding an ordinary bias
or epsilon ends it, and so does clamping to one.
"""

import math
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array

TINY = 2.0**-126  # The least normal float32. Flushing one result moves it by less.
ROUNDING = 2.0**-25  # A term this much smaller than another is lost in their sum.
ORDINARY = 2.0**32  # The size of a signal that nothing in the model bounds.
_HUGE_FACTOR = 2.0**24  # An operator with a smaller gain leaves an ordinary signal ordinary.


class Magnitudes(NamedTuple):
    loss: float  # How far flushing can move an element. At 0, none is denormal.
    low: float
    high: float
    least: float = 0  # Of the sizes of the elements that are not zero.
    may_be_zero: bool = True
    is_proved: bool = True  # False if `low` and `high` rest on feeds being ordinary.

    @property
    def most(self) -> float:
        return max(-self.low, self.high)

    @property
    def floor(self) -> float:
        """The least size of any element."""
        return 0 if self.may_be_zero else self.least

    def hides(self, loss: float) -> bool:
        """Whether `loss` is below the rounding of each element."""
        return not self.loss and loss <= self.floor * ROUNDING

    def rounded(self) -> "Magnitudes":
        """These bounds for the result of arithmetic, which is flushed if it is denormal."""
        away = max(self.low, -self.high)
        least, may_be_zero = max(self.least, away), self.may_be_zero and away <= 0
        if least < TINY:
            return self._replace(loss=self.loss + TINY, least=0, may_be_zero=True)
        return self._replace(least=least, may_be_zero=may_be_zero)

    def tempered(self) -> "Magnitudes":
        """Worst cases would otherwise multiply from layer to layer, as real signals do not."""
        if self.is_proved or self.most > ORDINARY * _HUGE_FACTOR:
            return self
        low, high = max(self.low, -ORDINARY), min(self.high, ORDINARY)
        return self._replace(low=low, high=high) if low <= high else self


SIGNAL = Magnitudes(TINY, -ORDINARY, ORDINARY, is_proved=False)
WHOLE = Magnitudes(0, -ORDINARY, ORDINARY, 1, is_proved=False)
FLAG = Magnitudes(0, 0, 1, 1)


def times(left: float, right: float) -> float:
    """A product in which zero beats infinity."""
    return left * right if left and right else 0


def of_constant(array: Array) -> Magnitudes:
    if not array.size:
        return Magnitudes(0, 0, 0, math.inf)
    numbers = array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
    sizes = np.abs(numbers)
    least = float(sizes.min(where=sizes > 0, initial=math.inf))
    low = float(np.fmin.reduce(numbers, None, initial=math.inf))
    high = float(np.fmax.reduce(numbers, None, initial=-math.inf))
    return Magnitudes(0, min(low, high), max(low, high), least, not sizes.all()).rounded()


def either(*choices: Magnitudes) -> Magnitudes:
    losses, lows, highs, leasts, zeros, proofs = zip(*choices, strict=True)
    return Magnitudes(max(losses), min(lows), max(highs), min(leasts), any(zeros), all(proofs))


def negated(x: Magnitudes) -> Magnitudes:
    return x._replace(low=-x.high, high=-x.low)


def absolute(x: Magnitudes) -> Magnitudes:
    return x._replace(low=x.floor, high=x.most)


def _between(*ends: float) -> tuple[float, float]:
    return (-math.inf, math.inf) if any(map(math.isnan, ends)) else (min(ends), max(ends))


def added(x: Magnitudes, y: Magnitudes) -> Magnitudes:
    low, high = _between(x.low + y.low, x.high + y.high)
    loss = 0 if x.hides(y.loss) or y.hides(x.loss) else x.loss + y.loss
    least = max(x.floor, y.floor, min(x.least, y.least)) * ROUNDING
    return Magnitudes(loss, low, high, least, True, x.is_proved and y.is_proved).rounded()


def _scales(gate: Magnitudes, signal: Magnitudes) -> float:
    """The most by which `signal` multiplies what `gate` loses."""
    # What a gate or a weight loses is 1e-38 of its signal. Two signals may have any sizes.
    is_gate = gate.is_proved and gate.loss <= TINY and gate.most >= ROUNDING
    return signal.most if signal.is_proved or is_gate else math.inf


def multiplied(x: Magnitudes, y: Magnitudes) -> Magnitudes:
    low, high = _between(*(times(a, b) for a in (x.low, x.high) for b in (y.low, y.high)))
    loss = times(x.loss, _scales(x, y)) + times(y.loss, _scales(y, x))
    least, may_be_zero = times(x.least, y.least), x.may_be_zero or y.may_be_zero
    return Magnitudes(loss, low, high, least, may_be_zero, x.is_proved and y.is_proved).rounded()


def squared(x: Magnitudes) -> Magnitudes:
    """Only elements within a rounding of the loss have moved at all."""
    loss = 2 * x.loss * x.loss / ROUNDING
    return x._replace(loss=loss, low=0, high=x.most * x.most, least=x.least * x.least).rounded()


def root(x: Magnitudes) -> Magnitudes:
    """The root of a negative denormal is NaN, and of what is left after flushing, zero."""
    loss = math.inf if x.loss and x.low < 0 else math.sqrt(x.loss)
    low, high, least = (math.sqrt(max(each, 0)) for each in (x.low, x.high, x.least))
    return x._replace(loss=loss, low=low, high=high, least=least)


def inverted(x: Magnitudes) -> Magnitudes:
    """A divisor that is exactly zero gives no finite result, flushed or not."""
    if x.loss or not x.least:
        return Magnitudes(math.inf, -math.inf, math.inf)
    high, least = 1 / x.least, 1 / max(x.most, TINY)
    return Magnitudes(0, 0 if x.low >= 0 else -high, high, least * x.is_proved).rounded()


def divided(x: Magnitudes, y: Magnitudes) -> Magnitudes:
    """No reciprocal is formed, so none is flushed."""
    return multiplied(x, inverted(y)._replace(loss=times(y.loss, math.inf)))


def larger(x: Magnitudes, y: Magnitudes) -> Magnitudes:
    result = either(x, y)._replace(low=max(x.low, y.low))
    is_clamped = any(a.low > 0 and a.hides(b.loss) for a, b in ((x, y), (y, x)))
    return result._replace(loss=0).rounded() if is_clamped else result


def smaller(x: Magnitudes, y: Magnitudes) -> Magnitudes:
    return negated(larger(negated(x), negated(y)))


def summed(x: Magnitudes, count: float) -> Magnitudes:
    """The bounds on a sum of up to `count` terms, each of them within `x`."""
    low, high = min(x.low, times(x.low, count)), max(x.high, times(x.high, count))
    least = x.least if x.low >= 0 else x.least * ROUNDING
    return Magnitudes(times(x.loss, count), low, high, least, True, x.is_proved).rounded()
