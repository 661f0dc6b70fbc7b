"""The comparison of two sets of results."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwise.runtime.memory import Array


def promised_bound(dtype: np.dtype[Any]) -> float:
    """The largest relative error that results of this type may have."""
    return max(1e-4, 2 * float(np.finfo(dtype).eps))


def relative_errors(actual: Array, expected: Array) -> Array:
    """Errors over the largest magnitude, or over 1 if that is more. A wrong NaN is infinite."""
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    with np.errstate(all="ignore"):
        errors = abs(got - wanted) / abs(wanted[np.isfinite(wanted)]).max(initial=1)
    is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def disagreement(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> str | None:
    """How `actual` misses the promised bound around `expected`, if it does."""
    if list(actual) != list(expected):
        return f"the outputs are {list(actual)} instead of {list(expected)}"
    for name, wanted in expected.items():
        got, wanted = np.asarray(actual[name]), np.asarray(wanted)
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return (
                f'output "{name}" is {got.dtype}{list(got.shape)} '
                f"instead of {wanted.dtype}{list(wanted.shape)}"
            )
        if wanted.dtype.kind == "f":
            is_wrong = relative_errors(got, wanted) > promised_bound(wanted.dtype)
        else:
            is_wrong = got != wanted
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            return f'output "{name}" has {got[at]} instead of {wanted[at]} at {list(at)}'
    return None
