"""How far a model's outputs lie from the original's: the RMS error relative to the RMS."""

from collections.abc import Sequence

import numpy as np

from loopwise.errors import FeedError, UnsupportedError
from loopwise.graph import Array
from loopwise.runtime.feeds import Feeds

_QUIET = 0.1  # A sample's RMS counts as at least this share of that of all samples.


class ExpectedOutputs:
    """The original's outputs on some samples. The last `made_up` ones count only each alone."""

    def __init__(self, outputs: Sequence[Feeds], made_up: int) -> None:
        self._real = slice(len(outputs) - made_up)
        self.names, self._outputs = list(outputs[0]), outputs
        for name, y in outputs[0].items():
            if not isinstance(y, np.ndarray) or y.dtype.kind not in "biuf":
                raise UnsupportedError(
                    f'Cannot measure the error of "{name}": it is no tensor of numbers.\n'
                    "  End the model ahead of it with `outputs`."
                )
        self._sizes = np.array([[y.size for y in each.values()] for each in outputs])
        self._energies = np.array([[_energy(y) for y in each.values()] for each in outputs])

    def require_signal(self) -> None:
        if not self._energies[self._real].any():
            raise FeedError(
                "On the samples that judge the error, no output has anything but zeros or NaN.\n"
                "  Give samples on which the model has something to say, to their very end."
            )

    def errors(self, outputs: Sequence[Feeds]) -> tuple[Array, Array]:
        """For each output, the error over all samples, and that on the worst one."""
        pairs = zip(outputs, self._outputs, strict=True)
        misses = np.array([[_miss(got[n], wanted[n]) for n in self.names] for got, wanted in pairs])
        total = self._energies[self._real].sum(0)
        floors = _QUIET**2 * total * self._sizes / np.maximum(self._sizes[self._real].sum(0), 1)
        worst = _relative(misses, np.maximum(self._energies, floors)).max(0)
        return _relative(misses[self._real].sum(0), total), worst


def _energy(y: Array) -> float:
    return float(np.square(y[np.isfinite(y)], dtype=float).sum())


def _miss(got: Array, wanted: Array) -> float:
    """The sum of squared errors. What is not finite must be the same in both."""
    if got.shape != wanted.shape:
        return np.inf
    is_odd = ~(np.isfinite(wanted) & np.isfinite(got))
    if not np.array_equal(got[is_odd], wanted[is_odd], equal_nan=True):
        return np.inf
    return _energy(got[~is_odd].astype(float) - wanted[~is_odd])


def _relative(misses: Array, energies: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(np.where(misses > 0, misses / energies, 0))
